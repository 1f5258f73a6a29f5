import torch
from torch import nn

import gradgauge


def test_joint_eager_passes_every_probe_with_evidence():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    results = gradgauge.check(model, torch.randn(5, 3, requires_grad=True), backends=["joint_eager"])
    cells = {cell.probe: cell for cell in results.cells}
    assert {probe: str(cell.verdict) for probe, cell in cells.items()} == dict.fromkeys(
        ["first_order", "second_order", "vmap_grad", "switch", "reshape", "reload"], "ok"
    )
    assert all(cell.evidence["forward"] for cell in cells.values())
    assert cells["second_order"].evidence["backward"]
