import re
from pathlib import Path

from warmfs import paths
from warmfs.options import OPTION_PARSERS
from warmfs.stats import Stats
from warmfs.stores.s3.options import S3_OPTION_PARSERS

DOCS = Path(__file__).parent.parent / "docs"


def test_the_building_blocks_work_as_shown():
    page = (DOCS / "building-blocks.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
    rows = re.findall(r"^\| `(.+)` \| `(.+)` \|$", page, re.MULTILINE)
    assert {call.partition("(")[0] for call, _ in rows} == set(paths.__all__)
    for call, result in rows:
        assert eval(call, vars(paths)) == eval(result)


def test_every_option_and_statistic_is_described():
    page = (DOCS / "options.md").read_text()
    assert [
        name for name in [*OPTION_PARSERS, *S3_OPTION_PARSERS, *Stats().to_dict()] if f"`{name}`" not in page
    ] == []
