"""What differs on a GPU. These run on a real one, and without one on the imitation."""

import contextvars
import copy
import io
import threading
from contextlib import nullcontext
from importlib import import_module
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.base.objects.pytree import tensors
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.case import Case
from gradgauge.case.prepared import prepare
from gradgauge.engines.eager import EagerEngine
from gradgauge.probes import PROBES
from gradgauge.runner.catalog import known_faults
from gradgauge.runner.in_process import InProcess
from gradgauge.runner.isolation import Isolation
from gradgauge.scenarios import force_training, pinn
from gradgauge.steps.interpreter import really_eager

pytestmark = pytest.mark.cuda


def leaf(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


def watched_verdict(tmp_path, model, x, backend="eager"):
    compiled = gradgauge.watch(torch.compile(model, backend=backend), output=tmp_path)
    compiled(x).square().sum().backward()
    (cell,) = gradgauge.load_results(tmp_path).cells
    return cell.verdict, cell.detail


@pytest.fixture(autouse=True)
def _own_state():
    torch.compiler.reset()
    with torch.autograd.set_multithreading_enabled(True):
        yield


@pytest.mark.parametrize("probe", [probe for probe in PROBES if probe != "reload"])
def test_eager_passes_each_probe_though_its_sums_come_in_any_order(probe):
    def scattered(x, weight, index):
        return torch.zeros_like(x).index_add(0, index, (x @ weight).sin()).tanh()

    args = leaf(12, 3), leaf(3, 3), torch.arange(12, device="cuda") % 4
    (cell,) = gradgauge.check(scattered, args, backends="eager", probes=probe, isolate=False).cells
    assert cell.verdict == "ok" or (probe, cell.verdict) == ("hooks", "inconclusive"), cell.detail


def test_training_on_forces_is_compiled():
    case = force_training.case(atoms=8, width=4, layers=1)
    results = gradgauge.check(
        case, backends="joint_eager", probes="first_order", device="cuda", isolate=False
    )
    assert results.cells[0].verdict == "ok", results.cells[0].detail


class Generated(nn.Module):
    """It copies its scripted code by saving it, as e3nn's modules do."""

    def __init__(self):
        super().__init__()
        self.code = torch.jit.trace(nn.BatchNorm1d(3).eval(), torch.ones(2, 3))

    def __deepcopy__(self, memo):
        duplicate = copy.copy(self)
        duplicate._modules = {"code": torch.jit.load(io.BytesIO(self.code.save_to_buffer()))}
        return duplicate

    def forward(self, x):
        return self.code(x)


def test_a_module_that_copies_its_own_scripted_code_is_moved():
    prepared = prepare(Case(Generated(), (torch.ones(2, 3),)), torch.device("cuda"), torch.float64)
    assert (prepared.original.fn.code.running_mean.device.type, prepared.original.fn.code.weight.dtype) == (
        "cuda",
        torch.float64,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "ok"), (1.05, "wrong")])
def test_watch_allows_a_convolution_the_rounding_of_tf32_and_no_more(tmp_path, scale, verdict):
    def other_algorithm(graph, _):
        return lambda *args: [
            y * scale / 3 for y in graph(*(x * 3 if x.dim() == 4 and len(x) == 2 else x for x in args))
        ]

    found = watched_verdict(
        tmp_path, nn.Conv2d(3, 4, 3, bias=False).cuda(), leaf(2, 3, 6, 6), other_algorithm
    )
    assert found[0] == verdict, found


def test_watch_sees_the_threads_own_state(tmp_path):
    local = threading.local()
    local.sign = -1.0
    found = watched_verdict(tmp_path, lambda x: x.sin() * getattr(local, "sign", 1.0), leaf(4))
    assert found[0] == "ok", found


def test_watch_keeps_the_default_device(tmp_path):
    with torch.device("cuda"):
        found = watched_verdict(tmp_path, lambda x: x.sin() * torch.arange(4), leaf(4))
    assert found[0] == "ok", found


def test_watch_makes_no_copy_that_could_crowd_the_step_out(tmp_path, monkeypatch):
    model = nn.Linear(256, 256).cuda()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    monkeypatch.setattr("gradgauge.case.model_copy.ModelCopy.copy", None)
    compiled = gradgauge.watch(torch.compile(model, backend="eager"), output=tmp_path)
    compiled(leaf(2, 256)).sum().backward()
    (cell,) = gradgauge.load_results(tmp_path).cells
    assert cell.verdict == "inconclusive" and "no room" in cell.detail


