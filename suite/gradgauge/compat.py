"""The private names of torch that more than one folder may use. Tried on 2.8, 2.11, 2.13 and 2.14."""

import inspect
import sys
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import sympy
import torch
import torch._dynamo
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.source import ConstantSource
from torch._functorch import config as functorch_config
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.vmap import restore_vmap as restore_vmap
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

_C: Any = torch._C
_forward_ad: Any = torch.autograd.forward_ad

transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
autocast_active: Callable[[], bool] = _C._is_any_autocast_enabled
function_modes: Callable[[], int] = _C._len_torch_function_stack
graph_is_kept: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
backward_pass: Callable[[], int] = _C._current_graph_task_id
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
no_autocast = _C._DisableAutocast
no_function_modes = _C.DisableTorchFunction
below_autograd = _C._AutoDispatchBelowADInplaceOrView
parse_schema = _C.parse_schema
function_from_graph = _C._create_function_from_graph
leaves = tree_leaves
tensor_metadata = _extract_tensor_metadata
CaptureError = TorchDynamoException
OPERATORS = (OpOverload, torch._ops.OpOverloadPacket)
grouped_mm = torch._grouped_mm
copy_all: Callable[..., Any] = torch._foreach_copy_

# Past its limit Dynamo runs everything in eager. Each new size, mode or thawed weight counts as one.
_MOST_VARIANTS = 64


def in_forward_mode() -> bool:
    return _forward_ad._current_level >= 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def bare_apply(function: Any) -> Callable[..., Any]:
    """A custom Function's `apply`, without the Python part that only `torch.func` transforms need."""
    return super(torch.autograd.Function, function).apply


def saves_its_result(tensor: Tensor) -> bool:
    return hasattr(type(tensor.grad_fn), "_raw_saved_result")


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def requested_edges() -> set[tuple[Any, int]] | None:
    """The non-leaf tensors whose gradients the running backward pass returns. None if that is unknown.

    The engine keeps them to itself, so they are read from the call that started it, on whichever thread.
    """
    if torch.autograd._is_checkpoint_valid():
        return set()
    start = torch.autograd.graph._engine_run_backward.__code__
    stacks = (traceback.walk_stack(top) for top in sys._current_frames().values())
    calls = [frame.f_locals["args"] for stack in stacks for frame, _ in stack if frame.f_code is start]
    if not calls or any(len(args) < 4 for args in calls):
        return None
    inputs = [x for args in calls for x in args[3] or ()]
    return {(x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr) for x in inputs}


def is_fake_attribute(name: str) -> bool:
    """Whether a fake tensor may gain this attribute by itself."""
    return "_memo" in name or name in ("binding", "constant", "_wrapped_number")


def may_have_tangent(tensor: Tensor) -> bool:
    if not in_forward_mode() or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return len(layers(tensor)) > 1 or _forward_ad.unpack_dual(tensor).tangent is not None


def node_number(node: Any) -> int:
    """Larger for an autograd node that its thread made later."""
    return node._sequence_nr()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def module_backward_hooks(module: Any) -> Any:
    """What `Module.__call__` sets up for its full backward hooks."""
    hooks = module._get_backward_hooks()[0], module._get_backward_pre_hooks()
    return torch.utils.hooks.BackwardHook(module, *hooks)


