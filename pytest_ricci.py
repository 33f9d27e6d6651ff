"""`pytest --ricci`.

pytest loads this in every project. It is outside the package so that, without the flag, Ricci is not imported:
a conftest.py may still have to set the variables that Ricci reads at import.
"""

from __future__ import annotations

from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ricci")
    group.addoption(
        "--ricci",
        action="store_true",
        help='launch Triton kernels through Ricci; with no GPU, run them and "cuda" tensors on the CPU',
    )
    group.addoption(
        "--ricci-no-sanitize", action="store_true", help="on the CPU, do not look for races and other hazards"
    )
    group.addoption(
        "--ricci-all-configs",
        action="store_true",
        help="on the CPU, run every configuration of triton.autotune, and not only the first valid one",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may already ask whether there is a GPU."""
    options = early_config.known_args_namespace
    if not options.ricci:
        if options.ricci_no_sanitize or options.ricci_all_configs:
            raise pytest.UsageError("--ricci-no-sanitize and --ricci-all-configs need --ricci. Add it.")
        return
    from ricci._base import settings
    from ricci.tools import triton_session

    patches = triton_session.start(sanitize=not options.ricci_no_sanitize)
    early_config.add_cleanup(patches.close)
    if options.ricci_all_configs:
        triton_session.set_variable(patches, settings.TRITON_CONFIGS, "all")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if config.getoption("ricci"):
        from ricci.tools import triton_session

        for line in triton_session.summary():
            terminalreporter.write_line(line)
