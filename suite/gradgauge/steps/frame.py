"""The variables of one running call, which its steps read and write."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradgauge.base.objects import pytree
from gradgauge.base.objects.graph import leaves_under
from gradgauge.case import Inputs
from gradgauge.case.model_copy import ModelCopy
from gradgauge.steps.observation import Observation
from gradgauge.steps.standalone import cotangent

Cotangents = dict[tuple[str, str], Tensor]


@dataclass(frozen=True)
class Setup:
    """A copy's tensors by name. Gradients are taken for the `targets` among the `leaves`.

    `arguments` may be given stand-ins for some of the leaves.
    """

    arguments: Callable[..., Inputs]
    name_tensors: Callable[[Inputs], dict[str, Tensor]]
    leaves: dict[str, Tensor]
    targets: dict[str, Tensor]


@dataclass
class Frame:
    """One side of one call.

    Attributes:
        own_module: The compiled module, where the backend has one.
        mode: Surrounds each forward.
        cotangents: By variable and result. Both sides and all replays share them, whatever their dtypes.
        variables: Named results that require grad, for later steps to differentiate.
        results: What each forward returned, by variable.
        inputs: The arguments of the latest forward.
    """

    fn: Callable[..., Any]
    model_copy: ModelCopy
    own_module: nn.Module | None
    is_reference: bool
    setup: Setup
    mode: Callable[[], AbstractContextManager[object]]
    seed: int
    cotangents: Cotangents
    seen: Observation
    cleanup: ExitStack
    variables: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    handles: list[Any] = field(default_factory=list)
    inputs: Inputs = field(default_factory=lambda: Inputs(()))
    given: dict[str, Tensor] = field(default_factory=dict)

    @property
    def modules(self) -> dict[str, nn.Module]:
        return self.model_copy.reach().modules

    def pass_in(self, inputs: Inputs) -> None:
        self.inputs, self.given = inputs, self.setup.name_tensors(inputs)

    def evaluate(self, fn: Callable[..., Any], inputs: Inputs) -> Any:
        with self.mode():
            result = fn(*inputs.args, **inputs.kwargs)
        self.seen.returned = True
        return result

    def held(self) -> dict[str, Tensor]:
        """The tensors in the latest arguments and in the modules' attributes, under a reproducer's names."""
        places = {"args": self.inputs.args, "kwargs": self.inputs.kwargs}
        for name, module in self.modules.items():
            own = {
                key: value for key, value in vars(module).items() if key not in ("_parameters", "_buffers")
            }
            places |= {f"{name}.{key}".lstrip("."): value for key, value in own.items()}
        named = (entry for root, place in places.items() for entry in pytree.named_leaves(place, root))
        return {name: leaf for name, leaf in named if isinstance(leaf, Tensor)}

    def show(self, result: Any, root: str, suffix: str = "") -> dict[str, Tensor]:
        return self.seen.show(result, root, suffix)

    def show_gradients(
        self, what: str, gradients: Mapping[str, Tensor | None], of_leaves: bool = True
    ) -> None:
        self.seen.show_gradients(what, gradients, of_leaves)

    def protect_strays(self, results: Mapping[str, Tensor]) -> None:
        """Note the leaves that have no name. One may be the user's own, so its `.grad` is put back."""
        known = {*map(id, self.setup.leaves.values()), *self.seen.strays}
        for key, leaf in leaves_under(results.values()).items():
            if key not in known:
                self.seen.strays[key] = leaf
                self.cleanup.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None

    def cotangents_for(self, variable: str, results: Mapping[str, Tensor]) -> list[Tensor]:
        return [self._cotangent((variable, name), like) for name, like in results.items()]

    def _cotangent(self, key: tuple[str, str], like: Tensor) -> Tensor:
        weights = self.cotangents.get(key)
        if weights is None or weights.shape != like.shape:
            weights = cotangent(self.seed, key, like.shape, like.dtype)
            self.cotangents.setdefault(key, weights)
        weights = weights.to(like.device, like.dtype, copy=True)
        return weights.sparse_mask(like.detach().coalesce()) if like.is_sparse else weights
