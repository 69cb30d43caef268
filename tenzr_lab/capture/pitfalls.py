"""The pitfalls of `jit` that show only while code runs: values that Python reads, large constants and stale traces."""

import ast
import dataclasses
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tenzr_lab import memos
from tenzr_lab.compat import arrays, jaxprs, sources
from tenzr_lab.introspect.names import Names
from tenzr_lab.introspect.parsing import FUNCTIONS, Site, sites_of
from tenzr_lab.notes import HOST_READ, LARGE_CONSTANT, Note
from tenzr_lab.program.ir import type_text
from tenzr_lab.program.source import innermost, line_in
from tenzr_lab.units import size

_MOST_OF_A_KIND = 5
_LARGE_BYTES = 10**6  # A smaller constant adds too little to a compile to be worth a note.
_READS = {
    "bool": "branches on an array's value; use jnp.where or lax.cond, or lax.while_loop for a loop",
    "index": (
        "takes a size, a slice or a mask from an array's values; keep shapes fixed with jnp.where, "
        "lax.dynamic_slice or a size= argument, and hold sizes as Python numbers"
    ),
}
_OTHER_READ = "reads an array's value with {}; keep it an array, or read it outside the part that you would jit"


StaleCheck = Callable[[str], Note | None]
"""Takes the name of the jitted function being called, and returns a note if its trace is stale."""
_TESTS_FOR_TRACERS = re.compile("tracer|is_concrete|concretization", re.IGNORECASE)
_CATCHES_JAXS_ERROR = re.compile(r"\b(TypeError|JAXTypeError|Exception|BaseException)\b")
_LOGS = re.compile(r"(?:^|_)(?:p?print|display|log|write|report|show|debug|info|warn|warning)(?:_|$)")
_JAX_MODULES = ("jax", "jnp", "lax")
# These builtins turn plain Python values into other plain values, and never into a JAX array.
_PLAIN_BUILTINS = (
    "abs",
    "bool",
    "dict",
    "float",
    "int",
    "len",
    "list",
    "max",
    "min",
    "round",
    "sorted",
    "sum",
    "tuple",
)
_NUMBER_MODULES = ("math", "np", "numpy", "statistics")
_CONTAINERS = (
    *(ast.Tuple, ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    *(ast.keyword, ast.Starred, ast.Await),
)


class Pitfalls:
    """Collects the notes `host-read`, `constant` and `stale`, for lines of `file`."""

    def __init__(self, names: Names, file: str, check_stale: StaleCheck | None) -> None:
        self._names, self._file, self._check_stale = names, file, check_stale
        self._found: dict[tuple[str, object], Note] = {}
        self._reads: dict[sources.Traceback, str] = {}
        self._seen: weakref.WeakSet[jaxprs.Jaxpr] = weakref.WeakSet()

    def notes(self) -> list[Note]:
        for stack, how in self._reads.items():
            if not is_read_harmless(sites_of(stack), how):
                source = innermost(stack)
                who = "it" if source is None or source.file == self._file else f"{source},"
                what = _READS.get(how) or _OTHER_READ.format(how)
                text = None if source is None else source.text
                self._add(source, HOST_READ.at(None, text, who=who, what=what), stack)
        return list(self._found.values())

    def starting(self, call: jaxprs.Call) -> None:
        """Check a function that the user jitted, just before it runs."""
        name, jaxpr = call.params["name"], call.params["jaxpr"]
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            self._add(name, large_constants(name, jaxpr, self._names))
        if ("stale", name) not in self._found and self._check_stale:
            self._add(name, self._check_stale(name))

    def read(self) -> bool:
        """Note that Python is reading an array. Returns whether `jax.jit` would refuse that read."""
        if (how := sources.refused_read()) is None:
            return False
        self._reads[sources.stack_traceback()] = how
        return True

    def _add(self, about: object, note: Note | None, stack: sources.Traceback = None) -> None:
        """Keep the first note about each thing. It points at the line in `stack`, or else at the current line."""
        if note is not None and sum(kind == note.kind for kind, _ in self._found) < _MOST_OF_A_KIND:
            line = line_in(stack or sources.stack_traceback(), self._file)
            self._found.setdefault((note.kind, about), dataclasses.replace(note, line=line))


def large_constants(function: str, jaxpr: jaxprs.Jaxpr, names: Names) -> Note | None:
    """The note on the large arrays that a traced function closed over, if there are any."""
    found = {id(data): (data, aval) for data, aval in _large(jaxpr)}.values()
    if not found:
        return None
    described = [f"{_name(data, names)} ({type_text(aval)}, {size(arrays.nbytes(aval))})" for data, aval in found]
    return LARGE_CONSTANT.at(None, function=function, arrays=described)


def _name(data: Any, names: Names) -> str:
    # JAX holds a view of a NumPy array, and not the array itself.
    return names.of(data) or names.of(getattr(data, "base", None)) or names.of(getattr(data, "val", None)) or "an array"


@memos.by_identity
def _large(jaxpr: jaxprs.Jaxpr) -> list[tuple[Any, arrays.Aval]]:
    """The data and the type of each large constant or literal, at any depth."""
    own = [(data, var.aval) for var, data in jaxprs.constants(jaxpr)]
    own += [(a.val, a.aval) for equation in jaxpr.eqns for a in equation.invars if jaxprs.is_literal(a)]
    inner = [item for equation in jaxpr.eqns for body in jaxprs.nested(equation.params) for item in _large(body)]
    large = [(data, aval) for data, aval in own if arrays.is_array_type(aval) and arrays.nbytes(aval) >= _LARGE_BYTES]
    return large + inner


def is_read_harmless(sites: Sequence[Site], how: str) -> bool:
    """`sites` are the read and the calls that lead to it. `how` is the kind of read, from `sources.refused_read`."""
    if not sites:
        return False
    # A branch or a size decides what the program is, wherever the result goes.
    decides = how == "index" or (how == "bool" and sites[0].callee != "bool")
    return _is_guarded(sites) or (not decides and _only_logs(sites[0], sites[1:], set()))


def _is_guarded(sites: Sequence[Site]) -> bool:
    """Whether the code goes another way under `jax.jit`: it tests for a tracer, or catches JAX's error."""
    for site in sites:
        # Outside a function, only the statement that the read is in can guard it.
        scope = site.function if isinstance(site.function, FUNCTIONS) else [*site.outwards()][-1].node
        names = (getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(scope))
        if any(map(_TESTS_FOR_TRACERS.search, names)):
            return True
    return any(map(_is_caught, sites[0].outwards()))


def _is_caught(site: Site) -> bool:
    block = site.parent.node
    if not isinstance(block, ast.Try) or site.node not in block.body:
        return False
    handlers = (each for each in block.handlers if not isinstance(each.body[-1], ast.Raise))
    return any(each.type is None or _CATCHES_JAXS_ERROR.search(ast.unparse(each.type)) for each in handlers)


def _only_logs(site: Site, callers: Sequence[Site], followed: set[ast.AST], place: int | None = None) -> bool:
    """Whether an expression's value ends in text, a log or a history, and reaches no branch and no array work.

    Args:
        callers: The calls that lead to the expression's function, innermost first.
        followed: The uses of variables that were looked at already. New ones are added to the set.
        place: If the expression is a tuple, where the value is in it.
    """
    if _is_in_output(site):
        return True
    while _stays_plain(site):
        items: list[ast.AST] = [*site.parent.node.elts] if isinstance(site.parent.node, ast.Tuple) else []
        site, place = site.parent, items.index(site.node) if items else None
    match site.parent.node:
        case ast.Expr():
            return True
        case ast.Return() | ast.Lambda():
            # Before Python 3.12, a comprehension is a call too.
            outer = [caller for caller in callers if caller.function is not site.function]
            return bool(outer) and _only_logs(outer[0], outer[1:], followed, place)
        case ast.Assign([ast.Tuple(targets)]) if place is not None:
            return all(_is_kept_for_logs(site.at(each), callers, followed) for each in targets[place : place + 1])
        case ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target):
            return _is_kept_for_logs(site.at(target), callers, followed)
        case ast.Call(ast.Attribute(owner)) if _is_statement(site.parent) and _root(owner) not in _JAX_MODULES:
            return _decides_nothing(site.at(owner))  # As in `losses.append(...)` or `writer.add_scalar(...)`.
    return False


