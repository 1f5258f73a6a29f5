import sys

import pytest

from gradgauge import load_results
from gradgauge.catalog import Catalog
from gradgauge.catalog.sources import resolve_source
from gradgauge.errors import Unavailable
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.results import Verdict
from planting import judged


def test_a_model_whose_library_is_missing_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdiffeq", None)
    with pytest.raises(Unavailable, match=r"torchdiffeq .* pip install \"gradgauge\[models\]\""):
        resolve_source("neural_ode").load()


@pytest.mark.parametrize("name", ["gradient_penalty", "per_sample_vmap"])
def test_the_models_that_need_only_torch_compile(name):
    assert judged(resolve_source(name).load(), (), "joint_eager").verdict == "ok"


@pytest.mark.parametrize("release", ["2.8", "2.13", "2.14"])
def test_the_committed_results_hold_the_cells_that_the_manual_says(request, release):
    pairings = plan(compose_settings(["experiment=models"], Catalog()), Catalog())
    backends = ("eager", "aot_eager", "inductor", "inductor_traced_autograd", "joint_inductor")
    pairs = {(p.case.source.name, p.backend.name) for p in pairings if p.case.source.name != "nequip"}
    planned = {(*pair, "first_order") for pair in pairs if pair[1] in backends}
    planned.remove(("per_sample_vmap", "inductor_traced_autograd", "first_order"))
    results = load_results(request.config.rootpath / f"results/models-{release}.json")
    assert results.environment["torch"].startswith(f"{release}.")
    assert {(c.scenario, c.backend, c.probe) for c in results.cells} == planned
    unavailable = {c.backend for c in results.cells if c.verdict == Verdict.UNAVAILABLE}
    assert unavailable == ({"inductor_traced_autograd"} if release == "2.8" else set())
