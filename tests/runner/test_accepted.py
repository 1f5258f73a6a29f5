"""An accepted fault excuses that one fault, and the rest of its cell is still judged."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

import gradgauge
from commands import write_case
from gradgauge.cli import main
from gradgauge.runner.accepted import AcceptedFaults
from gradgauge.runner.yaml_list import edited
from planting import leaf, tap

PLANTED = """
class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return 2 * y.detach() - y if {is_faulty} and torch.compiler.is_compiling() else y

def case():
    return Model(2, 2), (torch.randn(5, 2),)
"""


def product(a, b):
    return (a * b).sin()


def how(faults):
    """A backend that doubles each named argument's gradient, from that forward on."""

    def planted(fn):
        count = []

        def compiled(**named):
            count.append(1)
            wrong = {name for name, start in faults.items() if len(count) >= start}
            return fn(**{k: tap(x, lambda g: 2 * g) if k in wrong else x for k, x in named.items()})

        return compiled

    inputs = {"a": leaf(4), "b": leaf(4)}
    return {"kwargs": inputs, "backends": {"planted": planted}, "probes": "first_order", "isolate": False}


def recorded(path, faults, whole):
    path.write_text("- {backend: planted, probe: first_order, call: none, reason: x}\n" * whole)
    cells = gradgauge.check(product, accept=path, **how(faults)).cells
    path.write_text("")
    AcceptedFaults(path).record(cells, cells)
    return path


@pytest.mark.parametrize("whole", [True, False], ids=["with its later calls", "without"])
@pytest.mark.parametrize("start", [1, 3], ids=["same call", "later call"])
def test_another_tensor_is_not_excused(tmp_path, whole, start):
    path = recorded(tmp_path / "known.yaml", {"a": 1}, whole)
    gradgauge.assert_gradients(product, accept=path, **how({"a": 1}))
    with pytest.raises(AssertionError, match="New: gradient for b"):
        gradgauge.assert_gradients(product, accept=path, **how({"a": 1, "b": start}))


def test_the_same_tensor_on_a_call_that_was_right_is_not_excused(tmp_path):
    path = recorded(tmp_path / "known.yaml", {"a": 3}, whole=True)
    with pytest.raises(AssertionError, match="On call 1"):
        gradgauge.assert_gradients(product, accept=path, **how({"a": 1}))
    (entry,) = YAML(typ="safe").load(path)
    entry["later_calls"].remove("retain_graph")
    YAML().dump([entry], path)
    with pytest.raises(AssertionError, match="retain_graph"):
        gradgauge.assert_gradients(product, accept=path, **how({"a": 3}))


def test_an_entry_with_only_a_call_still_has_the_rest_of_its_cell_judged(tmp_path):
    path = tmp_path / "known.yaml"
    path.write_text("- {backend: planted, probe: first_order, verdict: wrong, call: backward(), reason: x}\n")
    gradgauge.assert_gradients(product, accept=path, **how({"a": 1}))
    with pytest.raises(AssertionError, match="On call 3"):
        gradgauge.assert_gradients(product, accept=path, **how({"a": 1, "b": 3}))


def test_one_file_serves_several_models_of_one_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder, is_faulty in (("a", True), ("b", True), ("c", False)):
        (tmp_path / folder).mkdir()
        write_case(tmp_path / folder, PLANTED.format(is_faulty=is_faulty))

    def check(folder, *flags):
        cell = ["--backend", "aot_eager", "--probe", "first_order", "--accept", str(tmp_path / "known.yaml")]
        return main(["check", f"{folder}/model.py", *cell, *(flags or ["--no-timing"])])

    assert check("a", "--record", "--timing-seconds", "0.05") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "no win" not in printed and "apart from what you accepted" in printed
    assert check("b") == 1
    assert check("c", "--record", "--no-timing") == 0
    monkeypatch.chdir(tmp_path / "a")
    assert check(".") == 0
    write_case(tmp_path / "a", PLANTED.format(is_faulty=False))
    assert check(".", "--record", "--no-timing") == 0
    assert (tmp_path / "known.yaml").read_text() == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recording_keeps_comments_encoding_and_the_entries_for_any_case(tmp_path, encoding):
    gone = "- case: sin  # mine\r\n  backend: eager\r\n  probe: first_order\r\n  reason: old\r\n"
    kept = "\r\n# Ticket 42: signed off\r\n- backend: eager\r\n  probe: first_order\r\n  reason: für alle\r\n"
    (path := tmp_path / "known.yaml").write_bytes((gone + kept).encode(encoding))
    cells = gradgauge.check(
        torch.sin, (leaf(3),), backends="eager", probes="first_order", isolate=False
    ).cells
    AcceptedFaults(path).record(cells, [])
    assert path.read_bytes() == ("# mine\r\n" + kept).encode(encoding)


ENTRIES = (
    "- a: 1  # @\n",
    "# @\n- {a: '# no comment'}\n\n",
    "-\n  # @\n  a: [1,  # @\n    2]\n",
    "- a: >\n    # text\n    more\n# @\n",
    "- a:\n  - 1\n  - 2  # @\n",
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(ENTRIES), st.booleans()), max_size=4), st.sampled_from(["", "  "]))
def test_editing_a_list_keeps_every_comment_and_every_other_entry(entries, indent):
    lines = "".join(entry for entry, _ in entries).splitlines(keepends=True)
    text = "---\n# @\n" + "".join(indent + line for line in lines)
    removed = [number for number, (_, is_removed) in enumerate(entries) if is_removed]
    result = edited(text, removed, [{"a": "yes: no"}])
    load = YAML(typ="safe").load
    kept = [entry for number, entry in enumerate(load(text) or []) if number not in removed]
    assert load(result) == [*kept, {"a": "yes: no"}]
    assert result.count("# @") == text.count("# @")
