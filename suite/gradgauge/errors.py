"""Errors that are the caller's to mend, and how any error is put into one sentence."""

import re
import site
import sysconfig
import traceback
from functools import cache
from pathlib import Path

_LONGEST_SUMMARY = 700  # torch puts the remedy after the cause
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_NO_TORCHSCRIPT = r"(?=.*'torch\.jit')(?=.*'(script|script_method|trace|trace_module|save|load|freeze)')"
_OWN_FOLDER = Path(__file__).parent
_OWN_CASES = (str(_OWN_FOLDER / "scenarios"), str(_OWN_FOLDER / "corpus"))


class UsageError(ValueError):
    """A wrong call or an unusable input. The message names the cause and the remedy; commands exit 2."""


class Unavailable(Exception):
    """This machine lacks something that a scenario needs. The message names the remedy."""


class Unsupported(Unavailable, UsageError):
    """This release of torch lacks something that a feature rests on. The other features still work."""


class Unfit(Exception):
    """A call cannot be judged, as when it asks for something that the backend does not claim to do."""


@cache
def is_user_file(filename: str) -> bool:
    """Whether code in this file belongs to a case, and not to a library or to gradgauge."""
    if filename.startswith(_OWN_CASES):
        return True
    generated = filename.startswith(("<frozen", "<eval_with_key"))
    installed = "site-packages" in filename or filename.startswith((*_LIBRARY_FOLDERS, f"{_OWN_FOLDER}/"))
    return not (generated or installed or _is_in_installed_package(Path(filename)))


def _is_in_installed_package(file: Path) -> bool:
    """pip can install into any folder, and leaves a record beside the package."""
    return any(package.name in _installed_in(package.parent) for package in file.parents)


@cache
def _installed_in(folder: Path) -> set[str]:
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {line.partition("/")[0] for record in records for line in record.splitlines()}


def user_line(error: BaseException) -> str | None:
    """The innermost line of the user's own code that the error passed through, as `file.py:12`."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_user_file(frame.filename):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return None


def place_of(error: BaseException) -> str | None:
    """The model's innermost line, in a library too. A compiler quotes it, since it never ran that line."""
    ran = [(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    quoted = re.findall(r'File "([^"]+)", line (\d+)(?:, in (\S+))?', str(error))
    for file, line, function in reversed([*ran, *quoted]):
        is_torchs = "torch" in Path(file).parts or file.startswith("<")
        if is_user_file(file) or ("site-packages" in file and not is_torchs and str(_OWN_FOLDER) not in file):
            return f"{Path(file).name}:{line}" + (f", in {function}" if function else "")
    return None


def known_remedy(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError):
        return f"Install the package that provides {error.name!r} beside gradgauge."
    if isinstance(error, AttributeError | ImportError) and re.search(_NO_TORCHSCRIPT, str(error)):
        return "This release of torch has no TorchScript. Use one that has, as with `--torch 2.13`."
    in_vmap = any(frame.filename.endswith("vmap.py") for frame in traceback.extract_tb(error.__traceback__))
    if in_vmap and re.search(r"requires_grad_\(\)|does not require grad|backward\(\) called", str(error)):
        return "Inside vmap, take gradients with torch.func.grad in place of torch.autograd.grad."
    return None


def summarise(error: BaseException) -> str:
    """The error's type and the telling part of its message, on one line."""
    message = str(error).encode(errors="backslashreplace").decode()  # no file can hold a lone surrogate
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if lines and "TorchScript interpreter" in lines[0]:
        causes = [n for n, line in enumerate(lines) if re.match(r"[\w.]*(Error|Exception):", line)]
        lines = lines[max(causes, default=0) :]
    goes_on = lines[1:] and (lines[0].endswith(":") or lines[1].startswith("Explanation:"))
    text = " ".join(lines[:2] if goes_on else lines[:1])
    text = text.removeprefix(f"{type(error).__name__}: ")
    # Results get published, and paths are private.
    text = re.sub(r'File "[^"]*[/\\]([^"]*)", line (\d+)', r"\1:\2", text)
    text = re.sub(r"(?<!\S)/\S*/(?=[^\s/]+\.py\b)", "", text).removesuffix(":")
    if len(text) > _LONGEST_SUMMARY:
        text = text[:_LONGEST_SUMMARY].rpartition(" ")[0] + " [...]"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def case_failure(origin: str, error: BaseException) -> UsageError:
    where = f" at {line}" if (line := user_line(error)) else ""
    remedy = known_remedy(error) or "Mend it so that it runs in plain PyTorch."
    return UsageError(f"{origin} raised {summarise(error).rstrip('.')}{where}. {remedy}")
