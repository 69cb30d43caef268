"""Python loops: finding those that a program's ops were repeated by, and reading what their bodies do.

A loop leaves no op of its own. It shows as one expression that made the same op many times.
"""

import ast
import collections
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from tenzr_lab import units
from tenzr_lab.advice import flow, syntax
from tenzr_lab.advice.guesses import guess_dispatch, guess_seconds
from tenzr_lab.advice.proposal import UNKNOWN, Proposal, SearchedProgram
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.advice.syntax import COMPREHENSIONS, Edit, File, Site
from tenzr_lab.program.ir import Op, count_ops

_LEAST_STEPS = 10  # A shorter loop costs little, eagerly or unrolled.
_LEAST_OPS_TO_COMPILE = 60  # A smaller function compiles too quickly to gain from losing its loop.
_MANY_ROUNDS = 1000  # Fewer calls of a jitted function are likely to be batches.
_EAGER_OPS_BESIDE_A_JITTED_STEP = 8  # Fewer only fetch a batch, split a key or add up a loss.
_MAX_SITES = 16  # In each function, only so many of the most repeated expressions are looked at.
_MOVES = ("broadcast_in_dim", "convert_element_type", "dynamic_slice", "gather", "reshape", "slice", "squeeze")
_EXITS_AND_DECLARATIONS = (
    ast.Break,
    ast.Continue,
    ast.Return,
    ast.Yield,
    ast.YieldFrom,
    ast.Await,
    ast.Global,
    ast.Nonlocal,
)


@dataclasses.dataclass(frozen=True)
class Repeated:
    """One of the many ops that an expression made."""

    scope: Scope
    op: Op
    sites: Sequence[Site]
    is_eager: bool


def repeated_ops(subject: SearchedProgram) -> Iterator[Repeated]:
    """One op for each expression that ran many times."""
    for scope in subject.scopes:
        is_one_step = scope.outer is None and subject.record.is_iteration
        if len(scope.ops) < _LEAST_STEPS and not is_one_step:
            continue
        groups = collections.defaultdict(list)
        for op in scope.ops:
            if op.source is not None and "transpose" not in op.name_stack.transforms:
                groups[op.source, op.operator.digest].append(op)
        often = (ops for ops in groups.values() if is_one_step or _steps(scope, ops) >= _LEAST_STEPS)
        by_site = {syntax.site_of(ops[-1]): ops for ops in sorted(often, key=len)}
        for ops in sorted(by_site.values(), key=len, reverse=True)[:_MAX_SITES]:
            if sites := syntax.own_sites(ops[-1]):
                yield Repeated(scope, ops[-1], sites, scope.outer is None and subject.is_eager)


def _steps(scope: Scope, ops: Sequence[Op]) -> float:
    """Roughly how many steps of a loop made these ops of one line. A derivative adds several ops to each step."""
    return len(ops) / (4 if "jvp" in scope.transforms(ops[0]) else 1)


def python_loops(subject: SearchedProgram) -> Iterator[tuple[Repeated, Site]]:
    """Each loop or comprehension that repeated ops ran in, outermost first."""
    seen = set()
    for repeated in repeated_ops(subject):
        for loop in reversed(syntax.loops_around(repeated.op)):
            if loop not in seen:
                seen.add(loop)
                yield repeated, loop


def line_of(subject: SearchedProgram, repeated: Repeated, site: Site) -> int | None:
    """A site's line if it is in the cell, and otherwise the line of the cell that led to the repeated op."""
    return site.line if site.file.name == subject.file else subject.line_of(repeated.scope, repeated.op)


def proposal(
    subject: SearchedProgram, repeated: Repeated, loop: Site, edit: Edit, share_of_work: float = 0.0
) -> Iterator[Proposal]:
    """The proposal to replace a loop. It saves the time to start the loop's ops, and some share of their work."""
    line = line_of(subject, repeated, loop)
    if repeated.is_eager:
        ops = subject.ops_inside[loop]
        saving = guess_dispatch(ops) + share_of_work * guess_seconds(ops)
        is_large = is_mostly_eager(ops) or (share_of_work and subject.record.stretch.repeats >= _MANY_ROUNDS)
        yield Proposal(loop, (edit,), saving=saving, line=line, cause=cause(subject, ops) if is_large else "")
    elif count_ops(repeated.scope.ops) >= _LEAST_OPS_TO_COMPILE:
        yield Proposal(loop, (edit,), ("time", "compile"), line=line)


