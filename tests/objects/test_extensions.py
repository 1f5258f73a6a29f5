import functorch.dim

from gradgauge.base.objects.extensions import extension_of


def test_first_class_dims_are_pytorchs_own():
    """TensorDict names their classes whenever it stores a value."""
    assert [extension_of(kind) for kind in (functorch.dim.Tensor, functorch.dim.Dim)] == ["", ""]
