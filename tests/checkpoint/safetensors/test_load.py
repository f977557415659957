"""`load_safetensors` on files that the safetensors library wrote, and on ones that it would not."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import warmfs
from tests.checkpoint.states import assert_same
from tests.helpers import KIB, MIB, random_bytes, run_python
from warmfs.checkpoint import DamagedCheckpointError, load_safetensors, save_safetensors
from warmfs.stores.memory import MemoryStore

TENSORS = {
    "h.0.bias": np.arange(3, dtype=np.float16),
    "h.0.weight": np.arange(MIB, dtype=np.float64).reshape(2, -1),
    "h.1.weight": np.ones(5, ml_dtypes.bfloat16),
    "mask": np.zeros((0, 4), bool),
    "scale": np.array(2, np.int64),
}


def load(name, *arguments, **options):
    return dict(sorted(load_safetensors(f"memory:/{name}", *arguments, **options).items()))


def file_of(table, data=b""):
    text = table if isinstance(table, bytes) else json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize("note", ["short", "a header that needs a second request" * 3000])
def test_a_file_whole_and_in_part(fs, root, ranges, note):
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save(TENSORS, {"note": note}))
    assert_same(load(name), TENSORS)
    ranges.clear()
    assert_same(load(name, ["h.1", "scale"]), {key: TENSORS[key] for key in ["h.1.weight", "scale"]})
    assert sum(end - start for _, start, end in ranges) < MIB / 8
    with pytest.raises(KeyError, match=r"h\.0\.bias"):
        load(name, "h.0.bais")


def test_an_index_opens_only_the_files_that_it_needs(fs, root, ranges):
    homes = {key: "sub/a 1.safetensors" if key.startswith("h.0") else "b.safetensors" for key in TENSORS}
    for home in set(homes.values()):
        fs.pipe(
            f"{root}/{home}", safetensors.numpy.save({k: v for k, v in TENSORS.items() if homes[k] == home})
        )
    fs.pipe(
        index := f"{root}/m.safetensors.index.json",
        json.dumps({"metadata": {}, "weight_map": homes}).encode(),
    )
    assert_same(load(index), TENSORS)
    ranges.clear()
    assert_same(load(index, "scale"), {"scale": TENSORS["scale"]})
    assert {name for name, *_ in ranges} == {index, f"{root}/b.safetensors"}


def test_a_file_that_is_replaced_meanwhile_is_read_afresh(fs, root, monkeypatch):
    old, new = (
        safetensors.numpy.save({"a": np.full(9, value), "b": np.full(MIB, value)}) for value in (1, 2)
    )
    fs.pipe(name := f"{root}/m.safetensors", old)
    read = MemoryStore.read

    def replacing(store, name, start, end, version=None):
        if start and not replaced:
            replaced.append(fs.pipe(name, new))
        return read(store, name, start, end, version)

    replaced = []
    monkeypatch.setattr(MemoryStore, "read", replacing)
    assert [set(array) for array in load(name).values()] == [{2}, {2}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "ends before its header"),
        (b"\xff" * 100, "larger than the limit"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (file_of({"a": entry(0, 2, "F4", [3])}, b"12"), "does not fit"),
        (file_of({})[:-1], "ends before its header"),
        (file_of(b"{x"), "not JSON"),
        (file_of(b"[" * 10**5), "nested too deeply"),
        (file_of({"a": 1}), "should be of type dict"),
        (file_of({"a": entry()}, b"123"), "its header describes"),
        (file_of({"a": entry(), "b": entry()}, b"1234"), "do not follow"),
        (file_of({"a": entry(-4, 0)}), "out of range"),
        (file_of({"a": entry(shape=[2**40])}, b"1234"), "does not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file(fs, root, data, message):
    fs.pipe(name := f"{root}/m.safetensors", data)
    with pytest.raises(DamagedCheckpointError, match=message) as caught:
        load(name)
    assert caught.value.filename.endswith(name)


@pytest.mark.parametrize("home", ["../x", "a/../../x", "/etc/passwd", "s3://b/k", "a\\..\\x", "", "a\n", 1])
def test_an_index_cannot_lead_out_of_its_folder(fs, root, ranges, home):
    fs.pipe(index := f"{root}/index.json", json.dumps({"weight_map": {"a": home}}).encode())
    with pytest.raises(DamagedCheckpointError, match="The index cannot be read"):
        load(index)
    assert {name for name, *_ in ranges} == {index}


def test_missing_things(fs, root):
    fs.pipe(f"{root}/a", file_of({"tiny": entry(dtype="F3")}, b"1234"))
    with pytest.raises(OSError, match="'tiny' is of type 'F3'"):
        load(f"{root}/a")
    fs.pipe(f"{root}/index.json", json.dumps({"weight_map": {"w": "./a", "v": "gone"}}).encode())
    with pytest.raises(FileNotFoundError, match=r"index names this missing file.*gone"):
        load(f"{root}/index.json")
    with pytest.raises(DamagedCheckpointError, match="no tensor 'w'"):
        load(f"{root}/index.json", "w")
    with pytest.raises(ValueError, match="framework"):
        load(f"{root}/a", framework="tf")


def fill_folder(fs, root, names):
    """Each file's one tensor is named after the file, and each index names one shard."""
    for name in names.split():
        if name.endswith(".json"):
            fs.pipe(f"{root}/{name}", json.dumps({"weight_map": {name: f"shards/{name}"}}).encode())
        path = f"{root}/shards/{name}" if name.endswith(".json") else f"{root}/{name}"
        fs.pipe(path, file_of({name: entry()}, b"1234"))


