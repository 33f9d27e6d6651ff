"""Editors, the REPL and type checkers see each public name, and no others."""

import importlib
import re
import subprocess
import sys

import pytest
from support.standin import ROOT, run_script

import ricci

MODULES = ["ricci", "ricci.templates", "ricci.lang", "ricci.runtime.cuda"]


def public(module):
    return {*importlib.import_module(module).__all__, *(("lang", "templates") if module == "ricci" else ())}


def test_the_repl_completes_exactly_the_public_names():
    script = f"""
import importlib
for module in {MODULES}:
    print(*(name for name in dir(importlib.import_module(module)) if not name.startswith("__")))
"""
    assert [set(line.split()) for line in run_script(script).splitlines()] == [public(each) for each in MODULES]


def test_an_editor_completes(tmp_path):
    pytest.importorskip("jedi", reason="the lint extra installs it")
    expected = {
        **{module: public(module) for module in MODULES[:3]},
        "ricci.compile('')": {"kernel", "kernels", "symbol", "close"},
        "ricci.load('').kernel('k').attributes": {"registers", "shared_bytes", "local_bytes", "max_threads"},
        "ricci.templates.sum()": {"bind", "kernel", "over", "ptx"},
    }
    # In a process of its own, since Jedi's answers depend on the modules that are loaded.
    script = f"""
import jedi
jedi.settings.cache_directory = {str(tmp_path)!r}
for typed in {list(expected)}:
    options = dict(project=jedi.Project({str(ROOT)!r}), environment=jedi.InterpreterEnvironment())
    print(*(each.name for each in jedi.Script(f"import ricci\\n{{typed}}.", **options).complete()))
"""
    for (typed, names), line in zip(expected.items(), run_script(script).splitlines(), strict=True):
        assert names - set(line.split()) == set(), typed


def test_mypy_takes_each_public_name_and_refuses_a_misspelt_one(tmp_path):
    pytest.importorskip("mypy", reason="the lint extra installs it")
    right = [f"{module}.{name}" for module in MODULES[:3] for name in public(module)]
    wrong = ["ricci.compil", "ricci.templates.adamm", "ricci.lang.lod", "ricci.load('')['k'].attributes.register"]
    (tmp_path / "user.py").write_text("\n".join(["import ricci", *wrong, *right]))
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    refused = re.findall(r"user.py:(\d+): error: .*\[(.*)\]", output)
    assert refused == [(line, "attr-defined") for line in "2345"], output


def test_a_misspelt_name_raises():
    with pytest.raises(AttributeError, match="no attribute 'compil'"):
        ricci.compil  # noqa: B018