def is_mostly_eager(ops: Sequence[Op]) -> bool:
    """Whether much of the arithmetic runs outside jit. That is false for a loop around a jitted step."""
    steps = sum(op.is_call and not is_library_call(op) for op in ops)
    computing = [op for op in ops if op.outputs and str(op.dtype).startswith(("float", "bfloat", "complex"))]
    return sum(op.name not in _MOVES for op in computing) > steps * _EAGER_OPS_BESIDE_A_JITTED_STEP


def cause(subject: SearchedProgram, ops: Sequence[Op]) -> str:
    repeats = subject.record.stretch.repeats
    each = f" in each of {repeats:,} rounds" if repeats > 1 else ""
    return f"Python starts {units.count(len(ops), 'small operation')}{each}, one by one and outside jit."


def appended(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    """For `name.append(value)`, the name and the value."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value], [])):
            return name, value
    return None


def array_read(expression: ast.expr) -> tuple[str, ast.expr] | None:
    """For `float(x)`, `int(x)` or `x.item()`, the function's name and `x`."""
    match expression:
        case ast.Call(ast.Name("float" | "int" as how), [array], []):
            return how, array
        case ast.Call(ast.Attribute(array, "item" as how), [], []):
            return how, array
    return None


@dataclasses.dataclass(frozen=True)
class Rows:
    """The things that a loop goes over, as arrays with one row per step."""

    parameters: list[str]
    """The name that a step gives its row of each array."""
    arrays: list[str]
    indices: str | None = None
    """For a loop over a range, its numbers as an array."""
    length: str | None = None
    """For a loop that only counts, how many steps it takes."""
    subscripts: dict[str, str] = dataclasses.field(default_factory=dict)
    """Expressions such as `X[i]`, and the parameters that take their place."""

    def rewritten(self, node: Any) -> Any:
        """A copy of some code, with the parameters in place of the `subscripts`."""
        subscripts = self.subscripts

        class WithRows(ast.NodeTransformer):
            def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
                name = subscripts.get(ast.unparse(node))
                return self.generic_visit(node) if name is None else ast.copy_location(ast.Name(name, ast.Load()), node)

        return WithRows().visit(copy.deepcopy(node))


def rows_of(
    subject: SearchedProgram, site: Site, target: ast.expr, iterable: ast.expr, code: Sequence[ast.AST]
) -> list[Rows]:
    """The ways to give a loop's steps their rows, the most readable first. `code` is what a step runs."""
    arange = f"{subject.module('jnp', site)}.arange"
    match target, iterable:
        case _, ast.Call(ast.Name("tqdm") | ast.Attribute(_, "tqdm")):
            return []  # Its progress bar would be lost.
        case ast.Name(index), ast.Call(ast.Name("range"), bounds, []):
            indices = f"{arange}({', '.join(map(ast.unparse, bounds))})"
            uses = [n for part in code for n in ast.walk(part) if isinstance(n, ast.Name) and n.id == index]
            length = ast.unparse(bounds[0]) if len(bounds) == 1 and not uses else None
            by_index = Rows([index], [indices], indices, length)
            arrays = _indexed_by(index, code) if len(bounds) == 1 else []
            if not arrays or len(arrays) < len(uses):
                return [by_index]
            arrays = list(dict.fromkeys(arrays))
            preferred = ["row"] if len(arrays) == 1 else []
            names = [syntax.unused_name(site, *preferred, f"{array}_{index}") for array in arrays]
            subscripts = {f"{array}[{index}]": name for array, name in zip(arrays, names, strict=True)}
            return [Rows(names, arrays, indices, subscripts=subscripts), by_index]
        case ast.Tuple([ast.Name(index), ast.Name(row)]), ast.Call(ast.Name("enumerate"), [array], []):
            indices = f"{arange}(len({ast.unparse(array)}))"
            return [Rows([index, row], [indices, ast.unparse(array)], indices)]
        case ast.Tuple(rows), ast.Call(ast.Name("zip"), zipped) if len(rows) == len(zipped):
            if all(isinstance(row, ast.Name) for row in rows) and not any(_is_list(subject, site, a) for a in zipped):
                return [Rows([*map(ast.unparse, rows)], [*map(ast.unparse, zipped)])]
        case ast.Name(row), _ if not _is_list(subject, site, iterable):
            return [Rows([row], [ast.unparse(iterable)])]
    return []


def _indexed_by(index: str, code: Sequence[ast.AST]) -> list[str]:
    """The variable of each `X[index]` in some code, unless the code assigns it."""
    assigned = syntax.variables(*code, how=ast.Store)
    return [
        node.value.id
        for part in code
        for node in ast.walk(part)
        if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)
        if ast.unparse(node.slice) == index and node.value.id not in assigned
    ]


