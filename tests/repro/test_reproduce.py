import ast
import sys

import pytest
import torch

from gradgauge.cli import main
from planting import needs_torchscript, plant_in_torch

_TORCH_AND_PYTHON = {"torch", *sys.stdlib_module_names}

_BURIED = """
    import torch
    from torch import nn

    class Block(nn.Linear):
        def forward(self, x):
            return x + 0.1 * torch.tanh(super().forward(x))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.before = nn.Sequential(*[Block(4, 4) for _ in range(25)])
            self.after = nn.Sequential(*[Block(4, 4) for _ in range(25)])

        def forward(self, x):
            middle = self.before(x)
            gate = (middle * 2).sigmoid()
            return gate, self.after(middle)

    def case():
        return Net(), (torch.randn(1, 4, requires_grad=True),)
"""


def test_an_op_buried_in_200_shrinks_to_a_few_with_its_stage_and_line(write, repro, tmp_path, monkeypatch):
    plant_in_torch(tmp_path, monkeypatch)
    script = repro(write("buried.py", _BURIED), "aot_eager")
    assert len(script.function("shrunk").body) <= 3
    assert "First stage that goes wrong: AOTAutograd Op and line: sigmoid at buried.py:16 " in script.header
    assert script.imports <= _TORCH_AND_PYTHON


def test_the_short_form_fits_a_screen_and_passes_without_the_compiler(repro):
    script = repro("double_backward_bilinear", "aot_eager", "second_order", form=())
    assert len(script.text.splitlines()) <= 30 and script.imports == {"torch"}
    assert [node.name for node in ast.parse(script.text).body if hasattr(node, "name")] == ["shrunk"]
    assert f"under torch {torch.__version__}" in script.text and "At fault: AOTAutograd" in script.text
    assert script.run_with("assert_close", "assert_close").returncode == 1
    assert script.run_with("torch.compile(shrunk, backend='aot_eager')", "shrunk").returncode == 0


@needs_torchscript
def test_a_fault_after_warm_up_keeps_two_calls_and_vanishes_without_the_compiler(repro):
    script = repro("jit_max_tie_zero", "jit_script")
    assert "CALLS = [call] * 2" in script.text
    assert "Op and line: max at jit_max_tie_zero.py:" in script.header
    assert "Gets this case right: aot_eager" in script.header
    ast.parse(script.text, feature_version=(3, 8))
    run = script.run_with("torch.jit.script(model)", "model")
    assert (run.returncode, "eager:" in run.stdout, "compiled:" in run.stdout) == (0, True, True)


def test_python_state_keeps_the_users_source_and_gives_each_side_its_own(write, repro):
    source = """
        import torch

        STEPS = [0]

        def unused():
            return "no part of the fault"

        def warmed(x):
            STEPS[0] += 1
            return torch.cos(x) * STEPS[0]

        def case():
            return warmed, (torch.randn(6, requires_grad=True),)
    """
    script = repro(write("schedule.py", source), "make_fx")
    assert "STEPS[0] += 1" in script.text
    assert "unused" not in script.text.replace("allow_unused", "")
    assert "torch.cos(x)" not in script.text
    assert script.run_with("make_fx(lambda *tensors: model(*tensors))(*args)", "model").returncode == 0


@needs_torchscript
def test_a_passing_cell_is_written_whole_with_the_users_modules_and_can_fail(write, repro):
    write(
        "parts.py", "import torch\n\ndef weights(x):\n    return torch.tanh(x)  # a name that scripts use\n"
    )
    source = """
        from dataclasses import dataclass

        import gradgauge
        import parts
        import torch

        @dataclass
        class Batch:
            pos: torch.Tensor
            tag: str

        net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

        def case():
            head = torch.nn.Linear(4, 4)

            def forward(batch, *, bias):
                return {"y": head(parts.weights(net(batch.pos))) + bias}

            batch = Batch(torch.randn(5, 3, requires_grad=True), "a\\n'b")
            keywords = {"bias": torch.randn(4, 5).t()}
            return gradgauge.Case(forward, (batch,), keywords, loss=lambda result: result["y"].sum())
    """
    script = repro(write("model.py", source), "jit_trace", "reload")
    assert script.imports <= _TORCH_AND_PYTHON
    assert "# a name that scripts use" in script.text
    torch.manual_seed(0)
    shown = script.run_with("sys.exit(main())", "print(net[0].weight.tolist())")
    assert shown.stdout.strip() == str(torch.nn.Linear(3, 4).weight.tolist())
    run = script.run_with("program.save(path)", "next(program.parameters()).data.mul_(2); program.save(path)")
    assert (run.returncode, "The fault shows." in run.stdout) == (1, True)