def initialise_lazy_module(module: Any, args: Any, kwargs: Any) -> None:
    module._infer_parameters(module, args, kwargs)


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken, one inside another."""
    stack = _C._functorch.get_interpreter_stack() or ()
    return sum(layer.key() == _C._functorch.TransformType.Jvp for layer in stack) or int(in_forward_mode())


def legacy_vmaps() -> int:
    """How many of the vmaps behind `vectorize=True` the caller is inside of."""
    _C._vmapmode_increment_nesting()
    return _C._vmapmode_decrement_nesting()


def under_legacy_vmap(fn: Callable[..., Any], tensors: Sequence[Any]) -> Any:
    """`fn` of tensors that `is_grads_batched` has batched, run through `torch.vmap`. Some may be None."""
    level = _C._vmapmode_decrement_nesting() + 1
    try:
        dims = tuple(0 if x is not None and is_legacy_batched(x) else None for x in tensors)
        plain = [
            x if d is None else torch._remove_batch_dim(x, level, 1, 0)
            for x, d in zip(tensors, dims, strict=True)
        ]
        absent: list[bool] = []

        def present(*some: Any) -> list[Tensor]:
            made = fn(some)
            absent.extend(y is None for y in made)
            return [y for y in made if y is not None]

        batched = iter(torch.vmap(present, dims)(*plain))
        return [None if gone else torch._add_batch_dim(next(batched), 0, level) for gone in absent]
    finally:
        _C._vmapmode_increment_nesting()


@contextmanager
def eager_composites() -> Iterator[None]:
    """Under the Python dispatcher, idle dropout copies its input. Eager's returns the input itself."""
    op = torch.ops.aten.dropout.default
    kernels = dict(op.py_kernels)

    def dropout(kernel: Callable[..., Tensor], x: Tensor, p: float, train: bool) -> Tensor:
        return kernel(x, p, train) if train and p else x

    op.py_kernels.update({key: partial(dropout, kernel) for key, kernel in kernels.items()})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.update(kernels)
        op._dispatch_cache.clear()


def global_module_hooks() -> tuple[Any, ...]:
    scope = vars(torch.nn.modules.module)
    return tuple(
        scope[f"_global_{way}{when}_hooks"] for way in ("forward", "backward") for when in ("", "_pre")
    )


def mark_as_parameter(fake: Any) -> None:
    fake._is_param = True


def unchanged_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that these tensors keep their sizes, strides, dtypes, devices and `requires_grad`."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs a gradient at this autograd node."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # how torch answers for a leaf that `autograd.grad` asks for
        return True


def next_autograd_node() -> int:
    return _C._autograd._get_sequence_nr()


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def layers(tensor: Tensor) -> list[Tensor]:
    """A tensor, and what each of its `torch.func` wrappers holds."""
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return [tensor, *layers(_C._functorch.get_unwrapped(tensor))]
    return [tensor]


def one_sample(tensor: Tensor) -> Tensor:
    """A plain tensor of the same shape: under vmap, the first of the batch. Call it when `isolated`."""
    *wrappers, sample = layers(tensor)
    for wrapper in reversed(wrappers):
        if _C._functorch.is_batchedtensor(wrapper):
            sample = sample.select(_C._functorch.maybe_get_bdim(wrapper), 0)
    return sample


