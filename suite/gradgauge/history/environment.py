"""An asv plugin with the environment type `current`: any commit, with the packages of asv's own Python.

asv's own types either install everything anew or cannot leave the working tree. A matrix may name releases of
torch, which are built as for `--torch`. Tried on asv 0.6.6.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import Environment, EnvironmentUnavailable

from gradgauge.base.util.packages import installed
from gradgauge.errors import UsageError
from gradgauge.runner.releases import parse_releases, provide
from gradgauge.runner.releases.planning import version_for


@contextmanager
def _as_asvs_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise util.UserError(str(error)) from None


class Current(Environment):
    tool_name = "current"
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: Mapping[str, str], tagged_env_vars: Mapping[Any, str]
    ) -> None:
        running = "{}.{}".format(*sys.version_info)
        if requirements.keys() - {"torch"} or python != running:
            raise EnvironmentUnavailable(
                f"The `current` environment is this Python {running} with its packages. In asv.conf.json, "
                "remove `pythons` and leave only torch in `matrix`, or choose another environment type."
            )
        own = installed()
        self._is_running = not requirements.get("torch")
        with _as_asvs_error():
            asked = None if self._is_running else parse_releases(requirements["torch"])[0]
            # As a requirement, torch's version is recorded, and another starts a new line on the graphs.
            self._requirements = {"torch": version_for(asked, own) if asked else own["torch"].version}
        super().__init__(conf, python, self._requirements, tagged_env_vars)
        # asv's defaults would install into, and uninstall from, the user's own environment.
        self._build_command = conf.build_command or []
        self._install_command = conf.install_command or []
        self._uninstall_command = conf.uninstall_command or []

    @cached_property
    def _executable(self) -> str:
        if self._is_running:
            return sys.executable
        with _as_asvs_error():
            (environment,) = provide(parse_releases(self._requirements["torch"])).values()
        return str(environment.python or sys.executable)

    def _setup(self) -> None:
        Path(self._path).mkdir(parents=True, exist_ok=True)

    def check_presence(self) -> bool:
        return Path(self._path).is_dir()

    def find_executable(self, executable: str) -> str:
        return self._executable if executable == "python" else util.which(executable)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        # The commit's code goes before any installed copy of the project.
        root = Path(self._build_root, self._repo_subdir)
        variables = {**kwargs.pop("env", os.environ), **self._global_env_vars}
        folders = [str(root / "src"), str(root), variables.get("ASV_PYTHONPATH")]
        variables["ASV_PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        variables["PATH"] = os.pathsep.join([*os.get_exec_path(variables), str(Path(sys.executable).parent)])
        return util.check_output([self._executable, *args], env=variables, **kwargs)