def _is_list(subject: SearchedProgram, site: Site, node: ast.expr) -> bool:
    """Whether a loop surely goes over something other than an array, such as a model's layers."""
    if (value := subject.value_of(site.at(node))) is not UNKNOWN:
        return not hasattr(type(value), "shape")
    is_from_a_dict = site.at(node).callee in ("items", "values", "keys")
    return is_from_a_dict or isinstance(node, (ast.List, ast.Tuple, *COMPREHENSIONS))


@dataclasses.dataclass(frozen=True)
class Collected:
    """A variable that takes one value from each step."""

    name: str
    value: ast.expr
    how: Literal["append", "add", "set", "store", "last"]
    read: str = ""
    """For `append`, the function with which Python read each value, if it did."""
    index: tuple[str | None, ...] = ()
    """For `set` and `store`, the place of each value, with None for the loop's counter."""

    def finish(self, stacked: str, rows: Rows) -> str:
        """The statement that sets the variable from all the values of the steps; empty if none is needed."""
        if self.how == "add":
            return f"{self.name} = {self.name} + {stacked}.sum(axis=0)"
        if self.how in ("set", "store"):
            inner = sum("arange(" in (part or "") for part in self.index)  # An inner loop has been taken away.
            counter = f"{rows.indices}[:{', None' * inner}]" if inner else str(rows.indices)
            index = ", ".join(part or counter for part in self.index)
            if self.how == "set":
                return f"{self.name} = {self.name}.at[{index}].set({stacked})"
            return f"{self.name}[{index}] = {stacked}"
        if self.read:
            cast = "" if self.read == "item" else f".astype({self.read})"
            return f"{self.name} = {stacked}{cast}.tolist()"
        if self.how == "last":
            return f"{self.name} = {stacked}[-1]"
        return "" if stacked == self.name else f"{self.name} = {stacked}"


@dataclasses.dataclass(frozen=True)
class LoopBody:
    """The body of a `for` statement, taken apart so that it can be written as a function for one step."""

    loop: Site
    first: ast.stmt
    """The first statement to replace: the loop, or the empty lists just before it."""
    statements: list[ast.stmt]
    carried: list[str]
    """The variables that a step reads as the step before left them."""
    collected: list[Collected]

    def edit(self, text: str) -> Edit:
        return Edit(self.loop.at(self.first), text, self.loop.node)


