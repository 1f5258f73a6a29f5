"""The graph takes a dense copy of an input that has gaps. Nothing may show that."""

import pytest
import torch
from torch.nn import functional

from gradgauge.joint import compile

LAYOUTS = {
    "own": lambda x: x[:6].view(3, 2).clone(),
    "offset": lambda x: x[12:].view(3, 2),
    "wide gaps": lambda x: x.view(3, 6)[:, :2],
    "transposed gaps": lambda x: x.view(2, 9)[:, ::3].t(),
    "unfolded": lambda x: x[:4].unfold(0, 2, 1),
    "expanded": lambda x: x[:2].expand(3, 2),
}


def write_through_reshape(x):
    y = x * 2
    y.reshape(-1)[1] += 1  # a view only if `y` is contiguous
    return y


def assert_like_eager(fn, compiled):
    for layout in LAYOUTS.values():
        found = []
        for f in (compiled, fn):
            torch.manual_seed(0)
            x = torch.arange(1.0, 19, requires_grad=True)
            y = f(layout(x))
            found.append((y, torch.autograd.grad(y.square().sum(), x)))
        torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "fn",
    [functional.dropout, write_through_reshape, lambda x: (x * 2).as_strided((2, 2), (1, 1)) * 1],
    ids=["dropout", "reshape", "as_strided"],
)
def test_a_result_is_laid_out_as_eager_would(fn):
    assert_like_eager(fn, compile(fn, "eager", fullgraph=True))


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x[1:].storage_offset(),
        lambda x: x[1:].stride(0),
        lambda x: x._is_view(),
        lambda x: x.untyped_storage().nbytes(),
        lambda x: x.detach().untyped_storage().nbytes(),
    ],
    ids=["offset", "stride", "view", "storage", "storage of a view"],
)
def test_code_that_asks_where_an_input_lies_gets_eagers_answer(ask):
    def fn(x):
        return x * (1 + ask(x))

    with pytest.warns(RuntimeWarning, match="in eager"):
        assert_like_eager(fn, compile(fn, "eager"))


def test_code_that_reads_a_weights_version_follows_it():
    weight = torch.ones(3)

    def fn(x):
        return x * weight._version

    compiled = compile(fn, "eager")
    with pytest.warns(RuntimeWarning, match="in eager, because it asks for _version"):
        for version in range(3):
            assert compiled(torch.ones(())) == version
            weight.mul_(2)


def test_a_write_to_a_resolved_conjugate_leaves_the_input_alone():
    compiled, x = compile(lambda x: x.resolve_conj().mul_(2), "eager"), torch.full((2,), 1j)
    assert compiled(x).tolist() == x.tolist() == [2j, 2j]
    with pytest.warns(RuntimeWarning, match="in eager"):
        assert compiled(x.conj()).tolist() == [-4j, -4j]
    assert x.tolist() == [2j, 2j]


def test_a_handler_in_the_function_cannot_swallow_that_refusal(in_eager):
    weight = torch.ones(3)

    def fn(x):
        try:
            return x * weight._version
        except Exception:  # as for an inference tensor, which has no version
            return x * 0

    compiled = compile(fn, "eager")
    assert in_eager(compiled, torch.ones(()), because="_version") == 0
    weight.mul_(2)
    assert compiled(torch.ones(())) == 1


@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 3, 1, 4), (2, 1, 3, 3, 3)])
def test_channels_last_is_kept_where_a_size_is_1(shape):
    is_3d = len(shape) == 5
    conv = (torch.nn.Conv3d if is_3d else torch.nn.Conv2d)(shape[1], 4, 3, padding=1)
    model = torch.nn.Sequential(conv, torch.nn.Dropout())
    compiled, x = compile(model, "eager", fullgraph=True), torch.randn(shape)
    for image in (x, x.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)):
        found = []
        for f in (compiled, model):
            torch.manual_seed(0)
            found.append(f(image))
        torch.testing.assert_close(*found, check_stride=True)


def test_code_that_reads_the_stride_of_a_single_row_gets_eagers_answer(in_eager):
    compiled = compile(lambda x: x * x.stride(0), "eager")
    assert compiled(torch.ones(1, 3)).tolist() == [[3, 3, 3]]
    assert in_eager(compiled, torch.ones(3, 1).t(), because="size 1").tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("name", [lambda node: type(node).__name__, lambda node: node.name(), str])
def test_code_that_asks_which_op_made_an_input_gets_eagers_answer(name, in_eager):
    compiled, x = (
        compile(lambda y: y * ("Add" in name(y.grad_fn)), "eager"),
        torch.ones((), requires_grad=True),
    )
    assert in_eager(compiled, x * 2, because="grad_fn") == 0
    assert compiled(x + 1) == 2


def test_code_that_asks_whether_an_input_has_a_grad_fn_is_compiled(agrees):
    x = torch.ones(2, requires_grad=True)
    agrees(lambda y: y * (2 if y.grad_fn else 3), (x,), (x * 2,), fullgraph=True)


@pytest.mark.parametrize("order", [1, 2])
def test_a_hook_may_unpack_a_saved_tensor_in_another_layout(order):
    def fn(x):
        return ((x @ weight).tanh() @ weight).sin().sum()

    def gradient(f):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
            y = f(x)
        for _ in range(order):
            y = torch.autograd.grad(y.sum(), weight, create_graph=order > 1)[0]
        return y

    weight, x = torch.randn(6, 6, requires_grad=True), torch.randn(5, 6)
    torch.testing.assert_close(gradient(compile(fn, fullgraph=True)), gradient(fn), rtol=1e-4, atol=1e-4)
