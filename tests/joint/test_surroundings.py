"""What a call is inside of, and what it leaves switched, is as in eager."""

import abc
import builtins
import calendar
import collections
import enum
import functools
import gc
import logging
import os
import statistics
import subprocess
import sys
import time
import types
import uuid
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributions import kl_divergence, register_kl
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gradgauge.base import compat
from gradgauge.errors import UsageError
from gradgauge.joint import compile


class Tripling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] * 3 if func is torch.neg else func(*args, **(kwargs or {}))


class TriplingKernels(compat.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return args[0] * 3 if op is torch.ops.aten.neg.default else op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [Tripling, TriplingKernels])
def test_a_mode_of_the_callers_sees_each_op(mode, in_eager):
    compiled, x = compile(torch.neg, "eager"), torch.ones(())
    assert compiled(x) == -1
    with mode():
        assert in_eager(compiled, x, because=mode.__name__) == 3
    assert compiled(x) == -1
    assert compiled.stats.forward_runs == 2


def test_code_that_asks_for_inference_mode_hears_of_it(in_eager):
    compiled, x = compile(lambda x: x + torch.is_inference_mode_enabled(), "eager"), torch.ones(())
    with torch.no_grad():
        assert compiled(x) == 1
    with torch.inference_mode():
        assert in_eager(compiled, x, because="inference mode") == 2


def test_gradients_that_the_function_turns_on_stay_on():
    def force(x):
        torch.set_grad_enabled(True)
        return torch.autograd.grad(x.square().sum(), x)[0]

    compiled = compile(force, "eager", fullgraph=True)
    for _ in range(2):
        with torch.no_grad():
            assert compiled(torch.ones((), requires_grad=True)) == 2
            assert torch.is_grad_enabled()


def test_a_method_that_is_patched_onto_tensor_is_followed(monkeypatch):
    compiled, x = compile(lambda x: x.neg(), "eager", fullgraph=True), torch.ones(())
    assert compiled(x) == -1
    monkeypatch.setattr(torch.Tensor, "neg", lambda x: x * 3)
    assert compiled(x) == 3


@pytest.mark.parametrize("size", [None, 8])
def test_a_cleared_cache_is_filled_again(size):
    @functools.lru_cache(size)
    def noise():
        return torch.rand(())

    compiled, x = compile(lambda x: x * noise(), "eager"), torch.ones(())
    for _ in range(2):
        noise.cache_clear()
        assert [noise() for _ in range(9)] == [compiled(x)] * 9
    assert compiled.stats.eager_runs == 0


def test_a_result_keeps_the_attributes_that_it_was_given():
    def fn(x):
        y = x * 2
        y.unit, y.error = "eV", x * 3
        return y

    compiled = compile(fn, "eager", fullgraph=True)
    for value in (1.0, 2.0):
        x = torch.tensor(value, requires_grad=True)
        y = compiled(x)
        assert (y.unit, y.error, torch.autograd.grad(y + y.error, x)[0]) == ("eV", 3 * value, 5)


def test_cached_parametrisations_get_their_gradients(in_eager):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    with torch.nn.utils.parametrize.cached():
        y = in_eager(compile(model, "eager"), torch.ones(2), because="cached")
    found = [torch.autograd.grad(z.sum(), model.parameters()) for z in (y, model(torch.ones(2)))]
    torch.testing.assert_close(*found)


def test_a_cached_function_of_the_weights_gets_its_gradient(in_eager):
    weight = torch.ones((), requires_grad=True)
    doubled = functools.cache(lambda: weight * 2)
    in_eager(compile(lambda x: x * doubled(), "eager"), torch.ones(()), because="cannot reach").backward()
    assert weight.grad == 2


def test_a_gradient_that_a_hidden_cache_would_lose_is_an_error(in_eager):
    weight = torch.ones((), requires_grad=True)
    hidden = logging.Filter()  # the walk enters nothing from `logging`

    def fn(x):
        if not hasattr(hidden, "doubled"):
            hidden.doubled = weight * 2
        return x * hidden.doubled

    with pytest.raises(UsageError, match="would be lost"):
        in_eager(compile(fn, "eager"), torch.ones(()), because="cannot reach").backward()


def test_a_dataset_that_grows_is_followed():
    loader = torch.utils.data.DataLoader([1, 2], batch_size=8)
    compiled = compile(lambda x: x / len(loader.dataset), "eager", fullgraph=True)
    assert compiled(torch.ones(())) == 1 / 2
    loader.dataset.extend([3, 4])
    assert compiled(torch.ones(())) == 1 / 4


