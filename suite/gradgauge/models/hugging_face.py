"""What the models of the `transformers` library share."""

from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.models import importing

WORDS = 256
TRANSFORMER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TRANSFORMER, "num_key_value_heads": 2, "vocab_size": WORDS, "use_cache": False}


def build(head: str, kind: str, **sizes: Any) -> nn.Module:
    """`head` names one of the library's automatic classes, such as `CausalLM`."""
    with importing("transformers"):
        import transformers

        config = transformers.AutoConfig.for_model(kind, **sizes)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def text(length: int, samples: int = 4) -> dict[str, Tensor]:
    tokens = torch.randint(3, WORDS, (samples, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def images(samples: int, pixels: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(samples, 3, pixels, pixels), "labels": torch.randint(2, (samples,))}


def loss(result: Any) -> Tensor:
    return result.loss
