"""The partition maps that scenarios measured."""

from collections.abc import Iterator, Mapping

from matplotlib.figure import Figure

from gradgauge.errors import UsageError, summarise
from gradgauge.report.figures.canvas import Topic
from gradgauge.report.labels import grouped, one_line
from gradgauge.report.partition_map import partition_map
from gradgauge.report.summary import Summary

PARTITION = Topic(
    "partition",
    "Partition map",
    "Which ops run in the engine and which stay in PyTorch. A scenario is shown at its first set of params.",
)


def partitions(summary: Summary) -> Iterator[Figure]:
    rows = (row for row in summary.results.measurements if isinstance(row.data.get("partition"), Mapping))
    for first, *_ in grouped(
        rows, lambda row: (row.case_label, summary.labels.backend(row), row.name)
    ).values():
        document = first.data["partition"]
        try:
            figure = partition_map({"case": one_line(first.case_label), **document})
        except (AttributeError, KeyError, TypeError) as error:  # the results' schema does not reach this deep
            raise UsageError(
                f"The partition of {first.case_label} is damaged ({summarise(error)}). Run it again."
            ) from None
        yield figure
