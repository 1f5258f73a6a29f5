"""Fine-tuning a Llama through the LoRA adapters of PEFT."""

from gradgauge.case import Case
from gradgauge.models import hugging_face, importing


def case() -> Case:
    with importing("peft"):
        from peft import LoraConfig, get_peft_model

    llama = hugging_face.build("CausalLM", "llama", **hugging_face.DECODER)
    model = get_peft_model(llama, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    return Case(model, kwargs=hugging_face.text(), loss=hugging_face.loss)
