"""A Dockerfile's syntax, and each instruction that needs no sandbox."""

import json

from fuzz._inputs import assert_one_line

from fumehood.builds import dockerfile, mounts
from fumehood.builds.settings import Settings

COVERS = ["builds.dockerfile", "builds.words", "builds.settings", "builds.mounts"]
SEEDS = [
    b'# escape=`\nFROM a AS b\nENV A="x y" `\n # note\n B=${A:-z}\nLABEL c ${A##* }${A//x/y}',
    b"ARG A=1 B\nWORKDIR /a/../${A:+b}\nUSER ${C-$A}\nEXPOSE 80 53-55/udp\nSTOPSIGNAL 9",
    b'SHELL ["sh", "-c"]\nCMD a\nENTRYPOINT ["b"]\nVOLUME ["/v"]\nONBUILD RUN <<E\na\nE',
    b"HEALTHCHECK --interval=1m3s --retries=2 CMD a\nCOPY --chmod=7 <<-'E' /a\n\tb\n\tE\r\n",
    b"RUN --mount=type=cache,dst=/a,ro --mount=type=secret,id=${A:-b} true",
]


def check(data):
    settings = Settings({}, {})
    try:
        for step in dockerfile.parse(dockerfile.decoded(data)):
            assert str(step).isprintable()
            with dockerfile.at_line(step.line):
                if step.word == "ARG":
                    settings.arg(step, {})
                elif step.word in ("FROM", "RUN", "COPY", "ADD"):
                    settings.listed(step)
                    for text in (it for flag, it in step.flags if flag == "mount"):
                        mounts.fields(settings.expand(text, step))
                else:
                    getattr(settings, step.word.lower())(step)
    except dockerfile.Failed as error:
        assert_one_line(error)
        return False
    assert len(json.dumps(settings.config)) < 32 << 20 and settings.folder.startswith("/")
    return True
