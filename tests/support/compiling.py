"""Helpers for tests that need NVRTC."""

import pytest

import ricci
from ricci.runtime.compiler import nvrtc


def require_nvrtc():
    try:
        return nvrtc.load()
    except ricci.CompileError:
        pytest.skip("needs NVRTC, which the nvrtc extra installs")


def isolate_cache(tmp_path, monkeypatch):
    require_nvrtc()
    monkeypatch.setenv("RICCI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def ptx_of(module):
    return module._code.image.data.decode()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
