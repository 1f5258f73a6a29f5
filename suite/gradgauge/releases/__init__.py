"""Environments with another release of torch. Nothing here imports torch."""

from gradgauge.releases.environment import Environment
from gradgauge.releases.providing import provide, provide_recorded
from gradgauge.releases.release import Release, parse_releases

__all__ = ["Environment", "Release", "parse_releases", "provide", "provide_recorded"]
