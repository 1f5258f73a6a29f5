"""What commit ab7405a wrote, and what was written against it. None of these files may be made anew."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradgauge import load_results
from gradgauge.base.objects import pytree
from gradgauge.case.loading import load_case
from gradgauge.case.prepared import prepare
from gradgauge.cli import main
from gradgauge.joint import load
from gradgauge.oracle.reference import Reference
from gradgauge.probes import load_probe
from gradgauge.probes.context import ProbeContext
from gradgauge.results import dumps

HERE = Path(__file__).parent
MODELS = runpy.run_path(str(HERE / "saved_models.py"))
PROBE_CALLS = json.loads((HERE / "probe_calls.json").read_text())


def test_a_results_file_opens_whole():
    stored = HERE / "results.json"
    assert json.loads(dumps(load_results(stored))) == json.loads(stored.read_text())


@pytest.mark.parametrize(
    "file", sorted(HERE.rglob("*.joint")), ids=lambda file: str(file.relative_to(HERE).with_suffix(""))
)
@pytest.mark.filterwarnings("ignore:torch.cholesky is deprecated")
def test_a_saved_model_trains_at_another_size(file):
    """Those here are of format 1, and `format_2` is commit b6bc9da's. All were saved under torch 2.13."""
    name = file.name.partition(".")[0]
    if name == "structured" and file.parent.name != "format_3" and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds a class as the bytecode of Python 3.11")

    def step(model):
        _, args, kwargs = MODELS[name](9)
        leaves = [leaf for _, leaf in pytree.named_leaves(model(*args, **kwargs), "")]
        results = pytree.tensors(leaves)
        sum(result.square().sum() for result in results if result.requires_grad).backward()
        seen = leaves, pytree.tensors(args), [result.grad for result in results if result.retains_grad]
        return seen, dict(model.named_buffers()), {key: p.grad for key, p in model.named_parameters()}

    loaded, eager = load(file), MODELS[name](9)[0]
    eager.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(step(loaded), step(eager), rtol=1e-4, atol=1e-5)


def test_a_users_scenario_backend_and_study_run(tmp_path):
    cells = ["scenario=mine", "backend=traced,doubling", "timing_seconds=0.01", f"output={tmp_path}"]
    assert main(["run", "--config-dir", str(HERE / "conf"), *cells]) == 1  # for the backend that doubles
    results = load_results(tmp_path)
    assert {cell.backend: cell.verdict for cell in results.cells} == {"traced": "ok", "doubling": "wrong"}
    assert [figure.value for figure in results.measurements] == [3]


def test_a_reproducer_that_imports_its_backend_still_shows_the_fault():
    """Only the folders that it puts on the import path were changed, to relative ones."""
    done = subprocess.run([sys.executable, "reproducer.py"], cwd=HERE, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The fault shows.")
    assert "2.7552" in done.stdout


def test_every_asv_series_goes_on():
    tracked = runpy.run_path(str(HERE.parents[1] / "benchmarks" / "matrix.py"))
    for group, series in json.loads((HERE / "asv_series.json").read_text()).items():
        assert {tracked[f"{group}.{figure}"].version for figure in series["figures"]} == {series["version"]}


@pytest.mark.parametrize("probe", PROBE_CALLS)
def test_a_probe_still_makes_its_calls_and_observes_its_values(probe):
    prepared = prepare(load_case(HERE / "probed_case.py"))
    made = []
    for series in load_probe(probe)(ProbeContext(prepared, 3)):
        reference = Reference(prepared, series.transform)
        for call in series.calls:
            values = reference.ask(call).seen.values
            made.append(
                [series.label, call.label, [key.label for key in values if key.kind.value != "state"]]
            )
    remaining = iter(made)  # a probe may gain calls
    assert [call for call in PROBE_CALLS[probe] if call not in remaining] == []
