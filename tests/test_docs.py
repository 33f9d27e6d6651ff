"""Runs the examples, and each page's Python snippets in order."""

import re
import runpy

import pytest
from support.standin import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_print_what_their_comments_say(device, page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "ricci.compile" in code:
        pytest.importorskip("cuda.pathfinder", reason="needs NVRTC, which the test extra installs")
    if "import torch" in code:
        pytest.importorskip("torch")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)


def test_the_first_example(device, capsys):
    runpy.run_path(str(ROOT / "examples/saxpy.py"))
    assert "[1. 3. 5. 7. 9.]" in capsys.readouterr().out
