"""A user's config folder with a tiny scenario, and backends that are right, wrong and fatal."""

MODULE = """
import os, signal, torch

def case(width=3):
    return torch.sin, (torch.randn(width, requires_grad=True),)

def refusing():
    raise ValueError("no such data")

def unchanged(fn):
    return fn

def doubling(fn):
    return lambda x: fn(2 * x - x.detach())

def dying(fn):
    os.kill(os.getpid(), signal.SIGKILL)
"""
SCENARIO = """
_target_: tiny_module.case
sizes: {small: {width: 3}, large: {width: 30}}
probes: [first_order]
"""


def write_configs(folder):
    files = {"tiny_module.py": MODULE, "scenario/tiny.yaml": SCENARIO}
    files["scenario/refusing.yaml"] = "_target_: tiny_module.refusing\n"
    for name in ("unchanged", "doubling", "dying"):
        files[f"backend/{name}.yaml"] = f"_target_: tiny_module.{name}\n"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
