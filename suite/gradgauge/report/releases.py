"""How a run under several releases of torch ends in a terminal."""

from rich.console import Console

from gradgauge.report import terminal
from gradgauge.report.changes import HEADINGS, Changes
from gradgauge.report.runs import Run
from gradgauge.results import Results

_STYLES = {"worse": "red", "better": "green", "changed": ""}


def show_changes(results: Results, screen: Console) -> None:
    changes = Changes.of([Run("", results)])
    if not changes.by_torch:
        return
    terminal.say(screen, f"From {' to '.join(changes.versions)}", [changes.headline])
    terminal.say(screen, "Not compared", changes.not_compared, "yellow")
    if not any(len(row.compared) > 1 for row in changes.rows):
        return
    for direction in ("changed", "better", "worse"):
        sentences = [*changes.of_verdicts(direction), *changes.of_speeds(direction)]
        nothing = [] if direction == "changed" else ["Nothing that was compared."]
        terminal.say(screen, HEADINGS[direction], sentences or nothing, _STYLES[direction] * bool(sentences))
