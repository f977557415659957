import pytest

import warmfs
from tests.helpers import run_python
from warmfs.data import Snapshot, samples
from warmfs.data.samples import Fetcher, LooseFiles, decoded


def test_fetching_ahead_keeps_the_order_and_a_bound(url, files, cold, ranges, monkeypatch):
    monkeypatch.setattr(samples, "_CHUNK_BYTES", 200)
    monkeypatch.setattr(samples, "_MAX_AHEAD_BYTES", 600)
    source, order, asked = LooseFiles(Snapshot.take(url, **cold())), range(39, -1, -1), []
    fetcher = Fetcher(source, (asked.append(number) or number for number in order))
    first = next(fetcher)
    assert 4 < len(asked) <= 8
    assert [decoded(source, *each) for each in [first, *fetcher]] == list(files.items())[::-1]
    assert len(ranges) == 40


def test_hits_are_read_in_place_and_a_miss_starts_fetching_again(url, files, cold, ranges):
    snapshot, asked = Snapshot.take(url, **cold()), []
    snapshot.read_many(range(20))
    fetcher = Fetcher(LooseFiles(snapshot), (asked.append(number) or number for number in range(40)))
    assert [next(fetcher)[1] for _ in range(20)] == list(files.values())[:20]
    assert len(asked) == 20
    assert next(fetcher)[0] == 20
    assert len(asked) == 40
    assert len(list(fetcher)) == 19
    assert len(ranges) == 40


def test_a_fetcher_that_is_left_over_ends_with_the_program_in_silence():
    script = """
        import os, warmfs
        from warmfs.data import Snapshot, samples
        from warmfs.runtime import cancellation
        warmfs.filesystem("memory").pipe({f"/data/{number}": b"x" for number in range(99)})
        next(fetcher := samples.Fetcher(samples.LooseFiles(Snapshot.take("memory://data")), range(99)))
        os.kept = fetcher, cancellation  # Python clears that module before this one.
    """
    assert run_python(script).stderr == ""


def test_an_error_comes_in_its_place(fs, root, url, files, cold):
    source = LooseFiles(snapshot := Snapshot.take(url, **cold()))
    fs.rm(f"{root}/{snapshot[1]}")
    first, second, third = Fetcher(source, range(3))
    assert [decoded(source, *first), decoded(source, *third)] == list(files.items())[:3:2]
    with pytest.raises(warmfs.ObjectChangedError):
        decoded(source, *second)
