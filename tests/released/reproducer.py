# Shows a fault of a compiler beside eager PyTorch.
# Exits 1 if the two differ, and 0 if they do not.
#
# Cell: mine, backend doubling, probe first_order
# Verdict: wrong. On call 1 (backward()), the gradient for 0.weight is off by 100%: -3.37004 at [1,
#     1], where eager has -1.68502.
# Versions: torch 2.13.0+cpu, Python 3.11.7, Linux x86_64, cpu
# First stage that goes wrong: the backend, whose stages are unknown
# Op and line: not found
# Gets this case right: aot_eager

import sys
import torch


def shrunk(input):
    return input


def build():
    seed_all(0)
    model = shrunk
    return model


def compiled(model):
    sys.path.append('conf')
    sys.path.append('.')
    sys.path.append('.')
    from gradgauge.runner.specs import BackendSpec
    backend = BackendSpec('doubling', {'_target_': 'users_own.SymbolicTrace', 'factor': 2.0}, {}).build()
    SWITCHES.enter_context(backend.switches())
    (input,) = inputs()
    wrt = {'input': input.requires_grad_()}
    args, kwargs = (input,), {}
    program = backend.compile(model, args, kwargs)
    return callable_of(program)


def inputs():
    input = torch.tensor([[-0.9]])
    return (input,)


def call(model, run, seen):
    'autograd.grad'
    (input,) = inputs()
    wrt = {'input': input.requires_grad_()}
    out = outputs(seen, run(input), "output")
    found = grad(out, wrt)
    show(seen, 'gradient', found)


CALLS = [call]
WATCHED, TOLERANCE = 'the gradient for input', 0.1


# The rest only makes the calls and compares the two sides.
def seed_all(seed):
    torch.manual_seed(seed)


def members(tree):
    if hasattr(tree, "keys") and hasattr(tree, "items") and not isinstance(tree, torch.nn.Module):
        return {"[%r]" % (key,): child for key, child in tree.items()}
    if isinstance(tree, (tuple, list)):
        return {"[%d]" % index: child for index, child in enumerate(tree)}
    fields = {} if callable(tree) or hasattr(tree, "_value_") else getattr(tree, "__dict__", {})
    return {"." + name: child for name, child in fields.items()}


def named(tree, name):
    if isinstance(tree, (torch.Tensor, int, float)):
        return {name: tree}
    return {key: leaf for step, child in members(tree).items() for key, leaf in named(child, name + step).items()}


def outputs(seen, result, name, suffix=""):
    found = {key: torch.as_tensor(leaf) for key, leaf in named(result, name).items()}
    for key, tensor in found.items():
        seen[key + suffix] = tensor.detach().to("cpu", copy=True)
        seen[key + suffix + ".requires_grad"] = tensor.requires_grad
    return found


def weights(like, shift):
    """A cotangent of uneven values: all ones would hide many faults."""
    angles = 2.4 * torch.arange(like.numel(), dtype=torch.float64) + shift
    values = angles.cos() + angles.cos().sign() / 2
    values = values + 1j * angles.sin() if like.is_complex() else values
    return values.reshape(like.shape).to(like.device, like.dtype)


def weighted(results, shift=0):
    live = [tensor for tensor in results.values() if tensor is not None and tensor.requires_grad]
    return live, [weights(tensor, shift + index + 0.5) for index, tensor in enumerate(live)]


def grad(results, wrt, **options):
    live, cotangents = weighted(results, 0.25 * len(options))
    if not (live and wrt):
        return dict.fromkeys(wrt)
    return dict(zip(wrt, torch.autograd.grad(live, list(wrt.values()), cotangents, allow_unused=True, **options)))


def show(seen, what, gradients):
    for name, tensor in gradients.items():
        seen["the %s for %s" % (what, name)] = None if tensor is None else tensor.detach().to("cpu", copy=True)


def callable_of(program):
    def run(*args, **kwargs):
        return program.fn(*args, **kwargs)

    run.module = program.module
    return run


from contextlib import ExitStack

SWITCHES = ExitStack()


def described(error):
    return "%s: %s" % (type(error).__name__, error)


def play(calls, prepare, skipped=()):
    model = build()
    try:
        run = prepare(model)
    except Exception as error:
        return [{"error": described(error)} for _ in calls]
    results = [{} for _ in calls]
    for number, (each, seen) in enumerate(zip(calls, results)):
        seed_all(number)
        try:
            if number not in skipped:
                each(model, run, seen)
        except Exception as error:
            seen["error"] = described(error)
    return results


def in_eager(calls, prepare=lambda model: model):
    with torch.jit.optimized_execution(False):
        return play(calls, prepare)


def both_sides(compiler, calls):
    wanted = in_eager(calls)
    skipped = [number for number, seen in enumerate(wanted) if "error" in seen]
    if len(calls) - 1 in skipped:
        raise RuntimeError("Eager cannot make the last call: " + wanted[-1]["error"])
    return wanted, play(calls, compiler, skipped)


def gap(wanted, got, name):
    """The largest difference in a value, relative to eager's size."""
    if "error" in wanted or (name not in got and "error" in got):
        return 0.0
    wanted, got = wanted.get(name), got.get(name)
    if not (torch.is_tensor(wanted) or torch.is_tensor(got)):
        return 0.0 if wanted == got else float("inf")
    wanted, got = torch.zeros_like(got) if wanted is None else wanted, torch.zeros_like(wanted) if got is None else got
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return float("inf")
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    wanted, got = [(each.to_dense() if each.is_sparse else each).to(wide).flatten() for each in (wanted, got)]
    sizes = wanted.abs()
    usual = sizes[(sizes > 0) & (sizes < float("inf"))]
    gaps = ((got - wanted).abs() / (sizes + (usual.median() if len(usual) else 0)))[(got != wanted) & (sizes == sizes)]
    return 0.0 if not len(gaps) else float("inf") if (gaps != gaps).any() else float(gaps.max())


def tell(title, wanted, got, name):
    print("%s: %s" % (title, name))
    print("  eager:   ", wanted.get(name, "none; %s is %s" % list(wanted.items())[-1] if wanted else "none"))
    print("  compiled:", got.get(name, got.get("error", "none")))


def main():
    print("torch", torch.__version__)
    try:
        wanted, got = both_sides(compiled, CALLS)
    except Exception as error:
        print("This script cannot run here.", described(error))
        return 2
    tell("call %d" % len(CALLS), wanted[-1], got[-1], WATCHED)
    shows = gap(wanted[-1], got[-1], WATCHED) > TOLERANCE
    print('The fault shows.' if shows else 'The fault does not show.')
    return int(shows)


if __name__ == "__main__":
    sys.exit(main())
