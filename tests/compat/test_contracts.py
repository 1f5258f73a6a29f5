"""The contracts themselves run in `make contracts`, and here with one of torch's names removed."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradgauge
from gradgauge.base import compat
from gradgauge.base.compat import features, names
from gradgauge.errors import Unsupported, UsageError
from planting import judged, leaf

COMPAT = Path(compat.__file__).parent
CONTRACTS = "".join(file.read_text() for file in (COMPAT / "contracts").glob("*.py"))
BREACH = {"contract": "it holds", "features": ["dynamo", "consistency"], "error": "no", "was_killed": False}
PROGRAM = """
import json, torch, gradgauge
from gradgauge.base import compat

model, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
backends = ["aot_eager", "joint_eager", ("hybrid_onnxruntime", {"engine": "eager"})]
cells = gradgauge.check(model, (x,), backends=backends, probes="first_order").cells
gradgauge.compile(model, engine="eager")(x).sum().backward()
gradgauge.watch(torch.compile(model, backend="eager"))(x).sum().backward()
off = [feature for feature in compat.FEATURES if compat.turned_off(feature)]
print(json.dumps([[cell.verdict for cell in cells], cells[-1].detail, off]))
"""


def test_without_one_private_name_only_its_feature_is_off_and_every_other_contract_holds(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ndel torch._lazy_clone\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "GRADGAUGE_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    verdicts, detail, off = json.loads(run.stdout.splitlines()[-1])
    assert (verdicts, off) == (["ok", "ok", "unavailable"], ["hybrid"])
    assert "The hybrid route is turned off" in detail and "has no torch._lazy_clone" in detail
    (kept,) = (tmp_path / "contracts").glob("*.json")
    assert [breach["features"] for breach in json.loads(kept.read_text())] == [["hybrid"]]


@pytest.mark.parametrize("file", sorted(COMPAT.glob("[!_]*.py")), ids=lambda file: file.stem)
def test_each_name_of_compat_is_used_by_a_contract(file):
    body = ast.parse(file.read_text()).body
    defined = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    defined += re.findall(r"^ *(\w+)(?::.*)? = .*private\(", file.read_text(), re.MULTILINE)
    unused = [name for name in defined if name[0] != "_" and not re.search(rf"compat\.{name}\b", CONTRACTS)]
    assert file.stem in ("features", "names") or not unused, f"Give {unused} a contract in compat/contracts/."


def test_each_feature_has_a_contract():
    named = set(re.findall(r'"(\w+)"', "".join(re.findall(r"@contract\(.*", CONTRACTS))))
    assert named == set(compat.FEATURES)


def test_a_lost_name_can_be_imported_and_subclassed_and_raises_a_sentence_when_used(monkeypatch):
    monkeypatch.setattr(names, "DECLARED", {})
    lost = compat.private("torch._no_such_module.Mode")
    subclass = type(lost)("Mine", (lost,), {})
    assert not isinstance(1, lost) and compat.missing_names() == ["torch._no_such_module.Mode"]
    for use in (lost, subclass, lambda: lost.patch):
        with pytest.raises(UsageError, match=r"has no torch\._no_such_module\.Mode"):
            use()


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Its contracts give these breaches. Each run of them is noted."""
    breaches, runs = [dict(BREACH)], []
    monkeypatch.setattr(features, "RECORDED", ())
    monkeypatch.setattr(features, "_run_contracts", lambda: runs.append(1) or breaches)
    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", str(tmp_path))
    features._breaches.cache_clear()
    yield breaches, runs
    features._breaches.cache_clear()


def in_a_new_process():
    features._breaches.cache_clear()
    with pytest.raises(Unsupported, match='breaks the contract "it holds"'):
        compat.require("check", "dynamo")


def test_the_contracts_run_once_for_each_build(next_release, monkeypatch, tmp_path):
    _, runs = next_release
    in_a_new_process()
    in_a_new_process()
    assert len(runs) == 1
    next(tmp_path.rglob("*.json")).write_text("[{")
    in_a_new_process()
    monkeypatch.setattr(torch.version, "git_version", "another")
    in_a_new_process()
    assert len(runs) == 3


def test_a_contract_that_was_killed_is_tried_again(next_release):
    breaches, runs = next_release
    breaches[0]["was_killed"] = True
    in_a_new_process()
    in_a_new_process()
    assert len(runs) == 2


def test_a_cache_that_cannot_be_written_changes_no_answer(next_release, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", __file__)
    in_a_new_process()


def test_a_recorded_release_runs_no_contract(next_release, monkeypatch):
    monkeypatch.setattr(features, "RECORDED", (torch.__version__.partition("+")[0],))
    assert (compat.turned_off(*compat.FEATURES), next_release[1]) == (None, [])


def test_a_feature_that_is_off_is_never_a_pass_or_a_fault(next_release):
    args = (leaf(3),)
    assert judged(torch.sin, args, "aot_eager").verdict == "unavailable"
    assert judged(torch.sin, args, "make_fx").verdict == "ok"
    cell = judged(torch.sin, args, "eager", "consistency")
    assert (cell.verdict, "probe is turned off" in cell.detail) == ("inconclusive", True)
    next_release[0][0]["features"] = ["check"]
    with pytest.raises(AssertionError, match="Judging gradients is turned off"):
        gradgauge.assert_gradients(torch.sin, args, backends="make_fx", isolate=False)