def test_the_reference_runs_its_backward_where_torchscript_is_unoptimised():
    x, threads = leaf(2), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    with really_eager():
        x.sin().sum().backward()
    assert threads == [threading.get_ident()]


def test_seeding_the_gpus_generator_in_a_compiled_function_is_not_ignored():
    def noisy(x):
        torch.cuda.manual_seed(3)
        return x + torch.rand_like(x)

    compiled, x = gradgauge.compile(noisy, "eager"), leaf(4)
    torch.cuda.manual_seed(3)
    with pytest.warns(RuntimeWarning, match="seeds the random generator"):
        found = [compiled(x) for _ in range(3)]
    torch.testing.assert_close(found, [noisy(x)] * 3)


def test_a_backward_is_built_under_the_callers_context():
    setting, seen = contextvars.ContextVar("setting", default=0), []

    class Noting(EagerEngine):
        def build(self, *args):
            seen.append(setting.get())
            return super().build(*args)

    setting.set(1)
    gradgauge.compile(torch.sin, Noting())(leaf(4)).sum().backward()
    assert seen == [1, 1]


def capturing():
    return torch.cuda.graph(torch.cuda.CUDAGraph()) if torch.version.cuda else imitation().capturing()


def side_stream():
    torch.cuda.synchronize()
    return torch.cuda.stream(torch.cuda.Stream()) if torch.version.cuda else imitation().side_stream()


def imitation():
    return __import__("python_side")


def pinn_step():
    case = pinn.case(points=8, width=4)
    compiled, points = gradgauge.compile(case.fn.cuda(), "eager"), case.args[0].cuda()
    return compiled, lambda: torch.autograd.grad(compiled(points), list(case.fn.parameters()))


def test_a_warm_call_can_be_captured_though_the_backstop_is_due():
    compiled, step = pinn_step()
    step()
    assert compiled.stats.rewrites
    with side_stream():
        step(), step()
    with capturing():
        for _ in range(10):
            step()
    assert (compiled.stats.traces, compiled.stats.backward_runs, compiled.stats.eager_runs) == (2, 13, 0)


def test_a_capture_runs_in_eager_rather_than_leave_a_rewritten_derivative_unchecked():
    compiled, step = pinn_step()
    step()
    with pytest.warns(RuntimeWarning, match="Warm up on a side stream"), capturing():
        step()
    step()
    assert (compiled.stats.traces, compiled.stats.eager_runs) == (1, 1)


def test_the_thread_that_waits_for_a_backward_is_no_other_thread():
    x, seen, idle = leaf(2), [], threading.Timer(60, print)
    x.register_hook(lambda _: seen.append(others_run_user_code()))
    idle.start()
    x.sin().sum().backward()
    idle.cancel()
    assert seen == [False]


def test_timings_that_compile_side_by_side_are_all_taken():
    backends = ["eager", "joint_eager"]
    results = gradgauge.check(torch.sin, (leaf(4),), backends=backends, probes="first_order", timing=True)
    assert [timing.backend for timing in results.timings] == backends


def test_a_cell_compiles_its_kernels_on_its_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    reply = Isolation(60, 3, None).run(
        "threads", lambda: import_module("torch._inductor.config").compile_threads
    )
    assert reply.value == 3


def test_a_cell_in_this_process_touches_no_other_gpu(monkeypatch):
    x, touched = leaf(4), set()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: int(gpu == 0))
    monkeypatch.setattr(torch.random, "fork_rng", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: touched.add(device.index))
    InProcess().run("nothing", x.sin)
    assert touched == {0}


@pytest.mark.parametrize("name", known_faults())
def test_each_case_of_the_corpus_runs_on_the_gpu(name):
    given = resolve_name(known_faults()[name]["_target_"])()
    prepared = prepare(given if isinstance(given, Case) else Case(*given), torch.device("cuda"))
    with prepared.original.installed():
        results = tensors(prepared.original.fn(*prepared.inputs.args, **prepared.inputs.kwargs))
    assert any(result.is_cuda for result in results)
