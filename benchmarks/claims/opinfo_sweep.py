"""Put PyTorch's own op samples to backends, and list every fault, for tracing to its cause.

python benchmarks/claims/opinfo_sweep.py aot_eager jit_trace
python benchmarks/claims/opinfo_sweep.py inductor --ops 60
python benchmarks/claims/opinfo_sweep.py aot_eager --for training
python benchmarks/claims/opinfo_sweep.py eager --probe consistency
python benchmarks/claims/opinfo_sweep.py aot_eager --device cuda

On the CPU each op gets a process of its own. CUDA does not survive a fork, so on a GPU they share one.
"""

import argparse
import multiprocessing
import random
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
import torch._inductor.compile_fx  # imported once here, and not in every forked process
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db

import gradgauge
from gradgauge.api import check
from gradgauge.base.objects import pytree

_LARGEST_SAMPLE = 5000


def samples_of(op: Any, options: argparse.Namespace) -> list[Any]:
    def size(sample: Any) -> int:
        return sum(
            t.numel() for t in pytree.tensors((sample.input, sample.args, sample.kwargs)) if t.requires_grad
        )

    samples = op.sample_inputs(options.device, getattr(torch, options.dtype), requires_grad=True)
    usable = [sample for sample in samples if 1 < size(sample) <= _LARGEST_SAMPLE]
    return random.Random(options.seed).sample(usable, min(options.samples, len(usable)))


def sweep_op(index: int, options: argparse.Namespace, results: Any) -> None:
    op = op_db[index]
    for sample in samples_of(op, options):
        case = gradgauge.Case(
            lambda *args, **kwargs: op.op(*args, **kwargs), (sample.input, *sample.args), sample.kwargs
        )
        chosen = {"for_use": options.use} if options.use else {"probes": options.probe}
        for cell in check(case, backends=options.backends, isolate=False, **chosen).cells:
            where = f"{cell.backend}, {cell.probe}"
            results.put((where, str(cell.verdict), f"{cell.detail} Sample: {sample.summary()}"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--ops", type=int, help="a random choice of so many; default: all")
    parser.add_argument("--only", nargs="+", metavar="OP")
    parser.add_argument("--samples", type=int, default=1, help="for each op")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--probe", default="first_order")
    parser.add_argument("--for", dest="use")
    parser.add_argument("--part", default="1/1", help="such as 2/3, to share the ops among processes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # forking is safe only while no thread pool has started

    # Much is imported on first use, which each forked process would do again.
    check(
        torch.sin,
        (torch.ones(2, requires_grad=True),),
        backends="aot_eager",
        probes="first_order",
        isolate=False,
    )

    # The samples of random ops reseed inside the call; the product seeds each call itself.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

    dtype = getattr(torch, options.dtype)
    indices = [
        index
        for index, op in enumerate(op_db)
        if op.supports_autograd
        and dtype in op.supported_backward_dtypes(options.device)
        and op.full_name in (options.only or [op.full_name])
    ]
    if options.ops:
        indices = random.Random(options.seed).sample(indices, options.ops)
    part, parts = map(int, options.part.split("/"))
    indices = indices[part - 1 :: parts]
    context = multiprocessing.get_context("fork")
    verdicts: dict[str, Counter[str]] = defaultdict(Counter)
    for index in indices:
        results = context.SimpleQueue()
        if options.device == "cuda":
            sweep_op(index, options, results)
        else:
            process = context.Process(target=sweep_op, args=(index, options, results))
            process.start()
            process.join(300)
            if process.exitcode != 0:
                process.kill()
                print(f"{op_db[index].full_name}: its process failed", flush=True)
        while not results.empty():
            backend, verdict, detail = results.get()
            verdicts[backend][verdict] += 1
            if verdict not in ("ok", "not_compiled"):
                print(f"{op_db[index].full_name}, {backend}: {verdict}. {detail}", flush=True)
    print(f"\n{len(indices)} ops, torch {torch.__version__}, {options.dtype}")
    for backend, counts in verdicts.items():
        print(f"{backend}: {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}")


if __name__ == "__main__":
    main()
