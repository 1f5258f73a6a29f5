"""A script sees under `watch` what it sees under `python`."""

import random
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import gradgauge
from planting import SLIPPING

TRAINING = """
    import os, queue, random, signal, sys, threading
    import numpy as np, torch
    from .data import Noise

    def on_term(number, frame):
        print("weights", [p.tolist() for p in net.parameters()], random.random(), torch.rand(1).item())
        sys.exit(3)

    def prefetch():
        for batch in torch.utils.data.DataLoader(Noise(), 4, shuffle=True, num_workers=2):
            batches.put(batch + random.random() + np.random.rand() + torch.rand(1))
        batches.put(None)

    def step(x):
        return net(x).square().mean()

    print(__name__, __package__, sys.argv[1:], signal.getsignal(signal.SIGTERM), __spec__.name)
    signal.signal(signal.SIGTERM, on_term)
    net, batches = torch.nn.Linear(3, 3), queue.Queue(1)
    torch.nn.init.eye_(net.weight), torch.nn.init.ones_(net.bias)
    optimiser, compiled = torch.optim.SGD(net.parameters(), 0.1), torch.compile(step, backend="aot_eager")
    compiled(torch.ones(4, 3)).backward()  # Dynamo itself rewinds the generators when it compiles
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    threading.Thread(target=prefetch).start()
    for batch in iter(batches.get, None):
        print(batch.tolist())
        compiled(batch).backward()
        optimiser.step(), optimiser.zero_grad()
    os.kill(os.getpid(), signal.SIGTERM)
"""
NOISE = """
    import torch
    class Noise(torch.utils.data.Dataset):
        def __len__(self): return 48
        def __getitem__(self, index): return torch.randn(3)
"""
CHILDREN = """
    import multiprocessing, threading, time

    def train(change, steps=3, delay=0):
        time.sleep(delay)
        def model(x):
            return change(x.sin())
        model.__name__ = threading.current_thread().name
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(steps):
            compiled(torch.randn(3, requires_grad=True)).sum().backward()

    def forever():
        train(torch.tanh)
        started.set()
        time.sleep(600)

    def in_child(name):
        threading.current_thread().name = name
        train(slipping)

    if __name__ == "__main__":
        if not (child := os.fork()):  # a CUDA build allows no backward in a child that is forked after one
            in_child("forked")
            sys.exit(0)
        train(torch.cos, 7)
        print(os.waitpid(child, 0)[1])
        (spawned := multiprocessing.get_context("spawn").Process(target=in_child, args=["spawned"])).start()
        spawned.join()
        started = threading.Event()
        threading.Thread(target=forever, name="daemon", daemon=True).start()
        started.wait()
        threading.Thread(target=train, name="late", args=(torch.exp, 5, 0.5)).start()
"""


def run(*words, watch=("-m", "gradgauge", "watch")):
    return subprocess.run([sys.executable, *watch, *words], capture_output=True, text=True, timeout=600)


def test_a_module_with_data_threads_workers_and_a_handler_gives_the_same_run(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(textwrap.dedent(TRAINING))
    (tmp_path / "package" / "data.py").write_text(textwrap.dedent(NOISE))
    words = "-m", "package.train", "--every", "-m", "--", "x"
    plain, watched = run(*words, watch=()), run("--every", "1", *words)
    assert (watched.returncode, watched.stdout) == (3, plain.stdout), watched.stderr
    assert plain.returncode == 3 and "weights" in plain.stdout
    (cell,) = gradgauge.load_results("outputs/watch").cells
    assert cell.verdict == "ok" and cell.detail.endswith("Checked 13 of 13 steps.")


def test_children_and_threads_are_watched_and_keep_their_own_status(tmp_path):
    (tmp_path / "train.py").write_text(f"import os, sys, torch\n{SLIPPING}{textwrap.dedent(CHILDREN)}")
    done = run("train.py")
    assert (done.returncode, done.stdout, done.stderr.count("Results:")) == (1, "0\n", 1), done.stderr
    cells = {cell.scenario: cell for cell in gradgauge.load_results("outputs/watch").cells}
    verdicts = {"MainThread": "ok", "forked": "wrong", "spawned": "wrong", "daemon": "inconclusive"}
    assert {name: cell.verdict for name, cell in cells.items()} == {**verdicts, "late": "ok"}
    assert cells["MainThread"].detail.endswith("Checked 2 of 7 steps.")
    assert "the thread daemon was still running" in cells["daemon"].detail


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (
            "try: os.kill(os.getpid(), signal.SIGTERM), time.sleep(30)\nexcept KeyboardInterrupt: pass",
            -signal.SIGTERM,
        ),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("os._exit(0)", 1),
    ],
)
def test_a_script_ends_as_it_would_but_never_passes_unjudged(tmp_path, ending, status):
    (tmp_path / "train.py").write_text(f"import os, signal, time\n{ending}")
    assert run("train.py").returncode == status


