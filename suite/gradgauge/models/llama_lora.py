"""Fine-tuning a Llama through the LoRA adapters of PEFT."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face, importing


def case(length: int = 32, rank: int = 4, **sizes: Any) -> Case:
    with importing("peft"):
        from peft import LoraConfig, get_peft_model

    llama = hugging_face.build("CausalLM", "llama", **hugging_face.DECODER | sizes)
    model = get_peft_model(llama, LoraConfig(r=rank, target_modules=["q_proj", "v_proj"]))
    return Case(model, kwargs=hugging_face.text(length), loss=hugging_face.loss)
