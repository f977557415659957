import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.full


def write(frame, folder, **how):
    import fsspec
    import pyarrow.dataset

    fs, path = fsspec.url_to_fs(f"{folder.url}/sales")
    layout = {"format": "parquet", "partitioning": ["year"], "partitioning_flavor": "hive"}
    with folder.served():
        pyarrow.dataset.write_dataset(pyarrow.table(frame), path, filesystem=fs, **layout, **how)


def read(folder, **how):
    import fsspec
    import pyarrow.dataset

    fs, path = fsspec.url_to_fs(f"{folder.url}/sales")
    return pyarrow.dataset.dataset(path, filesystem=fs, partitioning="hive").to_table(**how)


def test_a_filter_leaves_other_partitions_unread(folder, frame):
    from pyarrow.dataset import field

    write(frame, folder)
    assert folder.names() == [f"sales/year={year}/part-0.parquet" for year in (2023, 2024, 2025)]
    with folder.served() as traffic:
        assert read(folder, filter=field("year") == 2024)["id"].to_pylist() == list(range(1, 300, 3))
    assert traffic.requests["GET"] == 2  # The first file gives the schema.
    with folder.served() as traffic:
        assert read(folder).sort_by("id").to_pydict() == frame.to_dict("list")
    assert traffic.requests["GET"] == 1


def test_one_partition_is_replaced(folder, frame):
    import pyarrow

    write(frame, folder, basename_template="old-{i}.parquet")
    assert len(read(folder)) == 300
    with pytest.raises(pyarrow.ArrowInvalid, match="not empty"):
        write(frame, folder)
    write(frame[:1], folder, existing_data_behavior="delete_matching")
    assert [key.rpartition("/")[2] for key in folder.names()] == ["part-0.parquet", *["old-0.parquet"] * 2]
    with folder.served():
        assert len(read(folder)) == 201


def test_the_calls_of_its_own_filesystem_interface(warm_folder):
    from pyarrow.fs import FileSelector, FileType, FSSpecHandler, PyFileSystem

    fs, top = PyFileSystem(FSSpecHandler(warm_folder.fs)), warm_folder.path
    with warm_folder.served():
        fs.create_dir(f"{top}/a/b")
        for open_stream in (fs.open_output_stream, fs.open_append_stream):
            with open_stream(f"{top}/a/b/c") as stream:
                stream.write(b"12")
        fs.copy_file(f"{top}/a/b/c", f"{top}/a/d")
        fs.move(f"{top}/a", f"{top}/z")
        listed = {each.path: each for each in fs.get_file_info(FileSelector(f"{top}/z", recursive=True))}
        assert {name: each.size for name, each in listed.items()} == {
            f"{top}/z/b": None,
            f"{top}/z/b/c": 4,
            f"{top}/z/d": 4,
        }
        assert listed[f"{top}/z/d"].mtime == warm_folder.fs.modified(f"{top}/z/d")
        assert fs.get_file_info(f"{top}/a").type == FileType.NotFound
        fs.delete_dir(f"{top}/z/b")
    assert warm_folder.names() == ["z/d"]


def test_a_program_ends_cleanly_after_a_threaded_scan(warm_folder, frame):
    write(frame, warm_folder)
    script = """
        import sys, fsspec, pyarrow.dataset
        print(len(pyarrow.dataset.dataset(sys.argv[1], filesystem=fsspec.filesystem("warm+s3")).to_table()))
    """
    ended = run_python(script, f"{warm_folder.path}/sales")
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "300\n", "")


def test_the_recipe(recipe, frame):
    import pyarrow

    assert recipe("pyarrow", table=pyarrow.table(frame))["recent"].num_rows == 100
