"""A vision transformer that classifies images."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case(samples: int = 8, pixels: int = 32, **sizes: Any) -> Case:
    sizes = {"image_size": pixels, "patch_size": 8, **hugging_face.TRANSFORMER, **sizes}
    model = hugging_face.build("ImageClassification", "vit", **sizes)
    return Case(model, kwargs=hugging_face.images(samples, pixels), loss=hugging_face.loss)
