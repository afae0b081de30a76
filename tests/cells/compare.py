"""Runs cells.txt in a real ipykernel and in a sandbox, and compares them cell by cell."""

import base64
import json
import re
import sys
import tempfile
from pathlib import Path

from jupyter_client.manager import start_new_kernel

import fumehood

PLOTLY = "application/vnd.plotly.v1+json"
VARYING = {
    r"\x1b\[[\d;]*m|\r": "",  # Colours, and a terminal's line ends.
    r"[\d.e+]+ [nμµm]?s\b": "TIME",
    r"0x[0-9a-f]{6,}|altair-viz-[0-9a-f]+": "ID",
    r"/workspace|/tmp/cells-\w+": "HERE",
    r"(?m)^File: +.*$": "File:",
    r"The slowest run took.*\n": "",
}


def steady(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text)
    return text.strip()


def shown(formats):
    """What a notebook would draw. Pictures are compared by kind, since their settings differ."""
    if PLOTLY in formats:
        chart = formats[PLOTLY]
        return PLOTLY, (json.loads(chart) if isinstance(chart, str) else chart)["data"]
    if "image/png" in formats:
        data = formats["image/png"]
        return "image/png", (base64.b64decode(data) if isinstance(data, str) else data)[:4]
    rich = {mime: it for mime, it in formats.items() if mime != "text/plain"} or formats
    return {
        mime: steady(it if isinstance(it, str) else json.dumps(it)) for mime, it in rich.items()
    }


def in_kernel(client, cell):
    messages, seen = [], {"stdout": "", "stderr": "", "value": None, "displays": []}
    reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]
    for kind, content in ((it["msg_type"], it["content"]) for it in messages):
        if kind == "stream":
            seen[content["name"]] += content["text"]
        elif kind == "execute_result" and content["data"].keys() == {"text/plain"}:
            seen["value"] = steady(content["data"]["text/plain"])
        elif kind in ("execute_result", "display_data", "update_display_data"):
            seen["displays"].append(shown(content["data"]))
    # Help goes to a pager there, and a wrong magic is reported twice.
    seen["stdout"] += "".join(it["data"]["text/plain"] for it in reply.get("payload", ()))
    seen["stderr"] = re.sub(r"UsageError: .*", "", seen["stderr"])
    streams = {name: steady(seen[name]) for name in ("stdout", "stderr")}
    return {**seen, **streams, "error": reply.get("ename")}


def in_sandbox(box, cell):
    result = box.run(cell)
    # A value that is drawn also has its text here.
    is_drawn = any(it.formats.get("text/plain") == result.value for it in result.displays)
    return {
        "stdout": steady(result.stdout),
        "stderr": steady(result.stderr),
        "value": None if is_drawn or result.value is None else steady(result.value),
        "displays": [shown(it.formats) for it in result.displays],
        "error": result.error and result.error.name,
    }


def main():
    parts = re.split(r"(?m)^--(.*)\n", Path(__file__).with_name("cells.txt").read_text())
    cells = list(zip(parts[1::2], parts[2::2], strict=True))
    agreed = surprises = 0
    with (
        tempfile.TemporaryDirectory(prefix="cells-", dir="/tmp") as folder,
        fumehood.Sandbox(backend="native", memory="2g", timeout=120) as box,
    ):
        manager, client = start_new_kernel(cwd=folder)
        try:
            for note, cell in cells:
                theirs, ours = in_kernel(client, cell), in_sandbox(box, cell)
                agreed += theirs == ours
                if (theirs != ours) != ("differs:" in note):
                    surprises += 1
                    print(f"--{note}\n{cell}", end="")
                    for key in (key for key in ours if ours[key] != theirs[key]):
                        print(f"  {key}: {theirs[key]!r:.300} there, {ours[key]!r:.300} here")
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    print(f"{agreed} of {len(cells)} cells agree, and {surprises} are not as listed")
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main()
