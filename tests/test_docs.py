"""Runs the Python blocks of the README and of each guide, in order."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

pytestmark = pytest.mark.bulk

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if BLOCK.search(page.read_text())
]
# What a page needs beyond the `test` extra. `make test-all` installs these.
PACKAGES = {"ecosystem.md": ["equinox", "flax", "orbax.checkpoint"]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_code_blocks_run(page, tmp_path, monkeypatch):
    for package in PACKAGES.get(page.name, []):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses look their module up
    text = page.read_text()
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(lines_above + textwrap.dedent(block[2]), page, "exec"), vars(module))
