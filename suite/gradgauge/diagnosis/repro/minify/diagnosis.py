"""Where a fault begins: the stage, the ops, and who gets the case right."""

import ast
from dataclasses import replace

from gradgauge.backends.recipe import Recipe
from gradgauge.diagnosis.repro.emit.spec import ERROR, ReproSpec
from gradgauge.diagnosis.repro.minify.candidates import CandidateRunner
from gradgauge.diagnosis.repro.minify.symptoms import Symptom
from gradgauge.diagnosis.repro.source.listing import Edit
from gradgauge.results import Verdict
from gradgauge.results.rows import BASELINE
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.schedule import judge_in_worker
from gradgauge.runner.specs import BackendSpec, CaseSpec

_QUICK_BACKENDS = ("aot_eager", "joint_eager", "jit_script", "jit_trace", "make_fx", "export", BASELINE)
_MOST_OPS_NAMED = 6


def first_faulty(candidates: CandidateRunner, spec: ReproSpec, symptom: Symptom) -> Recipe:
    """The shortest stretch of the backend's pipeline that shows the fault."""
    for recipe in spec.recipe.earlier:
        if candidates.showing(replace(spec, recipe=recipe), symptom):
            return recipe
    return spec.recipe


def first_stage(candidates: CandidateRunner, spec: ReproSpec, symptom: Symptom) -> str:
    if spec.reloads and not candidates.showing(replace(spec, reloads=False), symptom):
        return "saving and loading"
    recipe = first_faulty(candidates, spec, symptom)
    for without in recipe.without_each_part:
        found = candidates.differences(replace(spec, recipe=without))
        if found is not None and not symptom.find(found) and all(each.key != ERROR for each in found):
            return without.stage
    return recipe.stage


def suspects(candidates: CandidateRunner, spec: ReproSpec, symptom: Symptom) -> dict[str, list[str]]:
    """The ops that are left, with the user's lines, but for those that any other op could replace."""
    source = spec.source
    by_line = replace(source, origins=tuple(map(str, range(len(source.lines)))))
    programs = candidates.programs(replace(spec, source=by_line))
    ops = list(dict.fromkeys((op.name, op.origin) for op in programs[-1].ops)) if programs else []
    if len(ops) > _MOST_OPS_NAMED:
        return {}
    # Under `no_grad` or autocast, the op may not matter but its line does.
    lines = {op.origin for program in programs for op in program.ops if not op.context}
    spare = {
        line for line, other in _replacements(spec) if line in lines and candidates.showing(other, symptom)
    }
    named: dict[str, list[str]] = {}
    for name, line in [op for op in ops if op[1] not in spare] or ops:
        named.setdefault(source.origins[int(line)] if line.isdigit() else line, []).append(name)
    return named


def _replacements(spec: ReproSpec) -> list[tuple[str, ReproSpec]]:
    """For each statement that computes a value, its line, and the spec with a plain product there."""
    found = []
    for function in ast.walk(spec.source.tree):
        if isinstance(function, ast.FunctionDef):
            names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
            local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            local |= {parameter.arg for parameter in function.args.args} - {"self", "ctx"}
            for node in ast.walk(function):
                value = node.value if isinstance(node, ast.Assign | ast.Return) else None
                if isinstance(value, ast.Call | ast.BinOp | ast.Subscript | ast.Attribute):
                    operands = (n.id for n in ast.walk(value) if isinstance(n, ast.Name) and n.id in local)
                    source = spec.source.edited([Edit.of(value, f"{next(operands, 'None')} * 1.5")])
                    found.append((str(value.lineno - 1), replace(spec, source=source)))
    return found


def right_backend(isolation: Isolation, case: CaseSpec, faulty: BackendSpec, probe: str) -> str | None:
    """The first backend that passes the same probe on the whole case."""
    others = (BackendSpec.named(name) for name in _QUICK_BACKENDS if name != faulty.name)
    return next(
        (each.name for each in others if judge_in_worker(isolation, case, each, probe).verdict is Verdict.OK),
        None,
    )