def read_body(loop: Site, *, collects: bool) -> LoopBody | None:
    """Take a loop's body apart. None if the loop can end early, or has a statement that does more than assign.

    Args:
        collects: Whether `total += x` and `out = out.at[i].set(x)` count as collecting, and not as carrying.
    """
    node = loop.node
    if (
        not isinstance(node, ast.For)
        or node.orelse
        or any(isinstance(part, _EXITS_AND_DECLARATIONS) for part in ast.walk(node))
    ):
        return None
    if any(loop.at(part).callee == "print" for part in ast.walk(node)):
        return None
    block = syntax.block_of(loop)
    before = block[: block.index(node)]
    statements, collected = list[ast.stmt](), list[Collected]()
    for index, statement in enumerate(node.body):
        item, later = _collected(statement, node, collects), node.body[index + 1 :]
        others = [*node.body[:index], *later]
        if item is None or item.name in syntax.variables(item.value, node.iter, *others):
            if isinstance(statement, ast.Expr):
                return None
            statements.append(statement)
        elif item.how == "append" and not _starts_empty(item.name, before):
            return None
        elif set(syntax.variables(item.value)).isdisjoint(syntax.variables(*later, how=ast.Store)):
            collected.append(item)
        else:  # A later statement would change the value, so it is held until the step returns.
            held = syntax.unused_name(loop, f"{item.name}_item")
            statements += ast.parse(f"{held} = {ast.unparse(item.value)}").body
            collected.append(dataclasses.replace(item, value=ast.parse(held, mode="eval").body))

    assigned, targets = flow.assigned(statements), syntax.variables(node.target)
    carried = [name for name in assigned if name not in targets and flow.first_use(name, node.body) == "read"]
    if any(flow.is_read_after(loop, name) for name in targets):
        return None
    for name in (name for name in assigned if name not in (*carried, "_")):
        # The cell's result is what it sets and never reads.
        is_result = loop.function is loop.file.tree and name in syntax.variables(node) and not flow.reads(name, node)
        if is_result or flow.is_read_after(loop, name):
            collected.append(Collected(name, ast.parse(name, mode="eval").body, "last"))
    first: ast.stmt = node
    while before and any(item.how == "append" and _starts_empty(item.name, before[-1:]) for item in collected):
        if not {item.name for item in collected}.issuperset(syntax.variables(before[-1])):
            break
        first = before.pop()
    return LoopBody(loop, first, statements, carried, collected)


def _collected(statement: ast.stmt, loop: ast.For, collects: bool) -> Collected | None:
    """The variable that a statement collects a value into, if that is all it does."""
    if (found := appended(statement)) is not None:
        read, value = array_read(found[1]) or ("", found[1])
        return Collected(found[0], value, "append", read)
    match statement if collects else None:
        case ast.AugAssign(ast.Name(name), ast.Add(), value):
            return Collected(name, value, "add")
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(left), ast.Add(), value)) if left == name:
            return Collected(name, value, "add")
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Subscript(at, index), "set"), [value])):
            return _placed(Collected(name, value, "set"), index, loop) if ast.unparse(at) == f"{name}.at" else None
        case ast.Assign([ast.Subscript(ast.Name(name), index)], value):
            return _placed(Collected(name, (array_read(value) or ("", value))[1], "store"), index, loop)
    return None


def _placed(item: Collected, index: ast.expr, loop: ast.For) -> Collected | None:
    """The item with its index. None unless the loop's counter is the only part of the index that changes."""
    parts, counter = getattr(index, "elts", [index]), syntax.variables(loop.target)[0]
    assigned = set(flow.assigned([loop]))
    changing = [ast.unparse(part) for part in parts if not assigned.isdisjoint(syntax.variables(part))]
    if changing != [counter] or not ast.unparse(loop.iter).startswith(("range(", "enumerate(")):
        return None
    return dataclasses.replace(item, index=tuple(None if text == counter else text for text in map(ast.unparse, parts)))


def _starts_empty(name: str, before: Sequence[ast.stmt]) -> bool:
    """Whether the last of some statements to mention a variable makes it an empty list."""
    match next((statement for statement in reversed(before) if name in syntax.variables(statement)), None):
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return (name, "[]") in zip(map(ast.unparse, targets), map(ast.unparse, values), strict=False)
        case ast.Assign([ast.Name()], ast.List([])):
            return True
    return False


def definition(
    file: File, name: str, parameters: Sequence[str], rows: Rows, statements: Sequence[ast.stmt], returned: str
) -> list[str]:
    """The lines of a function that is one step of a loop."""
    body = [*(ast.unparse(rows.rewritten(statement)) for statement in statements), f"return {returned}"]
    return [f"def {name}({', '.join(parameters)}):", *syntax.indented(file, "\n".join(body)).splitlines()]
