"""Explaining a compile: which function it was for, and what had changed since the closest earlier one."""

import collections
import dataclasses
import itertools
import linecache
import re
import threading
import types
import weakref
from typing import Any

import cachetools

from tenzr_lab.cache import borrowing
from tenzr_lab.capture import tracing
from tenzr_lab.compat import arrays, dispatch, jaxprs, monitoring, sources
from tenzr_lab.compat.describe import describe
from tenzr_lab.compat.monitoring import JitCall
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.ir import type_text
from tenzr_lab.program.source import Source, innermost
from tenzr_lab.recompiles import signatures, stale
from tenzr_lab.recompiles.findings import MAX_FUNCTIONS, CallChange, Compile, EagerOp
from tenzr_lab.units import clip, listing

_PMAP_NAMES = ("_fun", "call_wrapped")  # The names that `pmap` gives to the function that it jits.
_MAX_SEARCHED = 100  # The static values that are searched for the user's function.
_MAX_EARLIER = 16  # The compiles of one function that a new one is compared with.
_JAXS_LOOPS = re.compile("^tree_map|backward_pass|eval_jaxpr")
_CONTROL_FLOW = {"scan": "lax.scan", "while": "lax.while_loop", "cond": "lax.cond"}


@dataclasses.dataclass(frozen=True)
class _CompiledCall:
    """A snapshot of a call, to compare later calls with. It keeps none of the user's objects alive."""

    function: str
    """The identity of the function object."""
    code: int | None
    program: str
    signature: signatures.CallSignature
    reads: stale.Reads
    source: Source | None
    """The line that made the call."""


class History:
    """The latest compiles of each function. A function that is defined again keeps its history."""

    def __init__(self, traces: stale.Traces) -> None:
        self._traces, self._lock = traces, threading.Lock()
        self._calls: cachetools.LRUCache[object, collections.deque[_CompiledCall]] = cachetools.LRUCache(MAX_FUNCTIONS)

    def explain(self, name: str, call: JitCall | None, seconds: float, was_traced: bool) -> Compile:
        """Explain the compile that JAX is reporting now. It cannot wait, since the call is read from JAX's frames."""
        found = Compile(name, seconds, sources.stack_traceback())
        if call is None:
            if (file := monitoring.compiled_function_file()) is None:
                return dataclasses.replace(found, remark="compiled ahead of time")
            function = name if sources.is_user_file(file) else None
            return dataclasses.replace(found, function=function, remark="its backward pass")
        if call.is_one_primitive and name in _CONTROL_FLOW and (source := innermost(found.stack)) is not None:
            # One line can hold several loops, or a loop and its gradient.
            key = (name, source.text, sources.way_into_jax(found.stack))
            return self._add(dataclasses.replace(found, function=_CONTROL_FLOW[name]), call, key)
        call = _with_users_function(call, name)
        name = tracing.function_name(call.function) if name in _PMAP_NAMES else name
        variable = _variable_of(call) if name == "<lambda>" or objects.user_code(call.function) is None else None
        if variable is None and not _is_users(call, name):
            return dataclasses.replace(found, function=None, eager=_eager_op(name, call, found.stack))
        shown = variable or _display_name(call, name)
        if was_traced or call.transformations:
            self._traces.add(name, call, shown)
        owner = weakref.ref(call.function) if type(call.function).__weakrefoffset__ else None
        found = dataclasses.replace(found, function=shown, owner=owner)
        return self._add(found, call, (shown, tracing.origin(call.function), call.transformations, call.donated))

    def _add(self, found: Compile, call: JitCall, key: object) -> Compile:
        code = objects.user_code(call.function)
        new = _CompiledCall(
            describe(call.function),
            None if code is None else bytecode.fingerprint(code),
            _digest(call.jaxpr),
            signatures.of_call(call),
            stale.reads_of(call.function),
            innermost(found.stack),
        )
        found = dataclasses.replace(found, signature=_signature(new.signature, call))
        with self._lock:
            history = self._calls.setdefault(key, collections.deque(maxlen=_MAX_EARLIER))
            earlier = list(reversed(history))
            history.append(new)
        if same_code := [old for old in earlier if old.code == new.code]:
            return _compared(found, call, new, same_code)
        return dataclasses.replace(found, remark="defined again with other code") if earlier else found


def _compared(found: Compile, call: JitCall, new: _CompiledCall, earlier: list[_CompiledCall]) -> Compile:
    """The compile, with what changed since the closest of the earlier calls."""
    same_function = [old for old in earlier if old.function == new.function]
    same_program = [old for old in earlier if old.program == new.program]
    candidates = same_function or same_program or earlier
    closest = min(candidates, key=lambda old: len(signatures.changes(old.signature, new.signature)))
    changes = signatures.changes(closest.signature, new.signature)
    if not same_function:
        if same_program:
            inside = []
        elif call.is_one_primitive:
            inside = [] if changes else [CallChange("function", "loop body")]
        elif not (inside := stale.changes(closest.reads, new.reads)):
            return dataclasses.replace(found, remark="another function of the same name", new_arguments=tuple(changes))
        changes = [CallChange("function", "new function"), *changes, *inside]
    elif not changes:
        if call.transformations:
            return dataclasses.replace(found, remark="under a transformation")
        changes = [CallChange("setting", "unknown")]
    is_same = closest.program == new.program and all(change.cause in ("function", "object") for change in changes)
    is_new_line = not any(_is_same_line(old.source, new.source) for old in earlier)
    is_expected = is_new_line and all(change.cause == "shape" for change in changes)
    return dataclasses.replace(found, changes=tuple(changes), same_program=is_same, is_expected=is_expected)


