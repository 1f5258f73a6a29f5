import random

import torch

from gradgauge.devices import peak_bytes
from gradgauge.runner.timing import race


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


def test_peak_memory_counts_what_is_held_at_once():
    def step():
        for _ in range(3):
            held = torch.empty(2**20), torch.empty(2**20)
            del held

    assert peak_bytes(step, torch.device("cpu")) == 8 * 2**20
