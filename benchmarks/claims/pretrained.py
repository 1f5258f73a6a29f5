"""Pretrained models as case files. They need `transformers`, and download from Hugging Face.

gradgauge check benchmarks/claims/pretrained.py:resnet --backend eager,aot_eager,inductor
"""

from typing import Any

import torch
from transformers import AutoModel, AutoModelForImageClassification, AutoModelForSequenceClassification


def distilbert(batch: int = 4, length: int = 128) -> tuple[Any, ...]:
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    tokens = torch.randint(1000, 20000, (batch, length))
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    return model, (), {"input_ids": tokens, "attention_mask": (torch.arange(length) < lengths).long()}


def two_sentences() -> tuple[Any, ...]:
    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    tokens = torch.randint(1000, 20000, (2, 10))
    mask = (torch.arange(10) < torch.tensor([[6], [10]])).long()
    return model, (), {"input_ids": tokens * mask, "attention_mask": mask, "labels": torch.tensor([0, 1])}


def resnet() -> tuple[Any, ...]:
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), (
        torch.randn(2, 3, 96, 96),
    )
