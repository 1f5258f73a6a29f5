"""The way of compiling that a model's own library ships, for MACE and NequIP."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from gradgauge.backends.base import Compiled, copy_modes
from gradgauge.backends.dynamo import Counted, TorchCompile, forget_compiled_frames
from gradgauge.base.objects.generators import same_draws
from gradgauge.errors import Unfit


class _Rebuilt(Counted):
    """Both libraries make a new module."""

    def __init__(self, original: Any, made: Any, real: Any, *, compiles_itself: bool) -> None:
        super().__init__(made, real, own_blocks=compiles_itself)
        self.module, self._original = made, original
        self.follow_mode()

    def follow_mode(self) -> None:
        assert self.module is not None
        copy_modes(self._original, self.module)


class LibraryCompile(TorchCompile):
    traces_with_dynamo = False

    def __init__(self) -> None:
        super().__init__("inductor")

    def compile(self, fn: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        forget_compiled_frames()
        for name, part in {
            "": fn,
            **(dict(fn.named_children()) if isinstance(fn, nn.Module) else {}),
        }.items():
            library = type(part).__module__.partition(".")[0]
            if prepared := {"mace": _prepared_mace, "nequip": _prepared_nequip}.get(library):
                made = prepared(part)
                if name:
                    made, inner = copy.copy(fn), made
                    made._modules = {**fn._modules, name: inner}
                compiled = _Rebuilt(fn, made, self._real(), compiles_itself=library == "nequip")
                if library == "mace" and not name:
                    compiled.fn = partial(_with_tracked_positions, compiled.fn)
                return compiled
        raise Unfit("only the stock models of MACE and NequIP come with a way to compile them")

    def recipe(self) -> None:  # type: ignore[override]
        return None


def _with_tracked_positions(run: Callable[..., Any], batch: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """MACE leaves this to its caller once it is compiled."""
    batch["positions"].requires_grad_()
    return run(batch, *args, **kwargs)


def _prepared_nequip(model: Any) -> Any:
    from nequip.nn.compile import CompileGraphModel

    return CompileGraphModel(model.model, model_input_fields=model.model.irreps_in)


def _prepared_mace(model: Any) -> Any:
    """As MACE's own calculator prepares it, but with the same weights. e3nn's scripted code is left out."""
    from mace.tools.compile import prepare
    from mace.tools.scripts_utils import extract_config_mace_model

    weights = dict(model.named_parameters())
    config = extract_config_mace_model(model)
    if "error" in config:
        raise Unfit(f"MACE cannot prepare this model: {config['error']}")
    first = next(iter(weights.values()))
    with same_draws([first]), torch.no_grad():
        made = prepare(type(model))(**config).to(first.device, first.dtype)
    made.load_state_dict(model.state_dict(), strict=False)
    for name in weights.keys() & dict(made.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        setattr(made.get_submodule(owner), attribute, weights[name])
    return made
