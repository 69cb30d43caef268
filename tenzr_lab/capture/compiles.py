"""JAX's own compiles: which function each was for, and what had changed since the closest earlier one."""

import collections
import dataclasses
import itertools
import linecache
import re
import threading
import types
from typing import Any

from tenzr_lab.capture import names, signatures, stale, tracing
from tenzr_lab.capture.signatures import Cause, Change, Signature
from tenzr_lab.compat import arrays, compiles, freezing, jaxprs, sources
from tenzr_lab.compat.compiles import JitCall
from tenzr_lab.compat.describe import describe
from tenzr_lab.program.builder import body_of
from tenzr_lab.program.source import innermost

FIRST = "first seen"
_MAX_FUNCTIONS = 256
_MAX_SEARCHED = 100
_MAX_EARLIER = 16
_CONTROL_FLOW = {"scan": "lax.scan", "while": "lax.while_loop", "cond": "lax.cond"}


@dataclasses.dataclass(frozen=True)
class Compile:
    function: str | None
    """None for a function of JAX's or of a library's, most of which are one op."""
    seconds: float
    """For tracing, lowering and compiling."""
    stack: sources.Traceback
    changes: tuple[Change, ...] = ()
    """Empty unless it is a recompile."""
    remark: str = FIRST
    """What it was, if not a recompile."""
    same_program: bool = False

    @property
    def reason(self) -> str:
        if not self.changes:
            return self.remark
        shown = [change.text for change in self.changes[:3]]
        shown += [f"and {len(self.changes) - 3} more"] * (len(self.changes) > 3)
        return "; ".join(shown) + (" (the same program compiled again)" if self.same_program else "")

    @property
    def causes(self) -> set[Cause]:
        return {change.cause for change in self.changes}


@dataclasses.dataclass(frozen=True)
class _Earlier:
    function: str
    code: int | None
    program: str
    signature: Signature
    reads: dict[str, Any]


class History:
    """The latest compiles of each function. A function that is defined again keeps its history."""

    def __init__(self) -> None:
        self._earlier: collections.OrderedDict[object, collections.deque[_Earlier]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def explain(self, name: str, seconds: float, was_traced: bool) -> Compile:
        """Call it while JAX reports the compile."""
        found, call = Compile(name, seconds, sources.stack_traceback()), compiles.jit_call()
        if call is None:
            if (file := compiles.compiled_function_file()) is None:
                return dataclasses.replace(found, remark="compiled ahead of time")
            mine = sources.is_user_file(file)
            return dataclasses.replace(found, function=name if mine else None, remark="its backward pass")
        if call.is_one_primitive and name in _CONTROL_FLOW and (source := innermost(found.stack)) is not None:
            # One line can hold several loops, or a loop and its gradient.
            family = (name, source.text, sources.way_into_jax(found.stack))
            return self._compare(dataclasses.replace(found, function=_CONTROL_FLOW[name]), call, family)
        call = _with_users_function(call, name)
        name = tracing.function_name(call.function) if name == "_fun" else name  # As `pmap` calls it.
        if not _is_users(call, name):
            return dataclasses.replace(found, function=None)
        if was_traced or call.transformations:
            stale.remember(name, call)
        found = dataclasses.replace(found, function=_label(call, name))
        return self._compare(found, call, (name, tracing.origin(call.function), call.transformations))

    def _compare(self, found: Compile, call: JitCall, family: object) -> Compile:
        code = names.user_code(call.function)
        new = _Earlier(
            describe(call.function),
            None if code is None else stale.fingerprint(code),
            _digest(call.jaxpr),
            signatures.of_call(call),
            stale.snapshot(call.function),
        )
        with self._lock:
            history = self._earlier[family] = self._earlier.pop(family, collections.deque(maxlen=_MAX_EARLIER))
            earlier = [old for old in reversed(history) if old.code == new.code]
            remark = "defined again with other code" if history else FIRST
            history.append(new)
            if len(self._earlier) > _MAX_FUNCTIONS:
                self._earlier.popitem(last=False)
        if not earlier:
            return dataclasses.replace(found, remark=remark)
        own = [old for old in earlier if old.function == new.function]
        twins = [old for old in earlier if old.program == new.program]
        closest = min(own or twins or earlier, key=lambda old: len(signatures.changes(old.signature, new.signature)))
        changes = signatures.changes(closest.signature, new.signature)
        if not own:
            reads = [] if twins else stale.changes(closest.reads, new.reads)
            if call.is_one_primitive and not twins:
                reads = [] if changes else ["its body has other constants or code"]
            elif not twins and not reads:
                return dataclasses.replace(found, remark="another function of the same name")
            changes = [Change("function", "a new function object"), *changes, *(Change("function", r) for r in reads)]
        elif not changes:
            if call.transformations:
                return dataclasses.replace(found, remark="under a transformation")
            changes = [Change("setting", "no visible change: JAX dropped its executable, or jit has other options")]
        is_same = closest.program == new.program and all(c.cause in ("function", "object") for c in changes)
        return dataclasses.replace(found, changes=tuple(changes), same_program=is_same)


def _digest(jaxpr: jaxprs.Jaxpr) -> str:
    if any(not arrays.is_array_type(variable.aval) for variable, _ in jaxprs.constants(jaxpr)):
        return describe(object())  # It closes over a ref, and equals no other.
    return body_of(freezing.freeze(jaxpr, mute=True)).digest


def _with_users_function(call: JitCall, name: str) -> JitCall:
    """`equinox.filter_jit` jits a function of its own, and passes it the user's as a static argument."""
    queue = [] if names.user_code(call.function) else list(call.static.values())
    for value in itertools.islice(queue, _MAX_SEARCHED):
        if (code := names.user_code(value)) is not None and code.co_name == name:
            return dataclasses.replace(call, function=value)
        queue += value if type(value) is tuple else ()
    return call


def _is_users(call: JitCall, name: str) -> bool:
    if call.is_one_primitive:
        return False
    if names.user_code(call.function) is not None:
        return True
    inner = names.unwrapped(call.function)[-1]
    code = inner.__code__ if type(inner) is types.FunctionType else None
    if sources.is_jax_file(code.co_filename) if code else type(inner).__module__.startswith("jax."):
        return False
    # A library's function that the user jitted, or its wrapper for one of theirs, which has taken that one's name.
    is_direct = call.caller is not None and sources.is_user_file(call.caller.f_code.co_filename)
    return is_direct or (code is not None and code.co_name != name)


def _label(call: JitCall, name: str) -> str:
    """A lambda goes by the variable that it was assigned to."""
    if name == "<lambda>" and (code := names.user_code(call.function)) is not None:
        match = re.match(r"\s*([\w.]+)\s*=\s*(?:[\w.]*jit)\(", linecache.getline(code.co_filename, code.co_firstlineno))
        return match[1] if match else name
    return name
