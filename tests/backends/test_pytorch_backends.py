import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.backends.dynamo import TorchCompile, TracedAutograd
from gradgauge.scenarios import warmup_switch
from planting import judged, leaf, needs_torchscript, swapped_for, tampering

SCRIPTS = [pytest.param(name, marks=needs_torchscript) for name in ("jit_script", "jit_trace")]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        hidden = self.norm(self.linear(x))
        return torch.sigmoid(hidden) * hidden + x


def isolated(fn, args, backend, probe="first_order", **options):
    (cell,) = gradgauge.check(fn, args, backends=[backend], probes=[probe], **options).cells
    return cell


@pytest.mark.parametrize("backend", [*SCRIPTS, "aot_eager", "make_fx", "export"])
def test_a_plain_module_is_right_with_evidence(backend):
    cell = judged(Gated(), (leaf(5, 3),), backend)
    assert cell.verdict == "ok", cell.detail
    assert cell.evidence["forward"] >= 5


def test_inductor_shows_that_its_backward_ran():
    cell = isolated(lambda x: x.sin() * x, (leaf(5),), "inductor")
    assert cell.verdict == "ok"
    assert cell.evidence["backward"] >= 5


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="this torch has no trace_autograd_ops"
)
def test_tracing_autograd_trains_a_loss_on_forces():
    def loss(weight, positions):
        positions = positions.detach().requires_grad_()
        (forces,) = torch.autograd.grad((weight * positions).sin().sum(), positions, create_graph=True)
        return forces.square().sum()

    args = leaf(3), torch.randn(3)
    assert judged(loss, args, TracedAutograd("aot_eager")).verdict == "ok"


@needs_torchscript
@pytest.mark.parametrize("backend", ["fuser_legacy", "fuser_nnc"])
def test_a_fuser_fuses_the_forward_and_the_backward(backend):
    cell = isolated(warmup_switch.case(3, 4), (), backend)
    assert cell.verdict == "ok", cell.detail
    assert cell.evidence["forward"] > 0
    assert cell.evidence["backward"] > 0


@needs_torchscript
def test_a_fuser_with_nothing_to_fuse_is_not_compiled():
    def product(a, b):
        return a @ b

    assert isolated(product, (leaf(2, 2), leaf(2, 2)), "fuser_nnc").verdict == "not_compiled"


@needs_torchscript
def test_onednn_fuses_where_no_gradient_is_needed():
    from gradgauge.runner.specs import BackendSpec

    backend = BackendSpec.named("fuser_onednn").build()
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval().requires_grad_(False)
    with backend.switches(), torch.no_grad():
        compiled = backend.compile(model, (), {})
        with compiled.watching():
            for _ in range(4):
                compiled.fn(torch.randn(2, 3, 8, 8))
    assert compiled.evidence().forward > 0


def test_nvfuser_is_unavailable_on_the_cpu_with_a_remedy():
    cell = judged(torch.sin, (leaf(3),), "fuser_nvfuser")
    assert cell.verdict == "unavailable"
    assert "Use " in cell.detail


def test_inductor_without_a_compiler_is_unavailable(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    cell = judged(torch.sin, (leaf(3),), "inductor")
    assert cell.verdict == "unavailable"
    assert "Install g++" in cell.detail


@needs_torchscript
def test_torchscript_reports_who_differentiates_each_op():
    def fn(x):
        return torch.cumsum(torch.tanh(x) * x + 1, 0)

    evidence = judged(fn, (leaf(4),), "jit_script").evidence
    assert "aten::tanh" in evidence["own_formulas"]
    assert evidence["left_to_autograd"] == ["aten::cumsum"]


def test_a_fallback_to_eager_is_no_pass():
    hidden = torch.compiler.disable(lambda x: x.sin())
    assert judged(lambda x: hidden(x), (leaf(3),), "aot_eager").verdict == "not_compiled"


def test_a_compiled_forward_around_an_eager_backward_is_no_pass():
    hidden = torch.compiler.disable(lambda x, scale: x.sin() * scale)
    cell = judged(lambda x, scale: hidden(x, scale + 1), (leaf(3), torch.ones(3)), "aot_eager")
    assert cell.verdict == "not_compiled"
    assert "backward" in cell.detail


def test_options_reach_torch_compile():
    def broken(x):
        torch._dynamo.graph_break()
        return x.sin()

    assert judged(broken, (leaf(3),), "aot_eager").verdict == "ok"
    cell = judged(broken, (leaf(3),), ("aot_eager", {"fullgraph": True}))
    assert cell.verdict == "error"
    assert cell.params["options"] == {"fullgraph": True}


def test_a_compile_function_is_marked_as_judged_on_values():
    cell = judged(torch.sin, (leaf(3),), lambda fn: fn)
    assert cell.verdict == "ok"
    assert cell.evidence["values_only"]


@needs_torchscript
def test_the_reference_runs_a_warm_script_unoptimised():
    def larger(a, b):
        return torch.max(a * 2, b * 2) * 1.5

    scripted, args = (
        torch.jit.script(larger),
        (torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)),
    )
    for _ in range(4):
        scripted(*args).sum().backward()
    assert judged(scripted, args, swapped_for(larger)).tensors[0].error == 0


@pytest.mark.parametrize("backend", [*SCRIPTS, "export"])
def test_a_saved_module_is_right_in_a_new_process(backend):
    cell = isolated(Gated(), (leaf(5, 3),), backend, "reload")
    assert cell.verdict == "ok", cell.detail
    assert "the gradient for linear.weight" in {tensor.name for tensor in cell.tensors}


def test_a_trace_takes_and_returns_a_tensordict():
    from tensordict import TensorDict

    batch = TensorDict({"x": leaf(4, 2), "kind": torch.arange(4)}, batch_size=[4])
    cell = judged(lambda td: td.set("y", td["x"].sin()), (batch,), "make_fx")
    assert cell.verdict == "ok", cell.detail


@pytest.mark.cuda
@pytest.mark.parametrize(
    "backend",
    [
        "eager",
        SCRIPTS[0],
        pytest.param("fuser_nnc", marks=needs_torchscript),
        "aot_eager",
        "inductor",
        "inductor_cudagraphs",
    ],
)
def test_a_module_is_judged_and_timed_on_the_gpu(backend):
    results = gradgauge.check(
        Gated(), (leaf(64, 3),), backends=backend, probes="first_order", device="cuda", timing=True
    )
    assert results.environment["device"] == "cuda"
    assert results.cells[0].verdict == "ok", results.cells[0].detail
    assert (results.timings[0].eager_peak_bytes > 0, results.timings[0].tf32) == (True, False)


@pytest.mark.cuda
def test_tf32_hides_no_fault_on_the_gpu():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh()).cuda()
    assert judged(model, (leaf(8, 16, 16, 16).cuda(),), tampering(lambda g: g * 1.001)).verdict == "wrong"


def test_a_dynamo_backend_named_by_its_path_may_leave_the_backward_to_autograd():
    backend = TorchCompile("torch._dynamo.backends.debugging.eager")
    cell = judged(Gated(), (leaf(5, 3),), backend)
    assert (cell.verdict, "backward" in cell.evidence) == ("ok", False)
    assert cell.evidence["forward"] >= 5
