"""`gradgauge compare --run`."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from gradgauge.cli import arguments as shared
from gradgauge.errors import UsageError
from gradgauge.report import terminal
from gradgauge.report.labels import machine
from gradgauge.results import Results
from gradgauge.results.comparison import VerdictChange
from gradgauge.runner.catalog import resolve_probes
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.paired.experiment import TIMED_PROBE, PairedRun, why_untimed
from gradgauge.runner.paired.versions import resolve_versions
from gradgauge.runner.specs import BackendSpec
from gradgauge.runner.timing import Race


def _verdicts(old: Results, new: Results) -> list[dict[str, Any]]:
    before = {cell.probe: cell for cell in old.cells}
    return [
        {
            "probe": cell.probe,
            "old": before[cell.probe].verdict.value,
            "new": cell.verdict.value,
            "detail": cell.detail,
            "graver": VerdictChange(before[cell.probe], cell).is_regression,
        }
        for cell in new.cells
    ]


def _compared(run: PairedRun, arguments: argparse.Namespace) -> dict[str, Any]:
    versions, judged = (run.old, run.new), run.judge(resolve_probes([TIMED_PROBE, *arguments.probe]))
    verdicts = _verdicts(*judged)
    obstacles = list(map(why_untimed, judged))
    if obstacles[1] and not any(each["graver"] for each in verdicts):
        raise UsageError(
            f"Nothing was compared, since {run.backend.name} cannot run the case in {run.new.name} and is no "
            f"better in {run.old.name}: {obstacles[1]} Choose another --backend."
        )
    notes = [version.note for version in versions if version.note]
    notes += [f"Not timed in {v.name}: {why}" for v, why in zip(versions, obstacles, strict=True) if why]
    files = [version.source.path for version in versions if isinstance(version.source, FileSource)]
    if len(set(files)) < len(files):
        notes.append("Both versions read the same case file, so they differ only in what it imports.")
    estimate, threshold = None, arguments.threshold
    races: list[Race] = []
    if not any(obstacles):
        estimate, races = run.time(judged[1].environment["device"], arguments.timing_seconds, threshold)
    seconds: tuple[float | None, ...] = (None, None)
    if estimate:  # on a busy machine, a median of the new step's own could contradict the ratio
        before = median(race.contender_seconds for race in races)
        seconds = before, before * estimate.ratio
    sides = (
        {"name": version.name, "seconds": each, "environment": results.environment}
        for version, results, each in zip(versions, judged, seconds, strict=True)
    )
    return {
        "backend": run.backend.name,
        "ratio": estimate and estimate.ratio,
        "interval": estimate and estimate.interval,
        "slower": bool(estimate and estimate.is_slower(threshold)),
        "faster": bool(estimate and estimate.is_faster(threshold)),
        "pairs": [race.speedup for race in races],
        "verdicts": verdicts,
        **dict(zip(("old", "new"), sides, strict=True)),
        "notes": list(dict.fromkeys(notes)),
    }


def _show(found: dict[str, Any]) -> None:
    screen = terminal.console()
    for which in ("old", "new"):
        side = found[which]
        step = f", {terminal.duration(side['seconds'])} a step" if side["seconds"] else ""
        screen.print(terminal.text(f"{which.title()}: {side['name']}, {machine(side['environment'])}{step}"))
    verdicts = found["verdicts"]
    sentences = (
        f"{each['probe']}: {each['new']} in both"
        if each["old"] == each["new"]
        else f"{each['probe']}: {each['old']} -> {each['new']}. {each['detail']}"
        for each in verdicts
    )
    style = "red" if any(each["graver"] for each in verdicts) else ""
    terminal.say(screen, f"Verdicts of {found['backend']}", sentences, style)
    if ratio := found["ratio"]:
        low, high = found["interval"]
        answer = (
            "Slower" if found["slower"] else "Faster" if found["faster"] else "No change in speed was found"
        )
        sentence = (
            f"The new step takes {ratio:.3f} times as long as the old one (95% interval {low:.3f} to "
            f"{high:.3f}, from {len(found['pairs'])} pairs of processes)."
        )
        terminal.say(screen, answer, [sentence], "red" if found["slower"] else "")
    terminal.say(screen, "Notes", found["notes"])


def main(arguments: argparse.Namespace) -> int:
    catalog = shared.catalog_of(arguments)
    backend = BackendSpec.named(arguments.backend, dict(arguments.option), catalog)
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as scratch:
        old, new = resolve_versions(arguments.run, (arguments.old, arguments.new), catalog, Path(scratch))
        run = PairedRun(old, new, backend, arguments.device, arguments.timeout, catalog.import_path)
        found = _compared(run, arguments)
    if arguments.json:
        print(json.dumps(found, indent=1, allow_nan=False))
    else:
        _show(found)
    return int(found["slower"] or any(each["graver"] for each in found["verdicts"]))
