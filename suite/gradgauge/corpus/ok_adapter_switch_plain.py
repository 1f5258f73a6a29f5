"""Without a checkpoint, switching adapters within a forward does no harm."""

from gradgauge.corpus import checkpoint_adapter_switch


def case() -> tuple:
    return checkpoint_adapter_switch.case(checkpoints=False)
