"""The search for advice: try the best prospect, keep it if it pays, look again at the changed code, and go on."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tenzr_lab import compilers, memos, notes, units
from tenzr_lab.advice import precision, prospects, reporting, shortening
from tenzr_lab.advice.guard import OutOfBudget, stopping_at
from tenzr_lab.advice.notes import CANNOT_TUNE, STOPPED, Advised, Tried
from tenzr_lab.advice.patch import Patch
from tenzr_lab.advice.proposal import SearchedProgram
from tenzr_lab.advice.prospects import Prospect
from tenzr_lab.advice.reporting import Reporter, Step
from tenzr_lab.advice.runner import Start
from tenzr_lab.advice.trial import OUT_OF_TIME, Contender, Trials, Verdict
from tenzr_lab.advice.versions import Version
from tenzr_lab.analysis.numerics import checks
from tenzr_lab.cache.store import uncounted
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import jaxprs, monitoring, retracing, sources
from tenzr_lab.compilers.protocol import CompilerChoice
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note
from tenzr_lab.program.ir import Op
from tenzr_lab.program.program import Program
from tenzr_lab.timing.rerun import Rerun

BUDGET = 4.0
"""The seconds that the trials of one cell may take unasked, unless `--budget` is larger."""

_RUNS_IN_THE_BUDGET = 50  # A cell that takes over twice as long as this allows is tried on a few rounds of its loop.
_RUNS_TO_CONFIRM = 6
_MAX_CHANGES = 12
_MAX_REMEMBERED = 256
_WORTH_ANOTHER_TRY = 1.15  # A change that did not pay is tried again once the rest has gained so much.


@dataclasses.dataclass(frozen=True)
class Request:
    """Some code that has run, to find advice for."""

    record: Record
    file: str
    variables: Mapping[str, Any]
    """The notebook's, as the code left them."""
    budget: float
    rerun: Rerun | None = None
    """The code, if it may run again where that is proved to have no effect."""
    start: Start | None = None
    """With `--tune`, the code and what it began with."""
    target: tuple[str, CompilerChoice] | None = None
    flag: str = "--tune"
    limits: Limits = dataclasses.field(default_factory=Limits)

    @property
    def records(self) -> list[Record]:
        return _parts(self.record)


def _parts(record: Record) -> list[Record]:
    return [part for part in (*record.before, record, *record.after) if part.program is not None]


# For each cell's programs and text, until the cache is cleared: the verdict on each change, with the budget that it
# had; or None if no rule found anything. A trial can leave executables in JAX's own caches, so an eviction must not
# make it run again.
_Verdicts = dict[object, tuple[Verdict, float]]
_earlier_verdicts = memos.Table[_Verdicts | None](_MAX_REMEMBERED)


def advise(request: Request) -> Advised | None:
    """The advice for some code, its ideas, and what else was tried. None if there was nothing to try."""
    records, version = request.records, Version(request.file, request.variables)
    if request.start is not None:
        return Search(request, request.start, {}).run()
    if not records or any(record.spans_processes for record in records):  # All ranks would have to decide alike.
        return None
    key = (
        version.text_of(request.file),
        *((part.program and part.program.key, part.stretch.repeats) for part in records),
    )
    if (verdicts := _earlier_verdicts.setdefault(key, {})) is None:
        return None
    if not (found := prospects.of_run(_searched(records, version, request.variables))):
        _earlier_verdicts.put(key, None)
        return None
    return Search(request, None, verdicts).run(found)


def _sample_of_ops(record: Record) -> Iterable[Op]:
    """One for each of the user's lines."""
    return {op.source: op for part in _parts(record) if part.program for op in part.program.ops}.values()


def _searched(
    records: Sequence[Record], version: Version, variables: Mapping[str, Any], **known: Any
) -> list[SearchedProgram]:
    programs = ((record.program, record) for record in records if record.program is not None)
    return [SearchedProgram(p, record, version, variables, _ran_eagerly(p), records, **known) for p, record in programs]


def _ran_eagerly(program: Program) -> bool:
    """The ops of a traced function have no frames beyond that function, and those of a cell go out to its top level."""
    frames = (code for op in (*program.ops[:1], *program.ops[-1:]) for code, _ in retracing.user_spans(op.traceback))
    return any(map(sources.is_top_level, frames))


