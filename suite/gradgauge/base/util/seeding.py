"""One seed for every generator that a model may draw from."""

import random

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    # `torch.manual_seed` takes a millisecond, and queues a seed for a GPU that the caller may use later.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
