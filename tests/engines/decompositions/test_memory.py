import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.engines.decompositions import attention, convolution, pooling, scatter


def row_sums(n):
    return scatter.row_sums, (torch.empty(n, 4), torch.empty(n, dtype=torch.long), n)


def attention_backward(n):
    x = torch.empty(1, 1, n, 4)
    return attention.attention_backward, (x, x, x, x, x, torch.empty(1, 1, n), 0.0, True)


def convolution_backward(n):
    x = torch.empty(2, 2, n)
    geometry = ([1], [1], [1], False, [0], 1, [True] * 3)
    return convolution.convolution_backward, (x, x, torch.empty(2, 2, 3), [2], *geometry)


def max_pool_backward(n):
    x, y = torch.empty(1, 1, n, 8), torch.empty(1, 1, n // 2, 4)
    return pooling.max_pool_backward, (2, y, x, [2], [2], [0], [1], False, y.long())


def peak_elements(rule, args):
    """The most elements that are alive at once, if each value is freed after its last use."""
    tensors = [arg.to("meta") for arg in args if isinstance(arg, torch.Tensor)]

    def call(*given):
        remaining = iter(given)
        return rule(*(next(remaining) if isinstance(arg, torch.Tensor) else arg for arg in args))

    nodes = list(make_fx(call)(*tensors).graph.nodes)
    last_use = {read: node for node in nodes for read in node.all_input_nodes}
    size = {node: value.numel() for node in nodes if isinstance(value := node.meta.get("val"), torch.Tensor)}
    alive = peak = 0
    for node in nodes:
        alive += size.get(node, 0)
        peak = max(peak, alive)
        alive -= sum(size.get(read, 0) for read in node.all_input_nodes if last_use[read] is node)
    return peak


@pytest.mark.parametrize("make", [row_sums, attention_backward, convolution_backward, max_pool_backward])
def test_eight_times_the_input_takes_about_eight_times_the_memory(make):
    assert peak_elements(*make(2400)) < 10 * peak_elements(*make(300))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 49), min_size=1, max_size=70), st.sampled_from([1, 2, 4, 16]))
def test_more_keys_than_one_sort_takes_are_merged_in_order(keys, run):
    assert scatter.ascending(torch.tensor(keys), 50, run).tolist() == sorted(keys)


def test_sums_are_right_beyond_the_longest_sort():
    count = 3 * scatter.LONGEST_SORT + 1
    values, rows = torch.randn(count, 2, dtype=torch.float64), torch.randint(0, 7, (count,))
    expected = torch.zeros(9, 2, dtype=torch.float64).index_add(0, rows, values)
    torch.testing.assert_close(scatter.row_sums(values, rows, 9), expected)
