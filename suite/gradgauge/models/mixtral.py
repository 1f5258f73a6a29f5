"""A mixture of experts, whose router sends each token to two of four."""

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case() -> Case:
    model = hugging_face.build("CausalLM", "mixtral", num_local_experts=4, **hugging_face.DECODER)
    return Case(model, kwargs=hugging_face.text(), loss=hugging_face.loss)
