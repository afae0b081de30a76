"""What a finished run or command reports."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["exited", "signalled", "timeout", "out_of_memory"]


@dataclass(frozen=True)
class Attempt:
    """A connection that the code tried to make, and what the firewall decided."""

    host: str
    port: int
    allowed: bool
    reason: str


@dataclass(frozen=True)
class CellError:
    """Why a cell of the interpreter failed. It is a description, not an exception."""

    name: str
    message: str
    traceback: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.message}" if self.message else self.name


@dataclass(frozen=True, repr=False)
class Display:
    """One thing that a cell showed, such as a chart or a table, in its richest format."""

    mime: str
    data: bytes | str
    """Bytes for PNG, JPEG, GIF, WebP and PDF. All else is text, JSON and SVG included."""
    formats: dict[str, bytes | str] = field(default_factory=dict, hash=False)
    """Every format that it came in, this one included, by MIME type."""

    def __repr__(self) -> str:
        unit = "bytes" if isinstance(self.data, bytes) else "characters"
        return f"<display {self.mime}, {len(self.data)} {unit}>"

    def _repr_html_(self) -> str:
        from fumehood import notebook

        return notebook.page([notebook.display(self.mime, self.data)])


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """How a piece of code ended, and what it wrote. All of it came from the sandbox."""

    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    exit_code: int = 0
    """The code's own; 128 plus the signal if one ended it; 124 on timeout; 137 out of memory."""
    status: Status = "exited"
    limit: str | None = None
    """The option that was hit: timeout, memory, pids, disk or max_output; or host_disk."""
    truncated: bool = False
    """Whether output past `max_output`, or a display past its limits, was dropped."""
    duration: float = 0.0
    """Seconds from the code's start to its end."""
    cpu_time: float = 0.0
    """Seconds of CPU used by the process and the children that it waited for."""
    peak_memory: int = 0
    """Resident bytes of the largest of those processes."""
    network: list[Attempt] = field(default_factory=list)
    """The connections tried meanwhile."""
    value: str | None = None
    """A cell's last expression, as text."""
    error: CellError | None = None
    """What a cell raised, or why it was stopped."""
    displays: list[Display] = field(default_factory=list)
    """What a cell showed, in order."""
    state_lost: bool = False
    """Whether the interpreter ended, in this cell or since the last, and its variables with it."""

    @property
    def stdout(self) -> str:
        """Standard output as UTF-8 text, with bad bytes replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Standard error as UTF-8 text, with bad bytes replaced."""
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        """Whether the code ran to its end and reported success."""
        return self.status == "exited" and self.exit_code == 0 and self.error is None

    def __repr__(self) -> str:
        shown = [f"status={self.status!r}", f"exit_code={self.exit_code}"]
        if self.limit:
            shown.append(f"limit={self.limit!r}")
        texts = {"stdout": self.stdout, "stderr": self.stderr, "value": self.value}
        for name, text in {**texts, "error": str(self.error or "")}.items():
            if text:
                shown.append(f"{name}={text if len(text) <= 200 else text[:200] + '...'!r}")
        if self.displays:
            shown.append(f"displays={self.displays}")
        if self.state_lost:
            shown.append("state_lost=True")
        return f"Result({', '.join(shown)})"

    def _repr_html_(self) -> str:
        from fumehood import notebook

        parts = [notebook.text(self.stdout), notebook.text(self.stderr, alarming=True)]
        parts += [notebook.display(shown.mime, shown.data) for shown in self.displays]
        if not any(shown.formats.get("text/plain") == self.value for shown in self.displays):
            parts.append(notebook.text(self.value or ""))
        if self.error:
            parts.append(notebook.text(self.error.traceback or str(self.error), alarming=True))
        facts = [
            "ok" if self.ok else f"{self.status}, exit code {self.exit_code}",
            f"hit {self.limit}" if self.limit else "",
            "state lost" if self.state_lost else "",
            f"{self.duration:.3f} s",
        ]
        return notebook.page([*parts, notebook.footer(", ".join(filter(None, facts)))])
