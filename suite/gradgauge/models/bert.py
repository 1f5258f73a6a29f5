"""Masked language modelling with BERT, with its dropout on."""

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case() -> Case:
    model = hugging_face.build("MaskedLM", "bert", vocab_size=hugging_face.WORDS, **hugging_face.TRANSFORMER)
    return Case(model, kwargs=hugging_face.text(), loss=hugging_face.loss)
