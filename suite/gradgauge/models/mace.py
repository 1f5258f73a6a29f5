"""Training MACE on energies and forces."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.scenarios.potential import CUTOFF, molecule


def model(
    channels: int = 16, max_ell: int = 2, correlation: int = 2, radial: Sequence[int] = (32, 32)
) -> nn.Module:
    with importing("mace-torch"):
        from mace import modules  # before e3nn, which loads only once mace has set it up
        from mace.modules.models import o3

    return modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=max_ell,
        interaction_cls=modules.interaction_classes["RealAgnosticResidualInteractionBlock"],
        interaction_cls_first=modules.interaction_classes["RealAgnosticInteractionBlock"],
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps(f"{channels}x0e + {channels}x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=torch.zeros(3).numpy(),
        avg_num_neighbors=16.0,
        atomic_numbers=[1, 6, 8],
        correlation=correlation,
        gate=nn.functional.silu,
        radial_MLP=list(radial),
    )


def batch(positions: Tensor, one_hot: Tensor, edges: Tensor) -> dict[str, Tensor]:
    """One molecule, in the form that MACE takes."""
    return {
        "positions": positions.detach(),
        "node_attrs": one_hot,
        "edge_index": edges,
        "shifts": positions.new_zeros(edges.shape[1], 3),
        "unit_shifts": positions.new_zeros(edges.shape[1], 3),
        "cell": positions.new_zeros(3, 3),
        "batch": edges.new_zeros(positions.shape[0]),
        "ptr": torch.arange(2, device=edges.device) * positions.shape[0],
    }


def loss(result: dict[str, Tensor]) -> Tensor:
    return 0.01 * result["energy"].square().mean() + result["forces"].square().mean()


def case(atoms: int = 24, **sizes: Any) -> Case:
    positions, elements, edges = molecule(atoms)
    potential, data = model(**sizes), batch(positions, torch.eye(3)[elements % 3], edges)
    weights = [name for name, weight in potential.named_parameters() if weight.requires_grad]
    return Case(potential, (data,), {"training": True}, wrt=weights, loss=loss)
