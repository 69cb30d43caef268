"""The parts of a recording: the calls between long loops, and one iteration of each such loop."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

from tenzr_lab.capture import turns
from tenzr_lab.capture.kinds import kind_of
from tenzr_lab.capture.loops import FOLD_FROM, Loop, LoopFinder
from tenzr_lab.capture.tape import Tape
from tenzr_lab.capture.turns import TurnCounter
from tenzr_lab.compat.sources import CallSite, is_user_file
from tenzr_lab.introspect.names import Names
from tenzr_lab.notes import Note, Wording

MAX_PARTS = 10
"""Each part is compiled, compared and timed, so recording ends at this many."""
_MOST_OF_A_KIND = 6

_LOOP_FOLDED = Wording(
    "loop",
    "{where} went round {least}{rounds:,} times, so its program is one iteration (number {iteration}). {fix}",
)
_UNEVEN_LOOP = Wording(
    "loop",
    _LOOP_FOLDED.sentence.replace("{fix}", "Some rounds made other calls, which are in no program. {fix}"),
    leaves_work_out=True,
)
_CUT_SHORT = Wording("limit", "what ran from here to the next loop is in no program, since {why}", leaves_work_out=True)
_NO_MORE_PARTS = Wording(
    "limit", "nothing after this loop was recorded, since {why}; split the cell to see more", leaves_work_out=True
)
_SET_UP = Wording("limit", "the set-up before the script's main loop is in no program", leaves_work_out=True)
_LONGER_THAN_SET_UP = 3  # An eager loop that took so many times as long as the main loop is no set-up.
_NOT_ALL = "it is one part of what the code does"
# What observing a call and each of its operands costs, in calls of a trace function.
_COST_OF_A_CALL, _COST_OF_AN_OPERAND = 250, 12


@dataclasses.dataclass(eq=False)
class RecordedPart:
    """The tape of a part, and how often and for how long the code ran it."""

    tape: Tape
    repeats: int = 1
    seconds: float = 0.0
    shape: int | None = None
    """For a part between loops, a hash of its calls."""
    lines: Sequence[int] = ()
    """The lines of the code's file that the part began and ended on."""

    @property
    def label(self) -> str:
        first, last = min(self.lines, default=None), max(self.lines, default=None)
        return "other calls" if first is None else f"line {first}" if first == last else f"lines {first}-{last}"

    def notes(self) -> list[Note]:
        return list(self.tape.notes.values())


@dataclasses.dataclass(eq=False, kw_only=True)
class FoldedLoop(RecordedPart):
    """A part whose tape is one iteration of a loop."""

    loop: Loop
    iteration: int
    """Which iteration is on the tape, from 1."""
    reads: bool
    """Whether Python reads a value in each iteration."""
    is_count_whole: bool = True
    """False if `repeats` is only a lower bound."""
    is_uneven: bool = False
    """Whether some iterations did work that the one on the tape does not have."""
    calls: set[int] = dataclasses.field(default_factory=set)
    """The offsets from which the function that loops was seen to call JAX."""
    other_file: str = ""
    """For a script, the file that has the loop, if that is not the script itself."""

    @property
    def label(self) -> str:
        function = self.loop.code.co_name
        inside = "" if function.startswith("<") else f" in {function}"
        if self.other_file:
            return f"the loop{inside} at {os.path.basename(self.other_file)}:{self.loop.line}"
        return f"the loop{inside} at {super().label}" if self.lines else f"the loop{inside}"

    def add(self, watch: TurnCounter) -> None:
        """Count the turns that ran unobserved."""
        self.repeats += watch.turns
        self.is_uneven |= watch.sizes.differ
        self.is_count_whole &= watch.is_exact

    def ends_the_record(self, why: str) -> None:
        """Add the note that nothing after this loop was recorded."""
        self.tape.notes["no more"] = _NO_MORE_PARTS.at(next(iter(self.lines), None), why=why)

    def notes(self) -> list[Note]:
        function = self.loop.code.co_name
        where = "this loop" if function.startswith("<") else f"the loop in {function} (its line {self.loop.line})"
        if self.reads:
            fix = "Python reads a value in each iteration, and so waits for the device; read less often"
            fix += ", or drop the read and use lax.scan, or lax.while_loop if it decides when to stop"
        elif any(note.kind == "effect" for note in self.tape.notes.values()):
            fix = "It has an effect, so jit its body and keep the loop in Python"
        else:
            fix = "lax.scan, or lax.while_loop if it can stop early, would run all of it in one call"
            fix += ", and so would jax.vmap if no step needs the one before"
        least, line = "" if self.is_count_whole else "at least ", next(iter(self.lines), None)
        wording = _UNEVEN_LOOP if self.is_uneven else _LOOP_FOLDED
        causes = [f"in {where}, {fix}"] if self.reads else []
        causes += [f"some rounds of {where} made other calls, which this report leaves out"] if self.is_uneven else []
        place = self.loop.code.co_filename, self.loop.line
        facts = {"rounds": self.repeats, "iteration": self.iteration, "brief": "; ".join(causes)}
        note = wording.at(line, where=where, least=least, fix=fix, place=place, **facts)
        return [note, *super().notes()]


