"""Python state that changes between calls gives eager's result, with few traces or with a warning."""

import collections
import configparser
import ctypes
import dataclasses
import gc
import itertools
import logging
import math
import queue
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script as jit_script  # torch 2.16 has it only here

from gradgauge.joint import compile

pytestmark = pytest.mark.filterwarnings("error:gradgauge")
SCALES = {"backward": 1.0}


@torch.library.custom_op("gradgauge_test::scale_gradient", mutates_args=())
def scale_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


scale_gradient.register_fake(torch.empty_like)
scale_gradient.register_autograd(lambda ctx, g: g * SCALES["backward"])


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.gains, self.named = 1.0, [1.0], {"a": 1.0}

    def forward(self, x):
        return x * self.gain * self.gains[0] * self.named["a"]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return g * -ctx.strength, None


def matched(x, thing):
    match thing:
        case Slotted(value):
            return x * value


def in_library(source):
    """A module whose code counts as an installed library's."""
    module = types.ModuleType("library")
    module.__file__ = "/site-packages/library.py"
    exec(__builtins__["compile"](source, module.__file__, "exec"), vars(module))
    return module


def places():
    """For each kind of place, a function that reads it and one that sets it."""
    space, slotted, config = (
        types.SimpleNamespace(v=1.0, pair=(0, 1.0), log=[1.0]),
        Slotted(),
        types.ModuleType("config"),
    )
    config.W_1, script, weights, array = (
        1.0,
        jit_script(Scripted()),
        nn.ParameterDict({"a": 1.0}),
        np.ones(1),
    )
    mapping, chain, parser = (
        collections.UserDict(v=1.0),
        collections.ChainMap({"v": 1.0}),
        configparser.ConfigParser(),
    )
    parser["loss"], holder, tagged, text = (
        {"v": "1"},
        type("Holder", (), {"v": 1.0}),
        torch.ones(()),
        bytearray(b"\1"),
    )
    library = in_library(
        "OPTIONS = {'v': 1.0}\ndef helper(): return OPTIONS['v']\ndef f(x): return x * helper()"
    )
    tagged.v, function = 1.0, library.f
    patched = in_library("def helper(): return 1.0\ndef f(x): return x * helper()")
    logger, event, replaced = logging.Logger("gains", 1), threading.Event(), holder()
    swapped, objects = type("Holder", (), {"v": 1.0})(), np.array([Slotted()])
    return {
        "library_function": (patched.f, lambda v: setattr(patched, "helper", lambda: v)),
        "logger": (lambda x: x * logger.level, lambda v: logger.setLevel(int(v))),
        "event": (lambda x: x + x * event.is_set(), lambda v: event.clear() if int(v) % 2 else event.set()),
        "whole_dict": (lambda x: x * replaced.v, lambda v: setattr(replaced, "__dict__", {"v": v})),
        "whole_class": (
            lambda x: x * swapped.v,
            lambda v: setattr(swapped, "__class__", type("Holder", (), {"v": v})),
        ),
        "object_array": (lambda x: x * objects[0].value, lambda v: setattr(objects[0], "value", v)),
        "attribute": (lambda x: x * vars(space)["v"], lambda v: setattr(space, "v", v)),
        "tuple": (lambda x: x * max(space.pair), lambda v: setattr(space, "pair", (0, v))),
        "growing_list": (lambda x: x * space.log[-1], space.log.append),
        "match": (lambda x: matched(x, slotted), lambda v: setattr(slotted, "value", v)),
        "module": (lambda x: x * getattr(config, f"W_{1}"), lambda v: setattr(config, "W_1", v)),
        "script": (script, lambda v: setattr(script, "gain", float(v))),
        "script_list": (script, lambda v: setattr(script, "gains", [float(v)])),
        "script_dict": (script, lambda v: setattr(script, "named", {"a": float(v)})),
        "parameter_dict": (lambda x: x * sum(weights.values()), lambda v: weights.update({"a": v})),
        "array": (lambda x: x * array.sum(), array.fill),
        "user_dict": (lambda x: x * sum(mapping.values()), lambda v: mapping.update(v=v)),
        "chain_map": (lambda x: x * chain["v"], lambda v: chain.update(v=v)),
        "text": (lambda x: x * parser.getfloat("loss", "v"), lambda v: parser.set("loss", "v", str(v))),
        "class": (lambda x: x * holder().v, lambda v: setattr(holder, "v", v)),
        "tensor_attribute": (lambda x: x * tagged.v, lambda v: setattr(tagged, "v", v)),
        "bytes": (lambda x: x * text[0], lambda v: text.__setitem__(0, int(v))),
        "library": (lambda x: function(x), lambda v: library.OPTIONS.update(v=v)),
        "custom_op": (lambda x: scale_gradient(x), lambda v: SCALES.update(backward=v)),
    }


