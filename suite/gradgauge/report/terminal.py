"""Results in a terminal. Everything is printed as `Text`, so that a user's brackets are never markup."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradgauge.report.commands import explain_command
from gradgauge.report.labels import (
    Labels,
    against_eager,
    counted,
    grouped,
    machine,
    probes_of,
    speedup,
    writable,
)
from gradgauge.results import Cell, Results, Standing, Verdict
from gradgauge.results.rows import BASELINE, KNOWN_FAULT, NAN

WIDTH = 100
_MOST_COLUMNS = 6  # with more probes than this, each gets a row
_SHORT = {
    Verdict.NOT_COMPILED: "not comp.",
    Verdict.UNAVAILABLE: "unavail.",
    Verdict.INCONCLUSIVE: "inconcl.",
}
_NEXT = "Next: "


def console(*, stderr: bool = False) -> Console:
    found = Console(stderr=stderr, highlight=False)
    found.width = min(found.width, WIDTH) if found.is_terminal else WIDTH
    return found


def text(content: str, style: str = "") -> Text:
    return Text(writable(content), style)


def say(screen: Console, heading: str, sentences: Iterable[str], style: str = "") -> None:
    if sentences := list(sentences):
        screen.print()
        screen.print(text(heading, f"bold {style}"))
        for sentence in sentences:
            if sentence.startswith(_NEXT):  # a command must stay on one line, to be pasted
                screen.print(text(f"  {sentence}"), soft_wrap=True)
                continue
            for line in text(sentence).wrap(screen, screen.width - 2):
                line.rstrip()
                screen.print(Padding(line, (0, 0, 0, 2), expand=False))


def define(screen: Console, heading: str, entries: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    for term, meaning in entries.items():
        table.add_row(text(f"  {term}"), text(meaning))
    screen.print(text(heading, "bold"), table, "", sep="\n")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}" if seconds < 999 * size else f"{seconds / size:.0f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def _style(verdict: Verdict) -> str:
    if verdict.is_fault:
        return "bold red" if verdict.is_silent_fault else "yellow"
    return "green" if verdict is Verdict.OK else "dim"


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0))
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _under_headings(table: Table, rows: Iterable[tuple[str, list[Text]]]) -> Table:
    """Each scenario heads its own rows, which leaves the width to the verdicts."""
    for case, members in grouped(rows, lambda row: row[0]).items():
        table.add_row(text(case, "bold"))
        for _, (first, *rest) in members:
            table.add_row(Text("  ") + first, *rest)
    return table


def _matrix(cells: Sequence[Cell], labels: Labels) -> Table:
    probes = probes_of(cells)
    pairs: dict[tuple[str, ...], dict[str, Cell]] = {}
    for cell in cells:
        pairs.setdefault(cell.pair, {})[cell.probe] = cell

    def word(verdict: Verdict) -> Text:
        return text(_SHORT.get(verdict, verdict.value) if len(probes) > 5 else verdict.value, _style(verdict))

    def row(by_probe: dict[str, Cell]) -> tuple[str, list[Text]]:
        some = next(iter(by_probe.values()))
        words = [word(by_probe[probe].verdict) if probe in by_probe else text("") for probe in probes]
        return labels.case(some), [text(labels.backend(some)), *words]

    if len(probes) <= _MOST_COLUMNS:
        return _under_headings(_table("Verdicts", *probes), map(row, pairs.values()))
    rows = [row(by_probe) for by_probe in pairs.values()]
    turned = _table("Verdicts")
    for case, members in grouped(rows, lambda row: row[0]).items():
        for start in range(0, len(members), _MOST_COLUMNS):
            names, *lines = zip(*(words for _, words in members[start : start + _MOST_COLUMNS]), strict=True)
            turned.add_row(text(case, "bold"), *names)
            for probe, words in zip(probes, lines, strict=True):
                turned.add_row(text(f"  {probe}"), *words)
    return turned


def _timings(standings: Sequence[Standing], labels: Labels) -> Table:
    def row(standing: Standing) -> tuple[str, list[Text]]:
        timing = standing.timing
        wins = standing.objection is None and timing.speedup_interval[0] > 1 and timing.backend != BASELINE
        speed = (
            f"{timing.speedup:.3g}x, no win: {standing.objection}" if standing.objection else speedup(timing)
        )
        return labels.case(timing), [
            text(labels.backend(timing)),
            text(duration(timing.seconds)),
            text(duration(timing.eager_seconds) if timing.eager_seconds else ""),
            text(speed, "green" if wins else "dim" if standing.objection else ""),
            text(f"{timing.compile_seconds:.1f} s" if timing.backend != BASELINE else ""),
            text(f"{timing.calls_to_repay:,}" if wins and timing.calls_to_repay else ""),
            text("" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:.1f}"),
        ]

    return _under_headings(
        _table("Timings", "step", "eager's", "speed-up (95%)", "compile", "repaid at", "peak MiB"),
        map(row, standings),
    )


def _basis(cells: Sequence[Cell]) -> str:
    judged = {name for cell in cells for name in cell.evidence.get("judged", ())}
    left_out = {n: why for c in cells for n, why in c.evidence.get("left_out", {}).items() if n not in judged}
    errors = sorted((c.evidence["smallest_error"], c.probe) for c in cells if "smallest_error" in c.evidence)
    sentence = f"{counted(len(judged), 'tensor')} judged."
    if errors:
        ends = [f"{100 * error:.3g}% ({probe})" for error, probe in dict((errors[-1], errors[0])).items()][
            ::-1
        ]
        sentence += f" The smallest error that would have been caught is {' to '.join(ends)}."
        coarsest = max(cells, key=lambda cell: cell.evidence.get("smallest_error", 0)).evidence.get(
            "coarsest"
        )
        sentence += f" The coarsest is {coarsest}." if coarsest else ""
    for why, names in grouped(left_out, left_out.__getitem__).items():
        sentence += f" Left out: {names[0]}{f' and {len(names) - 1} more' * bool(names[1:])}, since {why}."
    return sentence


def show(
    results: Results, screen: Console, general: Sequence[Cell] = (), *, of_one_case: bool = False
) -> None:
    """`general` holds the faults that the backend has on any model."""
    labels = Labels(results)
    nans = {labels.case(cell): cell.evidence[NAN] for cell in results.cells if NAN in cell.evidence}
    for case, sentence in nans.items():
        screen.print(text(f"{case}: {sentence}\n", "bold red"), soft_wrap=True)
    screen.print(text(machine(results.environment)))
    for table in (_matrix(results.cells, labels), _timings(results.standings(), labels)):
        if table.rows:
            screen.print()
            screen.print(table)

    def sentences(cells: Iterable[Cell]) -> Iterable[str]:
        """Cells that say the same share a sentence."""
        same: dict[tuple[str, str], list[Cell]] = {}
        for cell in cells:
            report = "".join(f" {note}" for note in cell.notes if note.startswith("Public report"))
            same.setdefault((labels.case(cell), f"{cell.verdict}. {cell.detail}{report}"), []).append(cell)
        for (case, sentence), alike in same.items():
            backends = "/".join(dict.fromkeys(map(labels.backend, alike)))
            yield f"{case}, {backends}, {'/'.join(dict.fromkeys(cell.probe for cell in alike))}: {sentence}"
            if command := explain_command(alike[0]):
                yield _NEXT + command

    known = [replace(c, detail=c.evidence[KNOWN_FAULT]) for c in results.cells if KNOWN_FAULT in c.evidence]
    own = [cell for cell in results.cells if cell not in general and cell not in known]
    say(screen, "Silent faults", sentences(c for c in own if c.verdict.is_silent_fault), "red")
    say(screen, "Loud faults", sentences(c for c in own if c.verdict.is_loud_fault), "yellow")
    say(
        screen,
        "Faults that the backend has on any model, even a plain two-layer one",
        sentences(general),
        "yellow",
    )
    say(screen, "Known faults of torch's own ops", sentences(known), "yellow")
    say(screen, "Not judged", sentences(c for c in results.cells if not c.verdict.is_judged))
    values_only = (labels.both(cell) for cell in results.cells if cell.evidence.get("values_only"))
    say(screen, "Judged on values only, with no evidence that compiled code ran", dict.fromkeys(values_only))
    say(screen, "Measurements", (f"{labels.both(row)}: {row.detail}" for row in results.measurements))
    if of_one_case:
        passes = grouped((cell for cell in results.cells if cell.verdict is Verdict.OK), labels.backend)
        alike = grouped(passes, lambda backend: _basis(passes[backend]))
        say(screen, "What each ok rests on", (f"{'/'.join(who)}: {basis}" for basis, who in alike.items()))
        return
    winners = (
        f"{labels.case(best)}: {labels.backend(best)}"
        + ("" if best.backend == BASELINE else f", {best.speedup:.3g}x{against_eager(best)}")
        for best in results.fastest_right()
    )
    say(screen, "Fastest backend that is right", winners)