@pytest.mark.parametrize("can_list", [True, False])
@pytest.mark.parametrize(
    ("names", "variant"),
    [
        ("model.safetensors model.fp16.safetensors model.safetensors.index.json", None),
        ("model.safetensors.index.json consolidated.safetensors", None),
        ("model.fp16.safetensors model.safetensors", "fp16"),
        ("model.safetensors.index.fp16.json model.safetensors.index.json", "fp16"),
        ("diffusion_pytorch_model.safetensors diffusion_pytorch_model.fp16.safetensors", None),
        ("diffusion_pytorch_model.safetensors.fp16.index.json", "fp16"),
        ("adapter_model.safetensors optimizer.safetensors", None),
    ],
)
def test_a_folder_by_its_usual_names(fs, root, requests, names, variant, can_list):
    def refuse(kind, name):
        if kind == "list_page" and not can_list:
            raise PermissionError(13, "Denied")

    fill_folder(fs, root, names)
    requests.before = refuse
    for slash in ("", "/"):
        assert list(load(root + slash, variant=variant)) == names.split()[:1]
    requests.before = None


@pytest.mark.parametrize(
    "names",
    ["any.safetensors ._any.safetensors", "model.fp16.safetensors", "a.safetensors.index.json b.safetensors"],
)
def test_a_folder_with_one_model_of_any_name(fs, root, names):
    fill_folder(fs, root, names)
    assert list(load(root)) == names.split()[:1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.safetensors b.safetensors", "several models"),
        ("model-00001-of-00002.safetensors", "no index"),
        ("unet/model.safetensors", r"its folders are \['unet'\]"),
    ],
)
def test_a_folder_without_one_model(fs, root, names, message):
    fill_folder(fs, root, names)
    with pytest.raises(FileNotFoundError, match=message):
        load(root)


def test_shards_of_two_models_are_never_mixed(root, requests, clock):
    def save(value):
        model = {name: np.full(9, value) for name in "ab"}
        save_safetensors(model, f"memory:/{root}", config={}, max_shard_size=1)

    def replace_the_second(kind, name):
        """As a writer would, which finishes only when the reader has noticed."""
        if kind == "read" and "00002-of" in name and not begun:
            begun.append(fs.rm(f"{root}/model.safetensors.index.json"))
            fs.pipe(name, safetensors.numpy.save({"b": np.full(9, 2)}))
        elif kind == "list_page" and len(begun) == 1:
            begun.append(None)
            save(2)

    fs, begun = warmfs.filesystem("memory"), []
    save(1)
    requests.before = replace_the_second
    assert [array[0] for array in load(root).values()] == [2, 2]


