"""The manual agrees with the code. integration/clients runs the examples on its pages."""

import ast
import doctest
import importlib.util
import inspect
import re
from pathlib import Path

import pytest

import warmfs
import warmfs.data
from integration.peers.differences import DIFFERENCES
from warmfs import api, cache, checkpoint, gfile, metrics, paths
from warmfs.checkpoint import CheckpointManager
from warmfs.options import OPTION_PARSERS
from warmfs.runtime.stats import Statistics

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def public_objects():
    for module in (warmfs, cache, checkpoint, gfile, metrics, paths):
        for name in module.__all__:
            yield module.__name__, name, getattr(module, name)


def test_every_public_name_is_in_the_api_reference():
    shown = {
        name for path in ROOT.glob("docs/api/*.md") for name in re.findall(r"::: (\S+)", path.read_text())
    }
    for module, name, value in public_objects():
        assert value.__doc__, name
        assert inspect.ismodule(value) or {module, f"{module}.{name}"} & shown, name


def test_every_name_of_the_data_package_is_in_the_api_reference():
    """By name, since some of them import PyTorch."""
    assert sorted(re.findall(r"::: warmfs\.data\.(\w+)", page("api/data"))) == warmfs.data.__all__


def test_the_examples_in_docstrings_work():
    modules = {inspect.getmodule(value) for _, _, value in public_objects()}
    assert sum(doctest.testmod(module).failed for module in modules) == 0
    shown = [cache.BlockCache, *(getattr(paths, name) for name in paths.__all__)]
    assert [each for each in shown if ">>>" not in each.__doc__] == []


def test_the_checkpoint_manager_is_all_described():
    members = [member for name, member in vars(CheckpointManager).items() if not name.startswith("_")]
    assert [member for member in members if not member.__doc__] == []
    text = "".join(each.__doc__ for each in [CheckpointManager, *members])
    signatures = map(inspect.signature, [CheckpointManager, *filter(callable, members)])
    names = {name for each in signatures for name in each.parameters} - {"self"}
    assert [name for name in names if not re.search(rf"[`* ]{name}[`:]", text)] == []


def test_every_option_and_statistic_is_described():
    names = [*OPTION_PARSERS, *Statistics().to_dict()]
    for cls in set(api._BY_SCHEME.values()):
        names += [*cls.driver.option_parsers, *cls.driver.write_parsers]
    names = [re.sub(r"exclude_\w+_credential", "exclude_*_credential", name) for name in names]
    refused = page("guides/migrating").partition("## What is missing")[2]
    text = page("options") + refused + Statistics.__doc__
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`=]", text)] == []


def test_every_difference_from_a_peer_is_described():
    rows = [
        line for line in page("guides/migrating").partition("## Call by call")[2].splitlines() if "|" in line
    ]
    peers = ["All" if len(each.peers) == 3 else ", ".join(each.peers) for each in DIFFERENCES]
    pairs = zip(DIFFERENCES, peers, strict=True)
    assert rows[2:] == [f"| {each.call} | {who} | {each.there} | {each.here} |" for each, who in pairs]


def test_every_message_in_troubleshooting_is_in_the_source():
    texts = []
    for path in ROOT.glob("warmfs/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts += [str(n.value) for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    quoted = re.findall(r"^### `(.+)`$", page("troubleshooting"), re.MULTILINE)
    assert len(quoted) == page("troubleshooting").count("\n### ") > 0
    assert [message for message in quoted if not any(message in text for text in texts)] == []


@pytest.mark.parametrize("name", ["architecture", "adding-a-store"])
def test_every_module_that_a_page_names_exists(name):
    modules = re.findall(r"`(warmfs\.[\w.]+)`", page(name))
    assert modules
    assert [module for module in modules if not importlib.util.find_spec(module)] == []


def test_the_example_store_is_short():
    assert len((ROOT / "examples/sqlite_store.py").read_text().splitlines()) < 100


def test_the_links_outside_the_site_lead_somewhere():
    """`make docs` checks those inside it."""
    links = re.findall(r"\]\(([^):#]+)[)#]", "".join(path.read_text() for path in ROOT.glob("*.md")))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []
