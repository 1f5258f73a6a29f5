"""`gradgauge partition`."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.base.util.own_files import refuse_users_file
from gradgauge.cli import arguments as shared
from gradgauge.errors import UsageError
from gradgauge.runner.catalog import listed

_PICTURES = (".png", ".svg", ".pdf")
_MAKER = "gradgauge partition"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_case_file(parser)
    add("--engine", default="tensorrt", metavar="E", help="tensorrt (the default) or onnxruntime")
    add("--route", default="joint", metavar="R", help="joint (the default), hybrid or stock")
    add("--partitioner", default="fast", metavar="P", help="fast (the default) or global")
    add(
        "--min-block-size",
        type=int,
        metavar="N",
        help="the fewest ops in an engine; default: 1, and stock TensorRT's 5",
    )
    add(
        "--torch-executed-ops",
        action="append",
        default=[],
        metavar="OP,OP",
        help="ops to keep in PyTorch, as aten.relu",
    )
    shared.add_pairs(parser, "--option", "a setting of the engine")
    add("--build", action="store_true", help="build every engine segment; exit 1 if one fails")
    add("--json", action="store_true", help="print the partition document and nothing else")
    add("--plot", type=Path, metavar="PICTURE", help=f"draw a map of both graphs ({', '.join(_PICTURES)})")
    shared.add_config_dir(parser)


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """By descriptor, since a model and TensorRT both print, and not only from Python."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _stoppable_at_once() -> Iterator[None]:
    """Python would see a signal only after TensorRT's builder returns, and there is nothing to save."""
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def main(arguments: argparse.Namespace) -> int:
    from gradgauge.deploying.dry_run import partition
    from gradgauge.report import partition_table, terminal
    from gradgauge.runner.catalog.sources import resolve_source

    picture = arguments.plot
    if picture and (picture.suffix.lower() not in _PICTURES or not picture.parent.is_dir()):
        raise UsageError(
            f"Cannot draw to {picture}. Name a {' or '.join(_PICTURES)} file in a folder that exists."
        )
    if picture:
        refuse_users_file(picture, _MAKER)
    options = {
        "partitioner": arguments.partitioner,
        "torch_executed_ops": listed(arguments.torch_executed_ops),
    }
    if arguments.min_block_size is not None:
        options["min_block_size"] = arguments.min_block_size
    options.update(arguments.option, engine=arguments.engine, route=arguments.route, build=arguments.build)
    source = resolve_source(arguments.file, shared.catalog_of(arguments))
    with _printing_to_stderr(), _stoppable_at_once():
        split = partition(source.load(), **options)
    document = {"case": source.name, **split.document()}
    if arguments.json:
        print(json.dumps(document, indent=1, allow_nan=False))
    else:
        partition_table.show(document, terminal.console())
    if picture:
        from gradgauge.report.partition_map import partition_map

        partition_map(document).savefig(
            drawn := io.BytesIO(), format=picture.suffix[1:].lower(), dpi=150, metadata={"Creator": _MAKER}
        )
        try:
            replace_file(picture, drawn.getvalue())
        except OSError as error:
            raise UsageError(f"Cannot write {picture}: {error.strerror}. Choose another place.") from None
    return 1 if any(segment.built is False for segment in split.segments) else 0
