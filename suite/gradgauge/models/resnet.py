"""A ResNet that classifies images, with batch normalisation in training mode."""

from gradgauge.case import Case
from gradgauge.models import hugging_face


def case() -> Case:
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    model = hugging_face.build("ImageClassification", "resnet", **sizes)
    return Case(model, kwargs=hugging_face.images(), loss=hugging_face.loss)
