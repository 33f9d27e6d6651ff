"""The disk cache behind `ricci.compile`."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.compiling import isolate_cache, ptx_of, write
from support.standin import run_script

import ricci
from ricci._base import cache, cache_lock
from ricci.runtime.compiler import nvrtc

pytestmark = pytest.mark.usefixtures("any_device")

STORE = "__global__ void store(int* x) { *x = VALUE; }\n"
SOURCE = "#define VALUE 1\n" + STORE + "template <int N> __global__ void t() {}\n"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    return isolate_cache(tmp_path, monkeypatch)


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one whenever NVRTC runs."""
    calls, real = [], nvrtc.Nvrtc.compile
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def entries():
    return sorted(path for path in cache.directory().iterdir() if path.is_file())


def stores(value, source, **keywords):
    return f", {value};" in ptx_of(ricci.compile(source, **keywords))


def test_the_second_compilation_is_read_from_disk(compilations):
    first, second = ricci.compile(SOURCE), ricci.compile(SOURCE)
    assert ptx_of(first) == ptx_of(second)
    assert first["t<1>"].name == second["t<1>"].name != second["t<2>"].name
    assert len(compilations) == 3


def test_every_input_is_in_the_key(compilations, tmp_path, monkeypatch):
    ricci.compile(SOURCE, arch="75")
    ricci.compile(SOURCE)
    before = len(compilations)
    ricci.compile(SOURCE + "\n")
    ricci.compile(write(tmp_path / "a.cu", SOURCE))
    ricci.compile(write(tmp_path / "b.cu", SOURCE))
    ricci.compile(SOURCE, options=["--use_fast_math"])
    ricci.compile(SOURCE, include=[tmp_path])
    monkeypatch.setattr(nvrtc.load(), "identity", "another release")
    ricci.compile(SOURCE)
    assert len(compilations) == before + 6
    assert before == (1 if ricci.device().target == "sm_75" else 2)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('#include "lib/outer.h"', []),
        ("#include <outer.h>", ["-Ilib"]),
        ("#include <outer.h>", ["--include-path", "lib"]),
        ("", ["--pre-include=lib/outer.h"]),
        ("", ["-include", "outer.h", "-Ilib"]),
        ('/* a\n */ # /* b */ inc\\\nlude"lib/outer.h"', []),
    ],
)
def test_an_edit_to_a_nested_header_is_seen(compilations, tmp_path, monkeypatch, line, options):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "lib/outer.h", '#pragma once\n#include "deep/inner.h"\n')
    for value in 111, 222, 111:
        write(tmp_path / "lib/deep/inner.h", f'#pragma once\n#include "../outer.h"\n#define VALUE {value}\n')
        assert stores(value, f"{line}\n{STORE}", options=options)
    assert len(compilations) == 2


def test_a_header_that_newly_shadows_another_is_seen(tmp_path):
    source = write(tmp_path / "src/k.cu", '#include "v.h"\n' + STORE)
    (tmp_path / "first").mkdir()
    for value, folder in (111, "second"), (222, "first"), (333, "src"):
        write(tmp_path / folder / "v.h", f"#define VALUE {value}\n")
        assert stores(value, source, include=[tmp_path / "first", tmp_path / "second"])


def test_a_header_that_only_cudas_headers_include_is_seen(tmp_path):
    source = "#include <cuda/std/cstdint>\n" + SOURCE
    ricci.compile(source, include=[tmp_path])
    write(tmp_path / "cuda/std/detail/__config", "#error mine\n")
    with pytest.raises(ricci.CompileError, match="mine"):
        ricci.compile(source, include=[tmp_path])


def test_a_header_that_is_only_probed_is_seen(tmp_path):
    source = "#if __has_include(<flag.h>)\n#define VALUE 222\n#else\n#define VALUE 111\n#endif\n" + STORE
    assert stores(111, source, include=[tmp_path])
    write(tmp_path / "flag.h", "")
    assert stores(222, source, include=[tmp_path])


