"""Running a version of the user's code, as often as need be, on copies of their variables from before the cell.

While trials run, the user's classes hold copies of their methods, which other threads could see.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import linecache
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tenzr_lab.advice import results, shortening
from tenzr_lab.advice.guard import Guard, need_memory, nudged
from tenzr_lab.advice.proposal import Locals
from tenzr_lab.advice.results import Results
from tenzr_lab.advice.versions import Version
from tenzr_lab.capture import outputs
from tenzr_lab.capture.record import Record
from tenzr_lab.capture.recorder import Recorder
from tenzr_lab.compat import arrays, observing, settings, sources
from tenzr_lab.errors import StoppedShort
from tenzr_lab.introspect import bytecode, names, objects
from tenzr_lab.timing import copies, isolation, purity, rerun
from tenzr_lab.timing.copies import Copies
from tenzr_lab.timing.measure import Task, wait
from tenzr_lab.timing.originals import Originals, kind_of
from tenzr_lab.timing.rerun import Cell

_MAX_OPS = 2000  # The rules need no more of a run than this many ops.
_ALTERS_A_CLASS = "this change needs a class of yours to be altered for a while; --tune allows that"
# The original, the best version so far, and the version on trial. They must fit in half of the free memory.
_COPIES_AT_A_TIME = 3
_REST = 0.01  # Calls in a tight loop find XLA's threads awake, which saves a short cell most of its time.


@dataclasses.dataclass
class Start:
    """A cell, and the variables that it began with."""

    cell: Cell
    variables: dict[str, Any]
    is_pure: bool
    """Whether the code is proved to have no effect. Then nothing that another thread can see is touched."""
    originals: Originals = dataclasses.field(default_factory=Originals)
    restore_random: Callable[[], None] = lambda: None
    real_arrays: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """Maps the `id` of each array that was copied before the cell ran to the `id` of the user's own array."""
    expected_error: tuple[type, str] | None = None
    """The error of a line that needs all the rounds of a loop that was cut short, such as a plot. Runs end there."""

    @classmethod
    def saved(cls, cell: Cell) -> "Start":
        """Copies the variables now, before the cell's real run changes them. Raises `StoppedShort` if it cannot."""
        real = cls(cell, {**cell.globals, **cell.locals}, is_pure=False)
        real.find_originals()
        with settings.without_recording(), isolation.without_warnings():
            saved = Copies(real.originals, {})
            variables = saved.of_namespace(real.variables)
            members = {owner: saved.of_members(owner) for owner in real.originals.members}
        stand_ins: dict[int, Any] = {key: vars(module) for key, module in saved.modules.items()}
        stand_ins |= {id(old): new for old, new in saved.pairs() if type(old) is types.ModuleType}
        ids = {id(new): id(old) for old, new in saved.pairs() if arrays.is_device_array(old)}
        return cls(cell, variables, False, Originals({}, members, stand_ins), isolation.random_states(), ids)

    def find_originals(self) -> None:
        """Find the values that a run needs copies of. Raises `StoppedShort` if the code cannot run on copies."""
        try:
            code = compile(self.cell.tree, self.cell.file, "exec", dont_inherit=True)
        except SyntaxError:
            raise StoppedShort("the cell awaits") from None
        if "get_ipython" in bytecode.globals_read(code):
            raise StoppedShort("the cell has a line that starts with % or !; move that to another cell")
        self.originals.stand_ins |= {id(self.cell.globals): self.variables, id(self.cell.locals): self.variables}
        roots, reads = self.originals.read_by(code, self.variables), bytecode.read_before_assigned(code)
        # An iterator that the cell makes anew has been left over from its last run.
        self.originals.reach((name, v) for name, v in roots if name in reads or not hasattr(type(v), "__next__"))
        need_memory(_COPIES_AT_A_TIME * self.originals.nbytes)

    @functools.cached_property
    def methods(self) -> list[types.CodeType]:
        """The code of the user's methods, and of all that they can call."""
        reached = Originals(stand_ins=self.originals.stand_ins)
        reached.reach(("", owner) for owner in self.originals.members)
        return [value.__code__ for value in reached.values.values() if objects.is_user_function(value)]

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Hide the runs inside from the workbench, and hide or undo their effects. Every run must be inside this."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(settings.unobserved())
            stack.enter_context(isolation.without_warnings())
            if not self.is_pure:
                stack.callback(isolation.random_states())
                stack.enter_context(copies.restoring_classes(self.originals.members))
                stack.enter_context(self.cell.muted())
                stack.enter_context(isolation.files_kept_safe())
            yield


def place_of(error: Exception) -> tuple[type, str]:
    """An error's type, and the line of the cell that led to it."""
    frames = traceback.walk_tb(error.__traceback__)
    places = ((frame.f_code.co_filename, line) for frame, line in frames if sources.is_top_level(frame.f_code))
    return type(error), next((linecache.getline(*place) for place in places), "")


