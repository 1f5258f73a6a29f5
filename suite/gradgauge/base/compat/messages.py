"""Errors that torch tells apart only by their text."""

import re


def _says(error: BaseException | None, pattern: str) -> bool:
    return isinstance(error, RuntimeError) and re.search(pattern, str(error)) is not None


def is_second_backward(error: BaseException) -> bool:
    return _says(error, "backward through the graph a second time")


def lacks_derivative(error: BaseException) -> bool:
    return _says(error, "not implemented")


def is_refusal_of_write(error: BaseException | None) -> bool:
    """Whether autograd found that a tensor which it had saved, or a view of one, was overwritten."""
    return _says(error, "modified (by an )?inplace")


def needs_fixed_sizes(error: BaseException) -> bool:
    return _says(error, "symbolic sizes")
