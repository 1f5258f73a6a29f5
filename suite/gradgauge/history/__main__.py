"""Run asv on this repository: `python -m gradgauge.history`."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.base.util.own_files import refuse_users_file
from gradgauge.errors import UsageError
from gradgauge.history import branch, driver
from gradgauge.history.archive import newest_regressions, read_archive
from gradgauge.history.table import known_fault_table
from gradgauge.matrix import expected
from gradgauge.runner.catalog import known_faults


def _run(arguments: argparse.Namespace, for_asv: list[str]) -> int:
    chosen = driver.selection(arguments.select)
    machine = driver.register_machine(arguments.machine)
    if arguments.branch:
        branch.restore(arguments.branch, _results_folder())
    status = driver.asv("run", f"--machine={machine}", *chosen, *for_asv)
    if status not in (0, 2):  # 2 means that some benchmarks failed, which the site should show
        return 1
    if arguments.branch and branch.keep(arguments.branch, _results_folder()):
        print(f"Committed to the branch {arguments.branch}; `git push origin {arguments.branch}` shares it.")
    status = _publish(arguments, []) or status
    ours = [run for run in read_archive(_results_folder()) if run.environment["machine"] == machine]
    # An environment that is no longer measured has no news.
    measured = {
        run.environment["name"] for run in ours if run.environment["date"] == ours[-1].environment["date"]
    }
    ours = [run for run in ours if run.environment["name"] in measured]
    regressions = list(newest_regressions(ours))
    for regression in regressions:
        print(f"Regression: {regression}")
    return 1 if status or regressions else 0


def _results_folder() -> Path:
    return Path(driver.read_config().get("results_dir", "results"))


def _publish(arguments: argparse.Namespace, for_asv: list[str]) -> int:
    folder = _results_folder()
    if arguments.branch:
        branch.restore(arguments.branch, folder)
    runs, faults = read_archive(folder), known_faults()
    if any(cell.scenario in faults for run in runs for cell in run.cells):
        table = folder.parent / "known_faults.md"
        text = known_fault_table(runs, faults)
        refuse_users_file(table, text.partition("\n")[0])
        replace_file(table, text.encode())
        print(f"Table: {table}")
    status = driver.asv("publish", *for_asv)
    if not status:
        print(f"Site: {driver.read_config().get('html_dir', 'html')}; `asv preview` serves it.")
    return status


def _check(arguments: argparse.Namespace, for_asv: list[str]) -> int:
    status, results = driver.run_working_tree([*driver.selection(arguments.select), *for_asv])
    record = arguments.expected or expected.built_in_record(results.environment)
    found = expected.departures(results, record)
    held = sum(cell.verdict != "unavailable" for cell in results.cells) - found.unrecorded
    for change in found.changes:
        print(f"Changed: {change}")
    if status or found.changes:
        return 1
    if not held:
        raise UsageError(
            f"{record.name} holds none of the cells that ran. Add them with `gradgauge run record=true`."
        )
    print(f"{held} verdicts are as recorded in {record.name}; {found.unrecorded} have no record.")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m gradgauge.history", epilog="Any other argument goes to asv.", allow_abbrev=False
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, work: Callable[..., int], purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(work=work)
        return added

    select = "known_faults, or names from `selections` in asv.conf.json"
    run = command("run", _run, "add commits to the history under every torch version, then publish")
    run.add_argument("--select", metavar="A,B", default="", help=f"{select}; default: every benchmark")
    run.add_argument("--machine", metavar="NAME", help="default: made from the hardware")
    publish = command("publish", _publish, "write the site and the table of known faults")
    run.add_argument("--branch", metavar="NAME", help="read earlier results from it, and commit all to it")
    publish.add_argument("--branch", metavar="NAME", help="read earlier results from it")
    check = command("check", _check, "fail if a verdict in the working tree differs from the record")
    check.add_argument("--select", metavar="A,B", default="quick", help=f"{select}; default: %(default)s")
    check.add_argument("--expected", type=Path, metavar="FILE", help="default: the built-in record")
    arguments, for_asv = parser.parse_known_args()
    try:
        return arguments.work(arguments, for_asv)
    except UsageError as error:
        print(f"gradgauge: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
