"""Runs the examples, and each page's Python snippets in order."""

import re
import runpy

import pytest
from support.standin import ROOT

import ricci.lang
from ricci.lang.checker import calls

ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_print_what_their_comments_say(device, page, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(ROOT)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    # A page's programs in the Ricci language make up the file that its snippets load.
    (tmp_path / "tour.ri").write_text("\n".join(re.findall(r"```rust\n(.*?)```", page.read_text(), re.DOTALL)))
    code = code.replace('"tour.ri"', repr(str(tmp_path / "tour.ri")))
    if "ricci.compile" in code:
        pytest.importorskip("cuda.pathfinder", reason="needs NVRTC, which the test extra installs")
    if "import torch" in code:
        pytest.importorskip("torch")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)


EXAMPLES = {"saxpy.py": "[1. 3. 5. 7. 9.]", "hopper_gemm.py": "matches NumPy"}
TESTED_ELSEWHERE = {"train.py", "test_without_gpu.py", "mlp.py", "gpt.py"}


@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.py")} - TESTED_ELSEWHERE))
def test_each_example(device, capsys, name):
    if "hopper" in name and device.target != "sm_90":
        pytest.skip("written for Hopper")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert EXAMPLES[name] in capsys.readouterr().out


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.is_file(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_error_that_the_language_page_shows(tmp_path, monkeypatch):
    shown = re.search(r"```text\n(error: .*?)\n```", (ROOT / "docs/guide/language.md").read_text(), re.DOTALL)[1]
    lines = dict(sorted(re.findall(r"^(\d) \| (.*)", shown, re.MULTILINE)))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wrong.ri").write_text("\n".join([*lines.values(), "}"]))
    with pytest.raises(ricci.CompileError) as caught:
        ricci.lang.load("wrong.ri")
    assert str(caught.value) == shown


def test_the_language_page_lists_every_function():
    page = (ROOT / "docs/guide/language.md").read_text()
    assert [name for name in (*calls.NAMES, *ricci.lang.loads("")) if not re.search(rf"`{name}\b", page)] == []
