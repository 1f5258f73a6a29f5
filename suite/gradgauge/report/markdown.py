"""Results as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gradgauge.report.changes import HEADINGS, Changes
from gradgauge.report.labels import marked, one_line, speedup
from gradgauge.report.runs import Run
from gradgauge.report.summary import Summary, speed
from gradgauge.results import Cell
from gradgauge.results.rows import BASELINE

# An underscore inside a word is no emphasis, and most of our names have one.
_MARKUP = re.compile(r"[\\`*\[\]|~$!#]|(?<![^\W_])_|_(?![^\W_])")
# GitHub finds mentions, links and emoji in the rendered text, where escapes are gone; a joiner stops it.
_LINKED = re.compile(r"(?<=[@#:])(?=[\w/])|(?<=\bwww)(?=\.)")


def _text(content: object) -> str:
    plain = _LINKED.sub("\u2060", one_line(content))
    plain = plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", plain)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for row in (map(_text, headings), ["---"] * len(headings), *(map(_text, row) for row in rows)):
        yield f"| {' | '.join(row)} |"
    yield ""


def _faults(heading: str, cells: Sequence[Cell], summary: Summary) -> Iterator[str]:
    if cells:
        labels = summary.labels
        yield f"### {heading}\n"
        yield from _table(
            ("Scenario", "Backend", "Probe", "Verdict", "What happened"),
            ((labels.case(c), labels.backend(c), c.probe, marked(c.verdict), c.detail) for c in cells),
        )


def _changes(changes: Changes) -> Iterator[str]:
    if changes.by_torch:
        yield f"### What changed between torch versions\n\n{changes.headline}\n"
        found = {title: [*changes.of_verdicts(x), *changes.of_speeds(x)] for x, title in HEADINGS.items()}
        for title, sentences in (found | {"Not compared": changes.not_compared}).items():
            if sentences:
                yield from (f"#### {title}\n", *(f"- {_text(sentence)}" for sentence in sentences), "")


def markdown(summary: Summary) -> str:
    probes = summary.probes
    picks = (
        (
            block.case,
            summary.pick(block),
            speedup(block.best) if block.best and block.best.backend != BASELINE else "",
            ", ".join(backend for backend, _ in block.silently_wrong),
            ", ".join(block.untried),
        )
        for block in summary.blocks
    )
    matrix = (
        (
            block.case if line is block.lines[0] else "",
            line.backend,
            *(marked(line.cells[probe].verdict) if probe in line.cells else "" for probe in probes),
            speed(line.standing),
        )
        for block in summary.blocks
        for line in block.lines
    )
    return "\n".join(
        [
            "## Gradients through compilation\n",
            f"**{summary.headline}** Measured with {_text('; '.join(summary.machines))}.\n",
            *_changes(Changes.of([Run("", summary.results)])),
            *_table(
                ("Scenario", "Best of those tried", "Speed-up (95%)", "Silently wrong", "Not tried"), picks
            ),
            *_faults("Silent faults", summary.silent_faults, summary),
            *_faults("Loud faults", summary.loud_faults, summary),
            "### Verdicts\n",
            *_table(("Scenario", "Backend", *probes, "Speed-up (95%)"), matrix),
        ]
    )
