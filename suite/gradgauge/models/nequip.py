"""Training NequIP on energies and forces."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.scenarios.potential import CUTOFF, molecule


def model(features: int, l_max: int, layers: int) -> nn.Module:
    with importing("nequip", "nequip"):
        from nequip.model import NequIPGNNModel
        from nequip.utils.global_state import set_global_state

    dtype, state = torch.get_default_dtype(), torch.get_rng_state()
    set_global_state()  # which also seeds torch, and makes float64 the default
    torch.set_default_dtype(dtype)
    torch.set_rng_state(state)
    return NequIPGNNModel(
        seed=int(torch.randint(2**31, ())),
        model_dtype="float32",
        type_names=["H", "C", "O"],
        r_max=CUTOFF,
        num_layers=layers,
        l_max=l_max,
        parity=False,
        num_features=features,
        avg_num_neighbors=16.0,
    )


def batch(atoms: int) -> dict[str, Tensor]:
    """Two molecules, since NequIP compiles no batch of one."""
    (first, kinds, edges), (second, more_kinds, more_edges) = molecule(atoms // 2), molecule(atoms // 2 + 1)
    counts = torch.tensor([len(first), len(second)])
    return {
        "pos": torch.cat([first, second]),
        "atom_types": torch.cat([kinds, more_kinds]) % 3,
        "edge_index": torch.cat([edges, more_edges + len(first)], 1),
        "batch": torch.arange(2).repeat_interleave(counts),
        "num_atoms": counts,
    }


class Forces(nn.Module):
    """The model also returns its inputs and features, which no training uses."""

    def __init__(self, potential: nn.Module) -> None:
        super().__init__()
        self.potential = potential

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        result = self.potential(dict(batch))
        return {key: result[key] for key in ("total_energy", "forces")}


def loss(result: dict[str, Tensor]) -> Tensor:
    return 0.01 * result["total_energy"].square().mean() + result["forces"].square().mean()


def case(atoms: int = 24, features: int = 8, l_max: int = 1, layers: int = 2) -> Case:
    potential = Forces(model(features, l_max, layers))
    weights = [name for name, weight in potential.named_parameters() if weight.requires_grad]
    return Case(potential, (batch(atoms),), wrt=weights, more_inputs=[(batch(atoms + 6),)], loss=loss)
