"""A case whose copies lose what it shares is another program, whose verdict says nothing of it."""

import numpy as np
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.errors import UsageError

REFUSAL = "writes to memory that its copies would not share"


class Scaled(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.linear, self.array, self.write = nn.Linear(2, 2), np.ones(2, np.float32), write
        self.calls = 0
        self.register_buffer("tensor", torch.from_numpy(self.array))

    def forward(self, x):
        self.calls += 1
        self.write(self)
        return self.linear(x) * float(self.array[0]) * self.tensor[1].clone()


def check(model, *args, **options):
    return gradgauge.check(
        model, (torch.ones(3, 2), *args), backends="jit_trace", probes="first_order", **options
    )


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.tensor.add_(1),
        lambda m: m.tensor.data.add_(1),
        lambda m: m.array.fill(2),
        lambda m: m.training or m.tensor.add_(1),
        lambda m: m.calls == 10 and m.array.fill(2),
        lambda m: m.linear.weight.register_hook(lambda _: m.array.fill(2)),
        lambda m: (np.negative(m.array, out=m.array), np.negative(m.array, out=m.array)),
    ],
    ids=["tensor", "data", "array", "in eval mode", "later", "in the backward", "undone"],
)
def test_a_write_to_shared_memory_is_refused_and_changes_nothing(write, isolate):
    model = Scaled(write)
    with pytest.raises(UsageError, match=REFUSAL):
        check(model, isolate=isolate)
    assert model.array.tolist() == [1, 1]


def test_arguments_that_share_memory_are_refused_too():
    array = np.ones(2, np.float32)
    with pytest.raises(UsageError, match=REFUSAL):
        check(lambda x, t, a: x * t.add_(1) * float(a[0]), torch.from_numpy(array), array)


def test_shared_memory_that_is_only_read_is_judged():
    assert [cell.verdict for cell in check(Scaled(lambda m: None), isolate=False).cells] == ["ok"]


def test_an_argument_that_is_a_view_of_the_state_is_refused_only_if_it_is_written():
    table, weight = torch.ones(4), torch.ones(2, requires_grad=True)
    (cell,) = check(lambda x, w, head: w * head * table[1], weight, table[:2], isolate=False).cells
    assert cell.verdict == "ok"
    with pytest.raises(UsageError, match=REFUSAL):
        check(lambda x, head: x * head.add_(1) * table[1], table[:2])


def test_a_write_through_another_dtype_is_refused():
    scale = torch.ones(2)
    with pytest.raises(UsageError, match=REFUSAL):
        check(lambda x, a, bits: x * bits.add_(1).sum() * a, scale, scale.view(torch.int32))


@pytest.mark.filterwarnings("ignore:gradgauge")
@pytest.mark.parametrize(("write", "verdict"), [(lambda m: m.tensor.add_(1), "inconclusive"), (id, "ok")])
def test_watch_blames_no_compiler_for_such_a_write(write, verdict, tmp_path):
    model = gradgauge.watch(torch.compile(Scaled(write), backend="aot_eager"), output=tmp_path)
    model(torch.ones(3, 2)).sum().backward()
    assert [cell.verdict for cell in gradgauge.load_results(tmp_path).cells] == [verdict]


@pytest.mark.parametrize("isolate", [True, False])
def test_tensors_from_overlapping_slices_of_an_array_still_overlap_in_a_worker(isolate):
    """AOTAutograd sees two storages, and reads the second before it writes to the first."""
    array, weight = np.arange(4, dtype=np.float32), torch.ones(3, requires_grad=True)

    def fn(a, b):
        a.add_(1)
        return b * weight

    args = torch.from_numpy(array[:3]), torch.from_numpy(array[1:])
    results = gradgauge.check(
        fn, args, backends=["eager", "aot_eager"], probes="first_order", isolate=isolate
    )
    assert {cell.backend: cell.verdict for cell in results.cells} == {"eager": "ok", "aot_eager": "wrong"}
