"""The archive of a visit to a GPU, and the files to commit that it gives: make gpu-results FROM=ARCHIVE."""

import io
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from compact import write_compact

from gradgauge import load_results
from gradgauge.base.util.files import replace_file

ROOT = Path(__file__).parents[1]
STEPS = "steps.json"
# The journal comes first: if a run folds it into its file meanwhile, its rows are only there twice.
_KEPT = ("results.json.journal", "results.json", STEPS, "tests.jsonl", "torch-*.yaml")
_LOG_BYTES = 2**20


def pack(folder: Path, archive: Path) -> None:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as packed:
        for file in (file for pattern in _KEPT for file in folder.glob(pattern)):
            packed.write(file, file.name)
        for log in folder.glob("compiler.log"):
            packed.writestr(log.name, log.read_bytes()[-_LOG_BYTES:])
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        replace_file(archive, content.getvalue())
    except OSError as error:
        sys.exit(f"Cannot write {archive}: {error.strerror}. Name another folder with OUT=.")


def unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot read {archive}: {error}. Give FROM= the archive that `make gpu` left in OUT.")


def publish(archive: Path, root: Path = ROOT) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unpack(archive, folder := Path(scratch))
        results = load_results(folder)
        if "imitation" in (gpu := results.environment.get("gpu") or "imitation"):
            sys.exit("These results come from no GPU, so they are not for committing.")
        name = f"torch-{'.'.join(results.environment['torch'].split('.')[:2])}-cuda"
        write_compact(results, root / "results" / f"{name}.json")
        records = [shutil.copy(file, root / "configs" / "verdicts") for file in folder.glob("torch-*.yaml")]
    print(f"From {gpu}, ready to commit:", root / "results" / f"{name}.json", *records)


if __name__ == "__main__":
    publish(Path(sys.argv[1]).expanduser())
