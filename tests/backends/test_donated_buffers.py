import torch

from planting import judged, leaf


def test_a_refusal_of_the_models_own_create_graph_is_an_error():
    def forces(x):
        energy = (x.sin().cos() @ x.T).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].detach() * x

    def refusing(x):
        raise RuntimeError("This backward function was compiled with non-empty donated buffers")

    cell = judged(forces, (leaf(5, 3),), lambda fn: refusing)
    assert cell.verdict == "error" and "donated" in cell.detail