@pytest.mark.parametrize(
    ("code", "shape", "packed"),
    [("F4", [2, 6], (2, 3)), ("F6_E2M3", [2, 4], (2, 3)), ("F6_E3M2", [4, 2], (6,))],
)
def test_types_smaller_than_a_byte_come_packed(fs, root, code, shape, packed):
    fs.pipe(name := f"{root}/m.safetensors", file_of({"a": entry(0, 6, code, shape)}, bytes(range(6))))
    assert_same(load(name, dtype="float16"), {"a": np.arange(6, dtype=np.uint8).reshape(packed)})


@pytest.mark.parametrize("dtype", ["bf16", " BFloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_a_cast_changes_only_floats(fs, root, dtype):
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save(TENSORS))
    cast = {key: each.astype(ml_dtypes.bfloat16) for key, each in TENSORS.items() if key.startswith("h.")}
    assert_same(load(name, dtype=dtype), TENSORS | cast)
    with pytest.raises(ValueError, match="dtype"):
        load(name, dtype="int8")


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_the_ranks_shares_make_up_the_whole(fs, root, world_size):
    whole = {
        name: np.arange(350, dtype=np.float32).reshape(10, 7, 5)
        for name in ("a.q", "b.q", "b.o", "c", "norm")
    }
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save(whole))
    split = {"*.q": 0, "b.*": 1, "b.q": -1, "c": 2}
    shares = [load(name, split=split, rank=rank, world_size=world_size) for rank in range(world_size)]
    for key, axis in {"a.q": 0, "b.q": 2, "b.o": 1, "c": 2}.items():
        assert_same(np.concatenate([share[key] for share in shares], axis), whole[key])
    assert_same(shares[-1]["norm"], whole["norm"])
    assert [len(share["a.q"]) for share in shares] == {1: [10], 3: [4, 4, 2], 8: [2] * 5 + [0] * 3}[
        world_size
    ]


@pytest.mark.parametrize(
    "index", [np.s_[1:], np.s_[:, 2:-1], np.s_[..., 3:99], np.s_[1:2, ..., :1], np.s_[5:2], ()]
)
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_slices_are_as_in_numpy(fs, root, small_pieces, index, dtype):
    whole = np.arange(1680, dtype=np.float32).reshape(6, 7, 40)
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save({"w": whole}))
    found = load(
        name, slices=lambda key, shape: index if (key, shape) == ("w", whole.shape) else 0, dtype=dtype
    )
    assert_same(found["w"], np.ascontiguousarray(whole[index], dtype))


@pytest.mark.parametrize(
    ("shape", "axis", "requests", "size"),
    [
        ((4 * KIB, KIB), 0, 1, MIB),  # Rows cost their own bytes.
        ((8, 512 * KIB), 1, 8, MIB),  # So do columns that are far apart.
        ((4 * KIB, KIB), 1, 1, 4 * MIB - 768),  # Narrow ones are read through.
    ],
)
def test_what_a_share_costs(fs, root, ranges, shape, axis, requests, size):
    whole = np.frombuffer(random_bytes(4 * MIB), np.uint8).reshape(shape)
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save({"w": whole}))
    assert np.array_equal(
        load(name, split={"w": axis}, rank=1, world_size=4)["w"], np.split(whole, 4, axis)[1]
    )
    assert (len(ranges[1:]), sum(end - start for _, start, end in ranges[1:])) == (requests, size)


