import json
import shlex
import subprocess
import sys

import pytest

import gradgauge
from commands import check_json, write_case
from gradgauge.cli import main
from planting import SLIPPING
from tiny_configs import write_configs

pytestmark = pytest.mark.all_cores

PLAIN = "def case():\n    return torch.sin, (torch.ones(3, requires_grad=True),)\n"


def test_a_silent_fault_exits_1_with_its_sentence_in_100_columns(tmp_path, capsys):
    path = write_case(tmp_path, SLIPPING + PLAIN.replace("torch.sin", "slipping"))
    assert main(["check", str(path), "--backend", "eager,aot_eager", "--probe", "first_order"]) == 1
    printed = capsys.readouterr().out
    assert "the gradient for x is off by 50%" in " ".join(printed.split())
    assert "no win: wrong on first_order" in printed
    assert max(len(line) for line in printed.splitlines() if "/" not in line) <= 100


def test_output_holds_results_that_load_and_a_command_that_repeats_the_cell(tmp_path, capsys):
    path = write_case(tmp_path, PLAIN, "my model's.py")
    assert (
        main(
            [
                "check",
                str(path),
                "--backend",
                "eager",
                "--probe",
                "reshape",
                "--output",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    results = gradgauge.load_results(tmp_path / "out" / "results.json")
    (timing,) = results.timings
    assert timing.speedup_interval[0] <= timing.speedup <= timing.speedup_interval[1]
    assert (tmp_path / "out" / "index.html").exists()
    capsys.readouterr()
    assert main([*shlex.split(results.cells[0].command)[1:], "--json", "--no-timing"]) == 0
    assert json.loads(capsys.readouterr().out)["cells"][0]["detail"] == results.cells[0].detail


def test_a_named_backend_that_errs_fails_the_check(tmp_path, capsys):
    configs = write_configs(tmp_path / "configs")
    (configs / "backend/refusing.yaml").write_text("_target_: tiny_module.refusing")
    status, cells = check_json(
        capsys, write_case(tmp_path, PLAIN), "--backend", "refusing", "-cd", str(configs)
    )
    assert (status, cells["refusing"]["verdict"]) == (1, "error")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.py", b"\xef\xbb\xbfimport torch\r\n" + PLAIN.replace("\n", "\r\n").encode()),
        ("utf16.py", f"import torch\n{PLAIN}".encode("utf-16")),
        ("mon modèle v1.2.py", f"import torch\n{PLAIN}".encode()),
        ("test.py", f"import torch\nprint('hello')\n{PLAIN}".encode()),
        ("random.py", f"import random, torch\nrandom.random()\n{PLAIN}".encode()),
        ("bare.py", b"import torch\ndef case():\n    return torch.sin, torch.ones(3, requires_grad=True)"),
        (
            "listed.py",
            b"import torch\ndef case():\n    return [torch.sin, [torch.ones(3, requires_grad=True)]]",
        ),
        ("importer.py", b"from neighbour import case"),
    ],
)
def test_case_files_as_people_save_them_give_one_result(tmp_path, capsys, name, content):
    write_case(tmp_path, PLAIN, "neighbour.py")
    (tmp_path / name).write_bytes(content)
    status, cells = check_json(capsys, tmp_path / name, "--backend", "AOT-Eager")
    assert (status, cells["aot_eager"]["verdict"]) == (0, "ok")


def test_another_function_can_be_named(tmp_path, capsys):
    path = write_case(tmp_path, PLAIN.replace("case", "other"))
    assert check_json(capsys, f"{path}:other", "--backend", "eager")[1]["eager"]["scenario"] == "model:other"


@pytest.mark.parametrize(
    ("body", "flags", "words"),
    [
        (None, [], ["does not exist", "defines case()"]),
        (PLAIN, ["--backend", "inducter"], ["Did you mean 'inductor'"]),
        (PLAIN, ["--probe", "first"], ["Unknown probe", "first_order"]),
        (PLAIN, ["--device", "cuda:99"], ["no device", "Use cpu"]),
        ("def case():\n    raise KeyError('weights')", [], ["KeyError", "model.py:3", "Mend it"]),
        ("def case(:", [], ["SyntaxError", "line 2"]),
        ("import absent_package", [], ["absent_package", "Install"]),
        ("x = 1", [], ["no function case()", "Define one"]),
        ("def case():\n    return torch.sin", [], ["returned builtin_function", "(fn, args)"]),
        (
            "def case():\n    return torch.mm, (torch.ones(2), torch.ones(3))",
            [],
            ["plain PyTorch", "RuntimeError"],
        ),
        (
            "def case():\n    slope = lambda x: torch.autograd.grad(x.sum(), x)\n"
            "    return torch.vmap(slope), torch.ones(2, 2).requires_grad_()",
            [],
            ["torch.func.grad"],
        ),
    ],
)
def test_an_unusable_call_exits_2_with_cause_and_remedy(tmp_path, capsys, body, flags, words):
    path = write_case(tmp_path, body) if body else tmp_path / "absent.py"
    assert main(["check", str(path), "--json", *flags]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Traceback" not in printed.err
    assert all(word in printed.err for word in words), printed.err


def test_a_backend_can_come_from_a_config_folder(tmp_path, capsys):
    (tmp_path / "conf" / "backend").mkdir(parents=True)
    (tmp_path / "conf" / "backend" / "scaling.yaml").write_bytes(
        b"\xef\xbb\xbf_target_: mine.scaled\r\nby: 2\r\n"
    )
    (tmp_path / "conf" / "mine.py").write_text("def scaled(fn, by):\n    return lambda x: fn(x) * by\n")
    flags = "--config-dir", str(tmp_path / "conf"), "--backend", "scaling"
    path = write_case(tmp_path, PLAIN)
    assert check_json(capsys, path, *flags)[1]["scaling"]["verdict"] == "wrong"
    assert check_json(capsys, path, *flags, "--option", "by=1")[0] == 0


def test_list_says_why_a_backend_is_unavailable(capsys):
    assert main(["list", "--device", "cpu"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "fuser_nvfuser unavailable:" in printed
    assert all(name in printed for name in ("per_sample_keyed", "second_order", "inductor"))


def test_help_and_version_do_not_import_torch():
    program = """
import contextlib, sys
from gradgauge.cli import main
commands = "run check partition repro report compare list".split()
for words in [["--help"], ["--version"], *([command, "--help"] for command in commands)]:
    with contextlib.suppress(SystemExit):
        main(words)
sys.exit("torch" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert gradgauge.__version__ in run.stdout


def test_results_name_the_commit_around_the_case_file(tmp_path, capsys):
    case = write_case(tmp_path, "def case(): return torch.sin, (torch.rand(2, requires_grad=True),)")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "start"]):
        subprocess.run([*git, *step], check=True)
    main(["check", str(case), "--json", "--no-timing", "--probe", "first_order", "--backend", "eager"])
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert json.loads(capsys.readouterr().out)["environment"]["commit"] == commit


def test_timing_seconds_sets_how_many_rounds_are_timed(tmp_path, capsys):
    def rounds(seconds):
        flags = f"--backend eager --probe first_order --json --timing-seconds {seconds}"
        assert main(["check", str(write_case(tmp_path, PLAIN)), *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)["timings"][0]["rounds"]

    assert 6 <= rounds(1e-9) <= 9 < rounds(0.5)
