"""From a full script to the drafts of a short one."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from gradgauge.diagnosis.repro.emit.script import ReproScript
from gradgauge.diagnosis.repro.short import derivatives
from gradgauge.diagnosis.repro.short.statements import NoShortForm, Transcript
from gradgauge.diagnosis.repro.source.listing import Edit, Listing, binds, uses

_WIDTH = 100


@dataclass(frozen=True)
class Draft:
    """`control` is the same script with nothing compiled, which must pass. A fault of eager's has none."""

    text: str
    control: str | None
    raises: bool


def drafts(full: str) -> list[Draft]:
    """The shortest first. It runs the script's source, so only a worker may call it."""
    found = []
    for repeats_all in (False, True):
        with suppress(Exception), ReproScript(full, ()).imported() as module:
            found.append(_Writer(full, vars(module), repeats_all).draft())
    return list(dict.fromkeys(found))


class _Writer:
    """Unless it `repeats_all`, eager's side leaves out the calls that only warm the compiler up."""

    def __init__(self, full: str, scope: dict[str, Any], repeats_all: bool) -> None:
        source, _, rest = full.partition("\ndef build():")
        harness = ast.parse(f"def build():{rest}").body
        self._source, self._repeats_all = Listing.of(source), repeats_all
        self._harness = {name for node in harness for name in binds(node)}
        self._functions = {node.name: node for node in harness if isinstance(node, ast.FunctionDef)}
        self._scope, self._watched = scope, scope["WATCHED"]
        self._calls = [call.__name__ for call in scope["CALLS"]]
        self._transcript = Transcript({**scope, "seen": {}, "IS_REFERENCE": True}, self._functions)
        self._lines, self._model, self._program = self._transcript.lines, "model", ""
        self._plain = ""

    def draft(self) -> Draft:
        last = self._functions[self._calls[-1]]
        if check := re.search(r"found = (cross_check|finite_at_point)\('(\w+)'", ast.unparse(last)):
            self._against_differences(last, check[2] if check[1] == "cross_check" else "at the point")
            return Draft(self._text(), None, raises=False)
        self._side("eager")
        exec("\n".join(self._lines), eager_side := {**self._scope, "forward_ad": torch.autograd.forward_ad})
        self._lines.append("")
        self._side("compiled")
        raises, tolerance = self._watched[0] == "error", self._scope["TOLERANCE"]
        if not raises:
            self._lines += [
                'print("eager:", eager, "compiled:", compiled)',
                _assertion(eager_side["eager"], tolerance),
            ]
        text = self._text()
        is_eagers = self._program in ("model", self._model)
        return Draft(text, None if is_eagers else text.replace(f"run = {self._program}", self._plain), raises)

    def _build(self) -> None:
        transcript = self._transcript
        lines = [ast.unparse(node) for node in self._functions["build"].body[:-1]]
        lines = [x.replace("seed_all(", "torch.manual_seed(") for x in lines if not x.startswith("global ")]
        made = re.search(r"^def case\(\).*:\n    return \((.*),\)$", ast.unparse(self._source.tree), re.M)
        lines = [f"model = {made[1]}" if made and x == "model = case()[0]" else x for x in lines]
        child = r"submodule_case\(case\(\), lambda model: model(.*)\)\[0\]"
        lines = [re.sub(child, r"case()[0]\1", line) for line in lines]
        state = torch.Generator().manual_seed(0).get_state()
        for line in lines:
            exec(line, transcript.scope)
            state = torch.get_rng_state() if "manual_seed" in line else state
        lines = lines[torch.equal(state, torch.get_rng_state()) :]
        if len(lines) == 1 and (name := lines[0].removeprefix("model = ")).isidentifier():
            self._model, lines = name, []
        self._lines += lines
        transcript.scope["run"], transcript.run = transcript.scope["model"], self._model
        transcript.name_weights()

    def _compile(self) -> None:
        transcript, self._plain = self._transcript, f"run = {self._model}"
        for node in self._functions["compiled"].body:
            text = re.sub(r"\bmodel\b", self._model, ast.unparse(node))
            if text.startswith("program = "):
                given = f"({', '.join(transcript.arguments)}{',' * (len(transcript.arguments) == 1)})"
                text = text.replace(f"lambda *tensors: {self._model}(*tensors)", self._model)
                text = re.sub(r"\bargs\b", given, text.replace("(*args)", given.replace(",)", ")")))
                self._program = text.removeprefix("program = ")
            elif text.startswith("return ") and "transformed" not in text:
                self._program = text.removeprefix("return ").replace("program", self._program)
            elif "transformed(" not in text and "_set_graph_executor_optimize" not in text:
                transcript.take(node) if re.match(r"wrt|args|.* = inputs", text) else self._lines.append(text)
        if self._program != self._model:
            self._lines.append(f"run = {self._program}")
            transcript.run = "run"

    def _side(self, name: str) -> None:
        transcript = self._transcript
        transcript.is_compiled, transcript.start = name == "compiled", len(self._lines)
        self._build()
        if "transformed" in self._functions:
            return self._transformed(name)
        *earlier, last = self._calls
        if transcript.is_compiled:
            self._compile()
        elif not self._repeats_all:
            earlier = [call for call in earlier if "run(" not in ast.unparse(self._functions[call])]
        for call, alike in groupby(earlier):
            self._repeated(call, len(list(alike)))
        self._take(last, is_final=True)
        if self._watched[0] != "error":
            self._keep(name, transcript.shown[self._watched])

    def _take(self, call: str, is_final: bool = False) -> None:
        transcript = self._transcript
        transcript.start, transcript.shown = len(self._lines), {}
        transcript.reads_grads = is_final and self._watched[0] != "output"
        for statement in self._functions[call].body:
            if not (is_final and self._watched in transcript.shown):
                transcript.take(statement)

    def _repeated(self, call: str, count: int) -> None:
        self._take(call)
        if count > 1:
            start = len(self._lines)
            self._take(call)
            self._lines[start:] = [
                f"for _ in range({count - 1}):",
                *(f"    {x}" for x in self._lines[start:]),
            ]

    def _keep(self, name: str, value: str) -> None:
        """The last line gives its own result that name, where it can."""
        target, _, expression = self._lines[-1].partition(" = ")
        if value.isidentifier() and re.search(rf"\b{value}\b", target) and not target.startswith("with"):
            self._lines[-1] = re.sub(rf"\b{value}\b", name, target) + f" = {expression}"
        else:
            self._lines.append(f"{name} = {value}")

    def _transformed(self, name: str) -> None:
        source, transcript = ast.unparse(self._functions["transformed"]), self._transcript
        transcript.take(self._functions[self._calls[-1]].body[1])
        is_inside = "model = transformed(model)" in ast.unparse(self._functions["compiled"])
        if is_inside:
            function, arguments = derivatives.transformed(source, self._model)
            self._lines += [f"transformed = {function}"] * (not transcript.is_compiled)
            self._model = transcript.run = "transformed"
        if transcript.is_compiled:
            self._compile()
        if not is_inside:
            function, arguments = derivatives.transformed(source, transcript.run)
        call = transcript.run if is_inside else f"({function})"
        self._lines.append(f"{name} = {call}({', '.join(arguments)})")

    def _against_differences(self, call: ast.FunctionDef, modes: str) -> None:
        transcript, text = self._transcript, ast.unparse(call)
        self._build()
        for statement in call.body:
            if re.match(r"wrt = |.* = inputs", ast.unparse(statement)):
                transcript.take(statement)
        arguments, leaves = re.findall(r"tensors_in\(run\((.*)\)\)\)|= \((only\(wrt, .*?\]\))", text)
        leaf = transcript.name(next(iter(transcript.value(leaves[1]).values())))
        if modes != "at the point":
            with (stops := transcript.value("FrozenStops(submodules(model).values())")).forward():
                transcript.value(f"run({arguments[0]})")
            if stops.found:
                raise NoShortForm("gradcheck always fails on a gradient that is stopped on purpose")
            self._lines[:0] = ["torch.set_default_dtype(torch.float64)"]
            self._lines[:] = [x.replace("complex64", "complex128") for x in self._lines]
        self._lines += derivatives.check_of_eager(modes, self._model, arguments[0], leaf)

    def _text(self) -> str:
        body = ast.parse("\n".join(self._lines))
        assigned = {name for node in body.body for name in binds(node)}
        if strays := (uses(body) - assigned) & (self._harness | {"seen", "wrt", "IS_REFERENCE"}):
            raise NoShortForm(f"it needs {strays.pop()}")
        imports = [line for line in self._lines if line.startswith(("import ", "from "))]
        imports += ["from torch.autograd import forward_ad"] * ("forward_ad" in uses(body))
        is_typed = "jit." in self._source.text + self._program or "custom_op" in self._source.text
        source = Listing.of("\n".join(["import torch", *imports]))
        source += self._source if is_typed else _without_annotations(self._source)
        kept = _on_single_lines(source.pruned(uses(body) | {"torch"})).text
        lines = (*_tightened(kept), "", *(line for line in self._lines if line not in imports))
        text = "\n".join(lines) + "\n"
        # A variable that only the next line reads is written in its place.
        text = re.sub(r"^    (t\d+) = (.*)\n    return \1$", r"    return \2", text, flags=re.M)
        return re.sub(r"^out = (.*)\nout(\.backward\(.*\n)(?!.*\bout\b(?! =))", r"\1\2", text, flags=re.M)


