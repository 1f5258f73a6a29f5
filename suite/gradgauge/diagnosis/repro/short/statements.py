"""What each statement of a full script's calls is in plain PyTorch."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_MOST_WRITTEN_OUT = 8
_LAYOUTS = {
    "channels-last": "{0}.movedim(1, -1).contiguous().movedim(-1, 1)",
    "negated": "torch._neg_view(-{0})",
    "shrunk": "{0} * 0.9",
    "sliced": "torch.stack([{0}, {0}], -1)[..., 0]",
    "transposed": "{0}.mT.contiguous().mT",
}
_RULES: list[tuple[re.Pattern[str], Callable[..., None]]] = []


class NoShortForm(Exception):
    pass


def _rule(pattern: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The method gets a statement that matches, and the pattern's groups."""

    def register(method: Callable[..., None]) -> Callable[..., None]:
        _RULES.append((re.compile(pattern, re.DOTALL), method))
        return method

    return register


def listed(items: Iterable[str]) -> str:
    parts = list(items)
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


def _cotangent(tensor: Tensor) -> str:
    if tensor.numel() > _MOST_WRITTEN_OUT:
        made = f"torch.linspace(-1, 2, {tensor.numel()})" + f".view{tuple(tensor.shape)}" * (tensor.dim() > 1)
    else:
        made = f"torch.tensor({(tensor.real.double().mul(10).round() / 10).tolist()})"
    place = [repr(str(tensor.device))] * tensor.is_cuda + [str(tensor.dtype)] * (
        tensor.dtype != torch.float32
    )
    return made + f".to({', '.join(place)})" * bool(place)


