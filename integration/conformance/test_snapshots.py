import pytest

import warmfs
from warmfs.clock import SystemClock
from warmfs.data import Snapshot
from warmfs.runtime.loop import run
from warmfs.stores.base import SupportsListingAfter

pytestmark = pytest.mark.full_on("gcs_folders", "wrapped_file")


@pytest.mark.not_on("gcs_resumable")
def test_a_snapshot_pins_versions(site, root, rival, tmp_path):
    files = {"a/1 é.bin": b"one", "a/2.bin": b"", "b/3.bin": b"three", "b/4.bin": b"four"}
    rival.pipe({f"{root}/{name}": data for name, data in files.items()})
    is_wrapped = site.protocol.startswith("warm::")
    url = f"{site.protocol}://{root}" if is_wrapped else site.url("").rstrip("/")
    options = site.settings(cache_dir=tmp_path / "cache")
    taken = Snapshot.take([f"{url}/{name}" for name in files] if site.publisher else url, **options)
    assert taken.read_many([0, 1]) == [b"one", b""]
    taken.save(tmp_path / "saved")

    rival.pipe({f"{root}/{name}": b"other bytes" for name in list(files)[:3]})
    rival.rm(f"{root}/b/4.bin")
    snapshot = Snapshot.load(tmp_path / "saved", **options, clock=SystemClock())
    assert snapshot == taken
    assert snapshot.read_many([0, 1]) == [b"one", b""]
    for number in () if site.may_keep_versions else (2, 3):
        with pytest.raises(warmfs.ObjectChangedError):
            snapshot.read(number)


@pytest.mark.needs("listing")
@pytest.mark.not_on("gcs_resumable", "gcs_emulator")
def test_a_listing_can_start_after_any_name(fs, root):
    if not isinstance(store := fs.client._session.store, SupportsListingAfter):
        pytest.skip("this store lists only from the start")
    names = [f"{root}/{name}" for name in ("a b", "a+b", "b/c", "é")]
    fs.pipe(dict.fromkeys(names, b"x"))
    page = run(store.list_after(f"{root}/", f"{root}/a+", recursive=True, token=None))
    assert ([entry.name for entry in page.entries if not entry.is_directory], page.next_token) == (
        names[1:],
        None,
    )
