"""The client's side of `callbacks`: runs its own functions when the serving side asks."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fumehood.errors import FunctionError
from fumehood.rpc import messages, plain
from fumehood.supervisor.functions import Call, encode_result
from fumehood.wire import frames


class Answering:
    """The functions that one client has offered."""

    def __init__(self, hooks: Sequence[Callable[..., object]] = ()) -> None:
        self._hooks = hooks
        self._parts: list[str] = []
        self._known: dict[str, Callable[..., Any]] = {}

    def refer(self, kind: str, function: Callable[..., Any]) -> str:
        self._known[reference := f"{kind}-{id(function):x}"] = function
        return reference

    async def settle(self) -> None:
        """Let quick hooks catch up, before a call returns to the user."""
        if self._hooks:
            from fumehood.audit import hooks

            await hooks.settle(self._hooks)

    def _find(self, kind: str, reference: str) -> Callable[..., Any]:
        if not reference.startswith(kind) or reference not in self._known:
            raise plain.Malformed("it names a function that was never offered")
        return self._known[reference]

    async def _function(self, op: messages.CallFunction) -> bytes:
        kinds = tuple[list[Any], dict[str, Any] | None]
        args, kwargs = plain.revive(kinds, json.loads(op.arguments))
        result = await self._find("functions", op.reference)(Call(op.name, args, kwargs))
        return encode_result(op.name, result)

    async def _credential(self, op: messages.FetchSecret) -> str:
        from fumehood.firewall.gate import _call

        function = self._find("credentials", op.reference)
        try:
            value = await _call(function)
        except Exception as error:
            # Only its kind: the text could hold a secret.
            raise FunctionError(type(error).__name__) from None
        return value if isinstance(value, str) else ""

    def _event(self, op: messages.EventPart) -> None:
        from fumehood.audit import events, hooks

        self._parts.append(op.part)
        if not op.last:
            return
        text, self._parts = "".join(self._parts), []
        fields = frames.decode_message(text.encode())
        if kind := events.BY_TYPE.get(str(fields.pop("type", ""))):
            hooks.deliver(self._hooks, plain.revive(kind, fields))