@pytest.mark.parametrize("base", [float, str, tuple])
def test_an_attribute_of_a_plain_value_is_guarded(base):
    value = type("Tagged", (base,), {})()
    compiled = compile(lambda x: x * value.scale, "eager", fullgraph=True)
    for scale in (2.0, 3.0):
        value.scale = scale
        assert compiled(torch.ones(())) == scale


def _enum_value():
    mode = enum.Enum("Mode", {"A": [2.0]}, module=__name__)
    return lambda: mode.A.value[0], lambda: mode.A.value.__setitem__(0, 3.0)


def _enum_of_text():
    member = enum.Enum("Mode", {"A": "a"}, module=__name__, type=str).A
    member.scales = [2.0]
    return lambda: member.scales[0], lambda: member.scales.__setitem__(0, 3.0)


def _enum_table():
    member = enum.Enum("Mode", "A", module=__name__).A
    type(member).table = {"scale": 2.0}
    return lambda: member.table["scale"], lambda: member.table.update(scale=3.0)


def _metaclass():
    meta = type("Meta", (type,), {"scale": 2.0})
    kind = meta("Kind", (), {})
    return lambda: kind.scale, lambda: setattr(meta, "scale", 3.0)


def _class_name():
    kind = type("Ab", (), {})
    return lambda: len(kind.__name__), lambda: setattr(kind, "__name__", "Abc")


def _class_bases():
    old, new = (type("Base", (), {"scale": scale}) for scale in (2.0, 3.0))
    thing = type("Kind", (old,), {})()
    return lambda: thing.scale, lambda: setattr(type(thing), "__bases__", (new,))


def _record():
    records = np.array([({"scale": 2.0},)], dtype=[("options", object)])
    return lambda: records["options"][0]["scale"], lambda: records["options"][0].update(scale=3.0)


def _mask():
    values = np.ma.masked_array([2.0, 1.0], [False, True], fill_value=1.0)
    return lambda: float(values.sum()), lambda: values.mask.fill(False)


def _polynomial():
    polynomial = np.poly1d([1.0, 1.0])
    return lambda: float(polynomial(1.0)), lambda: polynomial.coeffs.fill(1.5)


def _search_path():
    return lambda: 2.0 + ("gradgauge's" in sys.path), lambda: sys.path.append("gradgauge's")


def _level():
    parent, child = logging.Logger("parent", logging.INFO), logging.getLogger("gradgauge.tests.child")
    child.parent = parent
    return lambda: 2.0 + (child.getEffectiveLevel() < logging.INFO), lambda: parent.setLevel(logging.DEBUG)


def _rows():
    data = torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.tensor([2.0, 3.0])), [0])
    return lambda: data[0][0], lambda: data.indices.__setitem__(0, 1)


def _behind_a_loader():
    data = type("Scaled", (torch.utils.data.Dataset,), {"__len__": lambda _: 1})()
    data.std, loader = 2.0, torch.utils.data.DataLoader(data)
    return lambda: loader.dataset.std, lambda: setattr(data, "std", 3.0)


def _cached_settings(size=None):
    settings = functools.lru_cache(size)(lambda name: types.SimpleNamespace(scale=2.0))
    settings("other")
    return lambda: settings("model").scale, lambda: setattr(settings("model"), "scale", 3.0)


def _few_cached_settings():
    return _cached_settings(4)


def _window():
    recent = [collections.deque(maxlen=2)]
    return lambda: recent[0].maxlen, lambda: recent.__setitem__(0, collections.deque(maxlen=3))


def _factory():
    table = collections.defaultdict(lambda: 2.0)
    return lambda: table.default_factory(), lambda: setattr(table, "default_factory", lambda: 3.0)


def _reshaped():
    table = np.zeros((2, 3))
    return lambda: len(table), lambda: table.resize((3, 2))


def _batches():
    loader = torch.utils.data.DataLoader([1, 2])
    return lambda: len(loader), lambda: loader.dataset.append(3)


