import sys

import pytest

from gradgauge import load_results
from gradgauge.errors import Unavailable
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.results import Verdict
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import resolve_source
from planting import judged


def test_a_model_whose_library_is_missing_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    with pytest.raises(Unavailable, match=r"torchdiffeq .* pip install \"gradgauge\[models\]\""):
        resolve_source("neural_ode").load()


@pytest.mark.parametrize("name", ["gradient_penalty", "per_sample_vmap"])
def test_the_models_that_need_only_torch_compile(name):
    assert judged(resolve_source(name).load(), (), "joint_eager").verdict == "ok"


@pytest.mark.parametrize("name", ["torch-2.8", "models-2.13", "torch-2.14", "torch-2.16"])
def test_the_committed_results_hold_the_cells_that_the_manual_says(request, name):
    models = {p.case.source.name for p in plan(compose_settings(["experiment=models"], Catalog()), Catalog())}
    release = name.partition("-")[2]
    results = load_results(request.config.rootpath / f"results/{name}.json")
    assert all(results.environment_of(cell)["torch"].startswith(f"{release}.") for cell in results.cells)
    for backend in ("eager", "inductor", "joint_inductor"):
        held = {c.scenario for c in results.cells if (c.backend, c.probe) == (backend, "first_order")}
        assert models - held == ({"nequip"} if release == "2.14" else set())
    unavailable = {
        c.scenario for c in results.cells if (c.backend, c.verdict) == ("eager", Verdict.UNAVAILABLE)
    }
    assert unavailable == ({"mace", "nequip", "pyg_gat", "pyg_schnet"} if release == "2.16" else set())
