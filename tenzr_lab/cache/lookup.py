"""From a program to its executable: by its key in memory, on disk, by its StableHLO's key, or by compiling."""

import dataclasses
import functools
import time
from collections.abc import Mapping
from concurrent.futures import Future

from tenzr_lab.cache import borrowing, conditions, disk, reasons
from tenzr_lab.cache.cache import Cache, ledger_of
from tenzr_lab.cache.outline import outline
from tenzr_lab.cache.store import Domain, Entry, InFlight, Ledger, Lookup, is_counting
from tenzr_lab.compat import pjrt, settings
from tenzr_lab.compat.describe import describe
from tenzr_lab.compilers import waiting
from tenzr_lab.compilers.executable import Compiled, Executable
from tenzr_lab.compilers.job import Compiler, CompilerOptions
from tenzr_lab.compilers.module import Handwritten, Module, module_of
from tenzr_lab.compilers.pjrt import Xla
from tenzr_lab.program.ir import digest
from tenzr_lab.program.program import Program

_SAME_PROGRAM = Lookup(True, "program", "the same program was compiled before")
_SAME_MODULE = Lookup(True, "stablehlo", "another program lowers to the same StableHLO")
_FROM_DISK = Lookup(True, "disk", "loaded from disk")


@dataclasses.dataclass(frozen=True)
class Request:
    """A program to compile, and how."""

    program: Program
    compiler: Compiler
    options: CompilerOptions
    name: str
    """The entry's name in lists."""
    origin: str = ""
    """The cell or function that is asking. A miss is explained against its earlier lookups first."""
    domain: Domain = "jit"
    changes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """The settings and rules that differ from a fresh process. Each lookup sets this, as a request can be reused."""

    @functools.cached_property
    def compiling(self) -> dict[str, object]:
        """The compiler, its revision and its options, by the names that a miss gives them."""
        options = {**self.program.compiler_options, **self.options}
        named = {f"option {name}": value for name, value in options.items()}
        return {"compiler": self.compiler.name, "compiler revision": self.compiler.revision(), **named}

    @functools.cached_property
    def key(self) -> str:
        if not (self.options or self.changes or self.program.compiler_options):
            return _usual_key(self.domain, self.program.key, *self.compiling.items())
        return _key(self.domain, self.program.key, *{**self.compiling, **self.changes}.items())

    @property
    def is_portable(self) -> bool:
        """Whether its key means the same in every process."""
        return self.program.is_portable and not any(name.startswith(conditions.RULE) for name in self.changes)


def _key(domain: Domain, program: str, *rest: tuple[str, object]) -> str:
    return digest("program", domain, program, describe(dict(rest)))


# Only for a request without options or changes: `1`, `1.0` and `True` are equal, and must not share a key.
_usual_key = functools.lru_cache(maxsize=1024)(_key)


