"""The figures that are tracked for one case and backend. Each is lower when it is better."""

import hashlib
import json
import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from gradgauge.errors import UsageError
from gradgauge.history.faults import fault_number
from gradgauge.history.forking import forked
from gradgauge.results import Cell, Results, Row, Timing, Verdict
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.schedule import Listener, Schedule
from gradgauge.runner.specs import CaseSpec, Pairing
from gradgauge.runner.worker import Returned

_LARGEST_ERROR = 1e12  # stands for infinity and NaN, which asv would not flag


class _Complaints(Listener):
    def failed(self, sentence: str) -> None:
        print(sentence, file=sys.stderr)


@dataclass(frozen=True)
class Tracked:
    """Its methods run in asv's benchmark processes. To asv, None is a failure and NaN a skip."""

    pairing: Pairing
    timeout: float
    timing_seconds: float
    import_path: tuple[Path, ...] = ()

    @property
    def row(self) -> Row:
        return Row(**self.pairing.identity(self.pairing.case.device or "cpu"))

    @cached_property
    def version(self) -> str:
        """Changes with the config, and so starts a new series. Code is left out: that is what is tracked."""
        case, backend = self.pairing.case, self.pairing.backend
        source = case.source.typed if isinstance(case.source, FileSource) else vars(case.source)
        config = [source, case.device, case.dtype, case.seed, case.warmup, backend.config, backend.options]
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]

    def fault(self, probe: str) -> int | None:
        source = self.pairing.case.source
        if isinstance(source, FileSource) and not source.path.is_file():
            return None  # `asv find` steps over a commit from before the case
        cell = self._cell(probe)
        if cell.verdict is not Verdict.OK:
            print(f"{cell.verdict}: {cell.detail}", file=sys.stderr)
        return fault_number(cell.verdict)

    def gradient_error(self, probe: str) -> float:
        ratios = [tensor.error / tensor.allowance for tensor in self._cell(probe).tensors if tensor.allowance]
        return max((each if each < _LARGEST_ERROR else _LARGEST_ERROR for each in ratios), default=math.nan)

    def timing(self) -> Timing | None:
        return next(iter(self._run(self.pairing).timings), None)

    def lacks_timing_for_cause(self) -> bool:
        """Whether the fault number already says why there is no timing."""
        return any(
            cell.verdict is not Verdict.OK for cell in self._run(replace(self.pairing, timed=False)).cells
        )

    def left_in_torch(self, engine: str) -> float:
        with forked(self.timeout, self.import_path, {}) as executor:
            outcome = executor.run(engine, partial(_percent_left_in_torch, self.pairing.case, engine))
        if isinstance(outcome, Returned):
            return outcome.value
        print(outcome, file=sys.stderr)
        return 100.0  # a model that cannot be split stays in PyTorch whole

    def _cell(self, probe: str) -> Cell:
        cells = self._run(replace(self.pairing, probes=(probe,), timed=False)).cells
        return next(cell for cell in cells if cell.probe == probe)

    def _run(self, pairing: Pairing) -> Results:
        """Rows are kept in the folder that asv shares among the benchmarks of one commit and environment."""
        output = OutputFolder(Path.cwd() / "-".join([self.version, pairing.backend.name]))
        stored = output.stored()
        timing_tried = output.folder / "timing-tried"
        has_cells = stored and set(pairing.probes) <= {cell.probe for cell in stored.cells}
        if stored and has_cells and (timing_tried.exists() or not pairing.timed):
            return stored
        # A compile time means little unless the caches are empty, and an engine's may hold old code's work.
        cold = ["GRADGAUGE_CACHE_DIR", *(["TORCHINDUCTOR_CACHE_DIR"] if self.pairing.timed else [])]
        variables = {name: str(Path.cwd() / name.lower()) for name in cold}
        try:
            with forked(self.timeout, self.import_path, variables) as executor:
                found = Schedule(executor, 1, self.timing_seconds, _Complaints(), stored).run([pairing])
        except UsageError as error:  # at this commit the case or the backend does not even load
            fields = {**vars(self.row), "verdict": Verdict.ERROR, "detail": str(error)}
            found = Results({}, tuple(Cell(**fields, probe=probe) for probe in pairing.probes))
        if pairing.timed:
            timing_tried.touch()
        with output:
            output.add(found)
        return stored.merged(found) if stored else found


def _percent_left_in_torch(case: CaseSpec, engine: str) -> float:
    from gradgauge.base.util.seeding import seed_everything
    from gradgauge.deploying.dry_run import partition
    from gradgauge.engines import find_engine
    from gradgauge.engines.segmented import SegmentedEngine

    found = find_engine(engine)
    assert isinstance(found, SegmentedEngine)
    try:
        with found.library():
            pass
    except UsageError:
        return math.nan  # not installed
    seed_everything(case.seed)
    return 100 * (1 - partition(case.source.load(), engine=engine).coverage)