class Transcript:
    """Runs statements in the full script's `scope`, and writes their plain form.

    Attributes:
        run: What the written lines call.
        is_compiled: Whether the lines are the compiled side's, though it is eager that runs here.
        reads_grads: Whether the present call's `.grad` matters. `start` is that call's first line.
        shown: The expression for each value that the full script would compare, by its key there.
    """

    def __init__(self, scope: dict[str, Any], functions: Mapping[str, ast.FunctionDef]) -> None:
        self.scope, self._functions = scope, functions
        self.lines: list[str] = []
        self.run, self.arguments = "model", list[str]()
        self.is_compiled, self.reads_grads, self.start = False, False, 0
        self.shown: dict[tuple[str, str], str] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._inputs: dict[str, tuple[str, Tensor]] = {}
        self._held: list[Tensor] = []

    def name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            raise NoShortForm("a tensor has no name")
        return self._names[id(tensor)][0]

    def value(self, expression: str) -> Any:
        return eval(expression, self.scope)

    def _know(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, Tensor):
            self._names[id(tensor)] = name, tensor

    def name_weights(self) -> None:
        self._held = []
        returned: Any = self._functions["holders"].body[-1] if "holders" in self._functions else None
        for path in map(ast.unparse, returned.value.values if returned else ()):
            holder = self.value(path)
            inner = (
                [] if isinstance(holder, Tensor) else [*holder.named_parameters(), *holder.named_buffers()]
            )
            for key, tensor in inner or [("", holder)] * isinstance(holder, Tensor):
                self._know(re.sub(r"\.(\d+)", r"[\1]", f"{path}.{key}".rstrip(".")), tensor)
                self._held.append(tensor)

    def take(self, statement: ast.stmt) -> None:
        text = ast.unparse(statement)
        if isinstance(statement, ast.With):
            start = len(self.lines)
            with self.value(context := ast.unparse(statement.items[0])):
                for inner in statement.body:
                    self.take(inner)
            self.lines[start:] = [f"with {context}:", *(f"    {line}" for line in self.lines[start:])]
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            match, method = next(((m, x) for rule, x in _RULES if (m := rule.fullmatch(text))), (None, None))
            method(self, text, *match.groups()) if match and method else self._as_it_is(text)

    def _as_it_is(self, text: str) -> None:
        exec(text, self.scope)
        self.lines.append(text)

    @_rule(r".* = (inputs(?:_\d+)?)\(\)")
    def _new_inputs(self, _: str, function: str) -> None:
        """An input that is still as it was made is used again."""
        for text in map(ast.unparse, self._functions[function].body[:-1]):
            name = text.partition(" = ")[0]
            made_by, first = self._inputs.get(name, ("", torch.empty(0)))
            now = self.scope.get(name, first)
            if made_by != text or now.grad_fn or now.grad is not None or not torch.equal(now, first):
                self._as_it_is(text)
                self._inputs[name] = text, self.scope[name].detach().clone()
                self._know(name, self.scope[name])

    @_rule(r"wrt = .*")
    def _require_grad(self, text: str) -> None:
        inputs = [self.scope[name] for name in self._inputs]
        before = [(x, x.requires_grad) for x in (*inputs, *self._held) if x.is_leaf]
        had_grads = [x for x in self._held if x.is_leaf and x.grad is not None]
        if re.match(r"wrt = (\{\}|\{.*requires_grad_|require_grad)", text):  # these start from new inputs
            for tensor in (x for x in inputs if x.is_leaf):
                tensor.requires_grad_(False)
        exec(text, self.scope)
        self.lines += [
            f"{self.name(x)}.grad = None" for x in had_grads if x.grad is None and self.reads_grads
        ]
        for tensor in (x for x, flag in before if flag != x.requires_grad):
            name = self.name(tensor)
            made = [n for n, line in enumerate(self.lines) if line.startswith(f"{name} = ")]
            if made and made[-1] >= self.start and tensor.requires_grad:
                line = self.lines[made[-1]]
                is_literal = re.fullmatch(r"\w+ = torch\.tensor\([^()]*\)", line)
                self.lines[made[-1]] = (
                    f"{line[:-1]}, requires_grad=True)" if is_literal else f"{line}.requires_grad_()"
                )
            else:
                self.lines.append(f"{name}.requires_grad_({'' if tensor.requires_grad else False})")

    @_rule(r"args, kwargs = \(\((.*?),?\), \{\}\)")
    def _pair(self, text: str, arguments: str) -> None:
        exec(text, self.scope)
        parsed: Any = ast.parse(f"[{arguments}]", mode="eval").body
        self.arguments = list(map(ast.unparse, parsed.elts))

    @_rule(r"args, kwargs = refilled\(.*changed_tensor\(x, '([\w-]+)'\).*")
    def _other_layout(self, _: str, change: str) -> None:
        self.arguments = [_LAYOUTS[change].format(argument) for argument in self.arguments]

    @_rule(r"(\w+)_result = run\(\*args, \*\*kwargs\)")
    def _forward_of_pair(self, _: str, variable: str) -> None:
        self._forward(variable, ", ".join(self.arguments))

    def _forward(self, variable: str, arguments: str) -> None:
        state = torch.get_rng_state()
        result = self.scope[f"{variable}_result"] = self.value(f"run({arguments})")
        self.lines += ["torch.manual_seed(0)"] * (not torch.equal(state, torch.get_rng_state()))
        self.lines.append(f"{variable} = {self.run}({arguments})")
        for name, tensor in self.scope["named"](result, variable).items():
            self._know(name, tensor)

    @_rule(r"(\w+) = outputs\(seen, run\((.*)\), ('output'.*)\)")
    def _forward_and_outputs(self, _: str, variable: str, arguments: str, rest: str) -> None:
        self._forward(variable, arguments)
        self._outputs(f"{variable} = outputs(seen, {variable}_result, {rest})", variable, rest)

    @_rule(r"(?:\w+ = )?outputs\(seen, (\w+)_result, (.*)\)")
    def _outputs(self, text: str, variable: str, rest: str) -> None:
        exec(text, self.scope)
        name, suffix, *_ = self.value(f"[{rest}, '']")
        for path in self.scope["named"](self.scope[f"{variable}_result"], ""):
            self.shown["output", name + path + suffix] = variable + path
            self.shown["requires_grad", name + path + suffix] = f"{variable}{path}.requires_grad"

    @_rule(r"out = outputs\(seen, (given\.loss\(out)_result\), 'loss'\)")
    def _loss(self, text: str, call: str) -> None:
        exec(text, self.scope)
        self.lines.append(f"loss = {call})")
        self._know("loss", self.scope["out"]["loss"])

    def _seeded(self, results: str, variable: str) -> tuple[list[Tensor], list[str]]:
        live, cotangents = self.value(f"weighted({results}, {variable})")
        return live, list(map(_cotangent, cotangents))

    @_rule(r"backward\((.*), ('\w+')(?:, lambda x: changed_tensor\(x, '([\w-]+)', IS_REFERENCE\))?\)")
    def _backward(self, _: str, results: str, variable: str, change: str | None) -> None:
        live, cotangents = self._seeded(results, variable)
        if change and self.is_compiled:
            cotangents = [_LAYOUTS[change].format(each) for each in cotangents]
        torch.autograd.backward(live, list(map(self.value, cotangents)))
        names = listed(map(self.name, live))
        start = f"{names}.backward(" if len(live) == 1 else f"torch.autograd.backward({names}, "
        self.lines.append(f"{start}{listed(cotangents)})")

    @_rule(r"(\w+) = grad\((.*), ('\w+'), (wrt|only\(wrt, .*?\))(, .*)?\)")
    def _grad(self, text: str, into: str, results: str, variable: str, wrt: str, options: str | None) -> None:
        live, cotangents = self._seeded(results, variable)
        exec(text, self.scope)
        found = {key: y for key, y in self.scope[into].items() if y is not None}
        names = [
            f"{'d' if into == 'first' else 'grad'}_" + re.sub(r"\W+", "_", key).strip("_") for key in found
        ]
        for name, gradient in zip(names, found.values(), strict=True):
            self._know(name, gradient)
        leaves = listed(self.name(self.value(wrt)[key]) for key in found)
        given = ", ".join([listed(map(self.name, live)), leaves, listed(cotangents)])
        call = f"torch.autograd.grad({given}{options or ''})"
        self.lines.append(f"{', '.join(names)} = {call}" if names[1:] else f"({names[0]},) = {call}")

    @_rule(r"show\(seen, ('[^']*'), (.*)\)")
    def _show(self, _: str, what: str, gradients: str) -> None:
        if gradients.startswith("grad("):
            self.take(ast.parse(f"found = {gradients}").body[0])
            gradients = "found"
        for key, tensor in self.value(gradients).items():
            name = f"{self.name(self.scope['wrt'][key])}.grad" if ".grad for" in gradients else None
            if name or tensor is not None:
                self.shown["gradient", f"the {self.value(what)} for {key}"] = name or self.name(tensor)

    @_rule(r"show_state\(seen, (.*)\)")
    def _show_state(self, _: str, groups: str) -> None:
        for key, tensor in (entry for group in self.value(f"[{groups}]") for entry in group.items()):
            if id(tensor) in self._names:
                self.shown["state", f"{key} after the call"] = self.name(tensor)

    @_rule(r"if not IS_REFERENCE:\s+overwrite\((.*), (\S+)\)")
    def _overwrite(self, _: str, tensor: str, factor: str) -> None:
        """Eager would raise in its backward, so the write is only written down."""
        self.lines += [f"{self.name(self.value(tensor))}.detach().mul_({factor})"] * self.is_compiled

    @_rule(r"move_values\((.*), \d+\)")
    def _move(self, _: str, tensors: str) -> None:
        for tensor in self.value(tensors).values():
            self._as_it_is(f"{self.name(tensor)}.data.add_(0.5)")

    @_rule(r"descend\(.*")
    def _descend(self, _: str) -> None:
        self._as_it_is("torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1).step()")

    @_rule(r"handle = add_hook\(live_module\(.*, ('[^']*')\), 'forward'\)")
    def _hook(self, _: str, path: str) -> None:
        module = "model" + f".get_submodule({path})" * bool(self.value(path))
        self._as_it_is(f"handle = {module}.register_forward_hook(lambda module, args, y: y * 0.5)")

    @_rule(r"(?:share_attribute|restore)\(.*|before = snapshot\(.*")
    def _bookkeeping(self, _: str) -> None:
        pass