class PendingLookup(Future[tuple[Executable, Lookup]]):
    """A lookup that may still be compiling. Its result is what `look_up` returns. It cannot be cancelled."""

    def __init__(self, stablehlo: Future[str]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.stablehlo = stablehlo
        """The StableHLO. It is ready when lowering ends, never after the lookup, and fails if lowering does."""


def look_up(cache: Cache, request: Request) -> tuple[Executable, Lookup]:
    """The executable for a request, with the program's own names on it, and how it was found."""
    entry, lookup = find_or_compile(cache, request)
    return _with_names_of(request.program, entry.executable), lookup


def start_lookup(cache: Cache, request: Request) -> PendingLookup:
    """`look_up` without the wait. On a hit in memory, it is already done. Wait for it with `finish_lookup`."""
    ledger = ledger_of(cache)
    ledger.disk.warn()  # For earlier lookups that nobody waited for.
    started = _start(ledger, request)
    if not isinstance(started, Entry):
        found, stablehlo = started
    else:
        found, stablehlo = waiting.finished((started, _SAME_PROGRAM)), waiting.finished(started.executable.stablehlo)
    pending = PendingLookup(stablehlo)
    waiting.chain(found, pending, lambda result: (_with_names_of(request.program, result[0].executable), result[1]))
    return pending


def finish_lookup(cache: Cache, pending: PendingLookup) -> tuple[Executable, Lookup]:
    """Wait in a way that Ctrl-C can end, and give any warning about the disk on this thread."""
    result = waiting.result_of(pending)
    ledger_of(cache).disk.warn()
    return result


def find_or_compile(cache: Cache, request: Request) -> tuple[Entry, Lookup]:
    """Like `look_up`, but it returns the cache's own entry."""
    ledger = ledger_of(cache)
    if isinstance(started := _start(ledger, request), Entry):
        return started, _SAME_PROGRAM
    result = waiting.result_of(started[0])
    ledger.disk.warn()
    return result


def _with_names_of(program: Program, executable: Executable) -> Executable:
    old, new = (*executable.inputs, *executable.outputs), (*program.inputs, *program.outputs)
    if all(a.name == b.name for a, b in zip(old, new, strict=True)):
        return executable
    return dataclasses.replace(executable, inputs=program.inputs, outputs=program.outputs)


def _start(ledger: Ledger, request: Request) -> Entry | InFlight:
    """The entry in memory, or else the work that will make it, which goes on whether or not anyone waits.

    Lookups that miss on one key share one compile, and no other lookup waits for it.
    """
    if (changes := conditions.changes(request.program)) != request.changes:
        request = dataclasses.replace(request, changes=changes)
    key, is_counted = request.key, is_counting()

    def count_hit(entry: Entry, saved: float) -> Entry:
        if is_counted:
            with ledger.lock:
                ledger.hit(request.domain, entry, request.name, _SAME_PROGRAM, saved)
        return entry

    with ledger.lock:
        entry = ledger.stores[request.domain].find(key)
        # `put` takes any key, and an executable under another's key must not be a hit.
        if entry is not None and (entry.executable.key == key or key in entry.aliases):
            return count_hit(entry, entry.executable.compile_seconds)
        if (first := ledger.in_flight.get(key)) is None:
            stablehlo = Future[str]()
            found = waiting.in_background(functools.partial(_work, ledger, request, stablehlo))
            ledger.in_flight[key] = InFlight(found, stablehlo)
            return ledger.in_flight[key]
    shared = Future[tuple[Entry, Lookup]]()
    waiting.chain(first.found, shared, lambda result: (count_hit(result[0], 0.0), _SAME_PROGRAM))
    return InFlight(shared, first.stablehlo)


def _work(ledger: Ledger, request: Request, stablehlo: Future[str]) -> tuple[Entry, Lookup]:
    """Find or compile an executable that is not in memory. This runs on a thread of its own."""
    try:
        with settings.without_recording(), settings.applied(request.program.settings):
            if (found := _from_disk(ledger, request)) is not None:
                stablehlo.set_result(found[0].executable.stablehlo)
                return found
            borrowed = _from_jax(ledger, request)
            module, compiled = borrowed or (module_of(request.program, request.compiler.platform), None)
            stablehlo.set_result(module.text)
            return _from_module(ledger, request, module, compiled)
    except BaseException as error:
        if not stablehlo.done():
            stablehlo.set_exception(error)
        raise
    finally:
        with ledger.lock:
            ledger.in_flight.pop(request.key, None)


def _from_disk(ledger: Ledger, request: Request) -> tuple[Entry, Lookup] | None:
    start = time.perf_counter()
    if not request.is_portable:
        return None
    if (stored := ledger.disk.load(request.key, request.program, request.compiler)) is None:
        return None
    saved = max(0.0, stored.compile_seconds - (time.perf_counter() - start))
    entry = _entry(request, stored, _FROM_DISK.reason, disk.STORED)
    with ledger.lock:
        ledger.hit(request.domain, entry, request.name, _FROM_DISK, saved)
        ledger.add(request.domain, entry)
    return entry, _FROM_DISK


def _from_jax(ledger: Ledger, request: Request) -> tuple[Module, Compiled] | None:
    if type(request.compiler) is not Xla or request.options:
        return None
    return borrowing.borrow(request.program, must_serialise=ledger.disk.directory is not None and request.is_portable)


def _from_module(ledger: Ledger, request: Request, module: Module, compiled: Compiled | None) -> tuple[Entry, Lookup]:
    """Share the executable of another program that lowers to the same StableHLO, or else count a miss.

    On a miss the module is compiled, unless `compiled` is an executable that was borrowed from JAX.
    """
    domain = request.domain
    module_key = _module_key(request, module.lowered and pjrt.module_identity(module.lowered, module.text))
    alias, is_unchanged = _alias(module_key), conditions.still_hold(request.changes, request.program)
    with ledger.lock:
        store = ledger.stores[domain]
        twin = store.find(alias) if alias is not None and is_unchanged else None
        if twin is not None:
            store.alias(twin, request.key)
            saved = max(0.0, twin.executable.compile_seconds - module.seconds)
            ledger.hit(domain, twin, request.name, _SAME_MODULE, saved)
        eviction, earlier = store.eviction_cause(request.key, alias), store.outlines()
    if twin is not None:
        if request.is_portable:
            ledger.disk.copy(twin.key, request.key, request.program, store.max_bytes)
        return twin, _SAME_MODULE

    if compiled is None:
        job = request.compiler.start()
        job.set_flags(request.options)
        job.parse(module)
        compiled = job.compile()
    seconds = module.seconds + compiled.seconds
    stored = disk.Stored(compiled, module.text, module.sites(), seconds, module.trace_seconds, module_key)
    is_unchanged = is_unchanged and conditions.still_hold(request.changes, request.program)
    entry = _entry(request, stored, "", _save(ledger, request, stored, store.max_bytes) if is_unchanged else disk.OFF)
    assert entry.outline is not None
    entry.reason = reasons.explain(entry.outline(), earlier) if eviction is None else f"evicted earlier: {eviction}"
    if not is_unchanged:
        entry.reason += "; not kept, because a setting or a lowering rule changed while it was compiled"
    with ledger.lock:
        ledger.stores[domain].compiles += 1
        ledger.stores[domain].compile_seconds += stored.compile_seconds
        ledger.miss(domain, request.key, request.name, entry.reason)
        if is_unchanged:
            ledger.add(domain, entry)
    return entry, Lookup(False, None, entry.reason)


def _save(ledger: Ledger, request: Request, stored: disk.Stored, max_bytes: int) -> str:
    """Put an executable on disk if another process could use it. Returns the text for the `disk` column."""
    if ledger.disk.directory is None:
        return disk.OFF
    if request.is_portable:
        return ledger.disk.save(request.key, request.program, stored, max_bytes)
    if request.program.effects:
        return "memory only: it has a callback or an effect, which belongs to this process"
    return "memory only: it has a primitive, a lowering rule or an object that no other process could recognise"


def _module_key(request: Request, identity: list[str] | None) -> str | None:
    if identity is None:
        return None
    late = settings.after_lowering(request.program.settings)
    return digest("stablehlo", request.domain, describe(request.compiling), describe(late), *identity)


def _alias(module_key: str | None) -> str | None:
    """The key at the StableHLO level. It adds the compile options to `module_key`, the part that a file stores."""
    return module_key and digest(module_key, conditions.options_digest(), describe(settings.read_by_compiler()))


def _entry(request: Request, stored: disk.Stored, reason: str, on_disk: str) -> Entry:
    program = request.program
    executable = Executable(
        key=request.key,
        compiler=request.compiler.name,
        inputs=program.inputs,
        outputs=program.outputs,
        stablehlo=stored.stablehlo,
        sites=stored.sites,
        compile_seconds=stored.compile_seconds,
        trace_seconds=stored.trace_seconds,
        compiled=stored.compiled,
        settings=settings.when_calling(program.settings),
    )
    aliases = [] if (alias := _alias(stored.module_key)) is None else [alias]
    covered = {**request.compiling, **request.changes}
    origin = request.origin
    kept: Program | None = program
    if isinstance(program, Handwritten):
        covered[reasons.MODULE_TEXT] = digest(program.module.text)[:8]
        origin, kept = "text", None
    outlined = functools.cache(functools.partial(outline, program, origin, covered))
    return Entry(request.key, executable, request.name, reason, kept, outlined, aliases, on_disk)
