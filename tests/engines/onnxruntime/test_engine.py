import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import gradgauge
from gradgauge.base.objects import pytree
from gradgauge.engines.onnxruntime import OnnxRuntimeEngine
from gradgauge.scenarios.potential import Potential, molecule

pytest.importorskip("onnxruntime")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", str(tmp_path / "cache"))


def built(fn, *inputs, **options):
    with torch.no_grad():
        return OnnxRuntimeEngine(**options).build(make_fx(fn, tracing_mode="fake")(*inputs), inputs)


def test_a_strided_input_is_read_in_its_own_order():
    x = torch.rand(4, 6).t()[::2]
    torch.testing.assert_close(built(lambda x: (x.exp(),), x).run([x])[0], x.exp())


def test_a_plain_input_does_not_vouch_for_the_next():
    x = torch.rand(4, 4)
    made = built(lambda x: (x.exp(),), x)
    for given in (x, x.t(), x, torch._neg_view(x), x, torch._efficientzerotensor(4, 4), x[:1].expand(4, 4)):
        torch.testing.assert_close(made.run([given])[0], given.clone().exp())


@pytest.mark.parametrize("other", [torch.rand(3), torch.rand(4).double(), torch.rand(4, device="meta")])
def test_an_input_of_another_kind_is_refused(other):
    made = built(lambda x: (x.exp(),), torch.rand(4))
    made.run([torch.rand(4)])
    with pytest.raises(ValueError, match=r"built for float32\[4\]"):
        made.run([other])


def test_several_threads_lose_no_update_to_a_repeated_row():
    def fn(x, rows, values):
        return (x.index_put([rows], values, accumulate=True),)

    inputs = [torch.zeros(4, 64), torch.randint(0, 4, (100_000,)), torch.ones(100_000, 64)]
    made = built(fn, *inputs, threads=2)
    assert not made.in_torch
    assert torch.equal(made.run(list(inputs))[0], fn(*inputs)[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.t().mv(x[:, 0]),
        lambda x: functional.avg_pool2d(x[None, None], 2, divisor_override=3),
        lambda x: x.scatter_reduce(0, torch.zeros(4, 4, dtype=torch.long), x, "mean"),
        lambda x: torch.native_layer_norm(x, [4], None, None, 1e-5)[2],
        lambda x: functional.softplus(x * 10, threshold=1),
    ],
    ids=["transposed mv", "divisor", "scatter mean", "layer norm statistics", "softplus threshold"],
)
def test_ops_with_faulty_translations_still_give_eagers_values(fn):
    x = torch.rand(4, 4)
    torch.testing.assert_close(built(lambda x: (fn(x),), x).run([x])[0], fn(x))


def test_a_dtype_without_a_kernel_stays_in_pytorch():
    x, weight = torch.rand(1, 1, 4, 4).bfloat16(), torch.rand(1, 1, 2, 2).bfloat16()
    made = built(lambda x, weight: (functional.conv2d(x, weight),), x, weight)
    assert made.in_torch == ("aten.convolution.default",)


def conv_net():
    layers = (
        nn.Conv2d(3, 4, 3, 2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 2, groups=2),
    )
    return nn.Sequential(*layers), torch.randn(2, 3, 13, 13)


def transformer_block():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 5, 8)


@pytest.mark.parametrize("make", [conv_net, transformer_block])
def test_forward_and_backward_run_wholly_in_the_engine(make):
    model, x = make()
    compiled = gradgauge.compile(model, engine="onnxruntime")
    got, expected = (
        torch.autograd.grad(fn(x).sin().sum(), list(model.parameters())) for fn in (compiled, model)
    )
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert compiled.stats.backward_runs and not compiled.stats.in_torch


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install "gradgauge[onnx]"' in OnnxRuntimeEngine().unavailable(torch.device("cpu"))


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def uses_its_size(x):
    return x.mean(0), x.var(0), x / x.shape[0] ** 0.5, x[1:] - x[:-1], torch.cat([x, x]).digamma()


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (lambda: Potential(8, 1), molecule),
        (lambda: uses_its_size, lambda rows: (leaf(rows, 3),)),
        (lambda: conv_net()[0], lambda rows: (leaf(rows, 3, 13, 13),)),
        (lambda: transformer_block()[0], lambda rows: (leaf(rows, 5, 8),)),
    ],
    ids=["potential", "arithmetic on sizes", "conv", "transformer"],
)
def test_one_build_serves_every_size(make, arguments):
    fn = make()
    compiled = gradgauge.compile(fn, engine="onnxruntime")
    for rows in (12, 7, 12, 9):
        args = arguments(rows)
        wanted = list(fn.parameters()) if isinstance(fn, nn.Module) else args
        got, expected = (
            (
                made := pytree.tensors(each(*args)),
                torch.autograd.grad(sum(y.sin().sum() for y in made), wanted),
            )
            for each in (compiled, fn)
        )
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
    assert (compiled.stats.traces, compiled.stats.builds) == (1, 2)


def test_a_saved_potential_takes_new_sizes_without_a_build(tmp_path):
    model = Potential(8, 1).eval().requires_grad_(False)
    compiled = gradgauge.compile(model, engine="onnxruntime")
    compiled(*molecule(12))
    compiled.save(tmp_path / "potential")
    loaded, args = gradgauge.joint.load(tmp_path / "potential"), molecule(20)
    torch.testing.assert_close(loaded(*args), model(*args))
    assert loaded.stats.builds == 0


def test_a_rule_that_needs_a_fixed_size_costs_a_build_for_each():
    def fn(x):
        return x.cumprod(0)

    compiled = gradgauge.compile(fn, engine="onnxruntime")
    for rows in (4, 9):
        x = torch.rand(rows, 2)
        torch.testing.assert_close(compiled(x), fn(x))
    assert (compiled.stats.traces, compiled.stats.builds) == (1, 2)