@pytest.mark.parametrize(
    "make",
    [
        _enum_of_text,
        _enum_table,
        _metaclass,
        _class_name,
        _class_bases,
        _record,
        _mask,
        _polynomial,
        _search_path,
        _level,
        _behind_a_loader,
        _batches,
        _cached_settings,
        _few_cached_settings,
        _window,
        _factory,
        _reshaped,
    ],
)
def test_what_is_read_of_an_object_that_is_not_walked_is_guarded(make, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    read, change = make()
    compiled = compile(lambda x: x * read(), "eager", fullgraph=True)
    assert [compiled(torch.ones(())) for _ in range(2)] == [2, 2]
    change()
    assert [compiled(torch.ones(())) for _ in range(2)] == [3, 3]
    assert compiled.stats.traces == 2


@pytest.mark.parametrize(("make", "name"), [(_enum_value, "Mode._value_"), (_rows, "Subset.indices")])
def test_what_could_be_written_there_runs_in_eager_unless_it_is_declared(make, name, in_eager):
    read, change = make()
    compiled = compile(lambda x: x * read(), "eager")
    assert in_eager(compiled, torch.ones(()), because=f"reads {name}") == 2
    change()
    assert compiled(torch.ones(())) == 3
    declared = compile(lambda x: x * read(), "eager", fullgraph=True, assume_constant=[name])
    assert declared(torch.ones(())) == 3


def test_a_sum_over_subclasses_runs_in_eager(in_eager):
    terms = [type("Term", (base := type("Base", (), {}),), {"scale": 2.0})]
    compiled = compile(lambda x: x * sum(term.scale for term in base.__subclasses__()), "eager")
    assert in_eager(compiled, torch.ones(()), because="calls __subclasses__") == 2
    terms.append(type("Later", (base,), {"scale": 1.0}))
    assert compiled(torch.ones(())) == 3


def test_an_assignment_to_a_loader_happens_once_in_each_call(in_eager):
    loader = torch.utils.data.DataLoader([1])
    loader.calls = 0

    def fn(x):
        loader.calls += 1
        return x * 2

    in_eager(compiled := compile(fn, "eager"), torch.ones(()), because="assigns to DataLoader.calls")
    compiled(torch.ones(()))
    assert loader.calls == 2


def test_a_message_and_a_length_guard_no_more_than_they_need():
    logger, loader = logging.getLogger("gradgauge.tests.quiet"), torch.utils.data.DataLoader([1, 2])

    def fn(x):
        logger.debug("scaling")
        return x / len(loader.dataset)

    compiled = compile(fn, "eager", fullgraph=True)
    for level in (logging.INFO, logging.ERROR):
        logging.getLogger("gradgauge.tests").setLevel(level)
        loader.dataset[0] = level
        assert compiled(torch.ones(())) == 1 / 2
    assert compiled.stats.traces == 1


@pytest.mark.parametrize("draw", [torch.rand, lambda _: np.random.rand()], ids=["torch", "numpy"])
def test_a_cache_of_random_numbers_takes_eagers_draws(draw):
    def run(wrap):
        noise = functools.cache(lambda size: draw(size))
        fn = wrap(lambda x: torch.rand(()) + x * noise(x.shape[0]) + torch.rand(()))
        torch.manual_seed(0)
        np.random.seed(0)
        return fn, [fn(torch.ones(size)) for size in (2, 2, 3, 2, 3)]

    with pytest.warns(RuntimeWarning, match="fills a cache with random numbers"):
        compiled, found = run(lambda fn: compile(fn, "eager"))
    torch.testing.assert_close(found, run(lambda fn: fn)[1])
    assert compiled.stats.eager_runs == 2


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_write_to_what_a_cache_holds_happens_once_in_each_call(is_filled, in_eager):
    log = functools.cache(lambda: [0])
    if is_filled:
        log()
    compiled = compile(lambda x: (log().append(1), x * 2)[1], "eager")
    in_eager(compiled, torch.ones(()), because="an lru_cache holds")
    compiled(torch.ones(()))
    assert log() == [0, 1, 1]


def test_the_generators_state_is_no_constant(in_eager):
    compiled = compile(lambda x: x * (torch.get_rng_state()[0] == 7), "eager")
    assert in_eager(compiled, torch.ones(()), because="generator's state") == 0
    torch.manual_seed(7)
    assert compiled(torch.ones(())) == 1


def test_the_nodes_behind_a_result_are_the_callers(in_eager):
    compiled = compile(lambda x: x * ("Exp" in str((x * 2).grad_fn.next_functions[0][0])), "eager")
    x = torch.zeros((), requires_grad=True)
    assert in_eager(compiled, x.cos(), because="walks the autograd graph") == 0
    assert compiled(x.exp()) == 1


def test_a_result_from_numpy_shares_its_memory(in_eager):
    table = np.zeros(3, np.float32)
    compiled = compile(lambda x: (x * 2, torch.from_numpy(table)[1:]), "eager")
    in_eager(compiled, torch.ones(()), because="NumPy array")[1].add_(1)
    assert table.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("ask", "name"),
    [
        (lambda folder: os.path.getsize(folder), "getsize"),
        (lambda folder: folder.is_dir(), "is_dir"),
        (lambda folder: len(list(folder.iterdir())), "iterdir"),
        (lambda folder: len(np.fromfile(__file__, "u1")), "fromfile"),
        (lambda folder: len(subprocess.check_output("ls", cwd=folder)), "check_output"),
        (lambda _: time.process_time(), "process_time"),
        (lambda _: uuid.uuid4().int % 2, "uuid4"),
        (lambda _: torch.is_anomaly_enabled(), "is_anomaly_enabled"),
    ],
)
def test_whatever_asks_the_system_runs_in_eager_unless_it_is_declared(ask, name, tmp_path, in_eager):
    def fn(x):
        return x * (ask(tmp_path) >= 0)

    assert in_eager(compile(fn, "eager"), torch.ones(()), because=rf"calls {name}\(\)") == 1
    assert compile(fn, "eager", fullgraph=True, assume_constant=name)(torch.ones(())) == 1


