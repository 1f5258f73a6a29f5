import pytest
import torch

from gradgauge.errors import summarise


def test_a_torchscript_error_is_summarised_by_its_cause_with_its_type_once():
    scripted = torch.jit.CompilationUnit("def add(x, y):\n    return x + y\n").add
    with pytest.raises(RuntimeError, match="TorchScript interpreter") as caught:
        scripted(torch.ones(2), torch.ones(3))
    assert summarise(caught.value).startswith("RuntimeError: The size of tensor a (2) must match")


def test_a_torchscript_cause_may_start_on_the_next_line():
    error = RuntimeError(
        "The following operation failed in the TorchScript interpreter.\n"
        "Traceback of TorchScript (most recent call last):\n"
        "RuntimeError: \nSchema not found for node. File a bug report.\nNode:  = prim::Return(%17)"
    )
    assert summarise(error) == "RuntimeError: Schema not found for node. File a bug report."


def test_a_summary_names_a_source_file_without_its_folder():
    error = RuntimeError("add it to __constants__: /home/ada/lib/torch/function.py:12")
    assert summarise(error) == "RuntimeError: add it to __constants__: function.py:12"
