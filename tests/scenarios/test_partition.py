import pytest

from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import ScenarioSource
from gradgauge.runner.jobs import run_study
from gradgauge.runner.specs import BackendSpec, CaseSpec

pytest.importorskip("onnxruntime")


def test_the_scenarios_keys_reach_the_split_that_it_records(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\ndef case():\n    return (lambda x: x.exp().tanh().sin().cos()), (torch.rand(3),)\n"
    )
    scenario = Catalog().scenario("partition")
    keys = {"model": str(tmp_path / "model.py"), "engine": "onnxruntime", "torch_executed_ops": "tanh"}
    case = CaseSpec(ScenarioSource.of(scenario, "small", None, keys))
    figures = run_study(
        case, BackendSpec.named("eager", {}, Catalog()), {"_target_": scenario.studies[0]["_target_"]}
    )
    assert {one["name"]: one["value"] for one in figures} == {
        "coverage": 75,
        "forward_segments": 3,
        "backward_segments": 0,
    }
    assert figures[0]["data"]["partition"]["case"] == "model"
