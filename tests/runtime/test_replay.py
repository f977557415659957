"""A replayed expression has the value that Python gave it, or none."""

import contextlib
import random
import sys
import types

import pytest

if sys.version_info >= (3, 12):
    pytest.skip("only Python 3.11's bytecode is replayed", allow_module_level=True)

from warmfs.runtime.propagation.exits import UNKNOWN
from warmfs.runtime.propagation.inferred_exits import _result_of

LASTING = ["0", "1", "None", "zero", "two", "int(zero)"]
LEAVES = [*LASTING, "EMPTY", "outcome.errors", "len(outcome.errors)"]
FORMS = ["({} or {})", "({} and {})", "({} if {} else {})", "(not {})", "bool({})", "({} == {})"]
HIDING = ["abs(two)", "(two - 2)", "[zero][0]", "(two := 0)", "(0 < zero < two)", "int('2', 3)"]
BODIES = ["return {}", "if zero: return 3\n    return {}"]
CLEANING = [
    "for _ in (1, 2):\n        if two: return {}",
    "with contextlib.nullcontext(): return {}",
    "try: return {}\n    finally: print(end='')",
    "try: 1 / 0\n    except ZeroDivisionError as error: return {}",
]
BLURRING = [
    "try: return {}\n    finally: zero = two = 7",
    "try: return {}\n    finally: two and print(end='')",
    "try: return {}\n    finally: outcome.errors = []",
]


def expression(draw, leaves, depth=3):
    if not depth or draw.random() < 0.2:
        return draw.choice(leaves)
    return draw.choice(FORMS).format(*(expression(draw, leaves, depth - 1) for _ in range(3)))


def outcomes(leaves, bodies):
    draw = random.Random(0)
    for _ in range(500):
        body = draw.choice(bodies).format(expression(draw, leaves))
        names = {"sys": sys, "contextlib": contextlib, "EMPTY": "", "kept": []}
        exec(f"def main(zero, two, outcome):\n    kept.append(sys._getframe())\n    {body}", names)
        result = names["main"](0, 2, types.SimpleNamespace(errors=[1]))
        yield body, result, _result_of(*names["kept"])


@pytest.mark.parametrize(("leaves", "bodies"), [(LEAVES, BODIES), (LASTING, CLEANING)])
def test_reads_comparisons_and_choices_are_followed(leaves, bodies):
    for body, result, replayed in outcomes(leaves, bodies):
        assert replayed == result, body


def test_nothing_else_is_guessed():
    found = list(outcomes(LEAVES + HIDING, BODIES + CLEANING + BLURRING))
    assert [body for body, result, replayed in found if replayed not in (result, UNKNOWN)] == []
    assert any(replayed is UNKNOWN for *_, replayed in found)
