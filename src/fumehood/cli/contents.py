"""The list of subcommands, which is shown without loading click."""

SECTIONS = {
    "Run code": {
        "agent": "Let a coding agent work on this project.",
        "run": "Run Python, JavaScript or Bash in a sandbox.",
        "exec": "Run a command in a sandbox.",
        "shell": "Open a terminal in a sandbox.",
        "mcp": "Offer sandboxes to an MCP client.",
    },
    "Named sandboxes": {
        "create": "Make a named sandbox, and start it.",
        "ls": "List named sandboxes.",
        "inspect": "Show a sandbox's state, labels and options.",
        "update": "Change a sandbox's rules, limits, variables or mounts.",
        "stats": "Show what sandboxes use.",
        "logs": "Show a sandbox's log.",
        "cp": "Copy files into or out of a sandbox.",
        "snapshot": "Take, list, restore, export and import snapshots.",
        "pause": "Freeze sandboxes, keeping their memory.",
        "resume": "Let paused sandboxes go on.",
        "stop": "End sandboxes' processes, keeping their files.",
        "start": "Start stopped sandboxes.",
        "fork": "Make independent copies of a sandbox.",
        "rm": "Remove sandboxes, with their files.",
    },
    "Review": {
        "diff": "Show the changes kept from a workspace.",
        "apply": "Write kept changes to their folder.",
        "sync": "Bring your later edits into a sandbox's workspace.",
        "audit": "Show, filter or verify an audit log.",
    },
    "Serve": {
        "serve": "Serve sandboxes over HTTP, to clients with a key.",
        "keys": "Make, list and revoke a server's keys.",
    },
    "This machine": {
        "image": "Pull, build, list and remove images.",
        "doctor": "Try each protection on each back end.",
        "check": "Prove that a back end works, from create to destroy.",
        "daytona": "Prepare a Daytona account.",
        "gc": "Remove what dead owners left behind.",
        "completion": "Print the script for Tab completion.",
    },
}
SUBCOMMANDS = {name: text for section in SECTIONS.values() for name, text in section.items()}

_HEAD = """\
Usage: fumehood [OPTIONS] COMMAND [ARGS]...

  Run untrusted code so that it cannot harm this machine, its files, secrets
  or network.

Options:
  --version   Show the version and exit.
  -h, --help  Show this message and exit."""


def overview() -> str:
    width = max(map(len, SUBCOMMANDS))
    lines = [_HEAD]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {it:{width}}  {text}" for it, text in section.items())]
    return "\n".join(lines)
