import torch

from planting import judged


def test_a_refusal_of_the_models_own_create_graph_is_an_error():
    def forces(x):
        energy = (x.sin().cos() @ x.T).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].detach() * x

    # With symbolic sizes, the backward is compiled before torch knows that its graph must be kept.
    def dynamic(fn):
        return torch.compile(fn, backend="aot_eager", dynamic=True)

    cell = judged(forces, (torch.randn(5, 3, requires_grad=True),), dynamic)
    assert cell.verdict == "error" and "donated" in cell.detail
