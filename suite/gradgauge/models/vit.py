"""A vision transformer that classifies images."""

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case() -> Case:
    sizes = {"image_size": 32, "patch_size": 8, **hugging_face.TRANSFORMER}
    model = hugging_face.build("ImageClassification", "vit", **sizes)
    return Case(model, kwargs=hugging_face.images(), loss=hugging_face.loss)
