"""A package index in a folder, for the real uv. Its wheels are tiny, those of torch too."""

import zipfile
from pathlib import Path

import pytest
import torch

from gradgauge.runner.releases import index as uv

RUNNING = torch.__version__.partition("+")[0]
SERIES = ".".join(RUNNING.split(".")[:2])
LATER = f"{SERIES}.99"


class TinyIndex:
    def __init__(self, folder):
        self.folder, self.wheels, self.cache = folder, folder / "wheels", folder / "cache"
        self.wheels.mkdir()
        (folder / "uv.toml").write_text(f"no-index = true\nfind-links = [{str(self.wheels)!r}]\n")
        self.variables = {
            "UV_CONFIG_FILE": str(folder / "uv.toml"),
            "UV_CACHE_DIR": str(folder / "uv"),
            "GRADGAUGE_CACHE_DIR": str(self.cache),
        }

    def add(self, name, version, *requires, files=None):
        info = f"{name}-{version}.dist-info"
        files = {f"{name}/__init__.py": f"__version__ = {version!r}"} if files is None else dict(files)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        files[f"{info}/METADATA"] = "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requires), ""])
        files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
        path = self.wheels / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
        return path

    def add_working_torch(self):
        """The running torch under the version LATER, as links to its files."""
        real, site = Path(torch.__file__).parent, self.folder / "linked" / "site-packages"
        (site / "torch").mkdir(parents=True)
        for neighbour in ("torchgen", "functorch"):
            (site / neighbour).symlink_to(real.with_name(neighbour))
        for entry in real.iterdir():
            if entry.name not in ("version.py", "__pycache__"):
                (site / "torch" / entry.name).symlink_to(entry)
        version = (real / "version.py").read_text().replace(str(torch.__version__), LATER)
        (site / "torch" / "version.py").write_text(version)
        self.add("torch", LATER, files={"working_torch.pth": str(site)})

    def install(self, site, *requirements):
        uv.uv("pip", "install", "--no-deps", "--target", str(site), *map(str, requirements))

    def go_offline(self, monkeypatch):
        (self.folder / "offline.toml").write_text("offline = true\n")
        monkeypatch.setenv("UV_CONFIG_FILE", str(self.folder / "offline.toml"))


def in_use(folder):
    """For a fixture to yield from."""
    made = TinyIndex(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in made.variables.items():
            patch.setenv(name, value)
        yield made
