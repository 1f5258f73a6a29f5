import csv
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from gradgauge.cli import main
from gradgauge.report.commands import repro_command
from gradgauge.results import Results, save_results


def _rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_markdown_keeps_a_users_text_as_text_in_one_table_cell(folder):
    source = (folder / "report.md").read_text(encoding="utf-8")
    tokens = MarkdownIt("commonmark").enable("table").parse(source)
    cells = [token.children for token in tokens if token.type == "inline" and "onerror" in token.content]
    assert len(cells) == 3
    for (only,) in cells:
        assert only.type == "text"
        assert "<img src=x onerror=alert(1)> $\\frac{ a|b *c* &amp;" in only.content
    assert "@all" not in source
    assert "| iou size=small | inductor | 2x (1.96 to 2.04) | jit_script |" in source


def test_csv_holds_every_row_and_no_formula(folder, results):
    cells = _rows(folder / "cells.csv")
    assert [row["verdict"] for row in cells] == [cell.verdict for cell in results.cells]
    assert next(row for row in cells if row["verdict"] == "error")["detail"].startswith("'=1+1 </div>")
    timings = {row["backend"]: row for row in _rows(folder / "timings.csv")}
    assert (timings["jit_script"]["speedup"], timings["jit_script"]["no_win_because"]) == (
        "9.0",
        "wrong on switch",
    )
    assert timings["inductor"]["no_win_because"] == ""


# What junit-10.xsd, the schema of Jenkins' xUnit plugin, allows: each element's children and attributes.
JUNIT = {
    "testsuites": ("testsuite", "name time tests failures errors"),
    "testsuite": ("testcase", "name tests failures errors time skipped timestamp hostname id package"),
    "testcase": ("skipped error failure", "name time classname group"),
    **dict.fromkeys(("skipped", "error", "failure"), ("", "type message")),
}


def test_junit_has_only_what_its_schema_allows(folder):
    for element in ElementTree.parse(folder / "junit.xml").iter():
        children, attributes = (set(names.split()) for names in JUNIT[element.tag])
        assert {child.tag for child in element} <= children
        assert set(element.attrib) <= attributes


def test_in_junit_only_ok_is_a_pass(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["8", "2", "1"]
    assert sum(int(suite.get("skipped")) for suite in root) == 1
    assert sum(len(case) == 0 for case in root.iter("testcase")) == 4
    assert "</div><script>" in root.find(".//error").get("message")


def test_a_new_report_removes_only_its_own_stale_figures(tmp_path, results):
    save_results(results, tmp_path / "results.json")
    assert main(["report", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert list((tmp_path / "figures").iterdir())
    (tmp_path / "figures" / "speedup-2.png").touch()
    save_results(Results({"torch": "2.13.0", "device": "cpu"}), tmp_path / "results.json")
    assert main(["report", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["speedup-2.png"]
    assert "0 cells" in (tmp_path / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "complaint"), [("absent.json", "Cannot read"), ("results.json", "Cannot write")]
)
def test_a_bad_path_is_refused_with_its_cause(tmp_path, capsys, file, complaint):
    save_results(Results({}), tmp_path / "results.json")
    assert main(["report", str(tmp_path / file), "--output", str(tmp_path / "results.json")]) == 2
    assert complaint in capsys.readouterr().err


def test_the_repro_command_carries_every_param_of_a_cell(results):
    params = {"variant": "tied", "size": "large", "rows": 3, "options": {"dynamic": True}}
    cell = replace(
        results.cells[1], params=params, command="gradgauge run --config-dir 'my configs' scenario=iou"
    )
    assert repro_command(cell) == (
        "gradgauge repro iou:tied --backend inductor --probe switch --size large --set rows=3 "
        "--option dynamic=true --config-dir 'my configs' --output repro.py"
    )
