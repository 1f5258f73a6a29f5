import json
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from gradgauge.catalog.sources import resolve_source
from gradgauge.cli import main
from gradgauge.explain import remedies
from gradgauge.repro.minify.call_tree import call_tree
from gradgauge.runner import jobs
from gradgauge.runner.specs import BackendSpec, CaseSpec
from planting import judged, leaf, tap

MODEL = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, aliases):
        super().__init__()
        self.aliases, self.linear = aliases, nn.Linear(3, 3)

    def forward(self, x):
        h = self.linear(x.tanh())
        if self.aliases:
            nn.functional.dropout(h, training=False).add_(x)
        return x + h


def case():
    torch.manual_seed(0)
    return nn.Sequential(*(Block(n == 2) for n in range(4))), (torch.randn(4, 3),)


def closure():
    torch.manual_seed(0)
    net = nn.Sequential(Block(False), Block(True), Block(True))
    return lambda x: net(x.sin()).square().sum(), (torch.randn(4, 3),)
"""
has_the_fault = pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch has fixed the fault in MODEL")
PASTED = """
import runpy, sys, torch
(model, args), (eager, _) = (runpy.run_path(sys.argv[1])["case"]() for _ in range(2))
weights = list(model.parameters())
{code}
gradients = torch.autograd.grad(model(*args).square().sum(), weights)
torch.testing.assert_close(gradients, torch.autograd.grad(eager(*args).square().sum(), eager.parameters()))
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "my model.py").write_text(MODEL)
    return str(path)


def explained(capsys, case, backend, probe="first_order"):
    status = main(["explain", case, "--backend", backend, "--probe", probe, "--json"])
    return status, json.loads(capsys.readouterr().out)


@has_the_fault
def test_a_buried_fault_gets_its_place_and_remedies_that_can_be_pasted(file, capsys):
    status, found = explained(capsys, file, "aot_eager")
    where = [found[key] for key in ("verdict", "module", "line", "op", "stage")]
    assert (status, where) == (1, ["wrong", "2", "my model.py:13", "dropout", "AOTAutograd"])
    offered = {remedy["title"]: remedy for remedy in found["remedies"]}
    assert set(offered) == {"leave 2 uncompiled", "use joint_eager"}
    speedups = [remedy["speedup"] for remedy in found["remedies"]]
    assert speedups == sorted(speedups, reverse=True)
    assert {remedy["verdict"] for remedy in found["rejected"]} == {"wrong"}
    program = PASTED.format(code=offered["leave 2 uncompiled"]["code"])
    subprocess.run([sys.executable, "-c", program, file], check=True)


@has_the_fault
def test_a_fault_in_several_layers_of_a_closure_needs_all_of_them_left_out(file):
    case = CaseSpec(resolve_source(f"{file}:closure"))
    tree = call_tree(case)
    (net,) = tree.children
    assert [(call.name, call.line) for call in net.children[1].children] == [("1.linear", "my model.py:11")]
    tried = list(remedies.leaving_uncompiled(BackendSpec.named("aot_eager"), [tree, net.children[1]]))
    assert "fn = torch.compile(fn, backend='aot_eager')" in tried[0].code()
    verdicts = [jobs.judge_cell(case, each.as_backend, "first_order", None).verdict for each in tried]
    assert verdicts == ["wrong", "ok"]


def test_no_submodule_is_blamed_for_a_fault_on_any_model(capsys):
    assert main(["explain", "hook_added_later", "--backend", "aot_eager", "--probe", "hooks"]) == 1
    printed = capsys.readouterr().out
    assert "on any model" in printed
    assert "Submodule" not in printed
    assert "set skip_nnmodule_hook_guards, " in printed


def test_a_cell_without_a_fault_has_nothing_to_explain(file, capsys):
    status, found = explained(capsys, file, "joint_eager")
    assert (status, found["verdict"], found["module"], found["remedies"]) == (0, "ok", None, [])


@has_the_fault
def test_check_names_the_command_to_type_next(file, capsys):
    assert main(["check", file, "--backend", "aot_eager", "--probe", "first_order", "--no-timing"]) == 1
    printed = capsys.readouterr().out
    assert f"Next: gradgauge explain '{file}' --backend aot_eager --probe first_order\n" in printed


def test_a_wrong_backward_is_placed_by_the_last_gradient_that_it_spoils():
    def halving(model):
        model[2].register_forward_hook(lambda _, __, y: tap(y, lambda gradient: gradient / 2))
        return model

    cell = judged(nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))), (leaf(2, 3),), halving)
    assert cell.verdict == "wrong"
    assert re.findall(r"gradient (?:is )?for (\S+?)\.?(?: |$)", cell.detail)[-1] == "2.bias"
