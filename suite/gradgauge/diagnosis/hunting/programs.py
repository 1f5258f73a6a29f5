"""Seeded programs. Every statement works on the same few square tensors, so any of them can be left out."""

import random
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

_NAMES = ("a", "b", "c")
_SIZE = 4
PLAIN = "{out} = {p} * {q}"
# `out` is assigned to. `p` and `q` are read, or written in place. The plainest of each kind comes first.
_TEMPLATES = {
    "view": (
        "{out} = {p}.t()",
        "{out} = {p}.view(-1).view(4, 4)",
        "{out} = {p}[:1].expand(4, 4)",
        "{out} = {p}.as_strided((4, 4), (1, 4))",
        "{out} = {p}.reshape(-1).unfold(0, 4, 4)",
        "{out} = {p}.contiguous()",
        "{out} = {p}.chunk(2)[1].repeat(2, 1)",
        "{out} = {p}.unbind()[2] * {q}",
        "{out} = {p}.diagonal() * {q}",
        "{out} = {p}.to(torch.float32)",
        "{out} = torch.view_as_real(torch.view_as_complex({p}.contiguous().view(4, 2, 2))).view(4, 4)",
    ),
    "write": (
        "{p}.mul_(2)",
        "{p}.add_({q})",
        "{p}.copy_({q})",
        "{p}[1] = {q}[2]",
        "{p}[:, 1:3].tanh_()",
        "{p}.diagonal().zero_()",
        "{p}.masked_fill_({q} > 0, 0.5)",
        "{p}.index_add_(0, torch.tensor([0, 0, 2, 3]), {q}.clone())",
        "{p}[torch.tensor([0, 2])] = {q}[:2].clone()",
        "{p}.t_()",
        "{p}.relu_()",
    ),
    "no_grad": (
        "with torch.no_grad():\n    {out} = {p} * 2",
        "with torch.no_grad():\n    {p}.mul_(2)",
        "with torch.no_grad():\n    {out} = {p}.t()",
        "with torch.no_grad():\n    {p}[0] = {q}[1]",
    ),
    "detach": (
        "{out} = {p}.detach()",
        "{out} = {p} + ({q} - {p}).detach()",
        "{p}.detach().mul_(2)",
    ),
    "hook": (
        "if {p}.requires_grad:\n    {p}.register_hook(halve)",
        "if {p}.requires_grad:\n    {p}.register_hook(clip)",
    ),
    "function": ("{out} = Reverse.apply({p})", "{out} = Identity.apply({p})", "{p} = Dirty.apply({p})"),
    "inner gradient": (
        "if {p}.requires_grad:\n    {out}, = torch.autograd.grad({p}.sin().sum(), {p}, create_graph=True)",
        "{out} = torch.func.grad(lambda t: (t * {q}).sin().sum())({p})",
        "{out} = checkpoint(torch.tanh, {p}, use_reentrant=False)",
    ),
    "buffer": (
        "{out} = {p} * self.average",
        "{out} = self.average.clone()",
        "self.average.lerp_({p}.detach(), 0.5)",
        "self.average = {p}.detach()",
        "{out} = self.norm({p})",
    ),
    "state": (
        "{out} = {p} * self.scale",
        "self.scale = self.scale * 0.75",
        "{out} = {p}.clamp(max=self.scale)",
        "self.calls += 1\nif self.calls % 2:\n    {out} = {p}.cos()",
    ),
    "graph break": ("torch._dynamo.graph_break()", "if {p}.sum() > 0:\n    {out} = {q}.sin()"),
}
_UNREPEATABLE = {"linalg.lstsq"}  # on a singular matrix, eager's own result changes from call to call
# Whether these copy depends on the layout, or they read one triangle and differentiate as if they read both.
_INCONSISTENT_BY_DESIGN = re.compile("contiguous|reshape|eigh|eigvalsh|cholesky")
_DEFINITIONS = {
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
    "halve": "def halve(gradient):\n    return None if gradient is None else gradient / 2",
    "clip": "def clip(gradient):\n    return None if gradient is None else gradient.clamp(-0.5, 0.5)",
    **{
        name: f"class {name}(torch.autograd.Function):\n"
        f"    @staticmethod\n    def forward(ctx, x):\n        {forward}\n\n"
        f"    @staticmethod\n    def backward(ctx, gradient):\n        return {backward}"
        for name, forward, backward in (
            ("Reverse", "return x.clone()", "-gradient"),
            ("Identity", "return x", "gradient / 2"),
            ("Dirty", "ctx.mark_dirty(x)\n        return x.mul_(3)", "gradient * 3"),
        )
    },
}
_ATTRIBUTES = {
    "average": f"torch.nn.Buffer(torch.rand({_SIZE}, {_SIZE}))",
    "norm": f"torch.nn.BatchNorm1d({_SIZE})",
    "scale": "0.75",
    "calls": "0",
}
_FILE = """\
import torch
{definitions}

class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn({size}, {size}))
{attributes}
    def forward(self, x, y):
        a, b, c = x * self.weight, x + self.weight, y
{body}        return {results}


def case():
    torch.manual_seed({seed})
    x, y = (torch.randn({size}, {size}, requires_grad=True) for _ in range(2))
    return Program(), (x, y.clone())
"""


