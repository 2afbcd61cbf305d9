"""Runs the Python examples of the README and the docs."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def examples(page: str) -> list[str]:
    """Each block, after enough empty lines for a traceback to show its place in the page."""
    return ["\n" * page.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in BLOCK.finditer(page)]


def test_only_python_blocks_are_examples_and_keep_their_lines():
    page = "```sh\nmake\n```\n```python\na = 1\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert examples(page) == ["\n" * 4 + "a = 1\n", "\n" * 8 + "b = 2\n"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses and pickle look a class's module up
    for example in examples(page.read_text(encoding="utf-8")):
        exec(compile(example, str(page), "exec"), vars(module))
