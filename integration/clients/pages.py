"""The code in the documents."""

import re
from pathlib import Path

_ROOT = Path(__file__).parent.parent.parent


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def readme_blocks():
    return python_blocks((_ROOT / "README.md").read_text())


def recipes():
    """The blocks under each heading."""
    before, *sections = re.split(r"^## ", (_ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
    assert python_blocks(before) == []
    return {section.partition("\n")[0]: python_blocks(section) for section in sections}