@pytest.mark.parametrize(("axis", "exact", "requests"), [(0, False, 6), (1, True, 6 * 8)])
def test_shares_of_small_tensors_cost_only_their_bytes(fs, root, ranges, axis, exact, requests):
    whole = {f"w{n}": np.frombuffer(random_bytes(64 * KIB), np.uint8).reshape(8, -1) for n in range(6)}
    fs.pipe(name := f"{root}/m.safetensors", safetensors.numpy.save(whole))
    found = load(name, split={"*": axis}, rank=1, world_size=4, exact=exact)
    assert all(np.array_equal(found[key], np.split(whole[key], 4, axis)[1]) for key in whole)
    assert (len(ranges[1:]), sum(end - start for _, start, end in ranges[1:])) == (requests, 6 * 16 * KIB)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"split": {"*": 0}}, ValueError, "go together"),
        ({"split": {}, "rank": 2, "world_size": 2}, ValueError, "not 2 of 2"),
        ({"split": {"weight": 0}, "rank": 0, "world_size": 2}, KeyError, "No tensor matches 'weight'"),
        ({"split": {"h.*": 1}, "rank": 0, "world_size": 2}, ValueError, "no dimension 1"),
        ({"slices": {"h.0.bias": np.s_[::2]}}, ValueError, "without a step"),
        ({"slices": np.s_[:2]}, TypeError, "slices takes a dict"),
        ({"variant": "fp16"}, ValueError, "name its folder"),
        ({"device": "cuda", "framework": "numpy"}, ValueError, "no device"),
    ],
)
def test_bad_arguments(fs, root, arguments, kind, message):
    fs.pipe(
        name := f"{root}/m.safetensors",
        safetensors.numpy.save(dict(TENSORS, **{"h.0.weight": np.ones((2, 2))})),
    )
    with pytest.raises(kind, match=message):
        load(name, **arguments)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux honours RLIMIT_AS")
def test_limits_hold_under_a_cap_on_memory(tmp_path):
    script = """
    import json, resource, sys
    from warmfs.checkpoint import load_safetensors

    def attempt(name, *parts, size=0):
        with open(path := f"{sys.argv[1]}/{name}", "wb") as file:
            length = sum(len(text) * count for text, count in parts)
            file.write(b"" if name.endswith("json") else length.to_bytes(8, "little"))
            for text, count in parts:
                file.write(text.encode() * count)
            file.truncate(file.tell() + size)
        try:
            print(len(load_safetensors(path, "w" if name.endswith("json") else None, max_concurrency=1)))
        except OSError as error:
            print(error.strerror)

    record = '"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}'
    attempt("a", ("{" + record % (1, 1) + "}", 1), size=1)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20,) * 2)
    attempt("b", (" ", 99_000_000))
    attempt("b", ('{"w":', 1), ("[", 500_000))
    attempt("b", ("{", 1), ('"":{},', 5_000_000))
    attempt("b", ('{"w":{"shape":[', 1), ("1,", 15_000_000))
    attempt("b", ('{"w":{"dtype":"U8","data_offsets":[0,0],"shape":[', 1), ("999,", 1_900_000), ("0]}}", 1))
    attempt("b", ("{" + record % (2**36, 2**36) + "}", 1))
    attempt("b", ("{" + record % (2**36, 2**36) + "}", 1), size=2**36)
    attempt("b.json", ('{"weight_map":[', 1), ("[],", 20_000_000))
    attempt("b.json", ('{"weight_map":"\\U0001f600', 1), (" ", 60_000_000))
    homes = {f"model.layers.{n}.mlp.experts.gate_proj.weight_scale_inv": "b" for n in range(300_000)}
    attempt("b.json", (json.dumps({"weight_map": homes | {"w": "a"}}), 1))
    """
    result = run_python(script, tmp_path)
    (tmp_path / "b").unlink()
    expected = [
        "1",
        "32 MiB",
        "too deeply",
        "the limit",
        "the limit",
        "64 dimensions",
        "its header describes",
    ]
    expected += ["no memory for the 64", "the limit", "16 MiB", "1"]
    lines = result.stdout.splitlines()
    assert len(lines) == len(expected), result.stderr
    assert [line for line, part in zip(lines, expected, strict=True) if part not in line] == []
