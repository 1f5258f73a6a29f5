"""Healthy training recipes that the judge was not built on, as case files. They need the `models` extra.

gradgauge check benchmarks/claims/healthy_models.py:t5 --for training
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_WORDS = 50
_TEXT = {"vocab_size": _WORDS, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
_ONE_LAYER = {"num_hidden_layers": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SEQ2SEQ = {"vocab_size": _WORDS, "d_model": 16, "use_cache": False, "decoder_start_token_id": 1}
_TWO_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


def _sentences() -> dict[str, Tensor]:
    tokens, mask = torch.randint(3, _WORDS, (3, 7)), torch.arange(7) < torch.tensor([[7], [5], [3]])
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def _pictures(size: int = 16) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.randint(2, (4,))}


def _trained(model: Any, batch: dict[str, Any], reentrant: bool | None = None) -> tuple[Any, ...]:
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.train()
    return lambda batch: model(**batch).loss, (batch,)


def _language(head: Any, kind: str, reentrant: bool | None = None, **more: Any) -> tuple[Any, ...]:
    config = hf.AutoConfig.for_model(kind, **{**_TEXT, **_ONE_LAYER, "use_cache": False, **more})
    return _trained(head.from_config(config), _sentences(), reentrant)


def _vision(kind: str, size: int = 16, **more: Any) -> tuple[Any, ...]:
    config = hf.AutoConfig.for_model(kind, image_size=size, **more)
    return _trained(hf.AutoModelForImageClassification.from_config(config), _pictures(size))


masked, causal = partial(_language, hf.AutoModelForMaskedLM), partial(_language, hf.AutoModelForCausalLM)
_GROUPED = {"num_key_value_heads": 1, "tie_word_embeddings": True}
roberta = partial(masked, "roberta", max_position_embeddings=16)
albert = partial(masked, "albert", embedding_size=8, num_hidden_layers=2)
electra = partial(masked, "electra", False, embedding_size=8)
deberta = partial(masked, "deberta-v2", relative_attention=True, max_position_embeddings=16)
mpnet = partial(masked, "mpnet")
gpt_neox = partial(causal, "gpt_neox", True)
opt = partial(causal, "opt", ffn_dim=32, word_embed_proj_dim=16)
bloom = partial(causal, "bloom", hidden_dropout=0.1)
phi = partial(causal, "phi", resid_pdrop=0.1)
qwen = partial(causal, "qwen3", False, head_dim=8, **_GROUPED)
gemma = partial(causal, "gemma2", head_dim=8, sliding_window=4, **_GROUPED)
swin = partial(_vision, "swin", embed_dim=8, depths=[2], num_heads=[2], window_size=2, drop_path_rate=0.2)
convnext = partial(
    _vision, "convnext", num_stages=1, hidden_sizes=[8], depths=[1], layer_scale_init_value=0.1
)
dinov2 = partial(_vision, "dinov2", patch_size=4, **_TEXT, num_hidden_layers=1)
regnet = partial(_vision, "regnet", embedding_size=8, hidden_sizes=[8], depths=[1], groups_width=4)


def t5() -> tuple[Any, ...]:
    config = hf.T5Config(**_SEQ2SEQ, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return _trained(hf.T5ForConditionalGeneration(config), _sentences())


def bart() -> tuple[Any, ...]:
    return _trained(hf.BartForConditionalGeneration(hf.BartConfig(**_SEQ2SEQ, **_TWO_SIDES)), _sentences())


def whisper() -> tuple[Any, ...]:
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None}
    sizes = {"num_mel_bins": 6, "max_source_positions": 5, "max_target_positions": 8}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**_SEQ2SEQ, **_TWO_SIDES, **tokens, **sizes))
    return _trained(model, {"input_features": torch.randn(3, 6, 10), "labels": _sentences()["labels"]})


def clip() -> tuple[Any, ...]:
    vision = {**_TEXT, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = hf.CLIPConfig(text_config={**_TEXT, **_ONE_LAYER}, vision_config=vision, projection_dim=8)
    batch = {**_sentences(), "pixel_values": torch.randn(3, 3, 16, 16), "return_loss": True}
    del batch["labels"]
    return _trained(hf.CLIPModel(config), batch)


def ia3() -> tuple[Any, ...]:
    import peft

    model = hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model("mistral", **_TEXT, **_ONE_LAYER, **_GROUPED, use_cache=False)
    )
    return _trained(peft.get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM")), _sentences())


def _graph(kind: str, **more: Any) -> tuple[Any, ...]:
    from torch_geometric.nn import models

    model, labels = getattr(models, kind)(6, 8, 2, 3, **more), torch.randint(3, (12,))
    graph = torch.randn(12, 6), torch.randint(12, (2, 40))
    return lambda x, edges: F.cross_entropy(model(x, edges), labels), graph


gcn = partial(_graph, "GCN", dropout=0.5)
sage = partial(_graph, "GraphSAGE", aggr="max", norm="layer_norm")
gin = partial(_graph, "GIN", norm="batch_norm", jk="cat")
edge_cnn = partial(_graph, "EdgeCNN")


class TiedRecurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.cell = nn.Embedding(_WORDS, 8, padding_idx=0), nn.GRUCell(8, 8)

    def forward(self, tokens: Tensor) -> Tensor:
        state, loss = None, torch.zeros(())
        for place in range(3):
            state = self.cell(F.dropout(self.embed(tokens[:, place]), 0.2), state)
            loss = loss + F.cross_entropy(state @ self.embed.weight.T, tokens[:, place + 1], ignore_index=0)
        return loss


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU())
        self.time, self.up = nn.Linear(1, 8), nn.Conv2d(11, 3, 3, padding=1)

    def forward(self, x: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        h = checkpoint(self.down, x + noise, use_reentrant=False) + self.time(t)[..., None, None]
        return F.mse_loss(self.up(torch.cat([F.interpolate(h, scale_factor=2), x], 1)), noise)


class Variational(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(12, 8), nn.Linear(4, 12)

    def forward(self, x: Tensor) -> Tensor:
        mean, log_variance = self.encode(x).chunk(2, -1)
        logits = self.decode(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance).mean()
        return F.binary_cross_entropy_with_logits(logits, x) + divergence


def tied_recurrent() -> tuple[Any, ...]:
    return TiedRecurrent(), (_sentences()["input_ids"],)


def denoiser() -> tuple[Any, ...]:
    return Denoiser(), (torch.randn(2, 3, 8, 8), torch.rand(2, 1), torch.randn(2, 3, 8, 8))


def variational() -> tuple[Any, ...]:
    return Variational(), (torch.rand(6, 12),)


def translator() -> tuple[Any, ...]:
    model, padding = nn.Transformer(16, 2, 1, 1, 32, batch_first=True), _sentences()["attention_mask"] == 0
    masks = {"src_key_padding_mask": padding, "tgt_mask": nn.Transformer.generate_square_subsequent_mask(5)}
    return model, (torch.randn(3, 7, 16), torch.randn(3, 5, 16)), masks


def ppo() -> tuple[Any, ...]:
    policy = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 4))

    def loss(states: Tensor, actions: Tensor, old: Tensor, advantages: Tensor) -> Tensor:
        choice = torch.distributions.Categorical(logits=policy(states), validate_args=False)
        ratio = (choice.log_prob(actions) - old).exp()
        return -(
            torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + choice.entropy()
        ).mean()

    return loss, (torch.randn(16, 5), torch.randint(4, (16,)), -1 - torch.rand(16), torch.randn(16))


def spectral_critic() -> tuple[Any, ...]:
    normed = nn.utils.parametrizations.spectral_norm
    critic = nn.Sequential(
        normed(nn.Conv1d(2, 6, 3)), nn.LeakyReLU(0.2), nn.Flatten(), normed(nn.Linear(36, 1))
    )
    return lambda x: F.softplus(critic(x)).mean(), (torch.randn(4, 2, 8),)


_OF_TRANSFORMERS = """roberta albert electra deberta mpnet gpt_neox opt bloom phi qwen gemma swin convnext
dinov2 regnet t5 bart whisper clip ia3"""
_OTHERS = "gcn sage gin edge_cnn tied_recurrent denoiser variational translator ppo spectral_critic"
OF_TRANSFORMERS, OTHERS = _OF_TRANSFORMERS.split(), _OTHERS.split()