def with_gradient(fn, *args):
    x = torch.linspace(-1, 2.2, 4, requires_grad=True)
    y = fn(x, *args)
    return y, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_of_any_state_are_never_missed(seed, monkeypatch):
    monkeypatch.setitem(SCALES, "backward", 1.0)
    warnings.filterwarnings("ignore", "gradgauge has traced")
    draw, every = random.Random(seed), list(places().values())
    chosen = every[seed::6]
    readers = [read for read, _ in chosen]

    def fn(x):
        return sum(read(x) for read in readers)

    compiled = compile(fn, "eager")
    for step in range(15):
        for _, change in chosen if step < 4 else draw.sample(chosen, draw.randint(0, 2)):
            change(draw.choice([step + 1, draw.uniform(1, 4), draw.uniform(1, 4), np.float64(step + 1.5)]))
        torch.testing.assert_close(with_gradient(compiled), with_gradient(fn))
    assert compiled.stats.forward_runs == 15


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (1 - w) * x + x.abs() ** w - w / x.exp(),
        lambda x, w: x.clamp(max=w).masked_fill(x < 0, w) + torch.where(x > w, w, x),
        pytest.param(
            lambda x, w: torch.add(x, x.sin(), alpha=w).lerp(x, w) * torch.tensor(w) + torch.full_like(x, w),
            marks=pytest.mark.xfail(torch.__version__ < "2.9", reason="a Scalar takes only a plain number"),
        ),
        lambda x, w: x * math.exp(-w) * float(np.cos(w)) * min(1.0, w / 100) * x.shape[0] ** w,
        lambda x, w: F.leaky_relu(x, w) + F.normalize(x / w, dim=0) * isinstance(w, float),
        lambda x, w: Reversed.apply(x, w).sum() * w,
    ],
    ids=["arithmetic", "bounds", "operands", "python", "functional", "custom_backward"],
)
def test_a_float_that_keeps_changing_becomes_an_input(fn):
    compiled = compile(fn, "eager")
    for step in range(1, 7):
        torch.testing.assert_close(with_gradient(compiled, 0.3 * step), with_gradient(fn, 0.3 * step))
    assert compiled.stats.traces == 2


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float64])
def test_a_changing_number_promotes_as_a_python_number(dtype):
    def fn(x, whole, fraction):
        return x * whole, x * fraction, x.sum() / whole, x[0] + fraction

    compiled, x = compile(fn, "eager"), torch.arange(4).to(dtype)
    for step in range(1, 4):
        torch.testing.assert_close(compiled(x, step, step / 7), fn(x, step, step / 7), rtol=0, atol=0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.losses, self.norm = 0, [], nn.BatchNorm1d(2, momentum=None)
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.step += 1
        self.seen += x.shape[0]
        y = self.norm(x) * math.cos(self.step / 10) + int(self.seen) / 100
        self.losses.append(y.sum().item())
        return y


def test_counters_and_a_log_cost_no_retrace():
    model, twin = Counting(), Counting()
    compiled = compile(model, "eager")
    for rows in range(4, 16):
        x = torch.randn(rows, 2)
        torch.testing.assert_close(compiled(x), twin(x))
    torch.testing.assert_close(
        [model.state_dict(), model.losses], [twin.state_dict(), twin.losses], rtol=1e-4, atol=1e-4
    )
    assert (model.step, compiled.stats.traces, compiled.stats.verified) == (12, 1, 1)


def test_a_branch_on_a_counter_is_traced_once_for_each_way():
    compiled, x = compile(lambda x, step: x.sin() if step % 3 else x * step, "eager"), torch.ones(())
    for step in range(12):
        assert compiled(x, step) == (x.sin() if step % 3 else step)
    assert compiled.stats.traces == 3


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, batch, n: x.new_zeros([int(batch.max()) + 1, 2]).index_add(0, batch, x),
        lambda x, batch, n: x.new_zeros([n, 2]).index_add(0, batch, x),
        lambda x, batch, n: x.new_zeros(x.shape[:0] + (n,) + x.shape[1:]).index_add(0, batch, x),  # noqa: RUF005
        lambda x, batch, n: F.one_hot(batch).T.float() @ x,
    ],
    ids=["read", "given", "in_a_size", "one_hot"],
)
def test_a_number_of_molecules_stays_symbolic(agrees, pool):
    calls = [(torch.randn(3 * n, 2, requires_grad=True), torch.arange(n).repeat(3), n) for n in range(2, 8)]
    assert agrees(pool, *calls).stats.traces == 2


