"""Every combination of a view, a write, a hook and a result, against eager, whatever the caller does next."""

import itertools
import warnings

import pytest
import torch
from torch.autograd import grad

from gradgauge.joint import compile

WRITES = {
    "nothing": lambda base, view: None,
    "base": lambda base, view: base.mul_(2),
    "view": lambda base, view: view.mul_(3),
    "untracked": lambda base, view: view.detach().add_(1),
}
HOOKS = ("nothing", "before", "after", "view", "logging", "retain_grad")
SHOWN = {"loss": (), "base": (0,), "view": (1,), "stored": (0, 1)}


def clip(gradient):
    return gradient.clamp(-0.5, 0.5)


def function(subject, write, hook, shown):
    kept, log = [], []

    def fn(x):
        base = x * x if subject == "intermediate" else x
        view = base[1:].t()
        if hook == "before":
            base.register_hook(clip)
        WRITES[write](base, view)
        _ = base.grad_fn, view.grad_fn  # eager crashes on hooking a view whose node is stale
        if hook in ("after", "view"):
            (base if hook == "after" else view).register_hook(clip)
        if hook == "logging":
            base.register_hook(lambda gradient: log.append(gradient.detach().clone()))
        if hook == "retain_grad":
            view.retain_grad()
        results = [(base, view)[n] for n in SHOWN[shown]]
        if shown == "stored":
            kept[:], results = results, []
        return (base * 2).sin().sum() + (view * 3).cos().sum(), *results

    return fn, kept, log


def backward(leaf, loss, shown):
    (loss + sum(y.square().sum() for y in shown)).backward()
    return [leaf.grad, *(y.grad for y in shown if y.retains_grad)]


def hooked(leaf, loss, shown):
    for y in shown:
        y.register_hook(lambda gradient: gradient.flip(0))
    return backward(leaf, loss, shown)


def written(leaf, loss, shown):
    for y in shown[-1:]:
        y.mul_(5)
    return backward(leaf, loss, shown)


def in_results(leaf, loss, shown):
    return grad(loss, [*shown, leaf], allow_unused=True)


def second_order(leaf, loss, shown):
    return grad(grad(loss, leaf, create_graph=True)[0].square().sum(), leaf)


def observed(call, kept, log, subject, use):
    """None if autograd refuses, as it does after a write to a tensor that it saved."""
    leaf = torch.linspace(-1, 1, 6).view(3, 2).requires_grad_()
    whole = torch.cat([leaf, leaf]) if subject == "view of the caller's" else leaf.clone()
    log.clear()
    loss, *shown = call(whole[:3] if len(whole) > 3 else whole)
    shown += kept
    _ = [y.grad_fn for y in shown]
    memories = [y.untyped_storage().data_ptr() for y in (whole, *shown)]
    try:
        gradients = use(leaf, loss, shown)
    except RuntimeError:
        return None
    return [loss, whole, *shown, *gradients, *log, torch.tensor([memories.index(x) for x in memories])]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("subject", ["input", "view of the caller's", "intermediate"])
def test_each_combination_gives_eagers_results(subject, write):
    for hook, shown in itertools.product(HOOKS, SHOWN):
        (fn, *state), (twin, *twins) = (function(subject, write, hook, shown) for _ in range(2))
        compiled = compile(twin, "eager", dynamic=False)
        for use in (backward, hooked, written, in_results, second_order):
            if (expected := observed(fn, *state, subject, use)) is not None:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "gradgauge runs this call in eager")
                    seen = observed(compiled, *twins, subject, use)
                where = f"hook {hook}, {shown}, {use.__name__}"
                torch.testing.assert_close(seen, expected, msg=lambda text, where=where: f"{where}: {text}")
        has_no_rule = subject == "view of the caller's" and write != "nothing"
        assert bool(compiled.stats.eager_runs) is has_no_rule


def with_no_grad_view(subject, write, shown):
    def fn(x):
        base = x * x if subject == "intermediate" else x
        WRITES[write](base, base[1:])
        tracked = base[1:]
        with torch.no_grad():
            view = tracked.t()
        results = {"alone": [], "base": [base], "tracked": [tracked], "computed": [view * view]}[shown]
        return base.sin().sum() + view.cos().sum(), view, *results

    return fn


def flags(leaf, loss, shown):
    return [torch.tensor([y.requires_grad, y.is_leaf]) for y in shown]


def leaves_grads(leaf, loss, shown):
    return [*backward(leaf, loss, shown), *(y.grad for y in shown if y.is_leaf)]


def base_written(leaf, loss, shown):
    return backward(leaf, loss + shown[-1].detach().add_(1).sum(), shown)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("subject", ["input", "intermediate"])
def test_a_view_taken_under_no_grad_is_eagers(subject, write):
    for shown in ("alone", "base", "tracked", "computed"):
        compiled = compile(fn := with_no_grad_view(subject, write, shown), "eager")
        for use in (flags, leaves_grads, hooked, written, base_written, in_results, second_order):
            expected = observed(fn, [], [], subject, use)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "gradgauge runs this call in eager")
                seen = observed(compiled, [], [], subject, use)
            where = f"{shown}, {use.__name__}"
            torch.testing.assert_close(seen, expected, msg=lambda text, where=where: f"{where}: {text}")
        assert bool(compiled.stats.eager_runs) is (subject == "input" and write != "nothing")
