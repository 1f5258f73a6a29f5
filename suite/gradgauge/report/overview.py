"""A run of many scenarios in a terminal, at one line for each."""

from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table

from gradgauge.report import terminal
from gradgauge.report.labels import times
from gradgauge.report.runs import Run, merged
from gradgauge.report.summary import CaseSummary, Summary, gravity
from gradgauge.results import Results, Verdict
from gradgauge.results.rows import BASELINE

_MOST_CASES_IN_FULL = 4


def _backends(block: CaseSummary, counts: Callable[[Verdict], bool]) -> str:
    found = [x.backend for x in block.lines if x.cells and counts(max(x.cells.values(), key=gravity).verdict)]
    return f"{found[0]} +{len(found) - 1}" if found[1:] else "".join(found)


def _best(summary: Summary, block: CaseSummary) -> str:
    if block.best is None:
        return ""
    return summary.pick(block) + ("" if block.best.backend == BASELINE else f", {times(block.best)}")


def show(results: Results, screen: Console) -> None:
    """A few scenarios are shown in full, with each fault's sentence."""
    if len({(cell.case_label, cell.release) for cell in results.cells}) <= _MOST_CASES_IN_FULL:
        for number, part in enumerate(results.by_release()):
            screen.line(int(number > 0))
            terminal.show(part, screen)
        return
    summary = Summary.of(merged([Run("", results)]))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0))
    for heading in ("Scenario", "Right", "Silently wrong", "Raises", "Best of those tried"):
        table.add_column(heading, overflow="fold")
    for block in summary.blocks:
        table.add_row(
            terminal.text(block.case, "bold"),
            terminal.text(f"{len(block.right)} of {len(block.lines)}"),
            terminal.text(_backends(block, lambda verdict: verdict.is_silent_fault), "bold red"),
            terminal.text(_backends(block, lambda verdict: verdict.is_loud_fault), "yellow"),
            terminal.text(_best(summary, block), "green"),
        )
    screen.print(terminal.text(f"{'; '.join(summary.machines)}. {summary.headline}"), table, sep="\n")
