"""What a released program may rely on. Add to these lists; never change or remove an entry."""

import argparse
import dataclasses
import inspect
from importlib import import_module

import pytest

import gradgauge
from gradgauge.backends import base
from gradgauge.catalog import BUILT_IN, Catalog, read_yaml
from gradgauge.probes import PROBES
from gradgauge.results import Verdict

SIGNATURES = {
    "check": "fn args kwargs backends probes device isolate timing timeout",
    "assert_gradients": "fn args kwargs backends",
    "compile": "fn engine",
    "partition": "fn args kwargs",
    "Case": "fn args kwargs wrt more_inputs batch_dims loss",
    "load_results": "path",
}
FLAGS = {
    "run": "-m --multirun --config-dir",
    "check": "--backend --probe --option --device --timeout --no-timing --json --output --config-dir",
    "partition": "--engine --route --build --json",
    "repro": "--backend --probe --output",
    "report": "--output",
    "compare": "--threshold --seconds",
    "list": "--device --config-dir",
}
CONFIG_KEYS = """scenarios backends probes variants size dtype seed device warmup scenario_options
backend_options inline_scenarios timing timing_seconds timeout workers threads output resume
expected record"""
NAMES = {
    "backend": """eager jit_script jit_trace fuser_legacy fuser_nnc fuser_nvfuser fuser_onednn aot_eager
    inductor make_fx export tensorrt hybrid_tensorrt hybrid_onnxruntime joint_eager joint_inductor
    joint_onnxruntime joint_tensorrt""",
    "scenario": """forces force_training pinn per_sample per_sample_keyed warmup_switch custom_backward
    finetune_head partition""",
    "experiment": "full known_faults precision scaling warmup",
}


def test_every_public_name_is_pinned():
    assert set(gradgauge.__all__) == set(SIGNATURES)


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES.items())
def test_functions_keep_their_parameters_in_order(name, parameters):
    wanted = parameters.split()
    assert list(inspect.signature(getattr(gradgauge, name)).parameters)[: len(wanted)] == wanted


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
    verdicts = "ok wrong dropped spurious error crash timeout not_compiled unavailable inconclusive"
    assert set(verdicts.split()) <= set(Verdict)


def test_a_users_backend_keeps_its_hooks():
    assert {"unavailable", "switches", "compile", "compile_transform", "load"} <= set(vars(base.Backend))
    assert {"watching", "evidence", "follow_mode", "save"} <= set(vars(base.Compiled))
    assert [field.name for field in dataclasses.fields(base.Evidence)][:3] == ["forward", "backward", "facts"]
