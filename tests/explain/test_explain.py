import json
import re
import subprocess
import sys

import pytest
from torch import nn

from gradgauge.cli import main
from gradgauge.diagnosis.explain import remedies
from gradgauge.diagnosis.repro.minify.call_tree import call_tree
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.schedule import judge_in_worker
from gradgauge.runner.specs import BackendSpec, CaseSpec
from planting import judged, leaf, plant_in_torch, tap

MODEL = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, gates):
        super().__init__()
        self.gates, self.linear = gates, nn.Linear(3, 3)

    def forward(self, x):
        h = self.linear(x.tanh())
        if self.gates:
            h = h.sigmoid()
        return x + h


def case():
    torch.manual_seed(0)
    return nn.Sequential(*(Block(n == 2) for n in range(4))), (torch.randn(4, 3),)


def closure():
    torch.manual_seed(0)
    net = nn.Sequential(Block(False), Block(True), Block(True))
    return lambda x: net(x.sin()).square().sum(), (torch.randn(4, 3),)
"""
PASTED = """
import runpy, sys, torch
(model, args), (eager, _) = (runpy.run_path(sys.argv[1])["case"]() for _ in range(2))
weights = list(model.parameters())
{code}
gradients = torch.autograd.grad(model(*args).square().sum(), weights)
torch.testing.assert_close(gradients, torch.autograd.grad(eager(*args).square().sum(), eager.parameters()))
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its gate meets a planted fault. One for all tests, which then share their fork servers."""
    (path := tmp_path_factory.mktemp("explain") / "my model.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant_in_torch(path.parent, monkeypatch)
        yield str(path)


def explained(capsys, case, backend, probe="first_order"):
    status = main(["explain", case, "--backend", backend, "--probe", probe, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_a_buried_fault_gets_its_place_and_remedies_that_can_be_pasted(file, capsys):
    status, found = explained(capsys, file, "aot_eager")
    where = [found[key] for key in ("verdict", "module", "line", "op", "stage")]
    assert (status, where) == (1, ["wrong", "2", "my model.py:13", "sigmoid", "AOTAutograd"])
    offered = {remedy["title"]: remedy for remedy in found["remedies"]}
    assert set(offered) == {"leave 2 uncompiled", "use joint_eager"}
    speedups = [remedy["speedup"] for remedy in found["remedies"]]
    assert speedups == sorted(speedups, reverse=True)
    assert {remedy["verdict"] for remedy in found["rejected"]} == {"wrong"}
    program = PASTED.format(code=offered["leave 2 uncompiled"]["code"])
    subprocess.run([sys.executable, "-c", program, file], check=True)


def test_a_fault_in_several_layers_of_a_closure_needs_all_of_them_left_out(file):
    case = CaseSpec(resolve_source(f"{file}:closure"))
    tree = call_tree(case)
    (net,) = tree.children
    assert [(call.name, call.line) for call in net.children[1].children] == [("1.linear", "my model.py:11")]
    tried = list(remedies.leaving_uncompiled(BackendSpec.named("aot_eager"), [tree, net.children[1]]))
    assert "fn = torch.compile(fn, backend='aot_eager')" in tried[0].code()
    verdicts = [
        judge_in_worker(Isolation(900), case, each.as_backend, "first_order").verdict for each in tried
    ]
    assert verdicts == ["wrong", "ok"]


def test_no_submodule_is_blamed_for_a_fault_on_any_model(file, capsys):
    assert main(["explain", "hook_added_later", "--backend", "aot_eager", "--probe", "hooks"]) == 1
    printed = capsys.readouterr().out
    assert "on any model" in printed
    assert "Submodule" not in printed
    assert "set skip_nnmodule_hook_guards, " in printed


def test_a_cell_without_a_fault_has_nothing_to_explain(file, capsys):
    status, found = explained(capsys, file, "joint_eager")
    assert (status, found["verdict"], found["module"], found["remedies"]) == (0, "ok", None, [])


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