def _eager_op(name: str, call: JitCall, stack: sources.Traceback) -> EagerOp | None:
    """The op that was compiled. None if JAX is itself looping over arrays, such as weights, whose shapes are fixed."""
    inside = itertools.takewhile(lambda code: not sources.is_top_level(code), stack.raw_frames()[0])
    if any(sources.is_jax_file(code.co_filename) and _JAXS_LOOPS.search(code.co_name) for code in inside):
        return None
    types = [aval for aval in (*call.types, *call.jaxpr.out_avals) if getattr(aval, "shape", ())]
    return EagerOp(name, tuple(types), any(getattr(aval, "shape", ()) for aval in call.types))


def _is_same_line(old: Source | None, new: Source | None) -> bool:
    """Whether two calls come from one line. A cell is a new file each time that it runs, and its lines may move."""
    return old is None or new is None or (old.text == new.text and (old.file != new.file or old.line == new.line))


def _signature(signature: signatures.CallSignature, call: JitCall) -> str:
    paths = (path for path, aspect in signature.details if aspect == "type")
    typed = [f"{path}: {type_text(aval)}" for path, aval in zip(paths, call.types, strict=False)]
    static = [f"{name}={signatures.scalar_text(v)}" for name, v in call.static.items() if objects.is_scalar(v)]
    return listing([*static, *typed] if len(typed) > 4 else [*typed, *static], 4)


def _digest(jaxpr: jaxprs.Jaxpr) -> str:
    if any(not arrays.is_array_type(variable.aval) for variable, _ in jaxprs.constants(jaxpr)):
        return describe(object())  # It closes over a ref, so it must equal no other program.
    return body_of(borrowing.frozen_for_reading(jaxpr)).digest


def _with_users_function(call: JitCall, name: str) -> JitCall:
    """The call with the user's function. `equinox.filter_jit` jits its own, and passes theirs as a static value."""
    roots = () if objects.user_code(call.function) else call.static.items()
    found = objects.walk(roots, lambda path, value: [(path, item) for item in value] if type(value) is tuple else ())
    for _, value in itertools.islice(found, _MAX_SEARCHED):
        if (code := objects.user_code(value)) is not None and code.co_name == name:
            return dataclasses.replace(call, function=value)
    return call


def _is_users(call: JitCall, name: str) -> bool:
    """Whether the user jitted the function, and not JAX or a library for its own use."""
    if call.is_one_primitive:
        return False
    if objects.user_code(call.function) is not None:
        return True
    inner = objects.unwrapped(call.function)[-1]
    code = inner.__code__ if type(inner) is types.FunctionType else None
    if sources.is_jax_file(code.co_filename) if code else type(inner).__module__.startswith("jax."):
        return False
    # A library's function that the user jitted, or its wrapper for one of theirs, which has taken that one's name.
    is_direct = call.caller is not None and sources.is_user_file(call.caller.f_code.co_filename)
    return is_direct or (code is not None and code.co_name != name)


def _variable_of(call: JitCall) -> str | None:
    """The caller's global that holds this function as the user jitted it, as after `sm = jax.jit(jax.nn.softmax)`."""
    if call.caller is None or call.is_one_primitive or not sources.is_user_file(call.caller.f_code.co_filename):
        return None
    function: Any = call.function
    as_exported = function.__globals__.get(function.__name__) if type(function) is types.FunctionType else None
    for name, value in list(call.caller.f_globals.items()):
        if dispatch.is_jitted(value) and (dispatch.wrapped_functions(value) or [None])[0] is function:
            is_librarys = value is as_exported and objects.user_code(function) is None
            if not is_librarys and not re.fullmatch(r"_+[0-9]*", name):  # Those are IPython's earlier outputs.
                return name
    return None


def _display_name(call: JitCall, name: str) -> str:
    """A function's name. For a lambda, that is the variable that it was assigned to, or else its text."""
    if name == "<lambda>" and (code := objects.user_code(call.function)) is not None:
        match = re.match(r"\s*([\w.]+)\s*=\s*(?:[\w.]*jit)\(", linecache.getline(code.co_filename, code.co_firstlineno))
        return match[1] if match else _lambda_text(code)
    return name


def _lambda_text(code: types.CodeType) -> str:
    line = linecache.getline(code.co_filename, code.co_firstlineno).encode()
    places = [(a, b) for first, last, a, b in code.co_positions() if first == last == code.co_firstlineno and a and b]
    if not line or not places:
        return "<lambda>"
    body = line[min(start for start, _ in places) : max(end for _, end in places)].decode(errors="replace")
    return clip(f"lambda {', '.join(code.co_varnames[: code.co_argcount])}: {body}", 60)