@dataclasses.dataclass(eq=False)
class CellSection:
    """The calls since the last folded loop. They may turn out to end with the first iterations of the next."""

    tape: Tape
    loops: LoopFinder = dataclasses.field(default_factory=LoopFinder)
    marks: list[tuple[int, float, bool]] = dataclasses.field(default_factory=list)
    """For each call: the tape's entries before it, when the call before it ended, and whether the tape had stopped."""
    calls_past_limit: int = 0

    def lines(self, file: str, stop: int) -> list[int]:
        ends = (self.loops.sites[0], self.loops.sites[stop - 1]) if stop else ()
        return [line for site in ends if (line := line_of(site, file)) is not None]


class Parts:
    """The finished parts, in order. Calls between two visits to a loop that are the same each time are one part."""

    def __init__(self, file: str) -> None:
        self.all: list[RecordedPart] = []
        self.notes: list[Note] = []
        """The notes that belong to no part."""
        self.since = 0.0
        """The moment up to which the code's time has been charged to parts."""
        self._file = file
        self._unrecorded: Counter[int] = Counter()
        """By shape, how often calls ran between the visits to a loop before it was folded."""

    @property
    def loops(self) -> list[FoldedLoop]:
        return [part for part in self.all if isinstance(part, FoldedLoop)]

    def has_room(self) -> bool:
        """Whether another loop fits, with the calls before it."""
        return len(self.all) + 2 <= MAX_PARTS

    def add_loop(self, part: FoldedLoop) -> None:
        self.all.append(part)

    def add_note(self, note: Note) -> None:
        if note not in self.notes and sum(other.kind == note.kind for other in self.notes) < _MOST_OF_A_KIND:
            self.notes.append(note)

    def charge(self, part: RecordedPart, until: float) -> None:
        """Give a part the time since the last charge."""
        part.seconds, self.since = part.seconds + max(0.0, until - self.since), max(until, self.since)

    def known(self, loop: Loop) -> FoldedLoop | None:
        """The part that an earlier visit to this loop made, if its latest iteration had the same calls."""
        return next((p for p in self.loops if p.loop.is_same(loop) and loop.last_shape in p.loop.shapes), None)

    def end_before(self, section: CellSection, loop: Loop, names: Names) -> None:
        """Make a part of what a section has before a loop."""
        tape, (entries, until, was_stopped) = section.tape, section.marks[loop.first]
        if (limit := tape.notes.pop("limit", None)) is not None and was_stopped:
            tape.notes["limit"] = _CUT_SHORT.at(limit.line, why=limit.fields["why"])
        tape.cut(entries)
        tape.stop_as_part(names, _NOT_ALL)
        shape = section.loops.shape(0, loop.first)
        part = next((part for part in self.all if part.shape == shape and entries), None)
        if part is None and entries:
            self.all.append(part := RecordedPart(tape, 0, shape=shape, lines=section.lines(self._file, loop.first)))
        else:
            for note in tape.notes.values() if part is None else ():
                self.add_note(note)
            tape.release()
        if part is not None:
            part.repeats += 1 + self._unrecorded.pop(shape, 0)
            self.charge(part, until)
        self._unrecorded.update(section.loops.gaps(loop))

    def end_with(self, section: CellSection | None, until: float) -> None:
        """Make a part of the code's last section. There is none if the code ended with a folded loop."""
        if section is None:
            return
        if self.all:
            section.tape.partial = section.tape.partial or _NOT_ALL
        self.all.append(part := RecordedPart(section.tape, lines=section.lines(self._file, len(section.marks))))
        self.charge(part, until)


class ScriptParts(Parts):
    """The parts of a script, which has its set-up before its main loop. The set-up gives way to that loop."""

    def __init__(self, file: str) -> None:
        super().__init__(file)
        self._dropped_loops: list[Loop] = []

    def has_room(self) -> bool:
        """Drop the oldest parts, other than the main loop so far, until there is room."""
        others = [part for part in self.all if part is not self._main_loop()]
        self._drop(others[: max(0, len(self.all) + 2 - MAX_PARTS)])
        return True

    def add_loop(self, part: FoldedLoop) -> None:
        if (file := part.loop.code.co_filename) != self._file and is_user_file(file):
            part.other_file = file
        part.is_count_whole = not any(map(part.loop.is_same, self._dropped_loops))
        super().add_loop(part)

    def end_with(self, section: CellSection | None, until: float) -> None:
        """Also drop the plain ops that ran before the main loop, unless they are a long eager loop."""
        super().end_with(section, until)
        if (main := self._main_loop()) is None:
            return

        def is_set_up(part: RecordedPart) -> bool:
            if part.repeats >= FOLD_FROM and part.seconds > _LONGER_THAN_SET_UP * main.seconds:
                return False
            calls = [entry.call for entry in part.tape.entries]
            return not any(kind_of(c).is_jitted_by_user or c.primitive.name in ("scan", "while") for c in calls)

        self._drop([part for part in self.all[: self.all.index(main)] if is_set_up(part)])

    def _main_loop(self) -> FoldedLoop | None:
        """The longest loop around a jitted function, or failing that the longest loop."""
        return max(self.loops, key=lambda part: (part.loop.calls_jitted, part.seconds), default=None)

    def _drop(self, parts: Sequence[RecordedPart]) -> None:
        for part in parts:
            self.all.remove(part)
            part.tape.release()
            if isinstance(part, FoldedLoop):
                self._dropped_loops.append(part.loop)
            self.add_note(_SET_UP.at(None, brief=""))


def line_of(site: CallSite, file: str) -> int | None:
    """The line of the outermost frame that is in `file`."""
    for code, offset in site:
        if code.co_filename == file:
            return next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return None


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