class _Statement(NamedTuple):
    """A statement of an earlier cell or a file, with the variables that it sees and the class it is in, if any."""

    code: types.CodeType
    variables: dict[str, Any]
    class_name: str | None


class Runner:
    """One version of the code, with its own copies. Its jitted functions stay warm from one run to the next."""

    def __init__(self, start: Start, version: Version, own_builtins: Mapping[str, Any]) -> None:
        self.version, self.start, originals = version, start, start.originals
        self._earlier = [self._prepared(*found) for found in version.statements_to_rerun()]
        self._fresh_traces: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if start.is_pure:
            if any(bytecode.fingerprint(version.recode(code)) != bytecode.fingerprint(code) for code in start.methods):
                raise StoppedShort(_ALTERS_A_CLASS)
            originals = dataclasses.replace(originals, members={})
        elif originals.members:
            # Instances that are equal share a trace in a library's own jit, though their methods are now others.
            self._fresh_traces = settings.fresh_traces()
        self._shown: list[Any] = []
        self._rounds = collections.Counter[int]()
        own = {"print": self._show, rerun.WAIT: self._show, "__import__": self._import, **own_builtins}
        self._copies = Copies(originals, own | shortening.functions(self._rounds), version.recode)
        self._namespace = self._copies.of_namespace(start.variables)
        self._rebound: list[Callable[[], object]] | None = None
        tree = ast.parse(version.texts[version.cell]) if version.cell in version.texts else start.cell.tree
        self._code = self._compiled([*map(rerun.waiting, tree.body)], version.cell)
        self.assigned = bytecode.assigned_names(self._code)
        self._changing: list[str] = list(self.assigned)
        """The variables that may hold new arrays after a run, and so must be waited for."""

    def _compiled(self, statements: list[ast.stmt], original: str) -> types.CodeType:
        tree = ast.fix_missing_locations(ast.Module(statements, []))
        return compile(tree, self.version.name_of(original), "exec", dont_inherit=True)

    def _prepared(self, original: str, class_name: str | None, statement: ast.stmt) -> _Statement:
        """Compile a statement of an earlier cell or a file, and add what it reads to the values that get copied."""
        start, real = self.start, self.version.namespace_of(original)
        namespace = start.originals.stand_ins.get(id(real), real) if isinstance(real, dict) else start.variables
        code = self._compiled([statement], original)
        if start.is_pure and class_name is not None:
            raise StoppedShort(_ALTERS_A_CLASS)
        if start.is_pure and isinstance(statement, ast.Assign):
            try:
                purity.prove_cell(code, namespace, start.cell.globals)
            except purity.Impure as reason:
                raise StoppedShort(f"this change needs a line to run again that {reason}; --tune allows that") from None
        start.originals.reach(start.originals.read_by(code, namespace))
        return _Statement(code, namespace, class_name)

    def _show(self, *values: Any, **_: Any) -> None:
        wait(values)
        self._shown += (value for value in values if value is not None)

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        return self._copies.of(__import__(*args, **kwargs))

    def release(self) -> None:
        self._copies.release()
        self._shown.clear()
        self._rebound = None

    def reset(self) -> None:
        """Put everything as it was before the cell."""
        self._shown.clear()
        self._rounds.clear()
        self._copies.reset()
        self.start.restore_random()
        for rebind in self._rebound or ():
            rebind()

    def _rerun_earlier_statements(self) -> None:
        self._rebound = []
        for code, variables, class_name in self._earlier:
            namespace, bound = self._copies.of_namespace(variables), dict[str, Any]()
            exec(code, namespace, bound)
            for name, value in bound.items():
                if class_name is not None:
                    getattr(value, "__set_name__", lambda *_: None)(namespace[class_name], name)
                    self._rebind(type.__setattr__, namespace[class_name], name, value)
                    continue
                # A module that has imported the old function by name gets the new one too.
                old, others = namespace.get(name), map(vars, self._copies.modules.values())
                for each in (namespace, *(other for other in others if callable(old) and other.get(name) is old)):
                    self._rebind(each.__setitem__, name, value)

    def _rebind(self, function: Callable[..., object], *args: Any) -> None:
        """Make one binding now, and again after each `reset`."""
        assert self._rebound is not None
        self._rebound.append(functools.partial(function, *args))
        function(*args)

    def _execute(self) -> None:
        if self._rebound is None:
            self._rerun_earlier_statements()
        try:
            exec(self._code, self._namespace)
        except Exception as error:
            if place_of(error) != self.start.expected_error:
                raise
        _wait_for_all([self._namespace.get(name) for name in self._changing])

    def run(self) -> None:
        with self._fresh_traces():
            self._execute()

    @property
    def task(self) -> Task:
        """The task to time. With `--tune` the cell runs as in a notebook: parsed anew, with the processor at rest."""
        if self.start.is_pure or (read := self.start.cell.read) is None:
            return Task(self.run, prepare=self.reset)
        text = self.version.text_of(self.version.cell)

        def prepare() -> None:
            self.reset()
            time.sleep(_REST)

        def run() -> None:
            read(text)
            self.run()

        return Task(run, prepare=prepare)

    def watched(self, guard: Guard) -> Results:
        """The results of a run under a guard. If the guard has a seed, the run's floats get other last bits."""
        seed = guard.seed
        self._copies.reset_arrays(None if seed is None else functools.partial(nudged, seed=seed))
        self.reset()
        guard.hold([new for _, new in self._copies.pairs()])
        try:
            with self._fresh_traces(), observing.observing(guard, alone=True):
                self._execute()
            return self.results(guard.reads)
        finally:
            if seed is not None:
                self._copies.reset_arrays(None)

    def results(self, reads: list[Any] | None = None) -> Results:
        """The results of the latest run. `reads` are the arrays that Python looked at during it."""
        originals = {id(new): old for old, new in self._copies.pairs()}
        before, now = self.start.variables, self._namespace
        variables = {name: v for name, v in now.items() if name in self.assigned or v is not before.get(name)}
        variables = {name: value for name, value in variables.items() if not name.startswith("__")}
        watched = variables | {results.SHOWN: self._shown}
        if not self.start.is_pure:
            watched[results.RANDOM] = results.random_states(new for _, new in self._copies.pairs())
        if reads is not None:
            watched[results.READ] = reads
        found = {name: results.leaves(name, value, originals) for name, value in watched.items()}

        def is_new(leaf: Any) -> bool:
            return arrays.is_device_array(leaf) and id(leaf) not in self.start.originals.values

        self._changing = [name for name in variables if any(map(is_new, found[name].values()))]
        return found

    def deleted_arrays(self) -> set[int]:
        """The `id` of each of the user's own arrays whose copy the latest run has donated."""
        deleted = (id(old) for old, new in self._copies.pairs() if arrays.is_deleted(new))
        return {self.start.real_arrays.get(key, key) for key in deleted}

    def recorded(self) -> tuple[Record, Mapping[str, Any]]:
        """The record of a run, for the rules, and the variables that it leaves. The code must be known to end."""
        self.reset()
        text, file = self.version.text_of(self.version.cell), self._code.co_filename
        recorder = Recorder(names.Names().learn(names.mentioned(text, self._namespace)), file, _MAX_OPS)
        try:
            with self._fresh_traces(), recorder.recording():
                self._execute()
            return outputs.finish(recorder, text, self._namespace, (), self._shown), dict(self._namespace)
        finally:
            recorder.release()

    def local_variables(self) -> Locals:
        """The variables of the functions that run eagerly. A recording must not hold them, so this runs again."""
        self.reset()
        collector = _LocalsCollector()
        with contextlib.suppress(_SeenEnough), self._fresh_traces(), observing.observing(collector, alone=True):
            self._execute()
        return collector.found


