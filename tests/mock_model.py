"""A model that has an agent run `server.commands` in turn, in the forms of four real APIs."""

import json
from contextlib import contextmanager

import zstandard
from network_servers import Web, serving

KEY = "sk-test-0123456789-only-the-host-has-this"
DONE = "All the steps are done."
SHELLS = ("Bash", "bash", "exec_command", "shell_command", "run_shell_command")


class Model(Web):
    """`server.bodies` gets each request that came with the key."""

    def do_GET(self):
        self._reply(b"{}", {}, 404)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "chunked" in self.headers.get("Transfer-Encoding", ""):
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                break
        if not any(KEY in value for value in self.headers.values()):
            self._reply(b'{"error": {"message": "wrong key"}}', {}, 401)
            return
        if self.headers.get("Content-Encoding") == "zstd":
            body = zstandard.ZstdDecompressor().decompressobj().decompress(body)
        self.server.bodies.append(body.decode())
        request, path = json.loads(body), self.path.partition("?")[0]
        ends = {"messages": _anthropic, "responses": _openai, "completions": _chat}
        answer = _gemini if ":" in path else ends.get(path.rpartition("/")[2])
        if answer is None:
            self._reply(b"{}", {}, 404)
            return
        tool = next((it for it in SHELLS if f'"name":"{it}"' in _compact(request)), None)
        step = sum(f"call_step_{it}" in body.decode() for it in range(len(self.server.commands)))
        command = self.server.commands[step] if tool and step < len(self.server.commands) else None
        events = answer(request, f"call_step_{step}", tool, command, self.server.text)
        if isinstance(events, dict):
            self._reply(json.dumps(events).encode(), {"Content-Type": "application/json"})
        else:
            named = (
                f"event: {it.get('type')}\n" * ("type" in it) + f"data: {json.dumps(it)}"
                for it in events
            )
            text = "".join(f"{it}\n\n" for it in named)
            self._reply(text.encode(), {"Content-Type": "text/event-stream"})


@contextmanager
def serving_model(commands=(), text=DONE):
    with serving(Model) as server:
        server.commands, server.text, server.bodies = list(commands), text, []
        yield server


def _compact(request):
    return json.dumps(request, separators=(",", ":"))


def _anthropic(request, id, tool, command, text):
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    if command:
        block = {"type": "tool_use", "id": id, "name": tool, "input": {}}
        arguments = json.dumps({"command": command, "description": "A step"})
        delta = {"type": "input_json_delta", "partial_json": arguments}
    usage, stop = {"input_tokens": 1, "output_tokens": 1}, "tool_use" if command else "end_turn"
    message = {"id": f"msg_{id[-1]}", "type": "message", "role": "assistant", "usage": usage}
    message |= {"model": request["model"], "content": []}
    if not request.get("stream"):
        return message | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai(request, id, tool, command, text):
    item = {"type": "message", "role": "assistant", "id": "msg"}
    item["content"] = [{"type": "output_text", "text": text}]
    if command:
        arguments = {"cmd": command, "yield_time_ms": 120_000}
        arguments = arguments if tool == "exec_command" else {"command": command}
        item = {"type": "function_call", "call_id": id, "name": tool}
        item["arguments"] = json.dumps(arguments)
    return [
        {"type": "response.created", "response": {"id": "response"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "response"}},
    ]


def _gemini(request, id, tool, command, text):
    call = {"id": id, "name": tool, "args": {"command": command, "description": "A step"}}
    content = {"role": "model", "parts": [{"functionCall": call} if command else {"text": text}]}
    return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


def _chat(request, id, tool, command, text):
    choice = {"index": 0, "finish_reason": "stop"}
    message = {"role": "assistant", "content": text}
    answer = {"id": id, "model": request["model"], "created": 0}
    if request.get("stream"):
        return [answer | {"choices": [choice | {"delta": message}]}]
    return answer | {"choices": [choice | {"message": message}]}
