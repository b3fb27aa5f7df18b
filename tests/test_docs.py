"""The manual's scripts run, and the messages and links that it gives exist."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# Blocks marked `python` are whole scripts, and those marked `py` are fragments.
SCRIPTS = {
    f"{page.stem}-{index}": script
    for page in PAGES
    for index, script in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def run_script(script):
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        exec(script, {"__name__": "__main__"})  # the ranks have their group already


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_runs_on_two_ranks(name):
    if "diffusers" in SCRIPTS[name]:
        pytest.importorskip("diffusers")
    run_ranks(2, run_script, SCRIPTS[name])


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in ROOT.glob("cp_kernels/**/*.py"))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    assert [message for message in quoted if message not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
