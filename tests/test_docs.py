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
# A page's blocks from this call on need a download.
DOWNLOAD = 'models.load("HuggingFaceTB'
RUNS = [
    pytest.param(
        page, downloads, id=str(page.relative_to(ROOT)), marks=[pytest.mark.download] * downloads
    )
    for page in PAGES
    for downloads in sorted({False, DOWNLOAD in page.read_text()})
]


@pytest.mark.parametrize(("page", "downloads"), RUNS)
def test_code_blocks_run(page, downloads, tmp_path, monkeypatch):
    for package in PACKAGES.get(page.name, []):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses look their module up
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if DOWNLOAD in block[2] and not downloads:
            break
        lines_above = "\n" * text.count("\n", 0, block.start(2))
        exec(compile(lines_above + textwrap.dedent(block[2]), page, "exec"), vars(module))