def test_writes_to_arrays_and_to_attributes_of_tensors_happen_once_on_each_call():
    flag, count, weight = np.zeros(1), np.zeros(1), torch.ones(())
    weight.uses = 0

    @lambda fn: compile(fn, "eager")
    def fn(x):
        flag[0] = 5
        count[0] += 1
        weight.uses += 1
        return x * weight

    for step in range(1, 4):
        flag[0] = 0
        fn(torch.ones(()))
        assert (flag[0], count[0], weight.uses) == (5, step, step)


def filled_queue():
    numbers = queue.Queue()
    for number in range(4):
        numbers.put(number)
    return numbers


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (itertools.count, next),
        (lambda: (n for n in range(4)).__next__, lambda f: f()),
        (filled_queue, queue.Queue.get),
    ],
    ids=["counter", "generator", "queue"],
)
def test_a_function_that_consumes_a_source_runs_in_eager_with_one_warning(make, take):
    schedule = make()
    compiled = compile(lambda x: x * take(schedule), "eager")
    with pytest.warns(RuntimeWarning, match="in eager, because it uses schedule") as caught:
        assert [compiled(torch.ones(())) for _ in range(4)] == [0, 1, 2, 3]
    assert (len(caught), compiled.stats.forward_runs) == (1, 0)


def test_an_iterator_that_is_not_used_does_no_harm():
    model = nn.Linear(2, 2)
    compiled = compile(model, "eager")
    for _ in range(4):
        model.batches = iter(range(3))
        compiled(torch.ones(2))
    assert (next(model.batches), compiled.stats.forward_runs, compiled.stats.traces) == (0, 4, 2)


def test_the_backstop_finds_a_change_of_what_was_assumed_constant():
    gain, calls, total = ctypes.c_double(2.0), [], torch.zeros(())

    def fn(x):
        calls.append(None)
        total.add_(1)
        return x * gain.value + torch.rand(())

    compiled, x = compile(fn, "eager", assume_constant=["gain"]), torch.ones(())
    for _ in range(700):
        compiled(x)
    assert compiled.stats.verified == 4
    gain.value = 3.0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        while not caught and len(calls) < 1700:
            state, y = torch.get_rng_state(), compiled(x)
    assert "gain.value" in str(caught[0].message) and "3.0 in place of 2.0" in str(caught[0].message)
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    assert y == 3 + torch.rand(()) and torch.equal(after, torch.get_rng_state())
    assert len(calls) == total == compiled.stats.forward_runs


