"""What a dry run gives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torch import nn

from gradgauge.deploying.dry_run.recording import MissingConverter
from gradgauge.deploying.dry_run.segment import Segment
from gradgauge.deploying.dry_run.stock import LostGradient
from gradgauge.engines.segmented import BuildError

FORMAT = 1


class Partition(nn.Module):
    """The split model. It takes the original's arguments, and each segment is a method of it.

    Every segment runs in PyTorch until something is put back in its place. `document()` gives the settings
    and these attributes as JSON values, with each graph as its `name`, `coverage` and `segments`.

    Attributes:
        coverage: The share of ops in engines, counted after lowering.
        graphs: The segments of `forward` and of `backward`, in running order.
        lost_gradients: What the stock route's engines would cut: each `name`, its `kind` (`parameter` or
            `input`), and `whole`, which is false if only some paths are cut.
        missing_converters: Each `op` that the engine lacks, the `nodes` that use it, and the
            `segments_saved` if it had a converter.
        notes: Anything else worth knowing, as sentences.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        original: Callable[..., Any],
        settings: Mapping[str, Any],
        graphs: Mapping[str, Sequence[Segment]],
        lost_gradients: Sequence[LostGradient],
        missing_converters: Sequence[MissingConverter],
        notes: Sequence[str],
    ) -> None:
        super().__init__()
        # As a child, so that `parameters()` finds the weights, which the split model shares.
        self.original = original
        self._run = lambda *args, **kwargs: run(*args, **kwargs)
        self.settings = dict(settings)
        self.graphs = {name: tuple(segments) for name, segments in graphs.items()}
        self.lost_gradients = lost_gradients
        self.missing_converters = missing_converters
        self.notes = tuple(notes)
        for segment in self.segments:
            setattr(self, segment.name, segment)

    @property
    def segments(self) -> list[Segment]:
        return [segment for segments in self.graphs.values() for segment in segments]

    @property
    def coverage(self) -> float:
        """The share of all ops that are in engines."""
        return _coverage(self.segments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def build(self, **settings: Any) -> list[Segment]:
        """Build every engine segment, and return those that failed."""
        for segment in self.segments:
            if segment.engine is not None:
                with suppress(BuildError):
                    segment.build(**settings)
        return [segment for segment in self.segments if segment.built is False]

    def document(self) -> dict[str, Any]:
        """As JSON values."""
        return {
            "format": FORMAT,
            **self.settings,
            "coverage": self.coverage,
            "graphs": [
                {
                    "name": name,
                    "coverage": _coverage(segments),
                    "segments": [one.document() for one in segments],
                }
                for name, segments in self.graphs.items()
            ],
            "lost_gradients": [asdict(one) for one in self.lost_gradients],
            "missing_converters": [asdict(one) for one in self.missing_converters],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(segments)} {name} segments" for name, segments in self.graphs.items())
        return f"<Partition: {counts}, {self.coverage:.1%} of ops in {self.settings['engine']}>"


def _coverage(segments: Sequence[Segment]) -> float:
    in_engine = sum(len(segment.ops) for segment in segments if segment.engine is not None)
    return in_engine / max(sum(len(segment.ops) for segment in segments), 1)
