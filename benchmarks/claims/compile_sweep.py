"""Put PyTorch's own module and op samples to `gradgauge.compile`, and list those that it fails on.

python benchmarks/claims/compile_sweep.py modules
python benchmarks/claims/compile_sweep.py ops --samples 3

Each module or op gets a process of its own, in which nothing has been traced or run before. CUDA does not
survive a fork, so with `--device cuda` they share one. A sample counts if eager can differentiate it.
Results, buffers and gradients are compared with eager's.
"""

import argparse
import copy
import multiprocessing
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

from gradgauge.base.objects import pytree
from gradgauge.errors import UsageError, summarise
from gradgauge.joint import compile

Sample = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def module_samples(entry: Any, device: str) -> Iterator[Sample]:
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        for sample in entry.module_inputs_func(entry, device, torch.float32, True, training):
            if call := sample.forward_input:
                module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                yield module.to(device).train(training), call.args, call.kwargs


def op_samples(entry: Any, device: str) -> Iterator[Sample]:
    op = entry.op
    for sample in entry.sample_inputs(device, torch.float32, requires_grad=True):
        yield (lambda *args, **kwargs: op(*args, **kwargs)), (sample.input, *sample.args), sample.kwargs


def observed(sample: Sample, wrap: Callable[[Any], Any]) -> list[Tensor | None]:
    """The results, buffers and gradients of one call. Samples keep their own strides."""
    fn, args, kwargs = sample
    fn = copy.deepcopy(fn)
    torch.manual_seed(0)
    results = pytree.tensors(wrap(fn)(*args, **kwargs))
    state = [*fn.parameters(), *fn.buffers()] if isinstance(fn, nn.Module) else []
    sources = [x for x in (*pytree.tensors((args, kwargs)), *state) if x.requires_grad]
    outputs = [y for y in results if y.requires_grad]
    cotangents = [torch.rand(y.shape, dtype=y.dtype).to(y.device) for y in outputs]
    return [*results, *state, *torch.autograd.grad(outputs, sources, cotangents, allow_unused=True)]


def outcome(sample: Sample, engine: str) -> tuple[str, str] | None:
    compiled = []

    def wrap(fn: Any) -> Any:
        compiled.append(compile(fn, engine))
        return compiled[0]

    failure = None
    try:
        seen = observed(sample, wrap)  # before eager, which would warm the process up
    except Exception as error:
        failure = error
    try:
        expected = observed(sample, lambda fn: fn)
    except Exception:
        return None
    if failure:
        return "refused" if isinstance(failure, UsageError) else "raised", summarise(failure)
    try:
        torch.testing.assert_close(seen, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "wrong", " ".join(str(error).split())[:200]
    stats = compiled[0].stats
    return (
        ("ok", "")
        if stats.forward_runs and not stats.eager_runs
        else ("not compiled", stats.last_refusal or "")
    )


def sweep(entry: Any, options: argparse.Namespace) -> list[tuple[str, str]]:
    torch.manual_seed(options.seed)
    samples = list((module_samples if options.kind == "modules" else op_samples)(entry, options.device))
    if options.samples:
        samples = random.Random(options.seed).sample(samples, min(options.samples, len(samples)))
    return [found for sample in samples if (found := outcome(sample, options.engine))]


def sweep_in_new_process(entry: Any, options: argparse.Namespace) -> list[tuple[str, str]]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(sweep(entry, options)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return [("crashed", "")]
    finally:
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("modules", "ops"))
    parser.add_argument("--samples", type=int, help="a random choice of so many for each; default: all")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--engine", default="eager")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--part", default="1/1", help="such as 2/3, to share the entries among processes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # forking is safe only while no thread pool has started
    # The samples of random ops reseed inside the call; here each call is seeded from outside.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    entries = {entry.name: entry for entry in module_db}
    if options.kind == "ops":
        usable = [op for op in op_db if torch.float32 in op.supported_backward_dtypes(options.device)]
        entries = {op.full_name: op for op in usable if op.supports_autograd}
    if unknown := set(options.only or ()) - set(entries):
        parser.error(f"there is no entry {unknown.pop()!r}; names look like {next(iter(entries))!r}")
    samples, whole = Counter[str](), Counter[bool]()
    part, parts = map(int, options.part.split("/"))
    for name in list(options.only or entries)[part - 1 :: parts]:
        found = (sweep if options.device == "cuda" else sweep_in_new_process)(entries[name], options)
        samples.update(verdict for verdict, _ in found)
        faults = [fault for fault in found if fault[0] != "ok"]
        whole[not faults] += bool(found)
        for verdict, detail in dict(faults).items():
            print(f"{name}: {len(faults)} of {len(found)}, {verdict}. {detail}", flush=True)
    print(f"\nSamples: {', '.join(f'{count} {verdict}' for verdict, count in samples.most_common())}")
    print(f"{whole[True]} of {whole.total()} {options.kind} are right on every sample.")
    sys.exit(bool(samples["wrong"]))


if __name__ == "__main__":
    main()
