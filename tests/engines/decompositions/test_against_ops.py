"""Each decomposition against the op that it replaces, on drawn arguments."""

import math

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from gradgauge.engines.decompositions import LACKING, PLAINER, attention

aten = torch.ops.aten
RULES = {**LACKING, **PLAINER}
CALLS = {}
TIES = (-1.0, 0.0, 0.0, 1.0, 2.0)
AWKWARD = (*TIES, *TIES, math.inf, -math.inf, math.nan)


def calls(*names):
    """Registers a function that draws `(args, kwargs)` or `args` for these ops."""

    def register(make):
        for name in names:
            packet, _, overload = name.partition(".")
            CALLS[getattr(getattr(aten, packet), overload or "default")] = (name, make)
        return make

    return register


class Draw:
    def __init__(self, data):
        self.data = data
        self.generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))

    def int(self, low, high):
        return self.data.draw(st.integers(low, high))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return self.data.draw(st.booleans())

    def pick(self, *choices):
        return self.data.draw(st.sampled_from(choices))

    def shape(self, fewest=1, smallest=1):
        return self.ints(self.int(fewest, 3), smallest, 4)

    def dim(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def indices(self, shape, low, high):
        return torch.randint(low, high, tuple(shape), generator=self.generator)

    def tensor(self, shape, among=None):
        if among is None:
            return torch.randn(tuple(shape), generator=self.generator, dtype=torch.float64)
        return torch.tensor(among, dtype=torch.float64)[self.indices(shape, 0, len(among))]

    def awkward(self, shape):
        return self.tensor(shape, self.pick(None, TIES, AWKWARD, (-math.inf,)))

    def bounds(self):
        return self.pick(None, self.int(-6, 6)), self.pick(None, 2**63 - 1, self.int(-6, 6)), self.int(1, 3)


def axes_of(name):
    return int(next(letter for letter in name if letter.isdigit()))


@calls("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(draw, name):
    shape, batch = draw.shape(), draw.shape(fewest=0, smallest=0)
    x = draw.tensor(shape)
    if name != "_unsafe_index_put" and draw.int(0, 3) == 0:
        skipped = draw.int(0, len(shape) - 1)
        mask = draw.indices(shape[skipped : draw.int(skipped + 1, len(shape))], 0, 2).bool()
        return x, [None] * skipped + [mask], draw.tensor(()), draw.flag()
    indices = [
        draw.indices([draw.pick(1, length) for length in batch], -size, size) if draw.flag() else None
        for size in shape
    ]
    assume(any(index is not None for index in indices))
    sizes = aten.index(x, indices).shape
    return x, indices, draw.awkward(sizes[draw.pick(0, 0, draw.int(0, len(sizes))) :]), True


@calls("index_add")
def _index_add(draw, _):
    shape = draw.shape()
    dim, count = draw.dim(shape), draw.int(0, 40)
    sizes = [count if axis == dim % len(shape) else size for axis, size in enumerate(shape)]
    index = draw.indices([count], 0, shape[dim]).to(draw.pick(torch.int32, torch.int64))
    return (draw.tensor(shape), dim, index, draw.awkward(sizes)), {"alpha": draw.pick(1, -2.5)}


@calls("scatter_add", "scatter.value")
def _scatter(draw, name):
    shape = draw.shape()
    dim = draw.dim(shape)
    sizes = [draw.int(0, 9 if axis == dim % len(shape) else size) for axis, size in enumerate(shape)]
    source = draw.awkward([size + draw.int(0, 1) for size in sizes]) if name == "scatter_add" else -1.5
    return draw.tensor(shape), dim, draw.indices(sizes, 0, shape[dim]), source


@calls("embedding", "embedding_dense_backward")
def _embedding(draw, name):
    rows, shape = draw.int(1, 5), draw.shape(fewest=0)
    indices = draw.indices(shape, 0, rows)
    if name == "embedding":
        return draw.tensor([rows, 3]), indices
    return draw.awkward([*shape, 3]), indices, rows, draw.int(-1, rows - 1), draw.flag()


@calls("index.Tensor", "_unsafe_index.Tensor")
def _index(draw, _):
    shape = draw.shape()
    dim = draw.int(0, len(shape) - 1)
    return draw.tensor(shape), [None] * dim + [draw.indices(draw.shape(fewest=0), -shape[dim], shape[dim])]


@calls("convolution", "convolution_backward")
def _convolution(draw, name):
    axes = 1 if name == "convolution" else draw.int(1, 3)
    groups, transposed = draw.int(1, 2), draw.flag()
    inputs, outputs = draw.ints(2, 1, 2)
    kernel, stride, dilation = draw.ints(axes, 1, 3), draw.ints(axes, 1, 3), draw.ints(axes, 1, 2)
    extra = [draw.int(0, max(pair) - 1) * transposed for pair in zip(stride, dilation, strict=True)]
    x = draw.tensor([draw.int(1, 2), groups * inputs, *draw.ints(axes, 5, 7)])
    weight = draw.tensor(
        [*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *kernel]
    )
    geometry = (stride, draw.ints(axes, 0, 2), dilation, transposed, extra, groups)
    if name == "convolution":
        return x, weight, draw.tensor([groups * outputs]), *geometry
    grad = draw.tensor(aten.convolution(x, weight, None, *geometry).shape)
    return grad, x, weight, [groups * outputs], *geometry, [True, True, True]


def _window(draw, axes):
    kernel = draw.ints(axes, 1, 3)
    x = draw.awkward([*draw.ints(draw.int(1, 2), 1, 2), *draw.ints(axes, 5, 7)])
    return x, kernel, draw.pick([], draw.ints(axes, 1, 3)), [draw.int(0, size // 2) for size in kernel]


@calls(*(f"max_pool{axes}d_with_indices{side}" for axes in (2, 3) for side in ("", "_backward")))
def _max_pool(draw, name):
    args = (*_window(draw, axes_of(name)), draw.ints(axes_of(name), 1, 2), draw.flag())
    if not name.endswith("backward"):
        return args
    values, indices = getattr(aten, name.removesuffix("_backward"))(*args)
    return draw.awkward(values.shape), *args, indices


@calls("avg_pool2d_backward", "avg_pool3d_backward")
def _avg_pool(draw, name):
    args = (*_window(draw, axes_of(name)), draw.flag(), draw.flag(), draw.pick(None, None, 3))
    return draw.awkward(getattr(aten, name.removesuffix("_backward"))(*args).shape), *args


@calls("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_pool(draw, name):
    axes = axes_of(name)
    return draw.awkward([2, 2, *draw.ints(axes, 1, 6)]), draw.tensor([2, 2, *draw.ints(axes, 1, 6)])


@calls(*(str(op).split(".")[1] for op in LACKING if "upsample" in str(op)))
def _resize(draw, name):
    axes = axes_of(name)
    before = draw.ints(axes, 1, 4)
    after = [size * draw.int(1, 3) for size in before] if "nearest" in name else draw.ints(axes, 1, 7)
    corners = () if "nearest" in name else (draw.flag(),)
    return draw.tensor([2, 2, *after]), after, [2, 2, *before], *corners


@calls(*(f"{kind}_pad{axes}d_backward" for kind in ("reflection", "replication") for axes in (1, 2, 3)))
def _pad_backward(draw, name):
    x, padding = draw.tensor([2, 2, *draw.ints(axes_of(name), 3, 4)]), draw.ints(2 * axes_of(name), 0, 2)
    return draw.tensor(getattr(aten, name.removesuffix("_backward"))(x, padding).shape), x, padding


@calls("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(draw, name):
    length = draw.pick(1, 3, 5, attention.QUERY_BLOCK + 3)
    sources, heads, causal = draw.int(1, 5), draw.int(1, 2), draw.flag()
    most_groups = 1 if torch.__version__ < "2.9" else 2  # the kernel in torch 2.8 lacks grouped queries
    query = draw.tensor([2, heads * draw.int(1, most_groups), length, 4])
    key, value = draw.tensor([2, heads, sources, 4]), draw.tensor([2, heads, sources, 4])
    # Many rows come out masked throughout.
    mask = draw.tensor(draw.pick([length, sources], [2, 1, 1, sources]), (0.0, 0.5, -math.inf, -math.inf))
    kwargs = {"attn_mask": None if causal or draw.flag() else mask, "scale": draw.pick(None, 0.3)}
    if not name.endswith("backward"):
        return (query, key, value, 0.0, causal), kwargs
    made = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, **kwargs)
    return (draw.tensor(query.shape), query, key, value, *made, 0.0, causal), kwargs


@calls("_safe_softmax", "cumprod", "unbind.int")
def _along_a_dimension(draw, _):
    shape = draw.shape()
    return draw.tensor(shape, draw.pick(None, TIES, (0.0, 1.0, -math.inf), (-math.inf,))), draw.dim(shape)


@calls("var.correction", "var_mean.correction")
def _variance(draw, _):
    shape = draw.shape(smallest=2)
    kwargs = {"correction": draw.pick(None, 0, 1, 0.5), "keepdim": draw.flag()}
    return (draw.tensor(shape) + 1e4, draw.pick(None, [draw.dim(shape)])), kwargs


@calls("_native_batch_norm_legit_no_training")
def _batch_norm(draw, _):
    weight, bias = (draw.tensor([3]) if draw.flag() else None for _ in range(2))
    return (
        draw.tensor([2, 3, *draw.shape(fewest=0)]),
        weight,
        bias,
        draw.tensor([3]),
        draw.tensor([3]).abs(),
        0.1,
        1e-5,
    )


@calls("silu_backward", "softplus", "softplus_backward")
def _activation(draw, name):
    x = draw.tensor([12]) * draw.pick(0, 1, 30, 1000)
    grad = () if name == "softplus" else (draw.tensor([12]),)
    return *grad, x, *(() if name == "silu_backward" else (draw.pick(1, 0.5, 3), draw.pick(20, 1)))


@calls("log1p")
def _near_zero_and_far(draw, _):
    return (draw.tensor([12]).abs() * draw.pick(0, 1e-12, -1e-3, 1, 1e20),)


@calls("zeros", "ones", "_efficientzerotensor")
def _fresh(draw, _):
    return (draw.shape(fewest=0, smallest=0),), {"dtype": draw.pick(None, torch.int64, torch.bool)}


@calls("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero", "fill.Scalar")
def _like(draw, name):
    x = draw.tensor(draw.shape(fewest=0)).to(draw.pick(torch.float32, torch.int32))
    sizes = (draw.shape(),) if name.startswith("new") else ()
    value = (2.5,) if "full" in name or "fill" in name else ()
    kwargs = {} if name in ("zero", "fill.Scalar") else {"dtype": draw.pick(None, torch.float64)}
    return (x, *sizes, *value), kwargs


@calls(
    "empty.memory_format", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"
)
def _empty(draw, name):
    x = draw.tensor(draw.shape())
    like = (x,) if name.startswith("new") or name == "empty_like" else ()
    layout = (x.stride(),) if "strided" in name else (list(range(x.dim())),) if "permuted" in name else ()
    return *like, *(() if name == "empty_like" else (list(x.shape),)), *layout


@calls("copy")
def _copy(draw, _):
    shape = draw.shape()
    return draw.tensor(shape).to(draw.pick(torch.float32, torch.int64)), draw.tensor(
        shape[draw.int(0, 1) :]
    ) * 3


@calls("_to_copy")
def _to_copy(draw, _):
    return (draw.tensor(draw.shape()) * 3,), {
        "dtype": draw.pick(None, torch.int32),
        "device": torch.device("cpu"),
    }


@calls("expand")
def _expand(draw, _):
    shape = draw.shape(fewest=0)
    sizes = [draw.pick(-1, draw.int(1, 3) if size == 1 else size) for size in shape]
    return draw.tensor(shape), [*draw.ints(draw.int(0, 2), 1, 2), *sizes]


@calls("t", "transpose.int", "permute")
def _transpose(draw, name):
    shape = draw.ints(draw.int(1, 3), 1, 2)
    if name == "permute":
        return draw.tensor(shape), draw.data.draw(st.permutations(range(-len(shape), 0)))
    return (
        (draw.tensor(shape[:2]),) if name == "t" else (draw.tensor(shape), draw.dim(shape), draw.dim(shape))
    )


@calls("slice.Tensor", "slice_scatter", "slice_backward")
def _slice(draw, name):
    shape = draw.ints(draw.int(1, 3), 1, 6)
    x, dim, (start, end, step) = draw.tensor(shape), draw.dim(shape), draw.bounds()
    part = draw.awkward(aten.slice(x, dim, start, end, step).shape)
    if name == "slice_backward":
        return part, shape, dim, start or 0, 2**63 - 1 if end is None else end, step
    return x, *((part,) if name == "slice_scatter" else ()), dim, start, end, step


@calls("select_scatter", "select_backward")
def _select(draw, name):
    shape = draw.shape()
    x, dim = draw.tensor(shape), draw.dim(shape)
    part, index = draw.awkward(x.select(dim, 0).shape), draw.int(-shape[dim], shape[dim] - 1)
    return (x, part, dim, index) if name == "select_scatter" else (part, shape, dim, index)


@calls("diagonal_backward")
def _diagonal(draw, _):
    shape = draw.shape(fewest=2)
    first, second = draw.data.draw(st.permutations(range(len(shape))))[:2]
    offset = draw.int(1 - shape[first], shape[second] - 1)
    return (
        draw.awkward(torch.zeros(shape).diagonal(offset, first, second).shape),
        shape,
        offset,
        first,
        second,
    )


@calls("split.Tensor", "split_with_sizes")
def _split(draw, name):
    sizes = [*draw.ints(draw.int(0, 2), 0, 3), 1]
    return (
        draw.tensor([2, sum(sizes)]),
        sizes if name == "split_with_sizes" else draw.int(1, 4),
        draw.pick(1, -1),
    )


@calls("cat", "stack")
def _join(draw, name):
    rows = [2] * draw.int(1, 3) if name == "stack" else [*draw.ints(draw.int(0, 2), 0, 1), 2]
    return [draw.tensor([count, 3]) for count in rows], draw.int(-3, 2) if name == "stack" else draw.pick(
        0, -2
    )


@calls("constant_pad_nd")
def _constant_pad(draw, _):
    return draw.tensor([5, 5]), draw.ints(2 * draw.int(1, 2), -2, 2), draw.pick(0, -math.inf)


@calls("sum", "mean", "prod", "max", "min", "amax", "amin", "sum.dim_IntList", "mean.dim")
def _reduce_a_scalar(draw, name):
    return draw.awkward([]), *(([draw.pick(0, -1)], draw.flag()) if "dim" in name else ())


@calls("all", "any", "all.dim", "any.dim", "all.dims", "any.dims")
def _quantify_a_scalar(draw, name):
    dims = {"": (), "dim": (draw.pick(0, -1), draw.flag()), "dims": (draw.pick(None, [], [0]), draw.flag())}
    return torch.tensor(draw.flag()), *dims[name.partition(".")[2]]


@calls("mv", "addmv")
def _matrix_vector(draw, name):
    rows, columns = draw.ints(2, 1, 4)
    product = draw.tensor([rows, columns]), draw.tensor([columns])
    if name == "mv":
        return product
    return (draw.tensor(draw.pick([], [1], [rows])), *product), {
        "beta": draw.pick(0, 2),
        "alpha": draw.pick(1, 3),
    }


CUDAS_OWN = EFFICIENT, EFFICIENT_BACKWARD, CUDNN = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_rules_for_cudas_attention_give_what_attention_gives(device, causal):
    grad, *tensors = (x.requires_grad_() for x in torch.randn(4, 2, 2, 5, 8, device=device).unbind())
    bias = None if causal else torch.randn(2, 2, 5, 5, device=device, requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, bias, is_causal=causal)
    gradients = torch.autograd.grad(expected, [x for x in (*tensors, bias) if x is not None], grad)
    made = RULES[EFFICIENT](*tensors, bias, True, 0.0, causal)
    got = RULES[EFFICIENT_BACKWARD](grad, *tensors, bias, *made, 0.0, [True] * 4, causal)
    inferred = RULES[CUDNN](*tensors, bias, False, 0.0, causal)
    torch.testing.assert_close(
        [made[0], inferred[0], *got[: len(gradients)]], [expected, expected, *gradients], rtol=1e-4, atol=1e-4
    )


def test_every_decomposition_has_arguments_to_be_tested_on():
    assert {*CALLS, *CUDAS_OWN} == set(RULES)


@pytest.mark.parametrize("op", CALLS, ids=str)
@settings(
    max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_a_decomposition_gives_what_its_op_gives(op, data):
    name, make = CALLS[op]
    call = make(Draw(data), name)
    args, kwargs = call if isinstance(call[-1], dict) else (call, {})
    got = RULES[op](*args, **kwargs)
    # If a rule declined every call, Hypothesis would fail the test for want of examples.
    assume(got is not NotImplemented)
    expected = op(*args, **kwargs)
    if "empty" in name:
        expected = torch.zeros_like(expected)
    torch.testing.assert_close(got, expected, equal_nan=True)
