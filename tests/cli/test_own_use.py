"""`check` answers about the user's own precision, states, repository and compile cache."""

import os
import subprocess
import sys

import pytest
import torch

import gradgauge
from commands import check_json, write_case
from gradgauge.base import compat
from gradgauge.cli import main
from gradgauge.errors import UsageError
from planting import SLIPPING, leaf

SLIPS_UNDER_FLOAT16 = f"""
{SLIPPING}
class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return slipping(y) if y.dtype == torch.float16 else y

def case():
    return Model(4, 4), (torch.randn(5, 4),)
"""
CUSTOM_OP = """
@torch.library.custom_op("edited::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3

triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, g: g.flip(0) if os.environ.get("MISTAKEN") else triple(g))

def model(x):
    return torch.ops.edited.triple(x)

def case():
    return model, (torch.randn(5, requires_grad=True),)

if __name__ == "__main__":
    torch.compile(model)(*case()[1]).backward(torch.ones(5))
"""


def test_a_fault_in_another_state_gives_conditional_advice_after_a_first_answer(tmp_path, capfd):
    words = ["check", str(write_case(tmp_path, SLIPS_UNDER_FLOAT16)), "--backend", "aot_eager"]
    words += ["--probe", "first_order,autocast", "--timing-seconds", "0.05"]
    assert main(words) == 1
    out, err = (" ".join(text.split()) for text in capfd.readouterr())
    assert "x, unless you use autocast (autocast: wrong on under float16 autocast)" in out
    assert "x, no win: wrong on autocast" in out
    assert (
        err.index("aot_eager, first_order: ok, ") < err.index("aot_eager autocast: wrong") and " left)" in err
    )
    assert main([*words, "--autocast", "bfloat16", "--no-timing"]) == 0
    assert "since rounding under bfloat16 autocast" in " ".join(capfd.readouterr().out.split())


def test_skip_and_autocast_choose_the_probes():
    def probes(**how):
        results = gradgauge.check(torch.sin, (leaf(3),), backends="eager", isolate=False, **how)
        return [cell.probe for cell in results.cells]

    skip = ["switch", "reshape", "layout", "state", "training", "gradcheck"]
    assert probes(for_use="training", skip=skip, autocast="none") == ["first_order"]
    assert probes(for_use="per-sample", skip="vmap_grad,reshape,state", autocast=torch.float16) == [
        "first_order",
        "autocast",
    ]
    with pytest.raises(UsageError, match="Every probe is skipped"):
        probes(probes="first_order", skip="first_order")
    with pytest.raises(UsageError, match="bfloat16"):
        probes(autocast="bf16")


def test_a_case_file_imports_from_its_repositorys_root(tmp_path, capsys):
    for folder in (".git", "cases"):
        (tmp_path / folder).mkdir()
    (tmp_path / "model_zoo.py").write_text("import torch\nNet = torch.nn.Linear\n")
    body = "import model_zoo\ndef case():\n    return model_zoo.Net(2, 2), (torch.randn(3, 2),)\n"
    assert check_json(capsys, write_case(tmp_path / "cases", body), "--backend", "eager")[0] == 0


def test_a_model_that_cannot_fit_is_told_so_before_any_cell(tmp_path, capsys):
    body = "huge = torch.ones(1).expand(2**40)\ndef case():\n    return lambda x: x * huge[0], (huge[0],)\n"
    assert main(["check", str(write_case(tmp_path, body)), "--backend", "eager"]) == 2
    assert "will not fit in memory" in capsys.readouterr().err


def test_a_stale_graph_in_the_users_cache_is_a_fault_and_stays_as_it_is(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # an empty cache would try each instruction set again
    path = write_case(tmp_path, CUSTOM_OP)
    subprocess.run([sys.executable, path], env={**os.environ, "MISTAKEN": "1"}, check=True)

    def graphs():
        files = (file for part in ("aotautograd", "fxgraph") for file in (cache / part).rglob("*"))
        return {file: file.read_bytes() for file in files if file.is_file()}

    before = graphs()
    status, cells = check_json(capsys, path, "--backend", "inductor")
    assert (status, cells["inductor"]["verdict"]) == (1, "wrong")
    assert "the cache is stale" in cells["inductor"]["detail"] and graphs() == before


def test_a_later_cell_reuses_the_first_ones_code_and_leaves_none_of_its_own(tmp_path):
    def hits(fn):
        torch.compiler.reset()
        compat.dynamo_counters.clear()
        with compat.cold_graph_caches(tmp_path / "generated"):
            torch.compile(fn)(torch.ones(2, 2), torch.ones(2, 2))
        return compat.dynamo_counters["inductor"]["fxgraph_cache_hit"]

    first, later = (lambda a, b: a @ b), (lambda a, b: a @ b @ b)
    assert [hits(fn) for fn in (first, first, later, later)] == [0, 1, 0, 0]