def schema(op: Any) -> Any:
    return op._schema


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether autograd would have replaced this op by others."""
    key, has = _C.DispatchKey.CompositeImplicitAutograd, _C._dispatch_has_kernel_for_dispatch_key
    return _C._dispatch_has_kernel(op.name()) and has(op.name(), key) and not has(op.name(), "CPU")


def fetch_script_methods(module: Any) -> None:
    """A TorchScript module stores each method on first use, which would look like a change of state."""
    for name in module._c._method_names():
        getattr(module, name, None)


def script_attributes(module: Any) -> list[str]:
    """The attributes that a TorchScript module keeps on the C++ side."""
    return [name for name, _ in _C._jit_debug_module_iterators(module)["named_attributes"]]


@contextmanager
def script_calls_wrapped(wrap: Callable[[Any], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in (_C.ScriptFunction, _C.ScriptMethod):
            stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = wrap(kind.__call__)
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Leave whatever the caller is inside of: transforms, dispatch modes, checkpointing, inference mode."""
    with ExitStack() as stack:
        grad_enabled = torch.is_grad_enabled()
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for _ in range(legacy_vmaps()):
            _C._vmapmode_decrement_nesting()
            stack.callback(_C._vmapmode_increment_nesting)
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def new_fake_mode() -> FakeTensorMode:
    with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    with mode, enable_python_dispatcher(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*grad attribute of a Tensor that is not a leaf.*")
        yield


def gradient_edge(tensor: Tensor) -> torch.autograd.graph.GradientEdge:
    """torch views a leaf to find its edge. With symbolic sizes, torch 2.8 has that kernel only in Python."""
    with enable_python_dispatcher():
        return torch.autograd.graph.get_gradient_edge(tensor)


def new_size(mode: Any, name: str, example: int) -> torch.SymInt:
    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(symbol, hint=example, source=source)


def assumptions(mode: Any) -> list[sympy.Basic]:
    """Everything that has been assumed about symbolic sizes so far."""
    env = mode.shape_env
    found = [guard.expr for guard in env.guards]
    found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    found += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
    for symbol, bounds in env.var_to_range.items():
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(bound, sympy.Integer):
                found.append(relation(symbol, bound, evaluate=False))
    return found


@contextmanager
def noting_size_guards(mode: Any, note: Callable[[sympy.Basic], None]) -> Iterator[None]:
    """Call `note` with each guard on symbolic sizes, at the moment when it is added."""

    class Guards(list[Any]):
        def append(self, guard: Any) -> None:
            note(guard.expr)
            super().append(guard)

    mode.shape_env.guards = Guards(mode.shape_env.guards)
    try:
        yield
    finally:
        mode.shape_env.guards = list(mode.shape_env.guards)


class _Arithmetic(PythonReferenceAnalysis):
    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def compute(expr: sympy.Basic, values: dict[sympy.Symbol, Any]) -> Any:
    """Evaluate an expression on symbolic sizes or fx proxies."""
    return sympy_interp(_Arithmetic, values, expr)


def min_cut(joint: GraphModule, forward_outputs: int, costly: Callable[[Any], bool]) -> list[str]:
    """The nodes that AOTAutograd's partitioner would save. It recomputes no `costly` node.

    Tangents' names start with `tangents`.
    """
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    for node in filter(costly, joint.graph.nodes):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # These bans spare a GPU's fusions. On a CPU they only save more tensors, which costs more than it spares.
    on_gpu = any(
        node.meta["val"].is_cuda for node in joint.graph.nodes if isinstance(node.meta.get("val"), Tensor)
    )
    bans = {
        f"ban_recompute_{ban}": on_gpu
        for ban in ("used_far_apart", "long_fusible_chains", "materialized_backward")
    }
    with functorch_config.patch({"cse": False, **bans}):
        forward, _ = min_cut_rematerialization_partition(joint, (), num_fwd_outputs=forward_outputs)
    (output,) = forward.graph.find_nodes(op="output")
    return [node.name for node in output.args[0][forward_outputs:]]


def compiler_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def inductor_codecache() -> Any:
    """It also imports the lowerings, which Inductor's decompositions use without importing them."""
    import torch._inductor.lowering  # noqa: F401
    from torch._inductor import codecache

    return codecache


def has_fake_kernel(op: OpOverload) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


@contextmanager
def native_rnn_kernels() -> Iterator[None]:
    """Without cuDNN, and without oneDNN where gradients are on: its fake kernel has no backward."""
    before = _C._get_cudnn_enabled(), _C._get_mkldnn_enabled()
    _C._set_cudnn_enabled(False)
    _C._set_mkldnn_enabled(before[1] and not torch.is_grad_enabled())
    try:
        yield
    finally:
        _C._set_cudnn_enabled(before[0])
        _C._set_mkldnn_enabled(before[1])


def fake_tensor(mode: FakeTensorMode, shell: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor of the meta device, as a fake one on `device`."""
    return mode.fake_tensor_converter.from_meta_and_device(mode, shell, device)


@cache
def _core() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions().items())


def torch_decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """Every way that torch itself knows to write `op` as other ops, the plainest first."""
    composite = op.decompose if op._can_decompose() else None
    found = (_core().get(op), decomposition_table.get(op), composite)
    return list(dict.fromkeys(rule for rule in found if rule is not None))


def expression(size: Any) -> sympy.Expr:
    return size.node.expr


def symbol_of(size: Any) -> sympy.Symbol:
    """The symbol that it was made with, whatever has been learnt about it since."""
    return size.node._expr


def example_of(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def python_source(expr: sympy.Basic) -> str:
    return PythonPrinter().doprint(expr)


def is_compiled(function: Any) -> bool:
    own = vars(function)
    return "get_compiler_config" in own and not own.get("_torchdynamo_disable")


def compile_alike(module: torch.nn.Module, duplicate: torch.nn.Module) -> None:
    """`deepcopy` forgets `Module.compile`. Repeat it on the copy, with the same backend and options."""
    if duplicate is not module and (compiled := vars(module).get("_compiled_call_impl")):
        duplicate._compiled_call_impl = context_and_function(compiled)[0](duplicate._call_impl)


def negative_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def cold_graph_caches() -> AbstractContextManager[object]:
    """Hide the graphs that other runs left on disk. Built kernels are found by their source, and stay."""
    return torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex)  # type: ignore[attr-defined]


def strict_dynamo_guards() -> AbstractContextManager[object]:
    """Up to torch 2.11 at least, a short cut past the guards on weights misses one that is thawed."""
    return torch._dynamo.config.patch(
        recompile_limit=_MOST_VARIANTS, skip_tensor_guards_with_matching_dict_tags=False
    )


def example_value(node: Node) -> Any:
    """The fake value that Dynamo saw, as it was at the end of the graph."""
    return node.meta.get("example_value")


def is_weight(node: Node) -> bool:
    """Whether this input of a Dynamo graph is a parameter or a buffer."""
    named = any(part in node.name for part in ("_parameters_", "_buffers_"))
    return node.op == "placeholder" and (named or isinstance(example_value(node), torch.nn.Parameter))


def is_transformed(tensor: Tensor) -> bool:
    """Whether `vmap`, `grad` or forward-mode autograd is at work on it."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor) or in_forward_mode()


def memory_of(tensor: Tensor) -> int:
    """The same for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata


def is_copy_on_write(tensor: Tensor) -> bool:
    return _C._is_cow_tensor(tensor)


def make_copy_on_write(tensor: Tensor) -> None:
    """The copy is dropped at once, so the next write clears the mark and moves nothing."""
    torch._lazy_clone(tensor.detach())


dynamo_callback: Callable[[], Any] = _C._dynamo.eval_frame.get_eval_frame_callback
asks_for_all_gradients: Callable[[], bool] = torch.autograd._is_checkpoint_valid
after_backward: Callable[[Any], None] = torch.autograd.Variable._execution_engine.queue_callback


def count_hooks(tensor: Any) -> int:
    return len(tensor._backward_hooks or ())


def is_recomputing() -> bool:
    """Whether a checkpoint that is not reentrant is repeating a forward, which gets no backward."""
    return backward_pass() != -1 and _C._autograd._top_saved_tensors_default_hooks(True) is not None


def what_is_tracing() -> str | None:
    """The tracer or transform that the caller is inside of, if any."""
    modes = _C._TorchDispatchModeKey
    found = {
        "a torch.func transform or forward mode": transforms_active() or in_forward_mode(),
        "a tracer": torch.jit.is_tracing() or any(map(_C._get_dispatch_mode, (modes.FAKE, modes.PROXY))),
        "compiled autograd": torch._dynamo.config.compiled_autograd,
    }
    return next((name for name, is_active in found.items() if is_active), None)


def graphs_compiled() -> int:
    stats = torch._dynamo.utils.counters.get("stats")
    return stats["unique_graphs"] if stats else 0


def skip_frames_of(function: Any) -> None:
    """Dynamo will not compile this function by itself, though it may compile those that it calls."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def is_compile_wrapper(thing: Any) -> bool:
    """Whether `torch.compile` returned this very function, and not one that it wraps."""
    if not (inspect.isfunction(thing) and is_compiled(thing)):
        return False
    return vars(thing).get("_torchdynamo_wrapper_id", id(thing)) == id(thing)


def stand_in_for_compiled(wrapper: Any) -> None:
    """Let a second `torch.compile` see through a wrapper around a compiled function, as through its own."""
    wrapper._torchdynamo_wrapper_id = id(wrapper)


def context_and_function(compiled: Any) -> tuple[Any, Any]:
    """What applies the same `torch.compile` to another function, and the function that it was applied to."""
    own = inspect.unwrap(compiled, stop=lambda each: "callback" in each.__code__.co_freevars)
    cells = dict(zip(own.__code__.co_freevars, own.__closure__, strict=True))
    return cells["self"].cell_contents, cells["fn"].cell_contents


def compiled_target(fn: Any) -> Any:
    """The user's own module or function, where Dynamo has compiled a call of it."""
    if getattr(fn, "__globals__", None) is vars(torch._dynamo.external_utils):
        fn = fn.__wrapped__
    calls_module = inspect.ismethod(fn) and fn.__name__ in ("_wrapped_call_impl", "_call_impl")
    return fn.__self__ if calls_module else fn


def compile_arguments(context: Any) -> tuple[str, dict[str, Any]]:
    """The name of the backend that `torch.compile` was given, and its plain options."""
    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
        backend, "_torchdynamo_orig_callable", None
    ):
        backend = inner
    settings = getattr(backend, "config", {}).items()
    plain = {key: value for key, value in settings if isinstance(value, int | float | str)}
    options = {"dynamic": context._dynamic, "options": plain or None}
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
    return name, {key: value for key, value in options.items() if value is not None}


def on_torch_compile(change: Callable[[Any], Any]) -> None:
    """Pass on each function that `torch.compile` makes from now on, as it does for a module's call too.

    Those that torch makes for itself, as in `torch.cond` and `torch.export`, are left alone.
    """
    kind: Any = torch._dynamo.eval_frame.OptimizeContext
    plain = kind.__call__

    def call(context: Any, fn: Any) -> Any:
        compiled = plain(context, fn)
        if context.export or not is_compile_wrapper(compiled):
            return compiled
        target = compiled_target(context_and_function(compiled)[1])
        code = getattr(target, "__code__", None)
        is_torchs = code and code.co_filename.startswith(
            str(Path(torch.__file__).parent / "_higher_order_ops")
        )
        return (
            compiled
            if is_torchs or getattr(code, "co_name", "").endswith("_hop_wrapper")
            else change(compiled)
        )

    kind.__call__ = call


def module_of_method(method: Any) -> Any:
    """A Python module around the one that this TorchScript method belongs to. The two share all state."""
    return torch.jit._recursive.wrap_cpp_module(method.owner)


def on_compile_start(callback: Callable[..., None]) -> None:
    """Cheap enough for every call, which it must be, since `torch.compiler.reset` forgets it."""
    if callback not in (callbacks := torch._dynamo.callback_handler.start_callbacks):
        callbacks.append(callback)


def is_compiling_first_frame() -> bool:
    """In such a callback: whether nothing but Dynamo has run since the compiled function was called."""
    dynamos = ("callback.py", "contextlib.py", "convert_frame.py", "_utils_internal.py", "eval_frame.py")
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        code = frame.f_code
        if frame.f_globals is vars(torch._dynamo.eval_frame) and "callback" in code.co_freevars:
            return True
        if not (code.co_filename.endswith(dynamos) or code.co_name in ("_wrapped_call_impl", "_call_impl")):
            return False
    return False