def test_an_import_a_message_and_a_path_ask_nothing_for_the_function(monkeypatch, tmp_path):
    def fn(x):
        import colorsys

        logging.getLogger("gradgauge.tests").warning("scaling")
        warnings.warn("scaling", stacklevel=1)
        return x * colorsys.ONE_THIRD * len(os.path.join(tmp_path, "a"))

    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with pytest.warns(UserWarning, match="scaling"):
        assert compile(fn, "eager", fullgraph=True)(torch.ones(())) == fn(torch.ones(()))


def test_a_process_group_that_is_made_later_is_seen():
    compiled = compile(
        lambda x: x + (dist.is_initialized() and dist.get_world_size()), "eager", fullgraph=True
    )
    assert compiled(torch.ones(())) == 1
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert compiled(torch.ones(())) == 2
    finally:
        dist.destroy_process_group()
    assert compiled(torch.ones(())) == 1


def test_a_mock_counts_each_call(in_eager):
    counter = mock.Mock(return_value=2)
    in_eager(compiled := compile(lambda x: x * counter(), "eager"), torch.ones(()), because="Mock")
    assert (compiled(torch.ones(())), counter.call_count) == (2, 2)


def _normal(x, kind=torch.distributions.Normal):
    return kind(x, 1.0, validate_args=False)


@pytest.mark.parametrize(
    ("fn", "owner", "name", "new"),
    [
        (lambda x: _normal(x).log_prob(x), torch.distributions.Normal, "log_prob", lambda _, x: x * 3),
        (lambda x: _normal(x).mean, torch.distributions.Normal, "mean", property(lambda self: self.loc * 3)),
        (
            lambda x: _normal(x).perplexity(),
            torch.distributions.Normal,
            "entropy",
            lambda self: self.loc.log(),
        ),
        (lambda x: x.norm(), torch.Tensor, "norm", lambda x: x * 3),
        (lambda x: x * divmod(7, 3)[0], builtins, "divmod", lambda *_: (3, 0)),
    ],
    ids=["method", "property", "inner method", "Python method of Tensor", "builtin"],
)
def test_a_patch_to_pytorch_or_python_is_followed(fn, owner, name, new, monkeypatch):
    compiled, x = compile(fn, "eager", fullgraph=True), torch.tensor(2.0)
    before = compiled(x)
    monkeypatch.setattr(owner, name, new)
    assert before != fn(x)
    torch.testing.assert_close([compiled(x), compiled(x)], [fn(x)] * 2)
    assert compiled.stats.traces == 2


def test_a_divergence_that_is_registered_later_is_used():
    kind = type("Shifted", (torch.distributions.Normal,), {})
    compiled = compile(lambda x: kl_divergence(_normal(x, kind), _normal(-x, kind)), "eager", fullgraph=True)
    assert compiled(torch.ones(())) == 2
    for scale in (3, 4):
        register_kl(kind, kind)(lambda p, _, scale=scale: p.loc * scale)
        assert compiled(torch.ones(())) == scale


def test_validation_that_is_turned_on_later_raises(monkeypatch):
    compiled = compile(lambda x: torch.distributions.Normal(x, x).mean * 2, "eager")
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    assert compiled(-torch.ones(())) == -2
    torch.distributions.Distribution.set_default_validate_args(True)
    with pytest.raises(ValueError, match="scale"):
        compiled(-torch.ones(()))


