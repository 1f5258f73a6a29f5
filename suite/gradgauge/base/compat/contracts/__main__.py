"""Runs the contracts under this torch, and exits 1 if one is broken."""

import argparse
import gc
import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
import warnings
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from gradgauge.base.compat.contracts.base import CONTRACTS, Contract, Lacks
from gradgauge.base.compat.names import private
from gradgauge.errors import summarise

_LIMIT_SECONDS = 120
_HOLDS, _SKIPPED, _BROKEN, _KILLED = "holds", "skipped", "BROKEN", "KILLED"


def _try(contract: Contract, to_parent: Connection) -> None:
    signal.alarm(_LIMIT_SECONDS)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        contract.test()
        to_parent.send((_HOLDS, ""))
    except Lacks as lack:
        to_parent.send((_SKIPPED, f"there is no {lack}"))
    except Exception as error:
        traceback.print_exc()
        line = traceback.extract_tb(error.__traceback__)[-1].line
        cause = summarise(error).partition(", which gradgauge needs")[0].removeprefix("Unsupported: ")
        to_parent.send((_BROKEN, cause.rstrip(".") if str(error) else f"it fails at `{line}`"))


def _outcome(contract: Contract) -> tuple[str, str]:
    """In a fork, since a private function that has changed may crash, or leave a mode behind."""
    from_child, to_parent = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_try, args=(contract, to_parent))
    child.start()
    child.join()
    if from_child.poll():
        return from_child.recv()
    was_killed = child.exitcode in (-signal.SIGKILL, -signal.SIGALRM)
    return _KILLED if was_killed else _BROKEN, f"the process ended with status {child.exitcode}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m gradgauge.base.compat.contracts", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the broken ones as one line of JSON")
    as_json = parser.parse_args().json
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a backward would start CUDA in each fork
    gc.disable()  # collections would take half of the time of these imports
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name != "__main__":
            import_module(f"{__package__}.{module.name}")
    private("torch._inductor.compile_fx")  # or each fork would import it
    gc.freeze()
    gc.enable()
    breaches = []
    for contract in CONTRACTS:
        started = time.monotonic()
        status, why = _outcome(contract)
        if not as_json:
            seconds = time.monotonic() - started
            print(f"{status:<8}{seconds:4.1f} s  {contract.claim}{why and f': {why}'}", flush=True)
        if status in (_BROKEN, _KILLED):
            breach = {"contract": contract.claim, "features": contract.features, "error": why}
            breaches.append({**breach, "was_killed": status == _KILLED})
    gc.unfreeze()  # or Triton reports leaks at exit
    summary = f"{len(breaches)} of {len(CONTRACTS)} contracts are broken under torch {torch.__version__}."
    print(json.dumps(breaches) if as_json else summary)
    return bool(breaches)


if __name__ == "__main__":
    sys.exit(main())
