"""Everything that asv tracks. The configs decide it, so a new scenario or backend needs no line here."""

from pathlib import Path

from gradgauge.history import matrix_benchmarks

DEFAULT_CELLS: list[str] = []
EVERY_BACKEND = ["scenario=warmup_switch", "variant=few_boxes", "backend=all", "probe=first_order"]
KNOWN_FAULTS = ["experiment=known_faults"]

globals().update(
    matrix_benchmarks(
        DEFAULT_CELLS, EVERY_BACKEND, KNOWN_FAULTS, config_dir=Path(__file__).parents[1] / "configs"
    )
)
