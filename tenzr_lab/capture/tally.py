"""JAX's compiles, added up for each function."""

import collections
import dataclasses

from tenzr_lab.capture.compiles import Compile

_MAX_FUNCTIONS = 256
_MAX_LATEST = 20


@dataclasses.dataclass
class Total:
    function: str | None
    compiles: int = 0
    seconds: float = 0.0
    recompiles: int = 0
    lost_seconds: float = 0.0
    """Those of the recompiles."""
    latest: collections.deque[Compile] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_MAX_LATEST)
    )

    @property
    def reasons(self) -> list[str]:
        """The latest, each once. Those of recompiles leave no room for others."""
        shown = [compile for compile in self.latest if compile.changes] or self.latest
        return list(dict.fromkeys(compile.reason for compile in shown)) if self.function is not None else []


class Tally:
    def __init__(self) -> None:
        self._totals: dict[str | None, Total] = {}

    def add(self, compile: Compile) -> None:
        total = self._totals[compile.function] = self._totals.pop(compile.function, Total(compile.function))
        total.compiles += 1
        total.seconds += compile.seconds
        total.recompiles += bool(compile.changes)
        total.lost_seconds += compile.seconds * bool(compile.changes)
        total.latest.append(compile)
        if len(self._totals) > _MAX_FUNCTIONS:
            del self._totals[next(iter(self._totals))]

    def totals(self) -> list[Total]:
        """The most time lost first, and JAX's own functions last."""
        return sorted(self._totals.copy().values(), key=lambda t: (t.function is None, -t.lost_seconds, -t.seconds))
