import io
import tarfile
import zipfile

import fsspec
import pytest

from tests.helpers import KIB, MIB, random_bytes

pytestmark = pytest.mark.full


def add(archive, name, data):
    if isinstance(archive, zipfile.ZipFile):
        return archive.writestr(name, data)
    member = tarfile.TarInfo(name)
    member.size = len(data)
    return archive.addfile(member, io.BytesIO(data))


def test_one_member_of_a_zip_is_read_alone(folder):
    members = {f"{number}.bin": random_bytes(300 * KIB, number) for number in range(40)}
    with (
        folder.served(),
        fsspec.open(f"{folder.url}/a.zip", "wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, data in members.items():
            add(archive, name, data)
    assert zipfile.ZipFile(io.BytesIO(folder.get("a.zip"))).testzip() is None
    with folder.served() as traffic, fsspec.open(f"{folder.url}/a.zip") as file:
        assert zipfile.ZipFile(file).read("20.bin") == members["20.bin"]
    assert traffic.bytes_fetched <= 5 * MIB
    with folder.served(), fsspec.open(f"zip://7.bin::{folder.url}/a.zip") as file:
        assert file.read() == members["7.bin"]


@pytest.mark.parametrize("kind", [":", ":gz", "|", "|gz"])
def test_tar(folder, kind):
    stored = "a.tar.gz" if "gz" in kind else "a.tar"
    members, url = (
        {f"{number}.bin": random_bytes(40 * KIB, number) for number in range(30)},
        f"{folder.url}/{stored}",
    )
    with (
        folder.served(),
        fsspec.open(url, "wb") as file,
        tarfile.open(fileobj=file, mode=f"w{kind}") as archive,
    ):
        for name, data in members.items():
            add(archive, name, data)
    with (
        folder.served() as traffic,
        fsspec.open(url) as file,
        tarfile.open(fileobj=file, mode=f"r{kind}") as archive,
    ):
        assert {member.name: archive.extractfile(member).read() for member in archive} == members
    assert traffic.bytes_fetched == len(folder.get(stored))
    with folder.served(), fsspec.open(f"tar://7.bin::{url}") as file:
        assert file.read() == members["7.bin"]


@pytest.mark.parametrize(
    "start",
    [lambda file: zipfile.ZipFile(file, "w"), lambda file: tarfile.open(fileobj=file, mode="w:gz")],  # noqa: SIM115
    ids=["zip", "tar"],
)
def test_an_archive_cut_short_keeps_the_old_one(folder, start):
    def fail_half_way():
        with fsspec.open(f"{folder.url}/a", "wb") as file, start(file) as archive:
            add(archive, "first", b"1")
            raise LookupError

    folder.put("a", b"old")
    with folder.served(), pytest.raises(LookupError):
        fail_half_way()
    assert folder.get("a") == b"old"


def test_the_recipe(recipe, warm_folder):
    with tarfile.open(fileobj=(shard := io.BytesIO()), mode="w") as archive:
        add(archive, "0.jpg", b"picture")
    warm_folder.put("shard.tar", shard.getvalue())
    names = recipe("zipfile and tarfile")
    assert (names["note"], names["samples"]) == (b"hello", {"0.jpg": b"picture"})
