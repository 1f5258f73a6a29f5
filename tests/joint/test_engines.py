import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradgauge.engines.inductor import InductorEngine
from gradgauge.joint import compile, load
from gradgauge.joint.autograd import disk
from gradgauge.joint.saved import saving


class Springs(nn.Linear):
    def forward(self, x):
        energy = F.dropout(super().forward(x.requires_grad_()).tanh(), 0.5).mean()
        return -torch.autograd.grad(energy, x, create_graph=True)[0]


def test_inductor_builds_once_for_all_sizes_and_is_then_read_from_disk(agrees, tmp_path):
    model, calls = Springs(3, 2), [(torch.randn(rows, 3),) for rows in (5, 9)]
    cold = agrees(model, *calls, engine="inductor")
    assert (cold.stats.traces, cold.stats.builds, cold.stats.cache_hits) == (1, 2, 0)

    warm = agrees(model, *calls, engine="inductor")
    assert (warm.stats.builds, warm.stats.cache_hits) == (0, 2)

    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert agrees(model, calls[0], engine="inductor", order=0).stats.builds == 1

    warm.save(tmp_path / "model")
    loaded, results = load(tmp_path / "model"), []
    for fn in (loaded, model):
        torch.manual_seed(0)
        results.append(fn(torch.randn(7, 3)))
    torch.testing.assert_close(*results)
    assert loaded.stats.builds == 0


def test_onnxruntime_runs_forward_and_backward(agrees):
    pytest.importorskip("onnxruntime")
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    stats = agrees(model, (torch.randn(5, 3),), (torch.randn(5, 3),), engine="onnxruntime").stats
    assert (stats.builds, stats.backward_runs, stats.in_torch) == (2, 2, {})


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("engine", ["eager", "inductor"])
def test_forces_train_on_a_gpu(agrees, engine):
    model = Springs(3, 2).cuda()
    agrees(model, *[(torch.randn(rows, 3, device="cuda"),) for rows in (5, 9)], engine=engine)


def test_a_module_that_holds_a_torch_compiled_part_is_traced_through():
    inner = nn.Linear(2, 2)
    model, x = nn.Sequential(torch.compile(inner, backend="eager")), torch.randn(3, 2)
    torch.testing.assert_close(compile(model, "eager")(x), inner(x))


def test_builds_of_another_gradgauge_are_made_anew(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    x, compiled = torch.rand(5), compile(torch.tanh, "onnxruntime")
    compiled(x)
    compiled.save(tmp_path / "model")
    for module in (disk, saving):
        monkeypatch.setattr(module, "source_digest", lambda: "another commit")
    loaded = load(tmp_path / "model")
    torch.testing.assert_close(loaded(x), x.tanh())
    assert (loaded.stats.builds, loaded.stats.cache_hits) == (1, 0)


def test_no_code_is_loaded_from_a_cache_that_others_can_write_to(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    disk.write("key", entry="planted")
    assert disk.read("key") == "planted"
    (tmp_path / "cache").chmod(0o777)
    assert disk.read("key") is None
    disk.write("key", entry="ours")
    assert disk.read("key") == "ours"

    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared))
    built = InductorEngine().load(pickle.dumps(("def call(inputs): return [__file__]", {}, False)))
    assert not Path(built.run([])[0]).is_relative_to(shared)
    assert (list(shared.iterdir()), os.environ["TORCHINDUCTOR_CACHE_DIR"]) == ([], str(shared))


def test_a_large_product_may_go_to_onednn_and_gives_eagers_values(monkeypatch):
    monkeypatch.setattr("gradgauge.engines.matrix_library._onednn_is_faster", lambda *_: True)
    layer, x = torch.nn.Linear(256, 256, bias=False), torch.randn(256, 256, requires_grad=True)
    compiled = compile(layer, fullgraph=True)
    torch.autograd.grad(compiled(x), [x, layer.weight], x)
    with torch.profiler.profile() as profile:
        found = [(y := each(x), *torch.autograd.grad(y, [x, layer.weight], x)) for each in (compiled, layer)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
    assert sum(event.name == "gradgauge::onednn_mm" for event in profile.events()) == 3


@pytest.mark.parametrize("fn", [lambda x: x + 1, lambda x: x.contiguous()], ids=["backward", "forward"])
def test_inductor_takes_a_graph_that_has_no_op(fn, agrees):
    agrees(fn, (torch.ones(2, requires_grad=True),), engine="inductor", fullgraph=True)
