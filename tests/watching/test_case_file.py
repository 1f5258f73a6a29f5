"""A case file holds what the faulty call read, and nothing else."""

import stat
import struct
import subprocess
import sys
import textwrap

from gradgauge.cli import main
from gradgauge.diagnosis.explain.script_lines import script_lines
from planting import SLIPPING

SCRIPT = """
    import argparse, dataclasses, os
    from omegaconf import OmegaConf
    import helpers

    TOKEN = os.environ["HUB_TOKEN"]
    helpers.PASSWORD = TOKEN
    args = argparse.Namespace(scale=2.0, act="tanh", tracker_key=TOKEN, gain_0=1.5, debug=False)
    cfg = OmegaConf.create({"model": {"shift": 0.5}, "wandb": {"api": TOKEN}})
    settings = {"power": 2, "database": {"login": TOKEN}, "environment": dict(os.environ)}
    corpus = torch.arange(1000.0, 1100.0)

    @dataclasses.dataclass
    class Options:
        offset: float = 1.0
        hub: str = "secret-default"

    def make_loss(weight, mail):
        def loss(y):
            if args.debug:
                print(mail)
            return weight * y
        return loss

    class Net(torch.nn.Linear):
        owner = "secret-attribute"

        def __init__(self):
            super().__init__(4, 4)
            self.options, self.credentials, self.loss = Options(), TOKEN, make_loss(3.0, TOKEN)
            self.environment, self.held_out = os.environ, corpus[90:].clone()

        def forward(self, batch):
            gain = self.gain(0)
            h = super().forward(batch["x"] / 1000) * args.scale * gain + self.shift + self.options.offset
            h = getattr(torch, args.act)(h / 9) ** settings["power"] + batch["y"]
            return slipping(self.loss(helpers.halve(h)))

        def gain(self, layer):
            return getattr(args, f"gain_{layer}")

        def upload(self):
            print(TOKEN, "secret-literal", self.credentials, args.tracker_key, helpers.PASSWORD)

    def step(batch):
        return net(batch) + cfg.model.shift

    net = Net()
    net.shift = 0.1
    batch = {"x": corpus[40:44], "y": corpus[41:45], "emails": ["secret-mail"]}
    torch.compile(step, backend="aot_eager")(batch).sum().backward()
"""


def test_it_is_private_holds_nothing_unread_and_still_shows_the_fault(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HUB_TOKEN", "secret-token")
    (tmp_path / "helpers.py").write_text("PASSWORD = None\ndef halve(x):\n    return x / 2\n")
    (tmp_path / "train.py").write_text(f"import torch\n{SLIPPING}{textwrap.dedent(SCRIPT)}")
    done = subprocess.run(
        [sys.executable, "-m", "gradgauge", "watch", "train.py"], capture_output=True, text=True
    )
    files = sorted((tmp_path / "outputs/watch/cases").iterdir())
    assert [file.name for file in files] == ["step_step_1.pt", "step_step_1.py"], done.stderr
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]
    content = b"".join(file.read_bytes() for file in files)
    assert b"secret" not in content
    assert [n for n in range(1000, 1100) if struct.pack("ff", n, n + 1) in content] == [
        1040,
        1041,
        1042,
        1043,
    ]
    assert (
        main(["check", str(files[1]), "--backend", "aot_eager", "--probe", "first_order", "--no-timing"]) == 1
    )
    assert "is off by 50%" in " ".join(capsys.readouterr().out.split())
    source, move = files[1].read_text().splitlines(), script_lines(files[1])
    script = (tmp_path / "train.py").read_text().splitlines()
    for code in ("return slipping(self.loss", "return net(batch)", "return getattr(args, f"):
        here, there = (next(n for n, x in enumerate(lines, 1) if code in x) for lines in (source, script))
        assert move(f"at {files[1].name}:{here}.") == f"at train.py:{there}."
