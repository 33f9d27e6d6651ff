"""Helpers for tests that need a compiler."""

import pytest

import ricci
from ricci.runtime.compiler import nvcc, nvjitlink, nvrtc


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
    return module.ptx


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def require_nvcc():
    try:
        return nvcc.load()
    except ricci.CompileError:
        pytest.skip("needs nvcc, which the nvcc extra installs")


def require_nvjitlink():
    return nvjitlink.find() or pytest.skip("needs nvJitLink, which the nvjitlink extra installs")