class Search:
    """One search. With a `start`, it is that of `--tune`."""

    def __init__(self, request: Request, start: Start | None, verdicts: _Verdicts) -> None:
        self._request, self._start, self._verdicts = request, start, verdicts
        self._is_tuning = start is not None
        self._budget = request.budget if self._is_tuning else max(BUDGET, request.budget)
        self._budget = min(self._budget, request.limits.seconds_left())
        self._deadline = time.perf_counter() + self._budget
        self._version, self._shortened = Version(request.file, request.variables), ""
        self._trials: Trials | None = None
        self._is_confirmed = False
        self._steps: list[Step] = []
        self._others: dict[object, Step] = {}
        self._gain_when_tried: dict[object, float] = {}
        self._in_all: Verdict | None = None
        self._leader: tuple[Step, Contender] | None = None
        self._apart: list[Tried] = []

    def run(self, first: Sequence[Prospect] = ()) -> Advised | None:
        """`first` are the prospects of the real run. `--tune` finds its own, since it sees more in a run of its own."""
        limits, why, was_interrupted = list[Note](), OUT_OF_TIME.remark, False
        with contextlib.ExitStack() as stack:
            try:
                with stopping_at(self._deadline):
                    self._search(stack, first)
            except StoppedShort as stopped:
                why = str(stopped)
                limits += [CANNOT_TUNE.at(None, why=why)] if self._is_tuning and not self._steps else []
            except OutOfBudget:
                spent = f"used up its {units.seconds(self._budget)}, which --budget raises"
                limits += [STOPPED.at(None, why=spent)] if self._is_tuning else []
            except KeyboardInterrupt:
                why, was_interrupted = "it was interrupted", True
                limits.append(STOPPED.at(None, why="was interrupted"))
            self._keep_the_leader()
            if not self._steps:
                for prospect in first:
                    self._note_untried(prospect, why)
            return self._findings(first, limits, was_interrupted)

    def _search(self, stack: contextlib.ExitStack, first: Sequence[Prospect]) -> None:
        start = self._start or self._pure_start()
        start.find_originals()
        if self._is_tuning:
            self._shorten()
        choice = self._request.target[1] if self._request.target else CompilerChoice(compilers.find("xla"), {})
        self._trials = Trials(start, self._version, self._deadline, choice)
        stack.enter_context(uncounted())
        stack.enter_context(start.isolated())
        stack.callback(self._trials.close)
        if self._is_tuning and not self._shortened and self._is_slow:  # Then the real run's record must do.
            first = self._ordered(
                _searched(self._request.records, self._version, self._request.variables, is_tuning=True)
            )
        found = first or self._look()
        while self._improve([prospect for prospect in found if prospect.proposal.gradient is None]):
            found = self._look() if len(self._steps) < _MAX_CHANGES else []
        if self._shortened and self._steps:
            self._confirm_in_full(start, choice)
        for prospect in (prospect for prospect in found if prospect.proposal.gradient is not None):
            with notes.doing(f"trying {prospect.rule.name}"):
                self._apart += precision.tried(self._trials, self._version, prospect, self._target)

    @property
    def _target(self) -> str:
        return self._request.target[0] if self._request.target else ""

    @property
    def _is_slow(self) -> bool:
        return self._request.record.warm_seconds * _RUNS_IN_THE_BUDGET > 2 * self._budget

    def _pure_start(self) -> Start:
        rerun, records = self._request.rerun, self._request.records
        if rerun is None or not rerun.is_proved or any(part.acted or part.is_stale for part in records):
            raise StoppedShort(f"this change needs your code to run again; add {self._request.flag} to allow that")
        if 3 * self._request.record.warm_seconds > self._budget:
            raise OutOfBudget
        # A trial holds the variables of the code as it stands and as changed, and a run needs as much again.
        needed = 3 * sum(value.nbytes for part in records if part.program for value in part.program.outputs)
        if needed > checks.spare_memory(None, self._request.limits):
            raise StoppedShort(
                f"trying it needs {units.size(needed)} more memory; add {self._request.flag} to allow that"
            )
        return Start(*rerun.as_it_began(), is_pure=True)

    def _shorten(self) -> None:
        if any(part.spans_processes for part in self._request.records):
            raise StoppedShort("the code runs in several processes")
        seconds = self._request.record.warm_seconds
        if self._request.records and self._is_slow:
            edits, self._shortened = shortening.edits(
                self._request.records, self._budget / _RUNS_IN_THE_BUDGET / seconds
            )
            self._version = self._version.after(edits)
        if not self._shortened and 4 * seconds > self._budget:
            raise StoppedShort(f"the code takes {units.seconds(seconds)}, and must run several times; raise --budget")

    def _look(self) -> list[Prospect]:
        """The prospects of the latest version."""
        assert self._trials is not None
        with notes.doing("trying the code as it stands"):
            latest = self._trials.kept[-1] if self._steps else self._trials.original
            with monitoring.counting_compiles() as compiles:
                record, variables = latest.runner.recorded()
            known: dict[str, Any] = {
                "is_tuning": self._is_tuning,
                "recompiling": compiles.seconds if compiles.count else 0.0,
            }
            has_helpers = any(op.source and not op.source.function.startswith("<") for op in _sample_of_ops(record))
            known["locals"] = latest.runner.local_variables() if has_helpers else {}
            return self._ordered(_searched(_parts(record), self._version, variables, **known))

    def _ordered(self, parts: Sequence[SearchedProgram]) -> list[Prospect]:
        found = prospects.of_run(parts)
        # For a target, memory is what was asked about.
        by_memory = sorted(found, key=lambda each: ("memory" not in each.proposal.aims, -each.proposal.nbytes))
        return by_memory if self._target else found

    def _improve(self, found: Sequence[Prospect]) -> bool:
        """Keep the first change that pays, or a better change to the same lines. Returns whether one paid."""
        gain = self._in_all.gain if self._in_all else 1.0
        for prospect in found:
            if self._leader is not None:
                best = self._leader[0].prospect
                if prospect.rule is best.rule or not prospect.is_rival_of(best):
                    continue
            if (self._steps or self._leader) and self._must_confirm_now():
                break
            if gain < _WORTH_ANOTHER_TRY * self._gain_when_tried.get(prospect.key, 0.0):
                continue
            step, contender = self._attempt(prospect)
            is_close_call = step.verdict.outcome in ("pays", "does not pay", "too noisy to tell")
            self._gain_when_tried[prospect.key] = gain if is_close_call else float("inf")
            if contender is None:
                self._others[prospect.key] = step
            elif self._leader is None or _is_better(step.verdict, self._leader[0].verdict):
                loser, self._leader = self._leader, (step, contender)
                if loser is not None:
                    loser[1].release()
            else:
                contender.release()
        return self._keep_the_leader()

    def _attempt(self, prospect: Prospect) -> tuple[Step, Contender | None]:
        assert self._trials is not None
        try:
            version = self._version.after(prospect.proposal.edits)
        except SyntaxError:
            return Step(prospect, self._version, self._version, Verdict("does not fit")), None
        key = tuple(version.texts.values())
        known, had = self._verdicts.get(key, (None, 0.0))
        if known is not None and known.outcome != "pays" and (known != OUT_OF_TIME or had >= self._budget):
            return Step(prospect, self._version, version, known), None
        line, left = self._version.original_line(prospect.proposal.line), self._trials.seconds_left
        try:
            with notes.doing(f"trying {prospect.rule.name}" + (f" at line {line}" if line else "")):
                paid = known if known is not None and known.outcome == "pays" else None
                verdict, contender = self._trials.attempt(version, prospect.proposal.aims, paid)
        except OutOfBudget:
            self._others[prospect.key] = Step(prospect, self._version, version, OUT_OF_TIME)
            # One that only ran out of time because of earlier trials gets another chance in the next run.
            self._verdicts[key] = OUT_OF_TIME, self._budget if left > self._budget / 2 else 0.0
            raise
        if verdict.outcome in ("pays", "does not pay", "does not fit"):
            self._verdicts[key] = verdict, self._budget
        return Step(prospect, self._version, version, verdict), contender

    def _keep_the_leader(self) -> bool:
        if self._leader is None or self._trials is None:
            return False
        (step, contender), self._leader, kept = self._leader, None, self._trials.kept
        stacked = [name for name in contender.stacked if name not in kept[-1].stacked]
        dropped = [name for name in contender.dropped if name not in (*kept[-1].dropped, "_")]
        self._steps.append(dataclasses.replace(step, stacked=stacked, dropped=dropped))
        self._others.pop(step.prospect.key, None)
        self._in_all = self._trials.in_all(contender, [each.verdict for each in self._steps])
        for earlier in kept[1:]:
            earlier.release()
        kept[1:], self._version = [contender], step.after
        return True

    def _must_confirm_now(self) -> bool:
        """Whether another trial on a few rounds might leave no time to try the patch on all of them."""
        needed = _RUNS_TO_CONFIRM * self._request.record.warm_seconds
        return bool(self._shortened) and needed < self._deadline - time.perf_counter() < 1.5 * needed

    def _confirm_in_full(self, start: Start, choice: CompilerChoice) -> None:
        """After trials on a few rounds, try the whole patch on all of them, if there is time for that."""
        assert self._trials is not None and self._in_all is not None
        if self._trials.seconds_left < _RUNS_TO_CONFIRM * self._request.record.warm_seconds:
            return
        whole = Trials(
            dataclasses.replace(start, expected_error=None),
            Version(self._request.file, self._request.variables),
            self._deadline,
            choice,
        )
        with notes.doing("trying the patch on all rounds"), contextlib.closing(whole):
            verdict, contender = whole.attempt(self._version.in_full(), (self._in_all.aim,))
        if contender is not None:
            contender.release()
            self._in_all, self._is_confirmed = verdict, True
        elif verdict.outcome in ("differs", "does not fit", "does not pay"):
            remark = f"on all of the loop's rounds: {verdict.remark}".rstrip(": ")
            refused = dataclasses.replace(verdict, remark=remark)
            self._others |= {step.prospect.key: dataclasses.replace(step, verdict=refused) for step in self._steps}
            self._steps, self._in_all = [], None

    def _note_untried(self, prospect: Prospect, why: str) -> None:
        if prospect.key not in self._others:
            with contextlib.suppress(SyntaxError):
                after = self._version.after(prospect.proposal.edits)
                self._others[prospect.key] = Step(prospect, self._version, after, Verdict("not measured", why))

    def _findings(self, first: Sequence[Prospect], limits: Sequence[Note], was_interrupted: bool) -> Advised | None:
        wording = Reporter(_is_one_call(self._request.records) and not self._is_tuning, self._target, self._shortened)
        advice, others = list[Note](), [*reporting.others(self._others.values(), self._steps), *self._apart]
        found = Advised([], others, was_interrupted=was_interrupted)
        if (in_all := self._in_all) is not None:
            of_all = dataclasses.replace(wording, shortened="") if self._is_confirmed else wording
            summary = of_all.summary(in_all)
            if self._is_confirmed and len(self._steps) == 1:
                wording, self._steps = of_all, [dataclasses.replace(self._steps[0], verdict=in_all)]
            advice += wording.advice(self._steps, summary)
            whole = Patch(in_all.gain, wording.measure(in_all), self._version.changes())
            found = dataclasses.replace(found, patch=whole, summary=summary)
        untried = [p for p in first if p.key in self._others and self._others[p.key].verdict.outcome == "not measured"]
        ideas = () if advice else reporting.ideas(untried, self._request.file, self._request.flag)
        found = dataclasses.replace(found, notes=[*advice, *ideas, *limits])
        return found if self._is_tuning or found.notes or found.others else None


def _is_one_call(records: Sequence[Record]) -> bool:
    """Whether the code is one call of a jitted function."""
    steps = (step for record in records if record.replay is not None for step in record.replay.steps)
    calls = [step.call for step in steps if step.call.primitive.name != "stage"]
    return len(calls) == 1 and records[0].stretch.repeats == 1 and jaxprs.is_jitted_by_user(calls[0])


def _is_better(new: Verdict, old: Verdict) -> bool:
    return new.aim == "time" and (old.aim != "time" or new.after < old.after)
