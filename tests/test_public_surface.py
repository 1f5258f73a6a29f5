"""What a released program may rely on. Add to these lists; never change or remove an entry."""

import argparse
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import gradgauge
from gradgauge.backends import base
from gradgauge.probes import PROBES
from gradgauge.results import Verdict
from gradgauge.runner.catalog import BUILT_IN, Catalog, read_yaml
from gradgauge.runner.catalog.uses import USES

SIGNATURES = {
    "check": "fn args kwargs backends probes device isolate timing timeout for_use",
    "assert_gradients": "fn args kwargs backends accept",
    "compile": "fn engine",
    "partition": "fn args kwargs",
    "Case": "fn args kwargs wrt more_inputs batch_dims loss reference",
    "load_results": "path",
    "watch": "model every output",
}
IN_MODULES = {
    "backends.base.Evidence": "forward backward facts",
    "backends.dynamo.TorchCompile": "backend dynamic fullgraph mode options",
    "backends.recipe.Recipe": "stage compile setup",
    "engines.Engine.build": "self graph inputs",
    "history.case_benchmarks": "files backends probes device timing partitions timeout",
    "hybrid.Hybrid": "fn engine",
    "joint.load": "path",
    "report.partition_map.partition_map": "document",
    "runner.specs.BackendSpec": "name config options",
    "runner.specs.BackendSpec.build": "self",
    "scenarios.figure.Figure": "name value unit detail data",
}
RELEASED_PATHS = """backends.base.Backend backends.base.Compiled errors.UsageError history.environment
scenarios.potential.Potential scenarios.potential.molecule"""
FLAGS = {
    "run": "-m --multirun --config-dir",
    "check": """--backend --probe --option --device --timeout --no-timing --json --output --config-dir
    --timing-seconds --for --accept --record""",
    "partition": """--engine --route --build --json --partitioner --min-block-size --torch-executed-ops
    --option --plot --config-dir""",
    "repro": """--backend --probe --output --option --set --size --dtype --device --seed --warmup --budget
    --timeout --allow-faults --config-dir""",
    "report": "--output",
    "watch": "--every --output",
    "compare": "--threshold --seconds",
    "list": "--device --config-dir",
}
CONFIG_KEYS = """scenarios backends probes variants size dtype seed device warmup scenario_options
backend_options inline_scenarios timing timing_seconds timeout workers threads output resume
expected record"""
NAMES = {
    "backend": """eager jit_script jit_trace fuser_legacy fuser_nnc fuser_nvfuser fuser_onednn aot_eager
    inductor make_fx export tensorrt hybrid_tensorrt hybrid_onnxruntime joint_eager joint_inductor
    joint_onnxruntime joint_tensorrt inductor_traced_autograd inductor_cudagraphs tensorrt_aot""",
    "scenario": """forces force_training pinn per_sample per_sample_keyed warmup_switch custom_backward
    finetune_head partition""",
    "experiment": "full known_faults precision scaling warmup",
}


def test_every_public_name_is_pinned():
    assert set(gradgauge.__all__) == set(SIGNATURES)


@pytest.mark.parametrize(("name", "parameters"), (SIGNATURES | IN_MODULES).items())
def test_functions_keep_their_parameters_in_order(name, parameters):
    wanted = parameters.split()
    assert (
        list(inspect.signature(pkgutil.resolve_name(f"gradgauge.{name}")).parameters)[: len(wanted)] == wanted
    )


@pytest.mark.parametrize(("command", "flags"), FLAGS.items())
def test_commands_keep_their_flags(command, flags):
    parser = argparse.ArgumentParser()
    import_module(f"gradgauge.cli.{command}").add_arguments(parser)
    assert set(flags.split()) <= set(parser.format_help().replace(",", " ").split())


def test_configs_keep_their_keys_and_names():
    assert set(CONFIG_KEYS.split()) <= set(read_yaml(BUILT_IN / "config.yaml"))
    for group, names in NAMES.items():
        assert set(names.split()) <= set(Catalog().files(group))


def test_probes_and_verdicts_keep_their_names():
    assert {"first_order", "second_order", "vmap_grad", "switch", "reshape", "reload"} <= set(PROBES)
    assert {"layout", "state", "training", "autocast", "hooks", "aliasing", "forward_mode"} <= set(PROBES)
    assert {"consistency"} <= set(PROBES)
    assert {"training", "derivatives", "per-sample", "deployment"} <= set(USES)
    verdicts = "ok wrong dropped spurious error crash timeout not_compiled unavailable inconclusive"
    assert set(verdicts.split()) <= set(Verdict)


def test_a_users_backend_keeps_its_hooks():
    assert {"unavailable", "switches", "compile", "compile_transform", "load"} <= set(vars(base.Backend))
    assert {"watching", "evidence", "follow_mode", "save"} <= set(vars(base.Compiled))


def test_every_import_path_in_the_manual_and_the_configs_resolves():
    root = Path(__file__).parents[1]
    files = [root / "README.md", *root.glob("docs/*.md"), *root.glob("configs/**/*.yaml")]
    dotted = re.compile(r'(?<!`")\bgradgauge(?:\.\w+)+')  # a string in the manual is a key, not a path
    named = {path for file in files for path in dotted.findall(file.read_text("utf-8"))}
    for path in named | {f"gradgauge.{name}" for name in RELEASED_PATHS.split()}:
        assert pkgutil.resolve_name(path) is not None
