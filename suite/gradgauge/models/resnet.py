"""A ResNet that classifies images, with batch normalisation in training mode."""

from typing import Any

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case(samples: int = 8, pixels: int = 32, **sizes: Any) -> Case:
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"} | sizes
    model = hugging_face.build("ImageClassification", "resnet", **sizes)
    return Case(model, kwargs=hugging_face.images(samples, pixels), loss=hugging_face.loss)
