"""The one boundary that keeps the workbench's failures out of the user's cell."""

import contextlib
from collections.abc import Iterator

from tenzr_lab.analysis import notes


@contextlib.contextmanager
def attempt(doing: str, found: list[notes.Note]) -> Iterator[None]:
    """Turn an error in the block into a `failed` note. Ctrl-C passes through."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        found.append(notes.failure(doing, error))
