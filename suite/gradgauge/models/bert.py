"""Masked language modelling with BERT, with its dropout on."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case(length: int = 32, **sizes: Any) -> Case:
    sizes = {**hugging_face.TRANSFORMER, "vocab_size": hugging_face.WORDS, **sizes}
    model = hugging_face.build("MaskedLM", "bert", **sizes)
    return Case(model, kwargs=hugging_face.text(length), loss=hugging_face.loss)
