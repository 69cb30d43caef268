"""What `tenzr run` was asked for, and its answers on standard error."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from tenzr_lab.units import clip

REFUSED = 2
"""The exit code after a bad path or flag."""


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags of `tenzr run`. `save` and `summary` are the paths of `--save` and `--json`."""

    options: Mapping[str, Any]
    save: str | None
    summary: str | None
    is_quiet: bool


def say(text: str) -> None:
    """Print on the real standard error, after the script's own output. The script may have closed either stream."""
    for stream, more in ((sys.stdout, ""), (sys.stderr, ""), (sys.__stderr__, f"{text}\n")):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(more)  # type: ignore[union-attr]
            stream.flush()  # type: ignore[union-attr]


def refuse(message: str) -> NoReturn:
    say(f"tenzr: {clip(' '.join(message.split()), 400)}")
    sys.exit(REFUSED)
