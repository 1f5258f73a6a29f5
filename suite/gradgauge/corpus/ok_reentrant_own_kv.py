"""Reentrant checkpoints whose layers each make their own keys lose nothing."""

from gradgauge.corpus import reentrant_shared_kv


def case() -> tuple:
    return reentrant_shared_kv.case(shares=False)
