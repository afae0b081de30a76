"""What a solution sends to its tests: only plain data may come of it."""

from decimal import Decimal
from fractions import Fraction

from fumehood.guest.drivers import plain_data

COVERS = ["guest.drivers.plain_data"]
_FOLDS = (list, tuple, set, frozenset)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, Decimal, Fraction)
SEEDS = [
    plain_data.encode("returned", {(1, "a"): [None, 1.5, {b"b"}, frozenset([True])]}),
    plain_data.encode(1 << 2000, 2j, bytearray(b"c"), Decimal("1.5"), Fraction(1, 3)),
]


def check(data):
    try:
        pending = plain_data.decode(data)
    except Exception:  # The tests' side calls any of these a crash.
        return False
    for value in pending:
        if type(value) is dict:
            pending += [*value, *value.values()]
        elif type(value) in _FOLDS:
            pending += value
        else:
            assert type(value) in _ATOMS
    return True
