"""The client: `AsyncSandbox`, its blocking twin, and what they hand out."""

from typing import TypeAlias

Data: TypeAlias = str | bytes | bytearray | memoryview