def test_no_call_prints_or_logs_twice(capsys, caplog):
    def fn(x):
        print("ran")
        logging.getLogger("model").warning("ran")
        return x.sin()

    compiled = compile(fn, "eager")
    for _ in range(8):
        compiled(torch.ones(()))
    assert capsys.readouterr().out.count("ran") == len(caplog.records) == 1 + compiled.stats.verified == 2


def test_the_backstop_also_compares_gradients_and_gives_up_on_restless_state():
    gain = ctypes.c_double()

    class Scaled(Reversed):
        @staticmethod
        def backward(ctx, g):
            return g * gain.value, None

    def fn(x):
        return Scaled.apply(x, 1.0) * 2

    compiled = compile(fn, "eager", assume_constant=["gain"])
    with pytest.warns(RuntimeWarning, match="the gradient of x|keeps changing") as caught:
        for step in range(16):
            gain.value = step + 2.0
            seen = with_gradient(compiled)
    torch.testing.assert_close(seen, with_gradient(fn))
    assert "the gradient of x" in str(caught[0].message) and "in eager from now on" in str(caught[-2].message)


def test_what_no_guard_can_watch_runs_in_eager_unless_it_is_declared_constant(tmp_path, in_eager):
    file, gain, x = tmp_path / "gain", ctypes.c_double(), torch.ones(())
    readers = {"read_text": lambda x: x * float(file.read_text()), "gain": lambda x: x * gain.value}
    for name, fn in readers.items():
        compiled, gain.value = compile(fn, "eager"), 2
        file.write_text("2")
        assert in_eager(compiled, x, because=rf"{name}.* at test_changing_state.py:\d+.*\['{name}'\]") == 2
        gain.value = file.write_text("3") * 3
        assert compiled(x) == 3
        assert compile(fn, "eager", fullgraph=True, assume_constant=name)(x) == 3


def test_a_file_is_written_once_by_the_call_that_falls_back(tmp_path, in_eager):
    def fn(x):
        with open(tmp_path / "log", "a") as log:
            return x * log.write("ran")

    in_eager(compile(fn, "eager"), torch.ones(()), because="open")
    assert (tmp_path / "log").read_text() == "ran"


@pytest.mark.parametrize(
    "table", ["list(range(1000))", "{1: {2: 0}, 7: 1.0}", "__import__('numpy').ones(99)"]
)
def test_a_librarys_own_table_is_guarded(table):
    library = in_library(f"TABLE = {table}\ndef f(x): return x * float(TABLE[7])")
    compiled, x = compile(lambda x: library.f(x), "eager", fullgraph=True), torch.ones(())
    for value in (2, 3, 3):
        library.TABLE[7] = value
        assert compiled(x) == value
    assert compiled.stats.traces == 2


@pytest.mark.parametrize("entry", ["Entry()", "types.SimpleNamespace()"])
def test_an_object_deep_in_a_librarys_table_is_guarded(entry):
    library = in_library(
        f"import types\nclass Entry: pass\nTABLE = {{'a': [{entry}]}}\n"
        "def f(x): return x * TABLE['a'][0].gain"
    )
    compiled, x = compile(lambda x: library.f(x), "eager", fullgraph=True), torch.ones(())
    for value in (2, 3, 3):
        library.TABLE["a"][0].gain = value
        assert compiled(x) == value
    assert compiled.stats.traces == 2


_BESIDE_A_WRITER = """
import queue, torch
GAIN, COUNT, _ask, _seen = {held}, 0, queue.SimpleQueue(), queue.SimpleQueue()
def meanwhile(ask=_ask.put, wait=_seen.get): ask(True); wait()
def f(x): meanwhile(); return x * GAIN if COUNT < 99 else x
"""


