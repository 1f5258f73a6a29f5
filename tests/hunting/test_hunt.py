import ast
import random
import re

import gradgauge
from gradgauge.cli import main
from gradgauge.diagnosis.hunting.programs import generate

PLANTED = """\
import inspect, os

def compile(program):
    source = inspect.getsource(type(program).forward)
    if "Reverse.apply" in source:
        os._exit(1)
    if "graph_break" in source:
        program.register_forward_pre_hook(lambda _, args: (2 * args[0], 2 * args[1]))
    return program
"""


def hunt(backend, output, *more):
    return main(["hunt", "--backend", backend, "--output", str(output), "--seconds", "3000", *more])


def test_a_seed_gives_the_same_program_and_any_of_its_statements_can_go():
    for seed in range(200):
        program, again = (generate(random.Random(seed), ["{out} = {p}.sin()"]) for _ in range(2))
        assert program.source() == again.source()
        del program.statements[seed % len(program.statements)]
        ast.parse(program.source())


def test_gradgauge_compile_is_never_silently_wrong(tmp_path, capsys):
    assert hunt("joint_eager", tmp_path, "--programs", "20", "--probe", "first_order,state,training") == 0
    summary = " ".join(capsys.readouterr().out.split())
    assert (
        "20 programs" in summary and int(re.search(r"(\d+) ok", summary)[1]) >= 14
    )  # not by running in eager
    assert gradgauge.load_results(tmp_path).cells == ()


def test_each_cause_gives_one_small_case_and_a_crash_costs_one_program(tmp_path, capsys):
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/planted.yaml").write_text("_target_: planted_faults.compile")
    (tmp_path / "planted_faults.py").write_text(PLANTED)
    more = "--config-dir", str(tmp_path), "--probe", "first_order", "--programs", "4", "--seed", "6"
    assert [hunt("planted", tmp_path / "out", *more) for _ in range(2)][-1] == 1
    assert "8 programs" in capsys.readouterr().out  # the second went on where the first stopped
    cells = gradgauge.load_results(tmp_path / "out").cells
    assert sorted((cell.verdict, *cell.evidence["cause"]) for cell in cells) == [
        ("crash", "{out} = Reverse.apply({p})"),
        ("wrong", "torch._dynamo.graph_break()"),
    ]
    assert {file.stem for file in (tmp_path / "out/cases").iterdir()} == {cell.scenario for cell in cells}


def test_a_hydra_sweep_gives_each_seed_a_job(tmp_path, capsys):
    sweep = "--programs", "2", "--probe", "first_order", "seed=3,4", "hydra/launcher=joblib"
    assert hunt("joint_eager", tmp_path, *sweep) == 0
    bookmarks = {file.name: file.read_text() for file in tmp_path.glob(".next-*")}
    assert bookmarks == {".next-joint_eager-3": "2", ".next-joint_eager-4": "2"}
    assert hunt("joint_eager", tmp_path, "dtype=float64") == 2
    assert "sweeps only over seed" in capsys.readouterr().err