@pytest.mark.parametrize("asks", [isinstance, lambda thing, base: issubclass(type(thing), base)])
def test_a_virtual_subclass_that_is_registered_later_is_one(asks):
    base, thing = abc.ABCMeta("Base", (), {}), type("Kind", (), {})()
    compiled = compile(lambda x: x + asks(thing, base), "eager", fullgraph=True)
    assert compiled(torch.ones(())) == 1
    base.register(type("Other", (), {}))
    assert (compiled(torch.ones(())), compiled.stats.traces) == (1, 1)
    base.register(type(thing))
    assert compiled(torch.ones(())) == 2


def test_no_collection_runs_while_reads_of_modules_are_noted():
    """JAX has such a callback, whose compiled code was taken for the function's."""
    module, kinds, thresholds = sys.modules[__name__], set(), gc.get_threshold()
    compiled = compile(torch.nn.Linear(2, 2), "eager")
    gc.callbacks.append(lambda *_: kinds.add(type(module)))
    gc.set_threshold(20, 10**6, 10**6)
    try:
        for _ in range(10):
            compiled(torch.ones(2)).sum().backward()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert kinds == {type(module)}


def _attend(x):
    weight = torch.ones(6, 2).cumsum(0) / 10
    options = (None, None, None, False, 0.0, weight[:2], None)
    return functional.multi_head_attention_forward(x, x, x, 2, 1, weight, *options)[0]


def _doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


@pytest.mark.parametrize(
    ("fn", "owner", "name"),
    [
        (_attend, functional, "softmax"),
        (_attend, torch.Tensor, "unflatten"),
        (functional.softsign, torch.Tensor, "abs"),
        (functional.relu, torch, "relu"),
        (lambda x: functional.normalize(x, dim=0), torch, "norm"),
        (lambda x: x * np.average([1.0, 2.0], weights=[1.0, 3.0]), np, "multiply"),
        (lambda x: x * statistics.fmean([1.0, 2.0]), statistics, "fsum"),
        (torch.nn.Sequential(torch.nn.Tanh()), torch.nn.Tanh, "__call__"),
        (torch.nn.Sequential(torch.nn.Tanh()), torch.nn.Module, "_call_impl"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_patch_to_what_a_library_uses_in_turn_is_followed(fn, owner, name, monkeypatch):
    compiled, x = compile(fn, "eager", fullgraph=True), torch.arange(6.0).view(3, 1, 2)
    before = compiled(x)
    monkeypatch.setattr(owner, name, _doubled(getattr(owner, name)))
    assert not torch.allclose(fn(x), before)
    torch.testing.assert_close(compiled(x), fn(x))
    monkeypatch.undo()
    torch.testing.assert_close(compiled(x), before)


def test_profiling_or_catching_warnings_is_no_reason_to_trace():
    def step(x):
        optimiser.zero_grad()
        warnings.warn("from the step", stacklevel=1)
        torch.func.vmap(model)(x).sum().backward()
        optimiser.step()

    model, x = torch.nn.Linear(2, 2), torch.ones(3, 2)
    optimiser, compiled = torch.optim.SGD(model.parameters(), 0.1), compile(step, "eager", fullgraph=True)
    with warnings.catch_warnings(record=True):
        compiled(x), compiled(x)
    traces = compiled.stats.traces
    with torch.profiler.profile(), warnings.catch_warnings(record=True):
        compiled(x)
    assert compiled.stats.traces == traces


def test_a_patch_to_a_static_method_of_a_library_is_followed(monkeypatch):
    compiled = compile(lambda x: x * len(calendar.Calendar.days()), "eager", fullgraph=True)
    for days in (5, 7):
        monkeypatch.setattr(calendar.Calendar, "days", staticmethod(("d" * days).upper), raising=False)
        assert compiled(torch.ones(())) == days


def test_a_method_that_is_bound_anew_each_time_is_no_reason_to_trace(monkeypatch):
    days = functools.partialmethod(calendar.Calendar.getfirstweekday)
    monkeypatch.setattr(calendar.Calendar, "getfirstweekday", days)
    compiled = compile(lambda x: x + calendar.Calendar(2).getfirstweekday(), "eager", fullgraph=True)
    assert [compiled(torch.ones(())) for _ in range(3)] == [3] * 3
    assert compiled.stats.traces == 1


def test_a_class_attribute_that_a_librarys_method_reads_is_guarded_for_a_subclass(monkeypatch):
    class Own(torch.distributions.Exponential):
        pass

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    compiled = compile(lambda x: Own(torch.ones(())).log_prob(x), "eager")
    assert compiled(-torch.ones(())) == 1
    torch.distributions.Distribution.set_default_validate_args(True)
    with pytest.raises(ValueError, match="support"):
        compiled(-torch.ones(()))
