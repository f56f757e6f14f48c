"""Errors that nobody has looked at are logged: when their future or RRef goes, or at shutdown."""

from __future__ import annotations

import logging
import traceback
import weakref
from typing import Any

from anyshard.rpc.exposure import spelled

_reports: set[Any] = set()


class UnretrievedError:
    """An error that will be logged unless somebody retrieves it first."""

    def __init__(self, function: str, worker: str, error: BaseException) -> None:
        what = f"{spelled(function)} on {worker}" if worker else function
        text = "".join(traceback.format_exception(error)).rstrip()
        _reports.add(report := weakref.finalize(self, lambda: _log(report, what, text)))
        self._report = report

    def dismiss(self) -> None:
        self._report.detach()
        _reports.discard(self._report)


def _log(report: Any, what: str, text: str) -> None:
    _reports.discard(report)
    logging.getLogger("anyshard.rpc").error("%s failed, and nobody waited for it:\n%s", what, text)


def report_unretrieved() -> None:
    for report in _reports.copy():
        report()
