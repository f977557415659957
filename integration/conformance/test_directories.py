"""Files and directories behave as on a local disk, as far as an object store can."""

import datetime
import errno

import pytest

pytestmark = [pytest.mark.needs("writing"), pytest.mark.not_on("gcs_resumable")]


@pytest.fixture
def tree(fs, root):
    fs.pipe({f"{root}/{name}": name.encode() for name in ["a1", "a2", "b", "dir/c", "dir/sub/d", "dir2/c"]})
    fs.mkdir(f"{root}/empty")
    return lambda *names: [f"{root}/{name}".rstrip("/") for name in names]


@pytest.mark.parametrize(
    "call",
    [
        *("open", "cat", "cat_file", "info", "size", "ls", "modified", "ukey", "rm", "rm_file", "rmdir"),
        lambda fs, path: fs.cat_file(path, 5, 5),
        lambda fs, path: fs.rm(path, recursive=True),
        lambda fs, path: fs.cp(path, path + "2"),
        lambda fs, path: fs.cp_file(path, path + "2"),
        lambda fs, path: fs.mv(path, path + "2"),
        lambda fs, path: fs.mkdir(path + "/child", create_parents=False),
    ],
)
def test_what_is_missing_is_not_found(fs, root, call):
    path = f"{root}/missing"
    with pytest.raises(FileNotFoundError, match=path):
        getattr(fs, call)(path) if isinstance(call, str) else call(fs, path)
    assert fs.ls(root) == []


@pytest.mark.parametrize(
    "call",
    [
        *(lambda fs, path, mode=mode: fs.open(path, mode) for mode in ("rb", "wb", "ab")),
        lambda fs, path: fs.cat(path),
        lambda fs, path: fs.touch(path),
        lambda fs, path: fs.pipe(path + "/", b""),
        lambda fs, path: fs.rm(path),
        lambda fs, path: fs.rm_file(path),
        lambda fs, path: fs.mv(path, path + "2"),
        lambda fs, path: fs.cp_file(path, path + "2"),
        lambda fs, path: fs.cp_file(path + "/a", path),
        lambda fs, path: fs.put_file(__file__, path),
    ],
)
def test_a_directory_is_not_a_file(fs, root, call):
    fs.pipe(f"{root}/dir/a", b"data")
    with pytest.raises(IsADirectoryError, match=f"{root}/dir"):
        call(fs, f"{root}/dir")
    assert fs.cat(root, recursive=True) == {f"{root}/dir/a": b"data"}


def test_making_directories(fs, root):
    fs.mkdir(f"{root}/a")
    for name in ("a/b/c", "a/b/c", "a/b/c/d"):
        fs.makedirs(f"{root}/{name}", exist_ok=True)
    assert all(fs.isdir(f"{root}/{name}") for name in ("a", "a/b", "a/b/c", "a/b/c/d/"))
    assert fs.ls(f"{root}/a/b/c/d") == fs.find(root) == []


def test_a_directory_cannot_be_made_over_anything(fs, root, tree):
    for name in ("b", "dir", "empty"):
        with pytest.raises(FileExistsError):
            fs.mkdir(f"{root}/{name}")
    with pytest.raises(FileExistsError):
        fs.makedirs(f"{root}/b", exist_ok=True)
    with pytest.raises(NotADirectoryError):
        fs.makedirs(f"{root}/b/c/d", exist_ok=True)


def test_rmdir_takes_only_empty_directories(fs, root, tree):
    fs.makedirs(f"{root}/empty/inner")
    for name in ("dir", "empty"):
        with pytest.raises(OSError, match=f"Errno {errno.ENOTEMPTY}"):
            fs.rmdir(f"{root}/{name}")
    with pytest.raises(NotADirectoryError):
        fs.rmdir(f"{root}/b")
    fs.rmdir(f"{root}/empty/inner")
    fs.rmdir(f"{root}/empty")
    assert not fs.exists(f"{root}/empty")


@pytest.mark.parametrize("name", ["empty", "dir", "b"])
def test_recursive_rm_takes_only_its_own(fs, root, tree, name):
    before = set(fs.find(root, withdirs=True))
    fs.rm(f"{root}/{name}", recursive=True)
    gone = {"dir": ["dir", "dir/c", "dir/sub", "dir/sub/d"]}.get(name, [name])
    assert set(fs.find(root, withdirs=True)) == before - set(tree(*gone))


def test_rm_with_a_bad_name_removes_nothing(fs, root, tree):
    with pytest.raises(FileNotFoundError, match="typo"):
        fs.rm(tree("a1", "typo"))
    assert fs.exists(f"{root}/a1")


def test_rm_of_a_pattern_or_to_a_depth(fs, root, tree):
    fs.rm(f"{root}/*")
    assert fs.find(root) == tree("dir/c", "dir/sub/d", "dir2/c")
    fs.rm(f"{root}/dir", recursive=True, maxdepth=1)
    assert fs.find(root) == tree("dir/sub/d", "dir2/c")


def test_a_pattern_that_ends_in_a_slash_takes_only_directories(fs, root, tree):
    fs.mv(f"{root}/[ad]*/", f"{root}/empty", recursive=True)
    assert fs.ls(f"{root}/empty") == tree("empty/dir", "empty/dir2")
    fs.rm(f"{root}/*/", recursive=True)
    assert fs.ls(root) == tree("a1", "a2", "b")


