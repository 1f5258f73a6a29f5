"""What storing cells one by one costs as the results file grows.

    python benchmarks/claims/storing.py [--cells 1000] [--factor 10]

Each cell is as large as a real one. The time includes making results.json whole at the end.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from gradgauge.results import Cell, Results, TensorError, Verdict, load_results
from gradgauge.runner.output import OutputFolder


def found(seed: int) -> Results:
    cell = Cell(
        scenario="forces",
        backend="inductor",
        probe="reshape",
        params={"size": "small", "dtype": "float32", "seed": seed, "device": "cpu"},
        verdict=Verdict.OK,
        detail="9 calls agree with eager.",
        tensors=tuple(TensorError(f"the gradient for layers.{n}.weight", 1e-7 / 3, 1 / 7) for n in range(16)),
        call_seconds=(("as given", 0.01 / 3),) * 9,
    )
    return Results({"torch": "2.13.0", "device": "cpu"}, (cell,))


def store(count: int) -> tuple[float, float]:
    """The seconds for all cells, and the median for one of the last hundred."""
    with tempfile.TemporaryDirectory() as folder:
        each = []
        started = time.perf_counter()
        with OutputFolder(Path(folder)) as output:
            for seed in range(count):
                before = time.perf_counter()
                output.add(found(seed))
                each.append(time.perf_counter() - before)
        total = time.perf_counter() - started
        assert len(load_results(folder).cells) == count
    print(
        f"{count:,} cells: {total:.1f} s in all, and {median(each[-100:]) * 1e3:.2f} ms for one of the last"
    )
    return total, median(each[-100:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1000)
    parser.add_argument("--factor", type=int, default=10)
    arguments = parser.parse_args()
    few, many = store(arguments.cells), store(arguments.cells * arguments.factor)
    print(f"{arguments.factor} times the cells take {many[0] / few[0]:.1f} times as long.")
    print(f"One more cell takes {many[1] / few[1]:.2f} times as long.")


if __name__ == "__main__":
    main()