def test_a_computed_include_is_never_cached(cache_directory, tmp_path):
    for value in 111, 222:
        write(tmp_path / "v.h", f"#define VALUE {value}\n")
        assert stores(value, "#include HEADER\n" + STORE, options=["-DHEADER=<v.h>"], include=[tmp_path])
    assert not cache_directory.exists()


def test_a_header_saved_during_compilation_is_not_cached(tmp_path, monkeypatch):
    header, real = write(tmp_path / "v.h", "#define VALUE 111\n"), nvrtc.Nvrtc.compile
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc.Nvrtc, "compile", lambda *given: header.write_text("#define VALUE 222\n") and real(*given))
        assert stores(222, "#include <v.h>\n" + STORE, include=[tmp_path])
    header.write_text("#define VALUE 111\n")
    assert stores(111, "#include <v.h>\n" + STORE, include=[tmp_path])


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"ret", b"rot")]
)
def test_a_damaged_entry_is_replaced(compilations, damage):
    expected = ptx_of(ricci.compile(SOURCE))
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert ptx_of(ricci.compile(SOURCE)) == ptx_of(ricci.compile(SOURCE)) == expected
    assert len(compilations) == 2


def test_an_unusable_directory_only_loses_caching(cache_directory):
    cache_directory.write_text("a file in the way")
    assert "store" in ricci.compile(SOURCE)


def test_a_failed_write_leaves_nothing(monkeypatch):
    def fail(*paths):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert "store" in ricci.compile(SOURCE)
    assert entries() == []


def test_the_directory_follows_the_environment(monkeypatch, cache_directory):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache.directory().parent == cache_directory
    monkeypatch.delenv("RICCI_CACHE_DIR")
    assert cache.directory().parent == Path("/xdg/ricci")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory().parent == Path("/home/someone/.cache/ricci")


def test_a_user_without_a_home_only_loses_caching(monkeypatch, tmp_path):
    for name in "RICCI_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert "store" in ricci.compile(SOURCE)


def test_the_least_recently_used_entries_go(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    keys = [cache.key_of(index) for index in range(3)]
    notes = write(cache.directory() / "notes.txt", "not an entry")
    for age, key in enumerate(keys[:2]):
        cache.write(key, bytes(10_000))
        os.utime(cache.directory() / key, (age, age))
    cache.read(keys[0])
    cache.write(keys[2], bytes(10_000))
    assert [cache.read(key) is not None for key in keys] == [True, False, True]
    assert notes.exists()


def test_writes_seldom_list_the_folder_and_still_keep_the_limit(monkeypatch):
    listings, real = [], os.listdir
    monkeypatch.setattr(cache, "MAX_BYTES", 200 * 4096)
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(real(folder)) or listings[-1])
    for index in range(600):
        cache.write(cache.key_of(index), bytes(4000))
    assert sum(map(len, listings)) < 10 * 600
    assert 180 <= len(entries()) <= 200


def test_a_stuck_process_only_delays_the_others(monkeypatch):
    ricci.compile(SOURCE)
    (entry,) = entries()
    entry.unlink()
    monkeypatch.setattr(cache_lock, "TIMEOUT_SECONDS", 0.1)
    with cache_lock.held(entry.name), ThreadPoolExecutor(1) as other:
        assert "store" in other.submit(ricci.compile, SOURCE).result()


def test_ranks_that_start_together_compile_once():
    script = f"""
import time, ricci
from ricci.runtime.compiler.nvrtc import Nvrtc
real = Nvrtc.compile
Nvrtc.compile = lambda *arguments: print("compiled") or time.sleep(1) or real(*arguments)
print("store" in ricci.compile({SOURCE!r}))
"""
    run_script("")  # builds the stand-in driver before the threads need it
    with ThreadPoolExecutor(4) as pool:
        outputs = "".join(pool.map(run_script, [script] * 4)).split()
    assert sorted(outputs) == ["True"] * 4 + ["compiled"]
    assert len(entries()) == 1
