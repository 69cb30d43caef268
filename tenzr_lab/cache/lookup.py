"""From a program to its executable: by the program's key, then by its StableHLO's, and else by compiling."""

import dataclasses
import functools
import threading
import time
from concurrent.futures import Future, wait

from tenzr_lab.cache import reasons
from tenzr_lab.cache.cache import Cache, ledger_of
from tenzr_lab.cache.ledger import Domain, Ledger, Lookup
from tenzr_lab.cache.outline import Outline, outline
from tenzr_lab.cache.store import Entry
from tenzr_lab.compat import pjrt, settings
from tenzr_lab.compat.describe import describe
from tenzr_lab.compilers.executable import Executable
from tenzr_lab.compilers.protocol import Compiler, Options
from tenzr_lab.program.key import digest
from tenzr_lab.program.program import Program, lower

SAME_PROGRAM = Lookup(True, "program", "the same program was compiled before")
_SAME_MODULE = Lookup(True, "stablehlo", "another program lowers to the same StableHLO")


@dataclasses.dataclass(frozen=True)
class Request:
    """A program to compile, and how."""

    program: Program
    compiler: Compiler
    options: Options
    name: str
    """What the entry is called in lists."""
    origin: str = ""
    """The cell or function that is asking. A miss is explained against its earlier lookups first."""
    domain: Domain = "jit"

    @functools.cached_property
    def compiling(self) -> dict[str, object]:
        """What an executable depends on besides its program."""
        options = {f"option {name}": value for name, value in self.options.items()}
        return {"compiler": self.compiler.name, "compiler revision": self.compiler.revision(), **options}

    @functools.cached_property
    def key(self) -> str:
        return digest("program", self.domain, self.program.key, describe(self.compiling))


def look_up(cache: Cache, request: Request) -> tuple[Executable, Lookup]:
    """The executable for a request, with the program's own names on it, and how it was found."""
    ledger, key = ledger_of(cache), request.key
    with ledger.lock:
        entry = ledger.stores[request.domain].find(key)
        if entry is not None and (entry.executable.key == key or key in entry.aliases):
            ledger.hit(request.domain, entry, request.name, SAME_PROGRAM, entry.executable.compile_seconds)
            return _renamed(entry.executable, request.program), SAME_PROGRAM
        job = ledger.in_flight.get(key)
        is_first = job is None
        if job is None:
            job = Future()
            # On its own thread, so that Ctrl-C need not wait for the compiler. The result is kept either way.
            threading.Thread(target=_work, args=(ledger, request, job), name="tenzr-compile").start()
            ledger.in_flight[key] = job
    # Short waits, since a wait with no timeout cannot be interrupted on Windows.
    while not wait([job], timeout=0.1).done:
        pass
    entry, lookup = job.result()
    if not is_first:
        lookup = SAME_PROGRAM
        with ledger.lock:
            ledger.hit(request.domain, entry, request.name, lookup, saved=0.0)
    return _renamed(entry.executable, request.program), lookup


def _work(ledger: Ledger, request: Request, job: Future[tuple[Entry, Lookup]]) -> None:
    try:
        try:
            with settings.backstage(), settings.applied(request.program.settings):
                result = _produce(ledger, request)
        finally:
            with ledger.lock:
                ledger.in_flight.pop(request.key, None)
    except BaseException as error:  # noqa: BLE001 (it is raised again in each waiting thread)
        job.set_exception(error)
    else:
        job.set_result(result)


def _produce(ledger: Ledger, request: Request) -> tuple[Entry, Lookup]:
    program, domain = request.program, request.domain
    start = time.perf_counter()
    module = lower(program)
    lowering_seconds = time.perf_counter() - start
    text = module.as_text()
    module_key = _module_key(request, pjrt.module_identity(module, text))
    with ledger.lock:
        store = ledger.stores[domain]
        if module_key is not None and (entry := store.find(module_key)) is not None:
            store.alias(entry, request.key)
            saved = max(0.0, entry.executable.compile_seconds - lowering_seconds)
            ledger.hit(domain, entry, request.name, _SAME_MODULE, saved)
            return entry, _SAME_MODULE
        eviction, earlier = store.eviction_cause(request.key, module_key), store.outlines()

    compiled = request.compiler.compile(module, request.options)
    seconds = lowering_seconds + compiled.seconds
    calling = settings.when_calling(program.settings)
    executable = Executable(
        request.key, request.compiler.name, program.inputs, program.outputs, text, seconds, compiled, calling
    )
    shape: Outline = outline(program, request.origin, request.compiling)
    reason = reasons.explain(shape, earlier) if eviction is None else f"evicted earlier: {eviction}"
    entry = Entry(request.key, executable, request.name, reason, program, shape, [module_key] if module_key else [])
    with ledger.lock:
        ledger.stores[domain].compiles += 1
        ledger.stores[domain].compile_seconds += seconds
        ledger.miss(domain, request.key, request.name, reason)
        ledger.add(domain, entry)
    return entry, Lookup(False, None, reason)


def _module_key(request: Request, identity: list[str] | None) -> str | None:
    if identity is None:
        return None
    late = settings.after_lowering(request.program.settings)
    return digest("stablehlo", request.domain, describe(request.compiling), describe(late), *identity)


def _renamed(executable: Executable, program: Program) -> Executable:
    old, new = (*executable.inputs, *executable.outputs), (*program.inputs, *program.outputs)
    if all(a.name == b.name for a, b in zip(old, new, strict=True)):
        return executable
    return dataclasses.replace(executable, inputs=program.inputs, outputs=program.outputs)
