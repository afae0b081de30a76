"""The rules of `.dockerignore`. Each line is also tried as a path."""

from fuzz._inputs import assert_one_line

from fumehood.builds import dockerfile, ignore
from fumehood.builds.words import Refused

COVERS = ["builds.ignore"]
SEEDS = [b"# a\n**/*.log\n!keep/a.log\n/b/../c/**\n", b"[^a-c]?\\*\n**.tmp\n! a/**/b\na/x/b"]


def check(data):
    try:
        rules = ignore.Rules(text := dockerfile.decoded(data))
    except Refused as error:
        assert_one_line(error)
        return False
    for path in text.split("\n")[:20]:
        place, is_pruned = rules.top, False
        for name in path.split("/")[:20]:
            place = rules.below(place, name[:255])
            # A walk skips such a folder, so nothing below it may be one to keep.
            assert not (is_pruned and rules.keeps(place))
            is_pruned |= not (rules.keeps(place) or rules.may_keep_below(place))
    return True