def _is_kept_for_logs(target: Site, callers: Sequence[Site], followed: set[ast.AST]) -> bool:
    """Whether the target of an assignment is an entry of a history, or a variable that is used, and only for logs."""
    if isinstance(target.node, ast.Subscript):
        return _decides_nothing(target)
    uses = _uses(target)
    new = [use for use in uses if use.node not in followed]
    followed.update(use.node for use in new)
    return bool(uses) and all(_only_logs(use, callers, followed) for use in new)


def _decides_nothing(history: Site) -> bool:
    """Whether a history is used in no condition, such as one for early stopping, and in no arithmetic on arrays."""
    return not any(_is_operand(use) or any(map(_is_condition, use.outwards())) for use in _uses(history))


def _is_operand(site: Site) -> bool:
    if _is_in_output(site):
        return False
    while _stays_plain(site):
        site = site.parent
    return isinstance(site.parent.node, ast.BinOp)


def _uses(target: Site) -> list[Site]:
    """The places in the same function that read an assigned target. For `history["loss"]`, those of `history`."""
    node = target.node
    while isinstance(node, ast.Subscript):
        node = node.value
    alike = (each for each in ast.walk(target.function) if type(each) is type(node))
    loads = (each for each in alike if isinstance(getattr(each, "ctx", None), ast.Load))
    return [target.at(each) for each in loads if ast.unparse(each) == ast.unparse(node)]


def _is_in_output(site: Site) -> bool:
    """Whether an expression is a part of some text or of a call like `print`, and not a condition there."""
    for around in site.outwards():
        match around.node:
            case ast.JoinedStr() | ast.BinOp(ast.Constant(str()), ast.Mod()):
                return True
            case ast.Call() if around.callee in ("format", "str", "repr"):
                return True
            case ast.Call(called) if _is_statement(around) and _root(called) not in _JAX_MODULES:
                return _LOGS.search(around.callee) is not None
        if isinstance(around.node, ast.stmt) or _is_condition(around):
            break
    return False


def _stays_plain(site: Site) -> bool:
    """Whether the expression around this one gives a plain Python value that is made from it."""
    match site.parent.node:
        case ast.BinOp(left, _, right):
            other = site.at(right if left is site.node else left)  # A variable may hold an array.
            return isinstance(other.node, ast.Constant) or other.callee in (*_PLAIN_BUILTINS, "item")
        case ast.Subscript(value) | ast.Attribute(value):
            return value is site.node
        case ast.Call(called):
            is_builtin = isinstance(called, ast.Name) and called.id in _PLAIN_BUILTINS
            return called is site.node or is_builtin or _root(called) in _NUMBER_MODULES
    return isinstance(site.parent.node, _CONTAINERS)


def _is_condition(site: Site) -> bool:
    return getattr(site.parent.node, "test", None) is site.node


def _is_statement(site: Site) -> bool:
    return isinstance(site.parent.node, ast.Expr)


def _root(node: ast.AST) -> str:
    """The variable that an expression such as `a.b[0]` starts with."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
