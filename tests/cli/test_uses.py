"""`check --for` and `--accept`."""

import codecs

import pytest
import torch

import gradgauge
from commands import write_case
from gradgauge.cli import main
from planting import SLIPPING, leaf, plant_backend, tampering

# No module, since older releases of torch do not compile anew when a parameter is unfrozen.
LINEAR = """
def case():
    return lambda x, w: x @ w, (torch.ones(2, 3), torch.ones(3, 4, requires_grad=True))
"""
FAULT = ["check", "faulty.py", "--backend", "aot_eager", "--probe", "first_order", "--no-timing"]
ENTRY = "- backend: doubling\n  probe: first_order\n  reason: reported upstream\n"


@pytest.fixture(autouse=True)
def _faulty_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = "def case():\n    return lambda x: slipping(x).tanh(), (torch.ones(3, requires_grad=True),)\n"
    write_case(tmp_path, SLIPPING + case, "faulty.py")


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_a_use_runs_its_probes_shows_progress_and_ends_with_advice(tmp_path, capfd):
    path = write_case(tmp_path, LINEAR)
    assert main(["check", str(path), "--for", "Training", "--backend", "aot_eager", "--no-timing"]) == 0
    out, err = capfd.readouterr()
    assert max(len(line) for line in out.splitlines() if "/" not in line) <= 100
    rows = [line.split() for line in out.splitlines()]
    probes = ["first_order", "switch", "reshape", "autocast", "gradcheck", "layout", "state", "training"]
    assert [row[0] for row in rows if row[1:] == ["ok"]] == probes
    assert "[8/8]" in err
    words = " ".join(out.split())
    assert "tensors judged" in words
    assert "Use aot_eager" in words and "torch.compile(model, backend='aot_eager'" in words
    assert "second_order" in words.partition("Probes that were not run")[2]


def test_a_fault_on_any_model_is_shown_apart_from_this_models(tmp_path, capsys):
    assert main(FAULT) == 1
    assert "on any model" not in printed(capsys)
    assert main([*FAULT[:3], "planted", *FAULT[4:], *plant_backend(tmp_path)]) == 1
    words = printed(capsys)
    assert "on any model" in words and "Silent faults" not in words and "Stay with eager" in words


def test_an_unknown_use_is_refused_with_the_known_ones(capsys):
    assert main([*FAULT, "--for", "trainig"]) == 2
    assert "training" in capsys.readouterr().err


def test_a_recorded_fault_is_accepted_and_comments_survive(tmp_path, capsys):
    file = tmp_path / "known.yaml"
    file.write_text("# Ask before you add one.\n- {backend: inductor, probe: hooks, reason: no hooks here}\n")
    assert main([*FAULT, "--accept", str(file)]) == 1
    assert main([*FAULT, "--accept", str(file), "--record"]) == 0
    assert main([*FAULT, "--accept", str(file)]) == 0
    assert "Accepted in" in printed(capsys)
    assert "# Ask before you add one." in file.read_text() and "no hooks here" in file.read_text()


def asserted(file, factor, probes="first_order"):
    backends = {"doubling": tampering(lambda g: g * factor)}
    gradgauge.assert_gradients(
        torch.sin, (leaf(3),), backends=backends, probes=probes, isolate=False, accept=file
    )


def test_assert_gradients_fails_on_a_new_fault_and_warns_of_one_that_is_gone(tmp_path):
    file = tmp_path / "known.yaml"
    file.write_text(ENTRY)
    asserted(file, 2)
    with pytest.raises(AssertionError, match="doubling, reshape: wrong"):
        asserted(file, 2, "first_order,reshape")
    with pytest.warns(UserWarning, match="is gone"):
        asserted(file, 1)
    file.write_text(ENTRY + "  verdict: wrong\n")
    with pytest.raises(AssertionError, match="dropped"):
        asserted(file, 0)


@pytest.mark.parametrize(
    "content",
    [codecs.BOM_UTF8 + ENTRY.encode(), ENTRY.replace("\n", "\r\n").encode(), ENTRY.encode("utf-16")],
    ids=["bom", "crlf", "utf-16"],
)
def test_the_file_may_be_saved_as_editors_save_it(tmp_path, content):
    (tmp_path / "known.yaml").write_bytes(content)
    asserted(tmp_path / "known.yaml", 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "--record"),
        ("- backend: a\n  probe: hooks\n", "reason"),
        (ENTRY.replace("first_order", "frist_order"), "first_order"),
        ("backend: [", "YAML"),
        ("backend: inductor", "no list"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(tmp_path, capsys, content, cause):
    file = tmp_path / "known.yaml"
    if content:
        file.write_text(content)
    assert main([*FAULT, "--accept", str(file)]) == 2
    assert cause in capsys.readouterr().err
