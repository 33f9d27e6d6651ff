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
    early_config.pluginmanager.register(_Reporter())
    if options.ricci_all_configs:
        triton_session.set_variable(patches, settings.TRITON_CONFIGS, "all")


class _Reporter:
    """Its hooks run only with the flag."""

    def __init__(self) -> None:
        from ricci.errors import RicciError
        from ricci.tools import triton_session

        self.session, self.error = triton_session, RicciError
        self.workers: list[triton_session.Counts] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Ends the traceback of a kernel's fault at the launch, and not a dozen frames inside Ricci."""
        if call.excinfo and call.excinfo.errisinstance(self.error) and not item.config.getoption("fulltrace"):
            last = entry = call.excinfo.tb
            while entry.tb_next is not None:
                entry = entry.tb_next
                if not entry.tb_frame.f_globals.get("__name__", "").startswith(("ricci.", "triton.")):
                    last = entry
            last.tb_next = None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        getattr(session.config, "workeroutput", {})["ricci"] = self.session.count_launches()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Of pytest-xdist. A worker that has crashed has no output."""
        if counts := getattr(node, "workeroutput", {}).get("ricci"):
            self.workers.append(counts)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self.session.summary([self.session.count_launches(), *self.workers]):
            terminalreporter.write_line(line)
