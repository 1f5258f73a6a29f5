"""A spec as a script. It must run on Python 3.8 and torch 1.7, wherever the user's source does."""

import ast
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from types import ModuleType

from jinja2 import Environment, StrictUndefined, Template

from gradgauge.diagnosis.repro.emit.calls import ScriptWriter, numbered, sequence
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.diagnosis.repro.source.listing import Listing, binds, uses, words
from gradgauge.diagnosis.repro.source.literals import literal, refuse
from gradgauge.steps import standalone

MODULE = "reproducer"
TOLERANCE = 0.001  # for the calls of a passing cell
SHOWS, DOES_NOT_SHOW = "The fault shows.", "The fault does not show."


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return ast.Assign([node.target], node.value, lineno=node.lineno)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for field in {"annotation", "returns"} & set(node._fields):
            setattr(node, field, None)
        return super().generic_visit(node)


def _shared_helpers() -> str:
    """The interpreter's own helpers, without the annotations that an old Python would refuse."""
    sources = (file.read_bytes() for file in sorted(Path(standalone.__file__).parent.glob("*.py")))
    nodes = (node for source in sources for node in _WithoutAnnotations().visit(ast.parse(source)).body)
    return "\n\n".join(ast.unparse(node) for node in nodes if not isinstance(node, ast.ImportFrom))


_TEMPLATE = (files(__package__) / "script.py.jinja").read_text(encoding="utf-8")
_HELPERS = _shared_helpers().replace("import torch\n", "")
_LOCALS = """model given run seen wrt out again first found out_result again_result args kwargs held before
program path flat handle tensors leaves stops moved forward"""
_STEMS = ("inputs", "call", "compiled", "transformed")
_DEFINED = re.findall(r"^(?:def |class |(?=[A-Z_]+ =))(\w+)", _TEMPLATE + _HELPERS, re.M)
_NUMBERED = [f"{stem}_{number}" for stem in _STEMS for number in range(100)]
# Names that the user's source and inputs must leave to the script.
RESERVED = frozenset([*_DEFINED, *_LOCALS.split(), *_STEMS, *_NUMBERED, "sys", "torch"])


@dataclass(frozen=True)
class ReproScript:
    """`origins` gives the user's line behind each line of the text."""

    text: str
    origins: Sequence[str]

    def imported_from(self, folder: Path) -> ModuleType:
        """From a real file, since TorchScript reads source. Only a worker may do this."""
        file = folder / f"{MODULE}.py"
        file.write_text(self.text, encoding="utf-8")
        module = sys.modules[MODULE] = ModuleType(MODULE)
        module.__file__ = str(file)
        exec(compile(self.text, file, "exec", dont_inherit=True), vars(module))
        return module

    @contextmanager
    def imported(self) -> Iterator[ModuleType]:
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            yield self.imported_from(Path(folder))


@cache
def _template() -> Template:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["body"] = lambda lines: "\n".join(f"    {line}".rstrip() for line in lines)
    environment.filters["literal"] = lambda value: literal(value, refuse)
    return environment.from_string(_TEMPLATE)


def _seeding(spec: ReproSpec) -> str:
    """A case file is imported under the cell's seed, and its top level may draw a model's weights."""
    statements = (
        node for node in spec.source.tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    if not any(isinstance(part, ast.Call) for node in statements for part in ast.walk(node)):
        return ""
    others = [
        name for name in ("random", "numpy.random") if name.partition(".")[0] in words(spec.source.text)
    ]
    imports = "".join(f"\nimport {name}" for name in others)
    return f"{imports}\ntorch.manual_seed({spec.seed})" + "".join(
        f"\n{name}.seed({spec.seed})" for name in others
    )


@lru_cache(16)  # parsing takes most of a candidate's time, and most candidates differ only in their source
def _harness(own: str, also: tuple[str, ...]) -> Listing:
    return Listing.of(f"{own}\n{_HELPERS}").pruned({"main", *also}, effects=False)


@lru_cache(4)  # specs compare by identity
def write(spec: ReproSpec, header: tuple[str, ...] = (), also: tuple[str, ...] = ()) -> ReproScript:
    """Each line of the header must be one line of text. `also` names helpers to keep though unused."""
    writer = ScriptWriter(spec)
    bodies = [[tuple(writer.call(call, series)) for call in series.calls] for series in spec.series]
    labels: dict[tuple[str, ...], str] = {}
    for body, call in zip((body for each in bodies for body in each), spec.calls, strict=True):
        labels[body] = min(labels.get(body, call.label), call.label, key=len)  # like calls share a function
    calls = {body: numbered("call", index, len(labels)) for index, body in enumerate(labels)}
    compilers = [tuple(writer.compile(series)) for series in spec.series]
    distinct = list(dict.fromkeys(compilers))
    compiler_names = {body: numbered("compiled", index, len(distinct)) for index, body in enumerate(distinct)}
    mentioned = words(spec.source.text)
    own = _template().render(
        spec=spec,
        writer=writer,
        numbered=numbered,
        calls=calls,
        labels=labels,
        compilers=compiler_names,
        sequences=[
            (compiler_names[compiler], sequence([calls[body] for body in each]))
            for compiler, each in zip(compilers, bodies, strict=True)
        ],
        mentioned=mentioned,
        has_sides=any("IS_REFERENCE" in line for body in labels for line in body),
        defined=binds(spec.source.tree),
        is_large=bool(spec.holders) or any(each.data.numel() > 16 for each in spec.inputs),
        tolerance=TOLERANCE,
        shows=SHOWS,
        does_not_show=DOES_NOT_SHOW,
    )
    harness = _harness(own, also)
    source = Listing.of(f"import sys\nimport torch{_seeding(spec)}") + spec.source
    source = source.pruned(binds(source.tree) | uses(source.tree))  # lays the imports out together
    top = Listing.of("".join(f"# {line}".rstrip() + "\n" for line in header)) if header else Listing()
    gap = Listing.of("\n")
    whole = (
        top + source + gap + harness + gap + Listing.of('if __name__ == "__main__":\n    sys.exit(main())\n')
    )
    return ReproScript(whole.text, whole.origins)
