"""The search for advice: try the best prospect, keep it if it pays, look again at the changed code, and go on."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_lab import compilers, memos, notes, units
from tenzr_lab.advice import precision, prospects, reporting, shortening
from tenzr_lab.advice.checking import Contender
from tenzr_lab.advice.guard import OutOfBudget, stopping_at
from tenzr_lab.advice.notes import CANNOT_TUNE, STOPPED, Advised, Tried
from tenzr_lab.advice.patch import Patch
from tenzr_lab.advice.proposal import SearchedProgram
from tenzr_lab.advice.prospects import Prospect
from tenzr_lab.advice.reporting import Reporter, Step
from tenzr_lab.advice.runner import Start
from tenzr_lab.advice.trial import Trials
from tenzr_lab.advice.verdicts import OUT_OF_TIME, Verdict
from tenzr_lab.advice.versions import Version
from tenzr_lab.analysis.numerics import checks
from tenzr_lab.cache.store import uncounted
from tenzr_lab.capture.record import Record
from tenzr_lab.compat import jaxprs, monitoring
from tenzr_lab.compilers.job import CompilerChoice
from tenzr_lab.errors import StoppedShort
from tenzr_lab.limits import Limits
from tenzr_lab.notes import Note
from tenzr_lab.timing.rerun import Rerun

BUDGET = 4.0
"""The seconds that the trials of one cell may take unasked, unless `--budget` is larger."""

_RUNS_IN_THE_BUDGET = 50  # A cell that takes over twice as long as this allows is tried on a few rounds of its loop.
_RUNS_TO_CONFIRM = 6  # About how many whole runs it takes to try the patch on all of a loop's rounds.
_MAX_CHANGES = 12
_MAX_REMEMBERED = 256
_WORTH_ANOTHER_TRY = 1.15  # A change that did not pay is tried again once the rest has gained so much.


@dataclasses.dataclass(frozen=True)
class Request:
    """Some code that has run, to find advice for."""

    record: Record
    file: str
    variables: Mapping[str, Any]
    """The notebook's variables, as the code left them."""
    budget: float
    rerun: Rerun | None
    """The code, if the options let it run again where that is proved to have no effect."""
    start: Start | None
    """With `--tune`, the code and what it began with."""
    target: tuple[str, CompilerChoice] | None
    flag: str
    """How the user would ask for tuning."""
    limits: Limits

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
        return Search(request, {}).run()
    if not records or any(record.spans_processes for record in records):  # All ranks would have to decide alike.
        return None
    programs = ((part.program and part.program.key, part.stretch.repeats) for part in records)
    key = version.text_of(request.file), *programs
    if (verdicts := _earlier_verdicts.setdefault(key, {})) is None:
        return None
    if not (found := prospects.of_run(_searched(records, version, request.variables))):
        _earlier_verdicts.put(key, None)
        return None
    return Search(request, verdicts).run(found)


def _calls_helpers(records: Sequence[Record]) -> bool:
    """Whether any op was made in a named function of the user's."""
    lines = {op.source for record in records if record.program for op in record.program.ops}
    return any(line and not line.function.startswith("<") for line in lines)


def _searched(
    records: Sequence[Record], version: Version, variables: Mapping[str, Any], **known: Any
) -> list[SearchedProgram]:
    return [
        SearchedProgram(part.program, part, version, variables, records, **known) for part in records if part.program
    ]


