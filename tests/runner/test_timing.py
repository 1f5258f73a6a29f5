import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from gradgauge.base.util.devices import peak_bytes
from gradgauge.runner import timing
from gradgauge.runner.timing import race, stretches_for_each


def test_the_interval_covers_the_true_ratio_through_drift_and_spikes():
    chance, covered = random.Random(0), 0
    for _ in range(100):
        load = [1.0]

        def side(seconds, load=load):
            def run():
                load[0] *= chance.uniform(0.99, 1.01)
                return (
                    seconds * load[0] * chance.lognormvariate(0, 0.05) * (10 if chance.random() < 0.02 else 1)
                )

            return run

        result = race(side(3.0), side(2.0), seconds=0)
        covered += result.interval[0] <= 1.5 <= result.interval[1]
    assert covered >= 92


@pytest.mark.parametrize(
    ("noise", "timings", "least", "most"),
    [(0.005, 1, 1, 1), (0.1, 1, 6, 20), (0.1, 40, 3, 3), (0.8, 1, 3, 3)],
    ids=["quiet", "noisy", "noisy among many", "hopeless"],
)
def test_a_timing_goes_on_only_while_that_can_narrow_it_enough(monkeypatch, noise, timings, least, most):
    chance, clock = random.Random(0), [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def side():
        clock[0] += 0.003
        return chance.lognormvariate(0, noise)

    race(side, side, 1.0, stretches_for_each(timings))
    assert least <= round(clock[0]) <= most


@pytest.mark.parametrize(("share", "sway"), [(1.0, 0.0), (0.5, 2**0.5 - 1)])
def test_sway_shows_a_side_that_feels_the_load_less(share, sway):
    chance, calls = random.Random(0), count()

    def side(exponent):
        return lambda: (1 + next(calls) // 400 % 2) ** exponent * chance.lognormvariate(0, 0.02)

    assert race(side(1.0), side(share), seconds=60).sway == pytest.approx(sway, abs=0.02)


def test_peak_memory_counts_what_is_held_at_once():
    def step():
        for _ in range(3):
            held = torch.empty(2**20), torch.empty(2**20)
            del held

    assert peak_bytes(step, torch.device("cpu")) == 8 * 2**20


@pytest.mark.parametrize("sizes", [[3, 1], [1, 3]])
def test_peak_memory_is_not_that_of_a_rare_step(sizes):
    left = iter(sizes)
    assert peak_bytes(lambda: torch.empty(next(left), 2**20), torch.device("cpu")) == 4 * 2**20


def test_one_slow_call_among_few_long_rounds_does_not_set_the_interval():
    calls = iter([1.0] * 4 + [30.0] + [1.0] * 100)
    assert race(lambda: 2.0, lambda: next(calls), seconds=0).interval == (2, 2)
