"""warmfs and a peer, each in a directory of its own."""

import importlib
from typing import NamedTuple

import warmfs
from integration.peers.calls import MUTATING, Call
from integration.peers.directories import Directory
from integration.peers.states import empty_markers_in, files_in, markers_in, without

SERVERS = {"s3fs": "minio", "gcsfs": "gcs", "adlfs": "azurite"}
_CLASSES = {"s3fs": "S3FileSystem", "gcsfs": "GCSFileSystem", "adlfs": "AzureBlobFileSystem"}


class Outcome(NamedTuple):
    result: object
    state: dict


class Case(NamedTuple):
    peer: str
    call: Call
    before: dict
    here: Outcome
    there: Outcome


class Pair:
    def __init__(self, peer, bucket):
        self.peer, self.bucket = peer, bucket
        options = {"skip_instance_cache": True, **bucket.options()}
        self.warm = warmfs.filesystem(bucket.protocol, **options)
        self.other = getattr(importlib.import_module(peer), _CLASSES[peer])(**options)

    def start(self, state):
        self.here, self.there = Directory(self.bucket), Directory(self.bucket)
        self.here.become(state)
        self.there.become(state)

    @property
    def state(self):
        return self.here.state

    def compare(self, call):
        before = self.state
        self.other.dircache.clear()  # Not turned off, since a peer may count on it within a call.
        here, there = _outcome(self.warm, self.here, call), _outcome(self.other, self.there, call)
        # Otherwise one difference would show again in every later call. warmfs keeps the markers that ought
        # to change no result, and the peer, which would have written none, is not troubled with them.
        self.here.become(without(self.state, empty_markers_in(self.state)))
        self.there.become(files_in(self.state))
        return Case(self.peer, call, before, here, there)


def _outcome(fs, directory, call):
    """Its state leaves out the old markers of directories that still hold files."""
    old_markers = markers_in(directory.state)
    result = call.make(fs, directory.path)
    if call.method in MUTATING:
        directory.refresh()
    return Outcome(result, without(directory.state, old_markers - empty_markers_in(directory.state)))
