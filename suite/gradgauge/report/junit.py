"""Results as JUnit XML, for a CI server's test view. Only `ok` is a pass."""

from collections import Counter
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradgauge.report.labels import Labels, grouped, kind, writable
from gradgauge.results import Cell, Results

_TAGS = {"silent": "failure", "loud": "error", "unjudged": "skipped"}


def _counts(cells: Iterable[Cell]) -> dict[str, str]:
    found = Counter(kind(cell.verdict) for cell in cells)
    counts = {"failures": found["silent"], "errors": found["loud"], "skipped": found["unjudged"]}
    return {name: str(count) for name, count in {"tests": found.total(), **counts}.items()}


def junit(results: Results) -> str:
    labels = Labels(results)
    root = Element("testsuites", _counts(results.cells), name="gradgauge")
    del root.attrib["skipped"]  # the schema has it only on each suite, and a strict server rejects the file
    for case, cells in grouped(results.cells, labels.case).items():
        suite = SubElement(root, "testsuite", _counts(cells), name=writable(case))
        for cell in cells:
            name = writable(f"{labels.backend(cell)} {cell.probe}")
            test = SubElement(suite, "testcase", classname=writable(case), name=name)
            test.set("time", f"{sum(seconds for _, seconds in cell.call_seconds):.3f}")
            if tag := _TAGS.get(kind(cell.verdict)):
                message = writable(f"{cell.verdict}: {cell.detail}")
                outcome = SubElement(test, tag, type=cell.verdict.value, message=message)
                outcome.text = writable("\n".join(filter(None, (cell.detail, *cell.notes, cell.command))))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"
