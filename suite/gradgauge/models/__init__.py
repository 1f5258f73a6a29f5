"""Real models from their own libraries, small and with random weights, for `experiment=models`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradgauge.errors import Unavailable, known_remedy, summarise


@contextmanager
def importing(package: str, install: str = '"gradgauge[models]"') -> Iterator[None]:
    """A library that is missing, or that does not load under this torch, makes its model `unavailable`."""
    try:
        yield
    except Exception as error:
        own = None if isinstance(error, ModuleNotFoundError) else known_remedy(error)
        remedy = own or f"Install it with: pip install {install}"
        raise Unavailable(
            f"{package} cannot be imported ({summarise(error).rstrip('.')}). {remedy}"
        ) from error
