"""A state-space model. Its scan is a Python loop over the tokens, which compilers unroll."""

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case() -> Case:
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "state_size": 8, "vocab_size": hugging_face.WORDS}
    model = hugging_face.build("CausalLM", "mamba", use_cache=False, **sizes)
    return Case(model, kwargs=hugging_face.text(length=8), loss=hugging_face.loss)
