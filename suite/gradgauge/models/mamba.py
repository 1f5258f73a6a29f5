"""A state-space model. Its scan is a Python loop over the tokens, which compilers unroll."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case(length: int = 8, samples: int = 4, **sizes: Any) -> Case:
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "state_size": 8,
        "vocab_size": hugging_face.WORDS,
    } | sizes
    model = hugging_face.build("CausalLM", "mamba", use_cache=False, **sizes)
    return Case(model, kwargs=hugging_face.text(length, samples), loss=hugging_face.loss)
