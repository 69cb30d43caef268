"""`tz.info`: the compilers that are there, and how to get the others."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from tenzr_lab import compilers
from tenzr_lab.errors import TenzrError

if TYPE_CHECKING:
    import pandas as pd


class Availability(NamedTuple):
    compiler: str
    available: bool
    revision: str = ""
    devices: str = ""
    advice: str = ""


def availabilities() -> list[Availability]:
    found = []
    for name in compilers.NAMES:
        try:
            compiler = compilers.find(name)
        except TenzrError as error:
            example = ". For a start, pip install xla-cpu-pjrt has OpenXLA's CPU plugin" * (name == "plugin")
            found.append(Availability(name, False, advice=f"{error}{example}"))
        else:
            devices = ", ".join(f"{count} × {kind}" for kind, count in Counter(compiler.devices()).items())
            found.append(Availability(name, True, " ".join(compiler.revision().split()), devices))
    return found


def info() -> pd.DataFrame:
    """A row per compiler: whether it is `available`, its `revision` and `devices`, or `advice` on getting it."""
    import pandas as pd

    return pd.DataFrame(availabilities())
