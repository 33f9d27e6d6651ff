"""Runs the examples and each page's Python snippets, and checks that the reference is complete."""

import importlib
import pkgutil
import re
import runpy

import pytest
from support.examples import run_example
from support.standin import ROOT

import ricci.lang
from ricci import cli
from ricci.lang.checker import calls

ALL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def device(device, monkeypatch):
    """Also tells the 0.0.1 interface, which does not follow `with ricci.device(...)`."""
    if device.is_reference:
        monkeypatch.setenv("RICCI_DEVICE", "cpu")
    return device


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_snippets_print_what_their_comments_say(device, page, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    # A page's programs in the Ricci language make up the file that its snippets load.
    (tmp_path / "tour.ri").write_text("\n".join(re.findall(r"```rust\n(.*?)```", page.read_text(), re.DOTALL)))
    code = code.replace('"tour.ri"', repr(str(tmp_path / "tour.ri")))
    (tmp_path / "page.py").write_text(code)
    run_example(tmp_path / "page.py")


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page in ALL_PAGES if "```py\nimport" in page.read_text()], ids=name_of)
def test_snippets_that_need_a_gpu(torch, page, monkeypatch, tmp_path):
    """These are marked `py`, and start with an import. Other `py` blocks are fragments."""
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```(?:python\n|py\n(?=import))(.*?)```", page.read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run_example(tmp_path / "page.py")


OLD_PAGES = sorted(ROOT.glob("tests/data/stored/*/docs/*.py"))


@pytest.mark.parametrize("page", OLD_PAGES, ids=lambda page: f"{page.parents[1].name}-{page.stem}")
def test_the_snippets_of_earlier_manuals_still_run(device, page, monkeypatch):
    """Each file has one page's snippets, as users copied them. Never edit one to make it pass."""
    monkeypatch.chdir(page.parent)
    run_example(page)


EXAMPLES = {
    "saxpy.py": "[1. 3. 5. 7. 9.]",
    "hopper_gemm.py": "matches NumPy",
    "rmsnorm.py": "language version matches NumPy",
}
TESTED_ELSEWHERE = {"train.py", "train_jax.py", "test_without_gpu.py", "mlp.py", "gpt.py", "data_parallel.py"}


@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.py")} - TESTED_ELSEWHERE))
def test_each_example(device, capsys, name):
    if "hopper" in name and device.target != "sm_90":
        pytest.skip("written for Hopper")
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert EXAMPLES[name] in capsys.readouterr().out


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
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


def test_the_language_reference_lists_every_function():
    page = (ROOT / "docs/reference/language.md").read_text()
    assert [name for name in (*calls.NAMES, *ricci.lang.loads("")) if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("package", ["ricci", "ricci.lang", "ricci.templates", "ricci.runtime.cuda"])
def test_the_api_reference_covers_every_public_name(package):
    page = (ROOT / "docs/reference/api.rst").read_text()
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"^\.\. auto\w+:: ([\w.]+)", page, re.MULTILINE)]
    module = importlib.import_module(package)
    assert [name for name in module.__all__ if getattr(module, name) not in listed] == []
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_the_reference_lists_every_command_and_its_options(capsys):
    def help_of(*command):
        with pytest.raises(SystemExit):
            cli.main([*command, "--help"])
        return capsys.readouterr().out

    page = (ROOT / "docs/reference/commands.md").read_text()
    sections = dict(re.findall(r"^## `ricci (\w+)`\n(.*?)(?=^## )", page, re.MULTILINE | re.DOTALL))
    assert set(sections) == set(re.findall(r"^    (\w+) ", help_of(), re.MULTILINE))
    for command, section in sections.items():
        options = set(re.findall(r"^  (-[\w-]+)", help_of(command), re.MULTILINE)) - {"-h"}
        assert [option for option in options if option not in section] == []


def test_the_reference_lists_every_environment_variable():
    page, source = ((ROOT / name).read_text() for name in ("docs/reference/environment.md", "ricci/_base/settings.py"))
    assert set(re.findall(r"RICCI_[A-Z_]+", page)) == set(re.findall(r"RICCI_[A-Z_]+", source))
