"""An asv plugin with the environment type `current`: any commit, under the Python that runs asv.

asv's own types either install torch anew or cannot leave the working tree. Tried on asv 0.6.6.
"""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import Environment, EnvironmentUnavailable


class Current(Environment):
    tool_name = "current"
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: Mapping[str, str], tagged_env_vars: Mapping[Any, str]
    ) -> None:
        running = "{}.{}".format(*sys.version_info)
        if requirements or python != running:
            raise EnvironmentUnavailable(
                f"The `current` environment is this Python {running} as it stands. "
                "Remove `pythons` and `matrix` from asv.conf.json, or choose another environment type."
            )
        # As a requirement, torch's version is recorded, and an upgrade starts a new line on the graphs.
        self._requirements = {"torch": version("torch")}
        super().__init__(conf, python, self._requirements, tagged_env_vars)
        # asv's defaults would install into, and uninstall from, the user's own environment.
        self._build_command = conf.build_command or []
        self._install_command = conf.install_command or []
        self._uninstall_command = conf.uninstall_command or []

    def _setup(self) -> None:
        Path(self._path).mkdir(parents=True, exist_ok=True)

    def check_presence(self) -> bool:
        return Path(self._path).is_dir()

    def find_executable(self, executable: str) -> str:
        return sys.executable if executable == "python" else util.which(executable)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        # The commit's code goes before any installed copy of the project.
        root = Path(self._build_root, self._repo_subdir)
        variables = {**kwargs.pop("env", os.environ), **self._global_env_vars}
        folders = [str(root / "src"), str(root), variables.get("ASV_PYTHONPATH")]
        variables["ASV_PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        return util.check_output([sys.executable, *args], env=variables, **kwargs)