class Noisy(nn.Linear):
    def forward(self, x):
        print("forward")
        h = nn.functional.dropout(super().forward(x), 0.3)
        return h * torch.randn_like(h) * (random.random() + np.random.rand())


@pytest.mark.filterwarnings("ignore:.*another thread drew")
def test_a_thread_never_draws_a_number_twice_and_a_forward_prints_once(capsys):
    model, drawn, stop = (
        gradgauge.watch(torch.compile(Noisy(8, 8), backend="aot_eager"), 1, output="out"),
        [],
        threading.Event(),
    )
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
    assert gradgauge.load_results("out").cells[0].detail.startswith("3 calls agree")

    def prefetch():
        while not stop.wait(0.001):
            drawn.append((random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()))

    (thread := threading.Thread(target=prefetch)).start()
    with torch.compiler.set_stance("eager_on_recompile"):  # Dynamo itself rewinds the generators
        for _ in range(10):
            model(torch.randn(4, 8)).sum().backward()
    stop.set(), thread.join()
    assert drawn and [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [len(drawn)] * 3
    assert capsys.readouterr().out.count("forward") == 13
    assert gradgauge.load_results("out").cells[0].verdict == "ok"


def test_a_thread_and_a_signal_handler_see_the_real_model_during_a_check():
    net, seen, stop = nn.Linear(2, 2), [], threading.Event()
    real = id(net)

    def step(x):
        if not torch.compiler.is_dynamo_compiling():
            signal.raise_signal(signal.SIGUSR1)
            time.sleep(0.02)
        return net(x)

    def look():
        while not stop.wait(0.001):
            seen.append(id(net))

    def handler(number, frame):
        seen.append(id(net))
        raise TimeoutError

    model, outer = (
        gradgauge.watch(torch.compile(step, backend="eager")),
        signal.signal(signal.SIGUSR1, handler),
    )
    (thread := threading.Thread(target=look)).start()
    try:
        with pytest.raises(TimeoutError):
            model(torch.randn(3, 2)).sum().backward()
    finally:
        stop.set(), thread.join(), signal.signal(signal.SIGUSR1, outer)
    assert set(seen) == {real}


SETTINGS, TICKS = {"gain": 1.0, "ticks": []}, 0


class ReadsGlobals(nn.Linear):
    seen = []  # noqa: RUF012

    def forward(self, x):
        if not torch.compiler.is_dynamo_compiling():
            time.sleep(0.02 + 0 * (TICKS + len(self.seen)))
        return super().forward(x) * SETTINGS["gain"]


def test_a_threads_writes_to_what_a_method_reads_outlast_a_check():
    stop, turns = threading.Event(), []

    def tick():
        global TICKS
        while not stop.wait(0.001):
            TICKS += 1
            SETTINGS["ticks"].append(None), ReadsGlobals.seen.append(None), turns.append(None)

    model = gradgauge.watch(torch.compile(ReadsGlobals(2, 2), backend="eager"), output="out")
    (thread := threading.Thread(target=tick)).start()
    try:
        model(torch.randn(3, 2)).sum().backward()
    finally:
        stop.set(), thread.join()
    assert TICKS == len(SETTINGS["ticks"]) == len(ReadsGlobals.seen) == len(turns) > 10
    assert gradgauge.load_results("out").cells[0].verdict == "ok"
