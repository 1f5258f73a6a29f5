"""A mixture of experts, whose router sends each token to two of them."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case(length: int = 32, experts: int = 4, **sizes: Any) -> Case:
    model = hugging_face.build(
        "CausalLM", "mixtral", num_local_experts=experts, **hugging_face.DECODER | sizes
    )
    return Case(model, kwargs=hugging_face.text(length), loss=hugging_face.loss)
