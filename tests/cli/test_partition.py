import json

import pytest

from gradgauge.cli import main

pytest.importorskip("onnxruntime")

CASE = """
import torch
print("noise from the model")

def case():
    def fn(data):
        return torch.digamma(data["[bold]x"].exp()).sin()
    return fn, ({"[bold]x": torch.rand(3, requires_grad=True)},)
"""


@pytest.fixture
def partition(tmp_path, capfd):
    (tmp_path / "model.py").write_text(CASE)

    def run(*arguments):
        status = main(["partition", str(tmp_path / "model.py"), "--engine", "onnxruntime", *arguments])
        return status, *capfd.readouterr()

    return run


def test_json_is_all_that_standard_output_holds(partition):
    status, out, _ = partition("--json", "--build")
    assert status == 0
    assert [one["built"] for one in json.loads(out)["graphs"][0]["segments"]] == [True, None, True]


def test_the_table_gives_reasons_and_lost_gradients_and_keeps_names_as_text(partition, tmp_path):
    status, out, _ = partition("--torch-executed-ops", "sin,aten.relu", "--plot", str(tmp_path / "map.svg"))
    text = " ".join(out.split())
    assert status == 0
    assert "aten.digamma.default: no converter; aten.sin.default: forced to stay in PyTorch" in text
    assert "Lost for 1 input: data['[bold]x']" in text
    assert "aten.relu is forced to stay in PyTorch, but no graph holds it" in text
    assert max(map(len, out.splitlines())) <= 100
    assert (tmp_path / "map.svg").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--route", "jiont"], "Did you mean 'joint'?"),
        (["--min-block-size", "0"], "1 or more"),
        (["--option", "speed=9"], "no setting 'speed'"),
        (["--plot", "map.txt"], "Cannot draw to map.txt"),
    ],
)
def test_a_wrong_call_exits_2_with_the_remedy(partition, arguments, complaint):
    status, out, err = partition(*arguments)
    assert (status, out) == (2, "")
    assert complaint in err
