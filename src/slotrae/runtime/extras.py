"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from slotrae.errors import SlotRAEError, summarize_error


@contextmanager
def require_extra(extra: str, feature: str, error_type: type[SlotRAEError] = SlotRAEError) -> Iterator[None]:
    """Raise an `ImportError` of the block as `error_type`, naming `feature` and the command that installs `extra`."""
    try:
        yield
    except ImportError as error:
        raise error_type(
            f"{feature} needs the {extra} extra ({summarize_error(error)}); "
            f"in slotrae's checkout, run: pip install '.[{extra}]'"
        ) from error