class _SeenEnough(BaseException):
    """Ends a run whose loop only repeats what has been seen."""


class _LocalsCollector:
    """An observer that notes the variables of the user's functions, the first time that each stack is seen."""

    def __init__(self) -> None:
        self.found: dict[tuple[str, int], dict[str, Any]] = {}
        self._stacks = collections.Counter[object]()

    def starting(self, call: object, args: object) -> None:
        self._stacks[stack := sources.stack_traceback()] += 1
        if self._stacks[stack] == 1:
            frames = itertools.takewhile(lambda frame: not sources.is_top_level(frame.f_code), sources.stack())
            for frame in (frame for frame in frames if sources.is_user_file(frame.f_code.co_filename)):
                place = frame.f_code.co_filename, frame.f_code.co_firstlineno
                self.found[place] = dict(frame.f_locals) | self.found.get(place, {})
        elif self._stacks[stack] > _MAX_OPS:
            raise _SeenEnough

    def executed(self, *_: object) -> None:
        pass

    raised = missed = read = executed


def _wait_for_all(values: list[Any]) -> None:
    """Like `measure.wait`, but it also finds the arrays in objects that are not pytrees."""
    seen = set()
    for value in values:
        if arrays.is_device_array(value):
            wait(value)
        elif type(value) in (list, tuple):
            values += value[-100:]  # The device runs calls in order, so the end of a long history will do.
        elif id(value) not in seen and (isinstance(value, tuple) or kind_of(value) in ("container", "object")):
            seen.add(id(value))
            values += (child for _, child in objects.children(value))