class Search:
    """One search for advice, with or without `--tune`."""

    _trials: Trials
    """This attribute is set only once the code is known to be able to run again."""

    def __init__(self, request: Request, verdicts: _Verdicts) -> None:
        self._request, self._verdicts = request, verdicts
        self._is_tuning = request.start is not None
        self._target = request.target[0] if request.target else ""
        self._budget = request.budget if self._is_tuning else max(BUDGET, request.budget)
        self._budget = min(self._budget, request.limits.seconds_left())
        self._deadline = time.perf_counter() + self._budget
        self._version, self._shortened = Version(request.file, request.variables), ""
        self._is_confirmed = False
        """Whether a patch that was found on a few rounds of a loop has paid on all of them."""
        self._steps: list[Step] = []
        self._others: dict[object, Step] = {}
        self._gain_when_tried: dict[object, float] = {}
        self._in_all: Verdict | None = None
        self._leader: tuple[Step, Contender] | None = None
        """A change that pays, while its rivals are being tried."""
        self._changes_of_precision: list[Tried] = []

    def run(self, first: Sequence[Prospect] = ()) -> Advised | None:
        """Search from `first`, the real run's prospects. `--tune` passes none, since it sees more in its own run."""
        limits, why, was_interrupted = list[Note](), OUT_OF_TIME.remark, False
        with contextlib.ExitStack() as stack:
            try:
                with stopping_at(self._deadline):
                    self._search(stack, first)
            except StoppedShort as stopped:
                why = str(stopped)
                if self._is_tuning and not self._steps:
                    limits.append(CANNOT_TUNE.at(None, why=why))
            except OutOfBudget:
                if self._is_tuning:
                    spent = f"used up its {units.seconds(self._budget)}, which --budget raises"
                    limits.append(STOPPED.at(None, why=spent))
            except KeyboardInterrupt:
                why, was_interrupted = "it was interrupted", True
                limits.append(STOPPED.at(None, why="was interrupted"))
            self._keep_the_leader()
            if not self._steps:
                for prospect in first:
                    self._note_untried(prospect, why)
            return self._findings(first, limits, was_interrupted)

    def _search(self, stack: contextlib.ExitStack, first: Sequence[Prospect]) -> None:
        request = self._request
        start = request.start or self._pure_start()
        start.find_originals()
        if self._is_tuning:
            self._shorten()
        choice = request.target[1] if request.target else CompilerChoice(compilers.find("xla"), {})
        self._trials = Trials(start, self._version, self._deadline, choice)
        stack.enter_context(uncounted())
        stack.enter_context(start.isolated())
        stack.callback(self._trials.close)
        if self._is_tuning and not self._shortened and self._is_slow:  # Then the real run's record must do.
            first = self._ordered(_searched(request.records, self._version, request.variables, is_tuning=True))
        found = first or self._look()
        while self._improve([prospect for prospect in found if prospect.proposal.gradient is None]):
            found = self._look() if len(self._steps) < _MAX_CHANGES else []
        if self._shortened and self._steps:
            self._confirm_in_full()
        for prospect in (prospect for prospect in found if prospect.proposal.gradient is not None):
            with notes.doing(f"trying {prospect.rule.name}"):
                self._changes_of_precision += precision.tried(self._trials, self._version, prospect, self._target)

    @property
    def _is_slow(self) -> bool:
        return self._request.record.warm_seconds * _RUNS_IN_THE_BUDGET > 2 * self._budget

    def _pure_start(self) -> Start:
        """The cell and its variables for trials without `--tune`. Raises if they have an effect or pass a limit."""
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
        """Cut a slow cell's loop short. Raises `StoppedShort` if the cell cannot be tuned within the budget."""
        if any(part.spans_processes for part in self._request.records):
            raise StoppedShort("the code runs in several processes")
        seconds, records = self._request.record.warm_seconds, self._request.records
        if records and self._is_slow:
            edits, self._shortened = shortening.edits(records, self._budget / _RUNS_IN_THE_BUDGET / seconds)
            self._version = self._version.after(edits)
        if not self._shortened and 4 * seconds > self._budget:
            raise StoppedShort(f"the code takes {units.seconds(seconds)}, and must run several times; raise --budget")

    def _look(self) -> list[Prospect]:
        """Record the best version so far, and find its prospects."""
        with notes.doing("trying the code as it stands"):
            runner = self._trials.best.runner
            with monitoring.counting_compiles() as compiles:
                record, variables = runner.recorded()
            records = _parts(record)
            parts = _searched(
                records,
                self._version,
                variables,
                is_tuning=self._is_tuning,
                locals=runner.local_variables() if _calls_helpers(records) else {},
                recompiling=compiles.seconds if compiles.count else 0.0,
            )
            return self._ordered(parts)

    def _ordered(self, parts: Sequence[SearchedProgram]) -> list[Prospect]:
        found = prospects.of_run(parts)
        if self._target:  # Then memory is what was asked about.
            found.sort(key=lambda each: ("memory" not in each.proposal.aims, -each.proposal.nbytes))
        return found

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
        """Try one change, unless an earlier run of the cell has shown that it does not pay."""
        try:
            version = self._version.after(prospect.proposal.edits)
        except SyntaxError:
            return Step(prospect, self._version, self._version, Verdict("does not fit")), None
        key = tuple(version.texts.values())
        known, known_budget = self._verdicts.get(key, (None, 0.0))
        if known is not None and known.outcome != "pays" and (known != OUT_OF_TIME or known_budget >= self._budget):
            return Step(prospect, self._version, version, known), None
        line, left = self._version.original_line(prospect.proposal.line), self._trials.seconds_left
        try:
            with notes.doing(f"trying {prospect.rule.name}" + (f" at line {line}" if line else "")):
                paid = known if known is not None and known.outcome == "pays" else None
                verdict, contender = self._trials.attempt(version, prospect.proposal.aims, paid)
        except OutOfBudget:
            self._others[prospect.key] = Step(prospect, self._version, version, OUT_OF_TIME)
            # A trial that only ran out of time because of earlier trials gets another chance in the next run.
            self._verdicts[key] = OUT_OF_TIME, self._budget if left > self._budget / 2 else 0.0
            raise
        if verdict.outcome in ("pays", "does not pay", "does not fit"):
            self._verdicts[key] = verdict, self._budget
        return Step(prospect, self._version, version, verdict), contender

    def _keep_the_leader(self) -> bool:
        """Add the leading change to the patch. Returns whether there was one."""
        if self._leader is None:
            return False
        (step, contender), self._leader = self._leader, None
        stacked = [name for name in contender.stacked if name not in self._trials.best.stacked]
        dropped = [name for name in contender.dropped if name not in (*self._trials.best.dropped, "_")]
        self._steps.append(dataclasses.replace(step, stacked=stacked, dropped=dropped))
        self._others.pop(step.prospect.key, None)
        self._trials.keep(contender)
        self._version, self._in_all = step.after, self._trials.in_all([each.verdict for each in self._steps])
        return True

    def _must_confirm_now(self) -> bool:
        """Whether another trial on a few rounds might leave no time to try the patch on all of them."""
        needed = _RUNS_TO_CONFIRM * self._request.record.warm_seconds
        return bool(self._shortened) and needed < self._trials.seconds_left < 1.5 * needed

    def _confirm_in_full(self) -> None:
        """After trials on a few rounds, try the whole patch on all of them, if there is time for that."""
        assert self._in_all is not None
        if self._trials.seconds_left < _RUNS_TO_CONFIRM * self._request.record.warm_seconds:
            return
        start = dataclasses.replace(self._trials.start, expected_error=None)
        whole = Trials(start, Version(self._request.file, self._request.variables), self._deadline, self._trials.choice)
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
        others = [*reporting.others(self._others.values(), self._steps), *self._changes_of_precision]
        patch, summary, found = None, "", list[Note]()
        if (in_all := self._in_all) is not None:
            of_all = dataclasses.replace(wording, shortened="") if self._is_confirmed else wording
            summary = of_all.summary(in_all)
            if self._is_confirmed and len(self._steps) == 1:
                wording, self._steps = of_all, [dataclasses.replace(self._steps[0], verdict=in_all)]
            found += wording.advice(self._steps, summary)
            patch = Patch(in_all.gain, wording.measure(in_all), self._version.changes())
        else:
            unmeasured = {key for key, step in self._others.items() if step.verdict.outcome == "not measured"}
            untried = [prospect for prospect in first if prospect.key in unmeasured]
            found += reporting.ideas(untried, self._request.file, self._request.flag)
        found += limits
        return Advised(found, others, patch, summary, was_interrupted) if self._is_tuning or found or others else None


def _is_one_call(records: Sequence[Record]) -> bool:
    """Whether the code is one call of a jitted function."""
    steps = (step for record in records if record.replay is not None for step in record.replay.steps)
    calls = [step.call for step in steps if step.call.primitive.name != "stage"]
    return len(calls) == 1 and records[0].stretch.repeats == 1 and jaxprs.is_jitted_by_user(calls[0])


def _is_better(new: Verdict, old: Verdict) -> bool:
    return new.aim == "time" and (old.aim != "time" or new.after < old.after)
