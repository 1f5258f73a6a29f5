"""Environments with another release of torch. Nothing here imports torch."""

from gradgauge.runner.releases.environment import Environment
from gradgauge.runner.releases.providing import provide, provide_recorded
from gradgauge.runner.releases.release import Release, parse_releases

__all__ = ["Environment", "Release", "parse_releases", "provide", "provide_recorded"]
