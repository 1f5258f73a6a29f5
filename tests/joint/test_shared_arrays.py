"""NumPy arrays that share their memory with a tensor or with each other."""

import threading

import numpy as np
import pytest
import torch

from gradgauge.errors import UsageError
from gradgauge.joint import compile, load


@pytest.fixture(params=["alone", "beside_a_thread"], autouse=True)
def _threads(request):
    """Beside another thread, a trace is made on copies of the arrays."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    if request.param == "alone":
        done.set()
    thread.start()
    thread.join(None if done.is_set() else 0)
    yield
    done.set()
    thread.join()


def _write_then_read(x, written, read):
    written[0] = 5.0
    return x * read[0]


@pytest.mark.parametrize(
    "pair",
    [
        lambda a: (a, torch.from_numpy(a)),
        lambda a: (torch.from_numpy(a), a),
        lambda a: (t := torch.ones(2), t.numpy()),
        lambda a: (np.from_dlpack(t := torch.ones(2)), t),
        lambda a: (a, a[:1]),
        lambda a: (a[::-1], torch.from_numpy(a[1:])),
    ],
    ids=["array", "tensor", "numpy", "dlpack", "slice", "reversed"],
)
def test_a_write_to_shared_memory_runs_in_eager(pair, in_eager):
    written, read = pair(np.ones(2))
    if isinstance(written, np.ndarray) and not written.flags.writeable:
        pytest.skip("this NumPy imports DLPack memory as read-only")
    compiled = compile(_write_then_read, "eager")
    assert in_eager(compiled, torch.ones(()), written, read, because="NumPy array shares memory") == 5


def test_a_trace_of_separate_memory_is_not_used_for_shared_memory(in_eager):
    compiled, whole = compile(_write_then_read, "eager"), np.ones(4)
    assert compiled(torch.ones(()), whole[:2], torch.from_numpy(whole[2:])) == 1
    assert compiled.stats.eager_runs == 0
    shared = whole[2:], torch.from_numpy(whole[2:])
    assert in_eager(compiled, torch.ones(()), *shared, because="NumPy array shares memory") == 5


def test_a_loaded_model_refuses_a_write_to_shared_memory(tmp_path):
    compiled, whole = compile(_write_then_read, "eager"), np.ones(2)
    compiled(torch.ones(()), np.ones(2), torch.from_numpy(np.ones(2)))
    compiled.save(tmp_path / "model.joint")
    with pytest.raises(UsageError, match="NumPy array shares memory"):
        load(tmp_path / "model.joint")(torch.ones(()), whole, torch.from_numpy(whole))


def test_shared_memory_that_is_only_read_compiles():
    array, count = np.ones(2), torch.zeros(())
    table = torch.from_numpy(array)
    compiled = compile(lambda x: x * table[0] * array[1] + count.add_(1), "eager", fullgraph=True)
    assert compiled(torch.ones(())) == 2
    array[:] = 2, 3
    assert compiled(torch.ones(())) == 8


def test_reading_the_base_of_a_slice_runs_in_eager(in_eager):
    whole = np.array([1.0, 2.0])
    compiled = compile(lambda x, part: x * part.base[1], "eager")
    assert in_eager(compiled, torch.ones(()), whole[:1], because="base of a NumPy array's slice") == 2
    whole[1] = 3
    assert compiled(torch.ones(()), whole[:1]) == 3


def _undone_in_numpy(x, array, read):
    array[0] += 4
    y = x * read[0]
    array[0] -= 4
    return y


def _undone_in_torch(x, array, read):
    return _undone_in_numpy(x, torch.from_numpy(array), read)


@pytest.mark.parametrize("fn", [_undone_in_numpy, _undone_in_torch])
@pytest.mark.parametrize("view", [torch.from_numpy, np.ndarray.view])
@pytest.mark.parametrize("is_traced_apart", [False, True])
def test_a_write_that_is_undone_is_still_a_write(fn, view, is_traced_apart, in_eager):
    compiled, array = compile(fn, "eager"), np.ones(2)
    if is_traced_apart:
        assert compiled(torch.ones(()), array, view(np.ones(2))) == 1
        assert compiled.stats.eager_runs == 0
    assert in_eager(compiled, torch.ones(()), array, view(array), because="(shares memory|differs from)") == 5
    assert array[0] == 1 and array.flags.writeable
