"""What the options can be."""

import difflib
from collections.abc import Iterable

from tenzr_lab.units import listing

VIEWS = (
    "source",
    "program",
    "graph",
    "stablehlo",
    "hlo",
    "fusion",
    "passes",
    "cache",
    "timings",
    "profile",
    "compiles",
    "sharding",
)
DEFAULT_BUDGET = 1.0
DEFAULT_MAX_OPS = 2000


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1) or [
        c for c in choices if len(word) > 3 and c.startswith(word)
    ]
    return f"did you mean {close[0]}?" if close else f"choose from {listing(choices, 20)}"
