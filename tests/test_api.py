import copy
import random
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.errors import UsageError
from planting import leaf, needs_torchscript, tampering

FIRST = ["first_order"]
SCALE = torch.tensor(2.0, requires_grad=True)


class Scaled(nn.Module):
    def forward(self, x):
        return x * SCALE


def gradients(cell):
    return {tensor.name.split(" for ")[1] for tensor in cell.tensors if " for " in tensor.name}


@pytest.mark.parametrize("isolate", [True, False])
def test_the_model_and_the_random_state_are_left_as_found(isolate):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model[0].weight.grad = torch.ones(3, 3)
    x = leaf(4, 3)
    before = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        random.getstate(),
        np.random.get_state()[1],
    )
    results = gradgauge.check(
        lambda x: model(x), (x,), backends=["eager"], probes=["switch"], isolate=isolate
    )
    assert results.cells[0].verdict == "ok"
    assert all(torch.equal(value, before[0][name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), before[1])
    assert random.getstate() == before[2]
    assert (np.random.get_state()[1] == before[3]).all()
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(model[0].weight.grad, torch.ones(3, 3))
    assert x.grad is None


@pytest.mark.parametrize("isolate", [True, False])
def test_gradients_reach_closures_globals_and_modules_passed_as_arguments(isolate):
    scaled, inner = Scaled(), nn.Linear(3, 3, bias=False)
    results = gradgauge.check(
        lambda head, x: head(scaled(inner(x))),
        (nn.Linear(3, 1, bias=False), torch.randn(2, 3)),
        backends="aot_eager",
        probes=FIRST,
        isolate=isolate,
    )
    assert results.cells[0].verdict == "ok"
    assert gradients(results.cells[0]) == {"SCALE", "inner.weight", "head.weight"}


def test_a_non_leaf_argument_stays_one_in_the_worker():
    (cell,) = gradgauge.check(lambda x: x.mul_(2), leaf(3).exp(), backends="eager", probes=FIRST).cells
    assert cell.verdict == "ok"


@needs_torchscript
def test_scripted_parts_move_to_the_worker():
    def double(x):
        return x * 2

    parts = torch.jit.script(nn.Linear(3, 3, bias=False)), torch.jit.script(double)
    (cell,) = gradgauge.check(
        lambda x: parts[1](parts[0](x)), leaf(2, 3), backends="eager", probes=FIRST
    ).cells
    assert cell.verdict == "ok"
    assert gradients(cell) == {"x", "parts[0].weight"}


def test_a_case_that_cannot_be_pickled_runs_here_with_a_warning():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.warns(UserWarning, match="ran in this one"):
        assert gradgauge.check(model, torch.ones(2), backends="eager", probes=FIRST).cells[0].verdict == "ok"


def test_assert_gradients_raises_with_the_faults_sentence():
    gradgauge.assert_gradients(torch.sin, leaf(3), backends=[tampering(lambda g: g)], probes=FIRST)
    with pytest.raises(AssertionError, match=r"mine, first_order: wrong.*off by 200%"):
        gradgauge.assert_gradients(torch.sin, leaf(3), backends={"mine": tampering(torch.neg)}, probes=FIRST)


@pytest.mark.parametrize(("backend", "probe"), [("fuser_nvfuser", "first_order"), ("aot_eager", "reload")])
def test_assert_gradients_does_not_pass_what_it_could_not_judge(backend, probe):
    with pytest.raises(AssertionError, match=backend):
        gradgauge.assert_gradients(torch.sin, leaf(3), backends=backend, probes=probe)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": ["inducter"]}, "Did you mean 'inductor'"),
        ({"backends": [("aot_eager", {"dynamc": True})]}, "dynamc"),
        ({"probes": []}, "at least one"),
        ({"device": "tpu"}, "Unknown device"),
    ],
)
def test_a_wrong_call_names_its_cause(options, message):
    with pytest.raises(UsageError, match=message):
        gradgauge.check(torch.sin, leaf(3), **{"backends": "eager", **options})


def test_a_script_without_a_main_guard_can_check_its_own_classes(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import torch, gradgauge, warnings
        warnings.filterwarnings("error", message="The case could not move")
        print("started")
        def act(x):
            return torch.tanh(x) * 3
        class Block(torch.nn.Module):
            def forward(self, x):
                return act(x)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), Block())
        backends = ["aot_eager", "jit_script" if hasattr(torch.jit, "script") else "make_fx"]
        results = gradgauge.check(model, torch.ones(3, 2), backends=backends, probes="first_order")
        print(*[cell.verdict for cell in results.cells])
        """)
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert run.stdout == "started\nok ok\n", run.stderr
