"""The examples of the guide to datasets, in the order in which a reader would run them."""

import sys
from unittest import mock

import pytest

from integration.clients.test_pages import bucket, example, shard  # noqa: F401


def test_a_snapshot_is_kept_and_works_offline(example, bucket, shard):  # noqa: F811
    names = example("Take a snapshot")
    bucket.put("data/train-1.npz", b"later")
    assert example("Take a snapshot")["snapshot"] == names["snapshot"]
    names = example("Take a snapshot offline", **names)
    bucket.proxy.reset()
    assert (names["left_out"], names["first"], names["offline"].read(0)) == ([], shard, shard)
    assert bucket.proxy.requests == []


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="a spawned worker cannot import a function from exec")
def test_training_and_resuming(example, shard, capsys):  # noqa: F811
    from torch import multiprocessing

    with mock.patch.object(multiprocessing, "Process", multiprocessing.get_context("fork").Process):
        names = example("Train on loose files", **example("Take a snapshot"))
        assert names["numbers"].tolist() == [[0, 1, 2]]
        assert len(list(example("Use a map-style dataset", **names)["batches"])) == 1
        example("Resume in the middle of an epoch", **names)
    assert capsys.readouterr().out == "2 ('train-0.npz',)\n"


@pytest.mark.full
def test_tar_shards(example):  # noqa: F811
    labels = [b"0", b"1", b"2", b"3"]
    assert [sample["cls"] for sample in example("Use WebDataset")["samples"]] == labels
    names = example("Train on tar shards")
    for dataset in (names["stream"], names["indexed"]):
        assert sorted(sample["cls"] for sample in dataset) == labels
