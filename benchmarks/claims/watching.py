"""What `watch` adds to training a small transformer, in processor time and in peak memory.

Two equal models take turns step by step in one process, so that both meet the same load on the machine.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor, nn

import gradgauge

VOCABULARY, BATCH, LENGTH = 256, 8, 64


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.encoder(self.embedding(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def trainer(options: argparse.Namespace, output: str | None) -> tuple[nn.Module, Callable[[], float]]:
    """A model, and a function that takes one step and returns its processor seconds."""
    torch.manual_seed(0)
    model = torch.compile(Transformer(options.width, options.layers), backend=options.backend)
    model = gradgauge.watch(model, output=output) if output else model
    optimiser, data = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(0)

    def step() -> float:
        started = time.process_time()
        optimiser.zero_grad()
        model(torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=data)).backward()
        optimiser.step()
        return time.process_time() - started

    return model, step


def compare_time(options: argparse.Namespace, output: str) -> None:
    trainer(options, None)[1]()  # compiles, which neither side is charged for
    (plain, plain_step), (watched, watched_step) = trainer(options, None), trainer(options, output)
    pairs = [
        (plain_step(), watched_step()) if number % 2 else (watched_step(), plain_step())[::-1]
        for number in range(options.steps)
    ]
    (cell,) = gradgauge.load_results(output).cells
    is_same = all(map(torch.equal, plain.parameters(), watched.parameters()))
    checked, step = cell.evidence["steps"], median(pair[0] for pair in pairs)
    without, with_watch = map(sum, zip(*pairs, strict=True))
    others = [ours / theirs for number, (theirs, ours) in enumerate(pairs, 1) if number not in checked]
    costs = ", ".join(f"{number}: {pairs[number - 1][1] / step - 1:.1f}" for number in checked)
    print(f"{options.steps} steps of {1e3 * step:.1f} ms: {cell.verdict}; the same weights: {is_same}")
    print(f"time: {with_watch / without - 1:+.2%}; on steps that are not checked: {median(others) - 1:+.2%}")
    print(f"the cost of each check, in steps: {costs}")


def peak_of(side: str) -> float:
    run = subprocess.run([sys.executable, *sys.argv, "--peak-of", side], check=True, stdout=subprocess.PIPE)
    return float(run.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2000, help="0 measures only memory")
    parser.add_argument("--peak-of", choices=["plain", "watched"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as output:
        if options.peak_of:
            step = trainer(options, output if options.peak_of == "watched" else None)[1]
            for _ in range(4):  # the first check is the dearest, and the next ones meet the optimiser's state
                step()
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
            return
        # A child starts with its parent's peak, so these come first. One run fills the compiler's cache.
        _, without, with_watch = map(peak_of, ("plain", "plain", "watched"))
        print(f"peak memory: {with_watch / without:.2f} times the script's own {without:.0f} MiB", flush=True)
        if options.steps:
            compare_time(options, output)


if __name__ == "__main__":
    main()
