"""Telling from the user's source when reading an array's value is harmless, as it is for a log or behind a guard."""

import ast
import re
from collections.abc import Sequence

from tenzr_lab.introspect.parsing import FUNCTIONS, Site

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


def is_harmless(sites: Sequence[Site], how: str) -> bool:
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
