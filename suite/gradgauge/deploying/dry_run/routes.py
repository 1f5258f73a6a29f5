"""`gradgauge.partition`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gradgauge.base import compat
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.util.names import resolve
from gradgauge.case import Case
from gradgauge.deploying.dry_run.example import Example, ExampleRun
from gradgauge.deploying.dry_run.recording import Recording
from gradgauge.deploying.dry_run.result import Partition
from gradgauge.deploying.dry_run.split_only import SplitOnlyHybrid
from gradgauge.deploying.dry_run.stock import LostGradient, Stock, Untraceable
from gradgauge.deploying.dry_run.traced import HybridRoute, JointRoute
from gradgauge.engines import find_engine
from gradgauge.engines.segmented import SegmentedEngine

ENGINES = ("tensorrt", "onnxruntime")
ROUTES = ("joint", "hybrid", "stock")


def partition(
    fn: Callable[..., Any] | Case,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    engine: str = "tensorrt",
    route: str = "joint",
    build: bool = False,
    **options: Any,
) -> Partition:
    """Split a model as an engine would, without converting it.

    Args:
        fn: A module or function, with its `args` and `kwargs`; or a `Case`.
        engine: `tensorrt` or `onnxruntime`.
        route: The split that `joint_*` runs, the one that `hybrid_*` runs, or the library's own `stock`.
        build: Also build every engine segment.
        options: `min_block_size`, `partitioner`, `torch_executed_ops`, and the engine's settings.
    """
    compat.require("partition")
    engine, route = resolve("engine", engine, ENGINES), resolve("route", route, ROUTES)
    example = Example(fn if isinstance(fn, Case) else Case(fn, args, kwargs or {}))
    ours = find_engine(engine, **options)
    assert isinstance(ours, SegmentedEngine)
    # Entered early as well, so that a missing extra or an unknown setting costs no wait.
    with ours.library():
        shipped = ours.as_shipped(options)
    eager = example.in_eager()
    recording = Recording(shipped if route == "stock" else ours)
    notes = []
    try:
        stock = Stock(example, eager, shipped)
    except Untraceable as error:
        if route == "stock":
            raise
        stock = None
        notes.append(
            f"The stock route cannot trace this model, so every gradient counts as lost: {error.cause}."
        )
    if route != "stock":
        is_joint = route == "joint"
        traced = JointRoute(example, recording, eager) if is_joint else HybridRoute(example, recording)
        run, (call, gaps) = traced.run, traced.record()
        notes += gaps
    else:
        assert stock is not None
        run = stock.module(recording)
        with example.undone():
            call = example.call(run)
    recording.graph = None
    with recording.engine.library():
        missing = recording.missing_converters()
    used = recording.engine
    settings = {
        "engine": engine,
        "route": route,
        "partitioner": used.partitioner,
        "min_block_size": used.min_block_size,
        "torch_executed_ops": list(used.torch_executed_ops),
    }
    if isinstance(run, SplitOnlyHybrid) and run.graphs != 1:
        notes.append(f"Dynamo captured {run.graphs} graphs. What it did not capture stays in PyTorch.")
    notes += _remarks(route, recording, example, eager, call)
    lost = stock.lost_gradients() if stock else [LostGradient.of(name, example) for name in eager.leaves]
    result = Partition(run, example.case.fn, settings, recording.segments, lost, missing, notes)
    if build:
        result.build()
    return result


def _remarks(
    route: str, recording: Recording, example: Example, eager: ExampleRun, call: ExampleRun
) -> Iterator[str]:
    if route == "stock":
        yield "The stock route makes no backward graph, and autograd cannot pass through its engines."
    elif example.spent:
        outcome = "the backward leaves those results out" if eager.leaves else "there is no backward graph"
        yield (
            f"The model frees the graph of its results when it takes a gradient itself, so {outcome}. "
            "That gradient is part of the forward. To split a training step, call train() on the model first."
        )
    elif not eager.leaves:
        yield (
            "No parameter or input gets a gradient, so there is no backward graph. "
            "A gradient that the model takes itself is part of the forward."
        )
    if route == "hybrid" and not any(segment.engine for segment in recording.segments["forward"]):
        yield "No stretch is free of gradients, so nothing runs in the engine. Try the joint route."
    taken = (x for one in recording.segments["forward"] if one.engine for x in one.example_inputs)
    if recording.engine.name == "tensorrt" and any(getattr(x, "dtype", None) is torch.float64 for x in taken):
        yield "An engine takes float64, which TensorRT does not have. It would fail, or compute in float32."
    forced = recording.engine.torch_executed_ops
    seen = {op for segment in recording.all_segments for op in segment.ops}
    for op in sorted(
        set(map(_without_overload, forced)) - set(map(_without_overload, seen.intersection(forced)))
    ):
        yield f"{op} is forced to stay in PyTorch, but no graph holds it. The JSON report lists their ops."
    if not _agree(eager, call):
        cause = (
            "It draws random numbers in another order." if eager.draws else "`gradgauge check` shows where."
        )
        yield f"The split model gives other outputs than eager. {cause}"


def _without_overload(op: str) -> str:
    return op.rpartition(".")[0].removesuffix("_with_indices")


def _agree(eager: ExampleRun, call: ExampleRun) -> bool:
    """Within the square root of the precision: this looks for a broken split, not for rounding."""
    if [(x.shape, x.dtype) for x in eager.outputs] != [(x.shape, x.dtype) for x in call.outputs]:
        return False
    floats = [x.dtype for x in eager.outputs if x.is_floating_point()]
    share = max(torch.finfo(dtype).eps for dtype in (torch.float32, *floats)) ** 0.5
    for theirs, ours in zip(eager.outputs, call.outputs, strict=True):
        inexact = theirs.numel() and is_inexact(theirs)
        scale = max(theirs.detach().abs().nan_to_num(0, 0).max().item(), share) if inexact else 0
        if not torch.allclose(ours, theirs, rtol=0, atol=share * scale, equal_nan=True):
            return False
    return True
