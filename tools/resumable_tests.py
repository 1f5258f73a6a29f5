"""A pytest plugin that stores each test's outcome as it ends, and leaves out the tests that have one."""

import faulthandler
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest


def outcomes(file: Path) -> dict[str, str]:
    found = {}
    for line in file.read_text().splitlines() if file.exists() else ():
        with suppress(json.JSONDecodeError):  # a kill can cut a line short
            entry = json.loads(line)
            found[entry["test"]] = entry["outcome"]
    return found


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="a file with one line of JSON for each test")
    parser.addoption("--longest", type=float, help="seconds after which a test's worker is ended")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # an xdist worker's reports reach the main process
        config.pluginmanager.register(_Store(config.getoption("outcomes")))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    known = getattr(config, "workerinput", {}).get("known") or ()
    items[:] = [item for item in items if item.nodeid not in known]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    faulthandler.dump_traceback_later(item.config.getoption("longest"), exit=True, file=sys.__stderr__)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


class _Store:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._known = list(outcomes(file))

    def pytest_configure_node(self, node: Any) -> None:
        """A worker that replaces a dead one must collect the same tests as the others did."""
        node.workerinput["known"] = self._known

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            entry = {"test": report.nodeid, "outcome": report.outcome, "detail": report.longreprtext}
            with self._file.open("a") as stream:
                stream.write(f"\n{json.dumps(entry)}")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._known and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
