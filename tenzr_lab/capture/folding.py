"""The two stages of folding a loop: one iteration goes on a tape, and the later ones are only counted."""

import dataclasses
from collections.abc import Callable, Iterable
from types import FrameType

from tenzr_lab.capture import turns
from tenzr_lab.capture.loops import Loop, LoopFinder
from tenzr_lab.capture.parts import FoldedLoop, line_of
from tenzr_lab.capture.tape import Tape
from tenzr_lab.compat.sources import CallSite
from tenzr_lab.introspect.names import Names

# What observing a call and each of its operands costs, in calls of a trace function.
_COST_OF_A_CALL, _COST_OF_AN_OPERAND = 250, 12


@dataclasses.dataclass
class Iteration:
    """One iteration of a loop that may be folded, on a tape of its own."""

    loop: Loop
    tape: Tape
    number: int
    reads: bool = False
    """Whether Python has read an array's value in it."""

    def as_part(self, names: Names, file: str) -> FoldedLoop:
        loop = self.loop
        self.tape.stop_as_part(names, "your code runs the whole loop")
        line = loop.line if loop.code.co_filename == file else line_of(loop.site[::-1], file)
        lines = [line] if line else []
        return FoldedLoop(self.tape, 0, lines=lines, loop=loop, iteration=self.number, reads=self.reads)


class Visit:
    """The rest of a folded loop. Its turns are counted by a watch, or if there is none, from its calls."""

    def __init__(self, part: FoldedLoop, loop: Loop, finder: LoopFinder) -> None:
        self.part, self.loop, self._finder = part, loop, finder
        self.watch: turns.TurnCounter | None = None
        self._calls, self._has_turned, self._sizes = 0, False, turns.TurnSizes()

    def start_watch(
        self, stack: Iterable[FrameType], span: range, operands: int, on_end: Callable[[bool], None]
    ) -> None:
        """Watch the loop's frame until it leaves `span`, if that can be done. `operands` is for a typical call."""
        loop, part, depth = self.loop, self.part, len(self.loop.site) - 1
        part.calls |= {site[depth][1] for site in self._finder.sites[loop.first :] if loop.contains(site)}
        frames = [frame for frame in stack if frame.f_code is loop.code]
        frame = frames[-sum(code is loop.code for code, _ in loop.site)]  # The function may be recursive.
        affordable = loop.length * (_COST_OF_A_CALL + _COST_OF_AN_OPERAND * operands)
        self.watch = turns.watch(frame, span, loop.span.start, part.calls, affordable, on_end)

    def count_call(self, site: CallSite | None) -> None:
        loop = self._finder.went_round(site)
        if loop is not None and (loop is self.loop or loop.encloses(self.loop)):
            self.part.repeats += 1
            self._sizes.end(self._calls, is_whole=self._has_turned)
            self._has_turned = True
        self._calls += 1

    def end(self) -> None:
        self._sizes.end(self._calls, is_whole=False)
        self.part.is_uneven |= self._sizes.differ
        if self.watch is not None:
            self.watch.stop()
            self.part.add(self.watch)