def _tightened(source: str) -> Iterator[str]:
    """With no comment of the full script's header, and at most one blank line in a row."""
    lines = source[re.search(r"^[^#\n]", source, re.M).start() :].splitlines()  # type: ignore[union-attr]
    for line, alike in groupby(line for line in lines if line != "import sys" or "sys." in source):
        yield from alike if line else [line]


def _on_single_lines(source: Listing) -> Listing:
    """A statement that was wrapped may fit on one line once it has been shrunk."""
    edits = []
    for node in (x for x in ast.walk(source.tree) if isinstance(x, ast.Expr | ast.Assign | ast.Return)):
        first, last, text = node.lineno - 1, (node.end_lineno or 0) - 1, ast.unparse(node)
        if first < last and node.col_offset + len(text) <= _WIDTH:
            edits.append(Edit((first, node.col_offset), (last, node.end_col_offset or 0), text))
    return source.edited(edits)


def _without_annotations(source: Listing) -> Listing:
    """They cost imports. TorchScript needs them, and a dataclass's are its fields, which stay."""
    edits = []
    for node in (x for x in ast.walk(source.tree) if isinstance(x, ast.FunctionDef)):
        if node.body[0].lineno == node.lineno + 1 and (node.returns or ":" in ast.unparse(node.args)):
            for argument in (x for x in ast.walk(node.args) if isinstance(x, ast.arg)):
                argument.annotation = None
            line = node.lineno - 1
            end = line, len(source.lines[line].encode())
            edits.append(Edit((line, node.col_offset), end, f"def {node.name}({ast.unparse(node.args)}):"))
    return source.edited(edits)


def _assertion(eager: Any, tolerance: float) -> str:
    """Rounding must not fail it, and small values must not hide the fault."""
    limits = ""
    if isinstance(eager, torch.Tensor) and (sizes := eager.detach().abs().nan_to_num(0, 0, 0)).any():
        rtol = tolerance / 4
        limits = f", rtol={rtol:.1g}, atol={rtol * float(sizes[sizes > 0].median()):.1g}"
    return f"torch.testing.assert_close(compiled, eager{limits})"
