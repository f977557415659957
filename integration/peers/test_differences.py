"""Each named difference is still there, and is excused only while warmfs does what the entry says."""

import pytest

from integration.peers.calls import Call
from integration.peers.differences import DIFFERENCES
from integration.peers.pairs import Outcome
from integration.peers.tolerances import TOLERANCES, reconcile

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Append mode 'a' is not supported")]

FILES = {"a": b"0123456789", "d/e/a": b"inner"}
STATES = {"marker-in-listing": {"d/": b"", "d/a": b"marked"}}
# The last call shows the difference.
EXAMPLES = {
    "directory-markers": [Call("mkdir", "new")],
    "marker-outlives-files": [
        Call("put", "new", local="tree/in ner", recursive=True),
        Call("rm", "new/two.bin"),
    ],
    "marker-in-listing": [Call("ls", "d", detail=False)],
    "mkdir-existing": [Call("makedirs", "d")],
    "rmdir-not-empty": [Call("rmdir", "d")],
    "rmdir-missing": [Call("rmdir", "missing")],
    "read-directory": [Call("read", "d")],
    "cat-pattern-with-directories": [Call("cat", "?")],
    "range-without-bytes": [Call("cat_file", "a", start=20, end=30)],
    "negative-range": [Call("cat_file", "a", start=1, end=-1)],
    "readlines-at-end": [Call("read", "a", steps=[("read",), ("readlines",)])],
    "append-replaces": [Call("write", "a", mode="ab", chunks=[b"more"])],
    "append-to-block-blob": [Call("write", "a", mode="ab", chunks=[b"more"])],
    "exclusive-existing": [Call("write", "a", mode="xb", chunks=[b"new"])],
    "touch-existing": [Call("touch", "a", truncate=False)],
    "rm-missing": [Call("rm", "missing")],
    "rm-directory": [Call("rm", "d")],
    "rm-pattern-of-directories": [Call("rm", "d/*")],
    "list-with-missing": [Call("rm", ["a", "missing"])],
    "colliding-targets": [Call("cp", ["a", "d/e/a"], "new/")],
    "onto-itself": [Call("mv", "d/e/a", "d/e/")],
    "mv-tree": [Call("mv", "d", "new", recursive=True)],
    "pattern-ending-in-star": [Call("cat", "d/e/*")],
    "directory-size": [Call("size", "d")],
    "trailing-slash-kept": [Call("walk", "d/")],
    "find-maxdepth": [Call("find", "", maxdepth=1)],
    "find-file-detail": [Call("find", "a", detail=True)],
    "top-directory-omitted": [Call("find", "d", withdirs=True)],
    "walk-missing": [Call("walk", "missing")],
    "empty-range-of-missing": [Call("cat_file", "missing", start=4, end=4)],
    "mv-missing-onto-itself": [Call("mv", "missing", "missing")],
    "replace-append-blob": [Call("write", "log", mode=mode, chunks=[mode.encode()]) for mode in ("ab", "wb")],
}


def test_each_difference_has_one_tolerance_and_one_example():
    assert sorted(difference.id for difference in DIFFERENCES) == sorted(TOLERANCES) == sorted(EXAMPLES)


@pytest.mark.parametrize(
    ("pair", "name"),
    [(peer, difference.id) for difference in DIFFERENCES for peer in difference.peers],
    indirect=["pair"],
)
def test_the_example_shows_its_difference_and_no_other(pair, name):
    pair.start(STATES.get(name, FILES))
    *_, case = map(pair.compare, EXAMPLES[name])
    assert reconcile(case) == ([name], True), case

    other_error = Outcome(ZeroDivisionError, case.here.state)
    stray_file = Outcome(case.here.result, case.here.state | {"stray": b""})
    for wrong in (other_error, stray_file):
        assert not reconcile(case._replace(here=wrong))[1], f"The tolerance would excuse {wrong}"