def test_info(fs, root, tree):
    info = fs.info(f"{root}/dir/c")
    assert (info["name"], info["size"], info["type"]) == (f"{root}/dir/c", 5, "file")
    assert fs.ls(f"{root}/dir", detail=True)[0] == fs.ls(f"{root}/dir/c", detail=True)[0] == info
    assert fs.info(f"{root}/dir/")["type"] == "directory"
    checks = [(fs.exists(path), fs.isfile(path), fs.isdir(path)) for path in tree("b", "dir", "di", "b/x")]
    assert checks == [(True, True, False), (True, False, True), (False, False, False), (False, False, False)]
    assert fs.sizes(tree("b", "dir/c")) == [1, 5]
    assert fs.du(f"{root}/dir") == 14
    assert fs.modified(f"{root}/b") > datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)


def test_ukey_changes_with_the_content(fs, root, tree):
    key = fs.ukey(f"{root}/b")
    assert fs.ukey(f"{root}/b") == key
    fs.pipe(f"{root}/b", b"c")
    assert fs.ukey(f"{root}/b") != key


def test_ls_and_find(fs, root, tree):
    assert fs.ls(root) == tree("a1", "a2", "b", "dir", "dir2", "empty")
    assert fs.find(root) == tree("a1", "a2", "b", "dir/c", "dir/sub/d", "dir2/c")
    assert fs.find(root, maxdepth=2) == tree("a1", "a2", "b", "dir/c", "dir2/c")
    assert fs.find(f"{root}/dir", withdirs=True) == tree("dir", "dir/c", "dir/sub", "dir/sub/d")
    assert fs.find(f"{root}/dir", maxdepth=1, withdirs=True) == tree("dir", "dir/c", "dir/sub")
    assert (fs.find(f"{root}/b"), fs.find(f"{root}/missing")) == (tree("b"), [])


def test_walk(fs, root, tree):
    top, sub = (f"{root}/dir", ["sub"], ["c"]), (f"{root}/dir/sub", [], ["d"])
    assert list(fs.walk(f"{root}/dir")) == [top, sub]
    assert list(fs.walk(f"{root}/dir", topdown=False)) == [sub, top]
    assert list(fs.walk(f"{root}/dir", maxdepth=1)) == [top]
    assert [directories.clear() for _, directories, _ in fs.walk(root)] == [None]
    assert list(fs.walk(f"{root}/missing")) == []
    with pytest.raises(FileNotFoundError):
        list(fs.walk(f"{root}/missing", on_error="raise"))


@pytest.mark.full_on("moto", "gcs_folders")
@pytest.mark.not_on("file", "wrapped_file", "wrapped_memory")
def test_many_small_directories_are_listed_together(fs, root):
    names = [f"{root}/{number:02}" for number in range(40)]
    files = [f"{name}/a" for name in names if not name.endswith("25")]
    fs.pipe(dict.fromkeys(files, b""))
    fs.mkdir(names[25])
    before = fs.stats().requests
    visits = list(fs.walk(root, detail=True))[1:]
    assert fs.glob(f"{root}/*/a") == fs.find(root, maxdepth=2) == files
    assert fs.stats().requests - before <= 30
    assert [visit[0] for visit in visits] == names
    assert [each for _, _, found in visits for each in found.values()] == [
        *fs.find(root, detail=True).values()
    ]


def test_glob(fs, root, tree):
    expected = {
        "a*": ["a1", "a2"],
        "?[2]": ["a2"],
        "b": ["b"],
        "": [""],
        "z*": [],
        "z": [],
        "*/": ["dir", "dir2", "empty"],
        "d*/c": ["dir/c", "dir2/c"],
        "*/sub/*": ["dir/sub/d"],
        "**/d": ["dir/sub/d"],
        "dir/**": ["dir", "dir/c", "dir/sub", "dir/sub/d"],
        "b/*": [],
    }
    assert {p: fs.glob(f"{root}/{p}") for p in expected} == {p: tree(*names) for p, names in expected.items()}
    assert fs.glob(f"{root}/**/[cd]", maxdepth=2) == tree("dir/c", "dir2/c")


ODD_NAMES = [
    "a#1",
    "a?x=1",
    "a b",
    "a%20b",
    "a+b",
    "a%2Fb",
    "日本",
    "\u00e9",
    "e\u0301",
    "<a>&'\"",
    "x[1]",
    " a ",
    "a~=;",
]


def test_odd_names_are_distinct_and_list_as_written(fs, site, root):
    content = {f"{root}/d #%/{name}": name.encode() for name in ODD_NAMES}
    fs.pipe(content)
    assert fs.ls(f"{root}/d #%") == sorted(content)
    assert fs.cat(list(content)) == content
    assert fs.cat(site.url("d #%/a?x=1")) == b"a?x=1"
    fs.mv(f"{root}/d #%", f"{root}/moved+", recursive=True)
    assert fs.cat(root, recursive=True) == {f"{root}/moved+/{name}": name.encode() for name in ODD_NAMES}


def test_an_existing_name_is_not_a_pattern(fs, root, tmp_path):
    fs.pipe({f"{root}/{name}": name.encode() for name in ["t?f.txt", "t_f.txt", "d/x[1]", "d/x1"]})
    assert fs.cat(f"{root}/t?f.txt") == b"t?f.txt"
    fs.rm(f"{root}/t?f.txt")
    with pytest.raises(FileNotFoundError):
        fs.rm_file(f"{root}/t?f.txt")
    fs.get(f"{root}/d", tmp_path / "[d]", recursive=True)
    assert (tmp_path / "[d]/x[1]").read_bytes() == b"d/x[1]"
    fs.put(tmp_path / "[d]/x[1]", f"{root}/back")
    fs.mv(f"{root}/d/x[1]", f"{root}/moved")
    assert fs.find(root) == [f"{root}/{name}" for name in ("back", "d/x1", "moved", "t_f.txt")]
