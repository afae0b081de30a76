"""Runs the command on a terminal of its own."""

import contextlib
import os
import pty
import subprocess
import sys

COMMAND = [sys.executable, "-m", "fumehood"]


def on_a_terminal(words, dialogue):
    """Type each answer once its cue has been shown, and return all that was shown."""
    terminal, inner = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
    with subprocess.Popen(["setsid", "--ctty", "--wait", *COMMAND, *words], **streams):
        os.close(inner)
        shown = b""
        with open(terminal, "r+b", buffering=0) as screen, contextlib.suppress(OSError):
            for cue, answer in dialogue:
                start = len(shown)
                while cue not in shown[start:]:
                    shown += screen.read(4096)
                screen.write(answer)
            while data := screen.read(4096):
                shown += data
    return shown.decode()
