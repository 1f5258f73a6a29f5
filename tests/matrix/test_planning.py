from pathlib import Path

import pytest

from gradgauge.errors import UsageError
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.plan import plan
from gradgauge.matrix.sweep import Sweep, asks_for_sweep
from gradgauge.runner.catalog import Catalog, Scenario


def settings(*typed):
    return compose_settings(for_hydra(typed, Catalog(), is_sweep=False), Catalog())


def jobs(typed, catalog=None):
    return [job for job, _ in Sweep.of(typed.split(), catalog or Catalog()).jobs]


def test_commas_make_a_list_in_one_run_and_jobs_in_a_sweep():
    pairings = plan(settings("scenario=pinn,forces", "backend=eager,AOT-eager"), Catalog())
    assert [(each.case.source.name, each.backend.name) for each in pairings] == [
        (scenario, backend) for scenario in ("pinn", "forces") for backend in ("eager", "aot_eager")
    ]
    swept = jobs("scenario=pinn,forces backend=[eager,export] seed=range(2)")
    assert [(job.scenarios, job.seed) for job in swept] == [
        (s, n) for s in ("pinn", "forces") for n in (0, 1)
    ]
    assert swept[0].backends == ["eager", "export"]


@pytest.mark.parametrize("folder", ["a,b", "it's (here)", "${seed}", "ünï=code\\"])
def test_an_output_folder_may_have_any_name(folder):
    assert settings(f"output={folder}").output == Path(folder)


def test_a_gpu_adds_tensorrt_and_cuda_graphs_to_the_default_run():
    on_cpu, on_gpu = (
        {(each.case.source.name, each.backend.name) for each in plan(settings(f"device={device}"), Catalog())}
        for device in ("cpu", "cuda:1")
    )
    added = {"tensorrt", "tensorrt_aot", "hybrid_tensorrt", "joint_tensorrt", "inductor_cudagraphs"}
    assert on_cpu < on_gpu
    assert {backend for _, backend in on_gpu - on_cpu} == added
    assert {("forces", "tensorrt"), ("forces", "joint_tensorrt")} <= on_gpu


def test_all_becomes_a_job_for_each_backend():
    assert [job.backends for job in jobs("scenario=pinn backend=all")] == list(Catalog().files("backend"))


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        ("scaling", "size", {"small", "large"}),
        ("precision", "dtype", {"float64", "float32", "bfloat16", "float16"}),
        ("warmup", "warmup", {1, 2, 3, 5, 10}),
    ],
)
def test_an_experiment_sweeps_its_key_and_the_command_line_narrows_it(name, key, values):
    assert asks_for_sweep([f"experiment={name}"], Catalog())
    swept = jobs(f"experiment={name} backend=export")
    assert [job.backends for job in swept] == ["export"] * len(values)
    assert {getattr(job, key) for job in swept} == values


def test_other_experiments_are_single_runs():
    assert not asks_for_sweep(["experiment=full", "backend=eager,export"], Catalog())


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("scenario=pinn,forcse", "Did you mean 'forces'"),
        ("dtype=float32,float31", "Unknown dtype"),
        ("seed=0,-1", "seed cannot be -1"),
        ("seed=interval(0,1)", "lists no values"),
        ("backend=glob(*)", "or write all"),
        ("seed=range(0)", "no jobs"),
        ("record=true,false", "one record"),
        ("experiment=scaling,warmup", "Run it by itself"),
        ("hydra/launcher=jobllib", r'pip install "gradgauge\[sweep\]"'),
    ],
)
def test_a_mistake_in_any_job_is_refused_before_the_first_starts(typed, remedy):
    with pytest.raises(UsageError, match=remedy):
        jobs(typed)


def own_experiment(folder, content, name="mine"):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment" / f"{name}.yaml").write_bytes(content)
    return jobs(f"experiment={name}", Catalog((folder,)))


@pytest.mark.parametrize("name", ["mine", "scaling"])
@pytest.mark.parametrize(
    "content",
    [
        b"# @package _global_\nscenarios: pinn\nseed: 3\n",
        b"---\n# notes\nScenario: pinn\r\nwarmup: 3\r\nseed: ${warmup}\r\n",
        "# @package _global_\nscenarios: pinn\nseed: 3\n".encode("utf-16"),
    ],
)
def test_a_users_experiment_counts_however_it_was_named_or_saved(tmp_path, content, name):
    assert [(job.scenarios, job.seed) for job in own_experiment(tmp_path, content, name)] == [("pinn", 3)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"sead: 3", "Did you mean 'seed'"),
        (b"hydra:\n\tmode: RUN", "indented with spaces"),
    ],
)
def test_a_faulty_experiment_is_refused_with_its_cause(tmp_path, content, complaint):
    with pytest.raises(UsageError, match=complaint):
        own_experiment(tmp_path, content)


def test_a_scenarios_own_keys_are_read_by_their_meaning():
    scenario = Scenario.of("mine", {"_target_": "a.b", "timed": "false", "warmup": "4", "by_default": None})
    assert (scenario.timed, scenario.warmup, scenario.by_default) == (False, 4, True)
    with pytest.raises(UsageError, match="warmup cannot be 'few'"):
        Scenario.of("mine", {"_target_": "a.b", "warmup": "few"})


def test_a_public_report_goes_only_with_the_backend_that_it_is_about():
    chosen = settings("experiment=known_faults", "scenario=jit_complex_log", "backend=jit_script,aot_eager")
    assert [bool(pairing.case.notes) for pairing in plan(chosen, Catalog())] == [True, False]
