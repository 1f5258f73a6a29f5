"""Eight Hugging Face architectures as case files, small and with random weights. They need `transformers`.

gradgauge check benchmarks/claims/architectures.py:llama --for training --backend aot_eager
gradgauge check benchmarks/claims/architectures.py:llama --probe consistency
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModel

_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {**_TRANSFORMER, "num_key_value_heads": 1, "vocab_size": 50, "use_cache": False}


def _case(kind: str, inputs: dict[str, Any], **sizes: Any) -> tuple[Any, ...]:
    return AutoModel.from_config(AutoConfig.for_model(kind, **sizes)).train(), (), inputs


def _text() -> dict[str, Any]:
    mask = (torch.arange(7) < torch.tensor([[7], [5], [6]])).long()
    return {"input_ids": torch.randint(3, 50, (3, 7)), "attention_mask": mask}


def bert() -> tuple[Any, ...]:
    return _case("bert", _text(), vocab_size=50, **_TRANSFORMER)


def llama() -> tuple[Any, ...]:
    return _case("llama", _text(), **_DECODER)


def mixtral() -> tuple[Any, ...]:
    return _case("mixtral", _text(), num_local_experts=3, **_DECODER)


def mamba() -> tuple[Any, ...]:
    return _case(
        "mamba", _text(), vocab_size=50, hidden_size=16, num_hidden_layers=1, state_size=4, use_cache=False
    )


def t5() -> tuple[Any, ...]:
    inputs = {**_text(), "decoder_input_ids": torch.randint(3, 50, (3, 4))}
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return _case("t5", inputs, vocab_size=50, use_cache=False, **sizes)


def vit() -> tuple[Any, ...]:
    return _case("vit", {"pixel_values": torch.randn(2, 3, 8, 8)}, image_size=8, patch_size=4, **_TRANSFORMER)


def resnet() -> tuple[Any, ...]:
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return _case("resnet", {"pixel_values": torch.randn(4, 3, 24, 24)}, **sizes)


def convnext() -> tuple[Any, ...]:
    sizes = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return _case("convnext", {"pixel_values": torch.randn(2, 3, 16, 16)}, **sizes)
