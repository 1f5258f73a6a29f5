"""`gradgauge watch` on scripts, and the case files that it writes."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import gradgauge
from gradgauge.case.loading import load_case
from gradgauge.cli import main
from gradgauge.diagnosis.watching.ledger import Ledger
from gradgauge.results import Cell, Verdict

# Its backend reuses the second graph for every later one, as a cache with too coarse a key does.
SCRIPT = """
    import os, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    SHIFT = torch.tensor(0.1)
    graphs = []

    def stale(graph, inputs):
        graphs.append(graph)
        return graphs[:2][-1]

    @torch.compile(backend="aot_eager")
    def loss_of(y):
        return y.square().mean()

    def halve(y):
        return y / 2

    class Capped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.cap = torch.nn.Parameter(torch.tensor([1.0, 1.5, 2.0])), 2.0

        def forward(self, x):
            return (x * self.gain + SHIFT).clamp(max=self.cap) * self.gain

    torch._dynamo.config.specialize_float = True
    net, halved = Capped(), halve
    if hasattr(torch.jit, "trace"):
        halved = torch.jit.trace(halve, torch.ones(3, requires_grad=True))
    model = torch.compile(net, backend=stale)
    for step in range(1, 51):
        net.cap = 2.0 if step < 20 else 1.5 if step < 40 else 0.5
        loss_of(halved(model(torch.linspace(0.1, 1.3, 12).reshape(4, 3)))).backward()
    print(sys.argv[1:], __name__, torch.get_num_threads(), len(graphs))
"""


def test_a_float_that_goes_stale_at_step_40_is_caught_and_reproduced(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    words = ["-m", "gradgauge", "watch", "--output", "out", "train.py", "--output", "its own", "--", "-h"]
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    run = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)
    assert (run.returncode, run.stdout) == (1, "['--output', 'its own', '--', '-h'] __main__ 1 3\n"), (
        run.stderr
    )
    assert run.stderr.count("gradgauge found a fault in Capped. On step 40, output is off") == 1
    found = {cell.scenario: (cell.backend, cell.verdict) for cell in gradgauge.load_results("out").cells}
    assert found == {
        "Capped": ("stale", "wrong"),
        "loss_of": ("aot_eager", "ok"),
        **({"halve": ("jit_trace", "ok")} if hasattr(torch.jit, "trace") else {}),
    }

    def keeps_the_second_cap(net):
        caps = []

        def run(x):
            caps.extend({net.cap} - set(caps))
            net.cap = caps[:2][-1]
            return net(x)

        return run

    with torch._dynamo.config.patch(specialize_float=False):  # the case file sets it
        case = load_case(tmp_path / "out" / "cases" / "Capped_step_40.py")
    backends = {"stale": keeps_the_second_cap, "right": "eager"}
    stale, right = gradgauge.check(case, backends=backends, probes=["first_order"], isolate=False).cells
    assert (stale.verdict, right.verdict) == ("wrong", "ok") and "step 40" in stale.detail


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a script in this process. It must not import torch, which would start the watch here."""
    for name, value in (("argv", sys.argv), ("path", [*sys.path])):
        monkeypatch.setattr(sys, name, value)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(source):
        (tmp_path / "train.py").write_text(source)
        return main(["watch", "train.py"])

    return run


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [("pass", 1, "Nothing was judged"), ("raise SystemExit(7)", 7, "Results"), ("1 / 0", 1, "ZeroDivision")],
)
def test_the_scripts_own_status_comes_first(command, capsys, source, status, words):
    assert command(source) == status
    assert words in capsys.readouterr().err


def test_a_missing_script_is_refused(capsys):
    assert main(["watch", "absent.py"]) == 2
    assert "absent.py is not a file" in capsys.readouterr().err


def test_ranks_merge_and_only_the_last_to_end_reports(tmp_path, monkeypatch):
    def rank(number, verdict):
        for name, value in {
            "RANK": number,
            "LOCAL_RANK": number,
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 2,
        }.items():
            monkeypatch.setenv(name, str(value))
        ledger = Ledger(tmp_path)
        ledger.add(
            Cell(scenario="Net", backend="inductor", probe="watch", verdict=verdict, params={"device": "cpu"})
        )
        return ledger

    first, second = rank(0, Verdict.OK), rank(1, Verdict.WRONG)
    assert second.close() is None
    (cell,) = first.close().cells
    assert (cell.verdict, cell.evidence["ranks"]) == ("wrong", {"0": "ok", "1": "wrong"})
    assert gradgauge.load_results(tmp_path).cells == (cell,)


def found(ledger, verdict, name="Net"):
    ledger.add(
        Cell(scenario=name, backend="inductor", probe="watch", verdict=verdict, params={"device": "cpu"})
    )


def test_a_run_never_erases_the_fault_of_an_earlier_or_an_overlapping_one(tmp_path):
    first, second = Ledger(tmp_path), Ledger(tmp_path)
    found(first, Verdict.WRONG)
    found(second, Verdict.OK)
    found(second, Verdict.DROPPED, "Other")
    assert [cell.verdict for cell in first.close().cells] == ["wrong"]
    second.close()
    found(third := Ledger(tmp_path), Verdict.OK)
    assert [cell.verdict for cell in third.close().cells] == ["ok"]
    stored = sorted((cell.scenario, cell.verdict) for cell in gradgauge.load_results(tmp_path).cells)
    assert stored == [("Net", "ok"), ("Net", "wrong"), ("Other", "dropped")]
    assert first.case_file("Net_step_1") != second.case_file("Net_step_1")


def test_ranks_under_plain_srun_merge(tmp_path, monkeypatch):
    for rank, verdict in enumerate((Verdict.WRONG, Verdict.OK)):
        for name, value in {"JOB_ID": 7, "STEP_ID": 0, "NTASKS": 2, "PROCID": rank}.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        found(ledger := Ledger(tmp_path), verdict)
        ledger.close()
    (cell,) = gradgauge.load_results(tmp_path).cells
    assert (cell.verdict, cell.evidence["ranks"]) == ("wrong", {"0": "wrong", "1": "ok"})
