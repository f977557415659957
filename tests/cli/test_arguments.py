"""Input as people type it."""

import re
from pathlib import Path

import click
import pytest

from warmfs.cli import files, main


@pytest.mark.parametrize(
    "arguments",
    [
        ["doctor", "-o", "cache_bytes=2MiB"],
        ["-o", "cache_bytes=2MiB", "doctor"],
        ["-o", "cache_bytes=1", "doctor", "--option=Cache-Bytes = '2 mib'", "-o", "cache_dir="],
        ["doctor", '-o"CACHE_BYTES=2MiB"'],
    ],
)
def test_options_however_they_are_typed_outrank_variables(cli, url, monkeypatch, arguments):
    monkeypatch.setenv("WARMFS_CACHE_BYTES", "1GiB")
    monkeypatch.setenv("WARMFS_METADATA_TTL", "inf")
    settings = cli(*arguments, url, "--json").json["settings"]
    assert settings["cache_bytes"] == {"value": 2 * 2**20, "from": "-o"}
    assert settings["metadata_ttl"] == {"value": None, "from": "WARMFS_METADATA_TTL"}
    assert settings["max_concurrency"] == {"value": 64, "from": None}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["move"], "No such command"),
        (["ls"], "Missing argument"),
        (["ls", "--jsno", "."], "--json"),
        (["cp", "a"], "a source and a target"),
        (["ls", ""], "empty"),
        (["ls", " s3://b"], "Malformed URL"),
        (["ls", "s3:/b"], "Malformed URL"),
        (["ls", "ftp://host/x"], "warm::ftp://"),
        (["ls", "s3://key:hushhushhushhushhushhush@b/k"], "holds no credentials"),
        (["ls", "s3://127.0.0.1:1/b"], "pass it as -o endpoint_url="),
        (["ls", "s3://b", "-o", "hushhushhush"], "NAME=VALUE"),
        (["ls", "s3://b", "-o", "secert=hush"], "Did you mean 'secret'"),
        (["ls", "s3://b", "--secret=hush"], "No such option"),
        (["ls", "s3://b", "--endpoint", "hush"], "write -o endpoint_url=VALUE"),
        (["--anonymous", "ls", "s3://b"], "write -o anon=VALUE"),
        (["ls", "s3://b", "--endpoint-url", ""], "is empty"),
        (["sync", "a"], "Missing argument"),
        (["sync", "a/*.txt", "b"], "--include PATTERN"),
        (["sync", "a", "b", "--exclude", ""], "pattern is empty"),
        (["rm", "-r", "a", "--include", "*.tmp"], "put --exclude '*' before it"),
        (["mv", "-", "a"], "use cp"),
        (["mb", "s3://b/key"], "no bucket's URL"),
        (["sign", "s3://b/k", "--expires-in", "8d"], "7 days"),
        (["sign", "s3://b/k", "--expires-in", "soon"], "--expires-in"),
        (["prefetch", "s3://b", "--cache-dir=hush"], "write -o cache_dir=VALUE"),
        (["ls", "s3://b", "-o", "AWS_ACCESS_KEY_ID=hush"], "Did you mean 'key'"),
        (["ls", "s3://b", "-o", "anonymous=true"], "Did you mean 'anon'"),
        (["ls", "s3://b", "-o", 'client_kwargs={"hush'], "not JSON"),
        (["ls", "s3://b", "-o", "key=hush", "-o", "key.x=1"], "both a value and keys"),
        (["ls", ".", "-o", "cache_bytes=lots"], "Bad value for cache_bytes"),
        (["ls", ".", "-o", "anon=true"], "Unknown option 'anon'"),
        (["cp", "s3://b/k", "gs://b/k", "-o", "token=hush"], "source.token or target.token"),
        (["cp", "s3://b/k", ".", "-o", "target.anon=true"], "Unknown option 'anon'"),
        (["doctor", ".", "https://me:hush@127.0.0.1:1/?hush"], "extra argument"),
        (["doctor", ".", "-o", "secret=", "hush"], "extra argument"),
        (["doctor", "s3://", "--write"], "needs a bucket"),
        (["checkpoint", "show", ".", "--step", "last"], "--step"),
        (["checkpoint", "verify", ".", "--step", "1", "--all"], "contradict"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause_and_no_secret(cli, arguments, cause):
    line = cli.fails(2, *arguments)
    assert cause in line
    assert "hush" not in line


def test_advice_is_not_taken_for_a_secret(cli, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert cli.fails(1, "cat", "s3://bucket/a").endswith("pass -o profile=, or key= and secret=")


def test_a_bug_is_one_line_too(cli, monkeypatch):
    monkeypatch.setattr(files, "ls", lambda **arguments: {}["two\nlines"])
    assert "Unexpected KeyError" in cli.fails(1, "ls", ".")


def test_the_manual_has_every_command_and_flag():
    def names(command, path):
        flags = (each.opts[-1] for each in command.params if isinstance(each, click.Option))
        children = getattr(command, "commands", {})
        yield from [*flags, *[path] * (not children)]
        for name, child in children.items():
            yield from names(child, f"{path} {name}".strip())

    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    assert [name for name in names(main.root, "") if not re.search(f"`{name}[ `]", page)] == []