@needs_torchscript
def test_a_faulty_cell_can_be_written_whole_allowing_only_its_present_faults(repro):
    script = repro("jit_nograd_spurious_switch", "jit_script", "switch", "--allow-faults")
    assert "Allows what differs here: " in script.header
    assert script.run_with("ALLOWED.get(", "{}.get(").returncode == 1


def test_a_crash_of_the_users_compile_function_is_reproduced(write, repro, tmp_path):
    write("configs/backend/brittle.yaml", "_target_: brittle.compile\n")
    write("configs/brittle.py", "import os\n\ndef compile(fn):\n    os.kill(os.getpid(), 9)\n")
    script = repro(
        "double_backward_refused", "brittle", "first_order", "--config-dir", str(tmp_path / "configs")
    )
    assert "Verdict: crash." in script.header
    assert script.imports <= _TORCH_AND_PYTHON


def test_a_backend_with_its_own_random_numbers_is_held_against_its_own_forward(write, repro, tmp_path):
    write("configs/backend/redrawing.yaml", "_target_: redrawing.compile\n")
    source = """
        import torch

        def compile(fn):
            def run(x):
                torch.rand(1)
                forward, backward = fn(x), fn(x)
                return forward.detach() + backward - backward.detach()

            return run
    """
    write("configs/redrawing.py", source)
    folder = str(tmp_path / "configs")
    script = repro("ok_dropout", "redrawing", "first_order", "--config-dir", folder, "--budget", "0.001")
    assert "Shrunk: only as far as 0.001 s allowed" in script.header
    assert script.run_with("fn(x), fn(x)", "[fn(x)] * 2").returncode == 0


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--probe", "first_ordre"], "Did you mean 'first_order'?"),
        (["--probe", "reload"], "This cell makes no calls to write."),
        (["--size", "large"], "--size and --set are for scenarios."),
        (["--output", "{case}"], "is the case file itself"),
    ],
)
def test_a_wrong_call_is_refused_and_writes_nothing(write, tmp_path, capsys, words, complaint):
    case = write("model.py", "import torch\ncase = lambda: (torch.sin, torch.ones(1, requires_grad=True))\n")
    usual = [
        "repro",
        case,
        "--backend",
        "eager",
        "--probe",
        "first_order",
        "--output",
        str(tmp_path / "s.py"),
    ]
    assert main([*usual, *(word.format(case=case) for word in words)]) == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "s.py").exists()


def test_a_dynamo_backend_of_the_users_is_blamed_and_travels_in_the_script(write, repro, tmp_path):
    write(
        "conf/my_compiler.py",
        """
        import torch

        def compile_graph(graph, inputs):
            for node in graph.graph.find_nodes(op="call_function", target=torch.relu):
                node.target = torch.abs
            graph.recompile()
            return graph.forward
        """,
    )
    yaml = "_target_: gradgauge.backends.dynamo.TorchCompile\nbackend: my_compiler.compile_graph\n"
    write("conf/backend/mine.yaml", yaml)
    case = write(
        "model.py",
        """
        import torch

        def case():
            return lambda x: torch.relu(x.sin()).exp(), torch.tensor([-1.0, 2.0], requires_grad=True)
        """,
    )
    script = repro(case, "mine", "first_order", "--config-dir", str(tmp_path / "conf"))
    assert "First stage that goes wrong: the backend my_compiler.compile_graph" in script.header
    assert not {"gradgauge", "my_compiler"} & script.imports
    assert script.run_with("node.target = torch.abs", "pass").returncode == 0


def test_a_fault_of_eager_itself_blames_no_compiler(write, repro):
    source = """
        import torch

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0]

        def case():
            return lambda x: Square.apply(x), (torch.randn(3, requires_grad=True),)
    """
    script = repro(write("square.py", source), "eager", "consistency")
    assert "Shows a fault of eager PyTorch." in script.header
    assert script.imports <= _TORCH_AND_PYTHON


@needs_torchscript
def test_an_error_is_found_again_when_torchscript_names_another_type_in_it(repro):
    assert "torch.sign is not intended" in repro("jit_complex_abs", "jit_script").header
