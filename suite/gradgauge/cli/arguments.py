"""Options that several subcommands take."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from gradgauge.errors import UsageError
from gradgauge.runner.catalog import Catalog


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    purpose = "a folder with your own scenario/ and backend/ YAML files"
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help=purpose)


def catalog_of(arguments: argparse.Namespace) -> Catalog:
    if arguments.config_dir is None:
        return Catalog()
    folder = arguments.config_dir.expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"The config folder {folder} does not exist. Give the one that holds scenario/ or backend/."
        )
    return Catalog((folder.resolve(),))


def _seconds(typed: str) -> float:
    try:
        value = float(typed)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise argparse.ArgumentTypeError(f"{typed!r} is no time limit; give a number of seconds above 0")
    return value


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(typed: str) -> int:
        if not (typed.isascii() and typed.isdigit() and int(typed) >= least):
            raise argparse.ArgumentTypeError(f"{typed!r} is no whole number of at least {least}")
        return int(typed)

    return whole_number


def _pair(typed: str) -> tuple[str, Any]:
    key, equals, value = typed.partition("=")
    try:
        if equals:
            return key.strip(), yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise argparse.ArgumentTypeError(f"{typed!r} is no option; write it as in dynamic=true")


def add_case_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a Python file with case(), FILE:FUNCTION, or SCENARIO[:VARIANT]"
    )


def add_pairs(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    """A flag that may be repeated, each time with KEY=VALUE."""
    parser.add_argument(flag, action="append", type=_pair, default=[], metavar="KEY=VALUE", help=purpose)


def add_seconds(parser: argparse.ArgumentParser, flag: str, default: float, purpose: str) -> None:
    parser.add_argument(
        flag, type=_seconds, default=default, metavar="S", help=f"{purpose}; default: {default:g}"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="auto, cpu, cuda or cuda:N; default: where the case puts its tensors"
    )


def add_autocast(parser: argparse.ArgumentParser) -> None:
    purpose = "the precision that you train in: none, bfloat16, float16 or both"
    parser.add_argument("--autocast", metavar="T", help=purpose)
