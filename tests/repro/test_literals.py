import pytest
import torch

from gradgauge.backends.recipe import Recipe
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.spec import ArgumentSource, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.diagnosis.repro.source.listing import Listing
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.spelling import Input

_TENSORS = {
    "float32": lambda: torch.randn(2, 3),
    "float64": lambda: torch.randn(3, dtype=torch.float64),
    "bfloat16": lambda: torch.randn(3).bfloat16(),
    "complex": lambda: torch.randn(3, dtype=torch.complex64),
    "special": lambda: torch.tensor([float("nan"), float("-inf"), -0.0, 1e-42]),
    "scalar": lambda: torch.tensor(2**40),
    "empty": lambda: torch.empty(0, 3),
    "transposed": lambda: torch.randn(3, 2).t(),
    "expanded": lambda: torch.randn(3, 1).expand(3, 4),
    "large": lambda: torch.randn(30, 30).half(),
    "large complex": lambda: torch.randn(300, dtype=torch.complex128),
    "large mask": lambda: torch.randn(300) > 0,
}


@pytest.mark.parametrize("kind", _TENSORS)
def test_an_input_comes_back_with_its_values_dtype_and_strides(kind):
    data = _TENSORS[kind]()
    series = ScriptSeries((ScriptCall("call", 0, (Forward(),), (), ()),))
    example = ArgumentSource((Input("x", "x", data),), ("x",))
    draft = ReproSpec(Listing(), "None", (example,), (series,), Recipe("eager", "model"), (), is_case=False)
    scope = {}
    exec(script.write(draft).text, scope)
    (read,) = scope["inputs"]()
    torch.testing.assert_close(read, data, rtol=0, atol=0, equal_nan=True, check_stride=True)
