"""How a model would be split for an engine, and where its gradient goes. No GPU is needed."""

from gradgauge.deploying.dry_run.result import Partition
from gradgauge.deploying.dry_run.routes import partition
from gradgauge.deploying.dry_run.segment import Segment

__all__ = ["Partition", "Segment", "partition"]
