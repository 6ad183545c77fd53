"""The manual's Python runs, and its links, files and benchmark commands exist."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from benchmarks.__main__ import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    """Each is padded so that a traceback gives the page's own line numbers."""
    text = page.read_text("utf-8")
    blocks = re.finditer(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1]) for block in blocks]


def runnable(page):
    downloads = re.search(r'(from_pretrained\(\s*|name = )"[\w.-]+/', "".join(python_blocks(page)))
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow, pytest.mark.granite] if downloads else [])


@pytest.mark.parametrize("page", [runnable(page) for page in PAGES if python_blocks(page)])
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        if "transformers" in block or "dnnl_torch.hf" in block:
            pytest.importorskip("transformers")
        for package in re.findall(r"^from (peft|torchtitan)\b", block, re.MULTILINE):
            pytest.importorskip(package)
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page):
    text = page.read_text("utf-8")
    links = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)[)#]", text)]
    files = [ROOT / name for name in re.findall(r"(?<![\w/])(?:examples|tools|tests)/[\w/-]+\.(?:py|sh)\b", text)]
    assert [path for path in links + files if not path.exists()] == []
    for arguments in re.findall(r"python -m benchmarks ([^`\n#]*)", text):
        assert parse(shlex.split(arguments.replace("--device cuda", ""))).suites