@pytest.mark.parametrize("held", ["torch.ones(())", "1.0"])
def test_another_thread_neither_meets_a_stand_in_in_a_library_nor_loses_a_write_there(held):
    library, seen = in_library(_BESIDE_A_WRITER.format(held=held)), []

    def write():
        while library._ask.get():
            seen.append(library.GAIN)
            library.COUNT += 1
            library._seen.put(None)

    threading.Thread(target=write, daemon=True).start()
    with pytest.warns(RuntimeWarning, match="shares a library's variable"):
        try:
            result = compile(library.f, "eager")(torch.ones(()))
        finally:
            library._ask.put(False)
    assert result == 1 and len(seen) == library.COUNT and all(each is library.GAIN for each in seen)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_library_that_reads_a_file_on_every_call_runs_in_eager(tmp_path, in_eager, keeps):
    (file := tmp_path / "gain").write_text("2")
    source = f"def gain():\n    with open({str(file)!r}) as file:\n        return float(file.read())"
    library = in_library(
        f"import functools\n{'@functools.cache' * keeps}\n{source}\nf = lambda x: x * gain()"
    )
    compiled, x = compile(library.f, "eager", fullgraph=keeps), torch.ones(())
    assert (compiled(x) if keeps else in_eager(compiled, x, because="calls open")) == 2


def test_a_backward_that_gc_freeze_hides_is_still_guarded(monkeypatch, request):
    request.addfinalizer(gc.unfreeze)
    gc.freeze()
    compiled = compile(lambda x: torch.ops.gradgauge_test.scale_gradient(x).sum(), "eager", fullgraph=True)
    x = torch.ones((), requires_grad=True)
    for scale in (2.0, 2.0, 2.0, 3.0, 4.0):
        monkeypatch.setitem(SCALES, "backward", scale)
        assert torch.autograd.grad(compiled(x), x)[0] == scale
    assert not any(each is matched for each in gc.get_referrers(matched.__code__)), "the heap stays frozen"


@pytest.mark.parametrize("is_float", [lambda v: isinstance(v, float), lambda v: not torch.is_tensor(v)])
def test_an_item_is_a_float(agrees, is_float):
    def fn(x):
        first = x[0].item()
        return x * (first if is_float(first) else 1.0)

    agrees(fn, *[(torch.tensor([first, 2.0], requires_grad=True),) for first in (1.0, 3.0)], fullgraph=True)


def test_an_item_is_a_key(in_eager):
    compiled = compile(lambda x: x * {3.0: 5.0}.get(x.item(), 1.0), "eager")
    assert in_eager(compiled, torch.tensor(1.0), because="key") == 1
    assert compiled(torch.tensor(3.0)) == 15


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: (x[0].item() > 4) + (x[1].item() > 1),
        lambda x: 1 + ((len(x) > 5) is True),
        lambda x: len(x) if type(x.shape[0]) is int else 4,
        lambda x: len(x) if type(x[0].item()) is float else 4,
        lambda x: len(x) if type(x.dim()) is int and type(str) is type and type[int] else 4,
        lambda x: 4 if hasattr(x[0].item(), "shape") else len(x),
        lambda x: {"6": 2}.get(str(len(x)), 1),
        lambda x: {"6": 2}.get(f"{x[0].long()}", 1),
        lambda x: {"task 6": 2}.get(f"task {x[0].long().item()}", 1),
        lambda x: 1 + ("6" in repr(x.shape)),
    ],
)
def test_a_symbolic_number_acts_as_pythons(agrees, scale):
    calls = [(torch.full((n,), float(n), requires_grad=True),) for n in (4, 5, 6)]
    agrees(lambda x: x * scale(x), *calls, fullgraph=True)


def test_a_size_that_is_only_logged_stays_symbolic(agrees):
    def fn(x):
        logging.getLogger("model").debug(
            f"{len(x)} atoms in a tensor of {x.shape}, of which the first is {x[0]} and the whole is {x!r}"
        )
        return x * 2

    assert agrees(fn, *[(torch.ones(n),) for n in (4, 5, 6)], fullgraph=True).stats.traces == 1