@dataclass(frozen=True)
class Statement:
    template: str
    out: str
    p: str
    q: str

    def plainer(self) -> Iterator["Statement"]:
        first = next((templates[0] for templates in _TEMPLATES.values() if self.template in templates), PLAIN)
        for template in dict.fromkeys((PLAIN, first)):
            if template == self.template:
                return
            yield replace(self, template=template)


@dataclass(frozen=True)
class Program:
    seed: int
    statements: Sequence[Statement]
    results: Sequence[str]

    @property
    def templates(self) -> frozenset[str]:
        return frozenset(statement.template for statement in self.statements) - {PLAIN}

    def for_consistency(self) -> "Program":
        kept = [each for each in self.statements if not _INCONSISTENT_BY_DESIGN.search(each.template)]
        return replace(self, statements=kept)

    def source(self) -> str:
        body = "".join(each.template.format(**vars(each)) + "\n" for each in self.statements)
        words = set(re.findall(r"\w+", body))
        return _FILE.format(
            definitions="".join(f"\n\n{text}\n" for name, text in _DEFINITIONS.items() if name in words),
            attributes="".join(
                f"        self.{name} = {value}\n" for name, value in _ATTRIBUTES.items() if name in words
            ),
            body=textwrap.indent(body, " " * 8),
            results=", ".join(self.results),
            seed=self.seed,
            size=_SIZE,
        )


def generate(chance: random.Random, ops: Sequence[str]) -> Program:
    """Each mixes only a few kinds of statement, so that one common fault does not hide all others."""
    pools = [ops, *(_TEMPLATES[kind] for kind in chance.sample(sorted(_TEMPLATES), chance.randint(1, 3)))]
    statements = [
        Statement(*chance.choices(chance.choice(pools)), *chance.choices(_NAMES, k=3))
        for _ in range(chance.randint(3, 8))
    ]
    return Program(chance.randrange(1000), statements, sorted(chance.sample(_NAMES, chance.randint(1, 3))))


def opinfo_templates() -> list[str]:
    """The calls of OpInfo's differentiable ops that fit the programs' tensors. This runs in a worker."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    forms = ("{p}", "{p}, {q}", "{p}, 1", "{p}, {q}, {p}", "{p}, 0, torch.tensor([2, 0, 2, 1])")
    names = sorted({op.name for op in op_db if op.supports_autograd and op.name[0] != "_"} - _UNREPEATABLE)
    calls = ([f"torch.{name}({form})" for form in forms] for name in names)
    return list(filter(None, (next(filter(None, map(_fitted, some)), None) for some in calls)))


def _fitted(call: str) -> str | None:
    """As a statement, if it draws nothing and has a finite value and gradient wherever it is tried."""
    with suppress(Exception):
        for seed in range(4):
            torch.manual_seed(seed)
            p, q = (torch.randn(_SIZE, _SIZE, requires_grad=True) for _ in range(2))
            drawn = torch.get_rng_state()
            made = eval(call.format(p="p", q="q"), {"torch": torch, "p": p, "q": q})
            result = (made[0] if isinstance(made, tuple) else made) * p
            values = (result, *torch.autograd.grad(result.sum(), p))
            is_usable = (
                result.shape == p.shape and result.dtype == p.dtype and drawn.equal(torch.get_rng_state())
            )
            if not (is_usable and all(value.isfinite().all() for value in values)):
                return None
        picked = call + "[0]" * isinstance(made, tuple)
        return f"{{out}} = {picked}" + " * {q}" * (getattr(made, "shape", None) != p.shape)
    return None
