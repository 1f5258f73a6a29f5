"""`cudagraphs=True`, and capture by hand, on a real GPU."""

import copy

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.scenarios import force_training, pinn

pytestmark = pytest.mark.cuda


def twins(model, **options):
    """The compiled model, and a copy for eager."""
    return gradgauge.compile(model.cuda(), **options), copy.deepcopy(model)


def network(*more):
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), *more, nn.Linear(32, 4))


def trained(model, loss_of, steps=30):
    torch.manual_seed(1)
    optimiser, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(steps):
        optimiser.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimiser.step()
    return losses, list(model.state_dict().values()), torch.rand(3, device="cuda")


def on_fresh_data(model):
    return model(torch.randn(16, 8, device="cuda")).square().mean()


def on_case(case):
    args = [x.cuda() if isinstance(x, torch.Tensor) else x for x in case.args]
    return case.fn, lambda model: (case.loss or torch.sum)(model(*args))


TASKS = {
    "dropout_and_batch_norm": lambda: (network(nn.Dropout(), nn.BatchNorm1d(32)), on_fresh_data),
    "rewritten": lambda: on_case(pinn.case(points=64, width=16)),
    "forces": lambda: on_case(force_training.case(atoms=16, width=8, layers=1)),
}


@pytest.mark.parametrize("task", TASKS)
def test_training_by_replays_follows_eager(task):
    model, loss_of = TASKS[task]()
    compiled, plain = twins(model, cudagraphs=True)
    torch.testing.assert_close(trained(compiled, loss_of), trained(plain, loss_of), rtol=1e-3, atol=1e-4)
    assert compiled.stats.cuda_graph_runs >= 50, compiled.stats


def test_no_result_saved_tensor_or_gradient_is_overwritten_by_a_later_call():
    def kept(model):
        x, outputs = torch.zeros(16, 8, device="cuda", requires_grad=True), []
        for step in range(6):
            outputs.append(model(x + step))
        return outputs, [torch.autograd.grad(y.square().sum(), x) for y in outputs]

    compiled, plain = twins(network(), cudagraphs=True)
    torch.testing.assert_close(kept(compiled), kept(plain), rtol=1e-4, atol=1e-5)
    assert compiled.stats.cuda_graph_runs


def test_sizes_that_keep_changing_stop_being_captured():
    compiled, plain = twins(network(), cudagraphs=True, dynamic=True)
    for rows in range(2, 40):
        x = torch.randn(rows, 8, device="cuda")
        torch.testing.assert_close(compiled(x), plain(x))
    assert 0 < compiled.stats.cuda_graph_runs <= 8


@pytest.mark.parametrize(
    "fn", [lambda x: torch.linalg.eigvalsh(x + x.T), lambda x: x * torch.rand(()), lambda x: x.cpu().sin()]
)
def test_what_needs_the_host_is_launched_as_usual(fn):
    compiled, x = gradgauge.compile(fn, cudagraphs=True), torch.randn(4, 4, device="cuda")
    for seed in range(4):
        found = [(torch.manual_seed(seed), each(x))[1] for each in (compiled, fn)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert (compiled.stats.cuda_graph_runs, compiled.stats.eager_runs) == (0, 0)


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_a_step_captured_by_hand_replays_eagers_gradients_on_new_data(cudagraphs):
    def step(model):
        return torch.autograd.grad(model(points), list(model.parameters()))

    compiled, plain = twins(pinn.case(points=64, width=16).fn, cudagraphs=cudagraphs)
    points, graph = torch.rand(64, 2, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(compiled), step(compiled)
    with torch.cuda.graph(graph):
        gradients = step(compiled)
    points.uniform_()
    graph.replay()
    torch.testing.assert_close(gradients, step(plain), rtol=1e-3, atol=1e-4)
    assert not compiled.stats.eager_runs


def test_a_saved_model_and_an_exported_one_run_on_the_gpu(tmp_path):
    compiled, plain = twins(network().requires_grad_(False))
    compiled(x := torch.randn(16, 8, device="cuda"))
    compiled.save(tmp_path / "model.joint")
    compiled.export(tmp_path / "model.pt2")
    loaded = (
        gradgauge.joint.load(tmp_path / "model.joint"),
        torch._inductor.aoti_load_package(str(tmp_path / "model.pt2")),
    )
    for model in loaded:
        torch.testing.assert_close(model(x), plain(x))
