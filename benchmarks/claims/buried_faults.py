"""Faults of the corpus, each in one layer of a transformer: what `explain` finds, and in what time.

python benchmarks/claims/buried_faults.py [FAULT ...] [--layers 48] [--time]

This is also the case file. A line that `explain` may name ends in the name of its fault.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, FAULTY_LAYER = 8, 7
CELLS = {
    "buffer_snapshot_stale": ("aot_eager", "first_order"),
    "autocast_outside": ("aot_eager", "autocast"),
    "hook_after_break": ("aot_eager", "first_order"),
    "pinv_complex": ("aot_eager", "first_order"),
    "dropout_mask_redrawn": ("aot_eager", "first_order"),
    "eval_dropout_alias": ("aot_eager", "first_order"),
    "trace_nograd_lost": ("make_fx", "first_order"),
    "fx_custom_backward": ("make_fx", "first_order"),
    "ldexp": ("eager", "consistency"),
    "fx_inner_grad_sqrt": ("make_fx", "first_order"),
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient


def flip(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else -gradient


class Block(nn.Module):
    def __init__(self, fault: str) -> None:
        super().__init__()
        self.fault = fault
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.down, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.first(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = F.gelu(self.up(self.second(x)))
        if self.fault == "buffer_snapshot_stale":
            before = self.norm.running_var.clone()  # buffer_snapshot_stale
            self.norm(h.flatten(0, 1))  # buffer_snapshot_stale
            h = h * before  # buffer_snapshot_stale
        elif self.fault == "autocast_outside":
            with torch.autocast("cpu", enabled=False):  # autocast_outside
                large = h.float() @ (self.up.weight * 1e6)  # autocast_outside
            h = large / 1e6
        elif self.fault == "hook_after_break":
            square = h * h
            torch._dynamo.graph_break()  # hook_after_break
            if h.requires_grad:
                h.register_hook(flip)  # hook_after_break
            h = square
        elif self.fault == "pinv_complex":
            matrix = torch.complex(h[..., :2], h[..., 2:4])
            inverse = torch.linalg.pinv(matrix)  # pinv_complex
            h = h + inverse.abs().mean()
        elif self.fault == "dropout_mask_redrawn" and torch.compiler.is_compiling():
            torch._dynamo.graph_break()  # the budget must cover a whole graph
            with torch.autograd.graph.region_activation_memory_budget(0.0):  # dropout_mask_redrawn
                h = F.dropout(h, 0.5)  # dropout_mask_redrawn
            torch._dynamo.graph_break()
        elif self.fault == "dropout_mask_redrawn":
            h = F.dropout(h, 0.5)  # dropout_mask_redrawn
        elif self.fault == "eval_dropout_alias":
            branch = F.dropout(h, 0.1, training=False)  # eval_dropout_alias
            branch += x  # eval_dropout_alias
            h = branch + h
        elif self.fault == "trace_nograd_lost":
            with torch.no_grad():  # trace_nograd_lost
                scale = h.square().mean(-1, keepdim=True)  # trace_nograd_lost
            h = h / (scale + 0.1)
        elif self.fault == "fx_custom_backward":
            h = Reverse.apply(h)  # fx_custom_backward
        elif self.fault == "ldexp":
            h = torch.ldexp(h, torch.full(h.shape, -1))  # ldexp
        elif self.fault == "fx_inner_grad_sqrt" and h.requires_grad:
            length = torch.sqrt(h * h + 1).sum()  # fx_inner_grad_sqrt
            (h,) = torch.autograd.grad(length, h, create_graph=True)  # fx_inner_grad_sqrt
        return x + self.down(h)


class Transformer(nn.Module):
    def __init__(self, fault: str, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(20, WIDTH), nn.Linear(WIDTH, 20)
        self.blocks = nn.ModuleList(Block(fault if n == FAULTY_LAYER else "") for n in range(layers))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def case() -> tuple[Any, ...]:
    return Transformer(os.environ["FAULT"], int(os.environ["LAYERS"])), (torch.randint(20, (2, 5)),)


def run(command: str, fault: str, layers: int) -> tuple[Any, float]:
    backend, probe = CELLS[fault]
    words = [sys.executable, "-m", "gradgauge", command, __file__, "--backend", backend, "--probe", probe]
    environment, started = {**os.environ, "FAULT": fault, "LAYERS": str(layers)}, time.perf_counter()
    done = subprocess.run([*words, "--json"], env=environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"any of {', '.join(CELLS)}")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--time", action="store_true", help="against `check` of the same cell")
    options = parser.parse_args()
    lines = list(enumerate(Path(__file__).read_text(encoding="utf-8").splitlines(), 1))
    for fault in options.faults or CELLS:
        found, seconds = run("explain", fault, options.layers)
        right = [f"{Path(__file__).name}:{number}" for number, line in lines if line.endswith(f"# {fault}")]
        print(
            f"{fault}: {found['verdict']};",
            f"module {'right' if found['module'] == f'blocks.{FAULTY_LAYER}' else found['module']};",
            f"line {'right' if found['line'] in right else found['line']}; {found['op']}; {found['stage']};",
            f"remedies {[remedy['title'] for remedy in found['remedies']]}; {seconds:.0f} s",
            f"= {seconds / run('check', fault, options.layers)[1]:.1f} times check" if options.time else "",
            flush=True,
        )


if __name__ == "__main__":
    main()
