"""Proposing a formula in place of an op, with the user's own names for the values that it uses."""

import ast
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_lab.advice import syntax
from tenzr_lab.advice.proposal import Proposal, SearchedProgram
from tenzr_lab.advice.scopes import Scope
from tenzr_lab.advice.syntax import Site
from tenzr_lab.program.ir import Atom, Constant, Op, Value

# Functions whose first two arguments reach their ops in that order.
_IN_ORDER = frozenset(
    "add divide dot dot_general inner kron matmul multiply outer subtract tensordot vdot".split()  # noqa: SIM905
)
# Functions whose only array is their first argument.
_FIRST_IS_ARRAY = ("broadcast_to", "expand_dims", "moveaxis", "reshape", "sort", "sum", "swapaxes", "transpose")


class PatternValue(NamedTuple):
    """A value, and an op of the pattern that reads it. The op's source says what the user calls the value."""

    atom: Atom
    reader: Op


@dataclasses.dataclass
class Holes:
    """Gives each operand of a formula its placeholder: `_0`, `_1` and so on."""

    operands: list[PatternValue] = dataclasses.field(default_factory=list)

    def of(self, atom: Atom, reader: Op) -> str:
        if all(known.atom is not atom for known in self.operands):
            self.operands.append(PatternValue(atom, reader))
        return f"_{[known.atom for known in self.operands].index(atom)}"


def propose(
    subject: SearchedProgram, scope: Scope, root: Op, formula: str, holes: Holes, saving: float, caveat: str = ""
) -> Iterator[Proposal]:
    """The proposal to compute an op's result by a formula, if the user could write that formula at the op's place.

    `saving` is for one run of the scope. Under a gradient, the backward pass is taken to save twice as much again.
    """
    if (site := expression_site(scope, root)) is None:
        return
    names = [spell(scope, operand, root) for operand in holes.operands]
    if None in names or len(set(names)) < len(names):
        return
    edit = syntax.replacing(site, subject.fill(site, formula, [name or "" for name in names]))
    saving *= scope.runs * (3 if "jvp" in scope.transforms(root) else 1)
    if site.function is not site.file.tree and re.search(r"None|\.T\b|axis|\.sum\(|einsum|reshape", formula):
        caveat = f"{caveat} It is written for arrays with as many axes as they have in this cell.".lstrip()
    yield Proposal(site, (edit,), saving=saving, caveat=caveat, line=subject.line_of(scope, root))


def last_of_expression(scope: Scope, op: Op) -> Op:
    """The op itself, or the transposition of its result that the same expression made, as `einsum` does."""
    user = scope.only_user(op.outputs[0])
    if user is not None and user.name == "transpose" and syntax.own_sites(user) == syntax.own_sites(op):
        return user
    return op


def expression_site(scope: Scope, op: Op) -> Site | None:
    """The expression whose value is an op's result. None if the op is only a step inside a library's function."""
    sites = syntax.own_sites(op)
    if not sites or not isinstance(sites[0].node, ast.expr):
        return None
    is_inner_step = any(syntax.own_sites(user) == sites for user in scope.users(op.outputs[0]))
    return None if is_inner_step and not scope.transforms(op) else sites[0]


def spell(scope: Scope, operand: PatternValue, root: Op) -> str | None:
    """An expression that gives a value at the place of the op `root`, if there is one."""
    at, read = syntax.own_sites(root), syntax.own_sites(operand.reader)
    if read and read[1:] == at[1:] and read[0].function is at[0].function:
        if _has_two_names(operand, read[0]):
            return None
        node = _operand_node(scope, operand, read)
        if node is not None and is_unchanged(node, read[0].statement.line, at[0]):
            return read[0].file.text_of(node)
    # A constant may have another value in another run.
    return None if isinstance(operand.atom, Constant) else _variable(scope, operand.atom, at)


def _has_two_names(operand: PatternValue, site: Site) -> bool:
    """Whether an op reads the value as both `A` and `B`. In another run those may be two arrays."""
    names = {node.id for node in _operand_nodes(site) if isinstance(node, ast.Name)}
    return len(names) > 1 and sum(atom is operand.atom for atom in operand.reader.inputs) > 1


def _operand_node(scope: Scope, operand: PatternValue, read: list[Site]) -> ast.expr | None:
    """The part of the reading op's expression that gave the value. `read` has the sites of that op."""
    site, (atom, op) = read[0], operand
    nodes = _operand_nodes(site)
    if (producer := scope.producer.get(atom)) is not None:
        made = syntax.own_sites(producer)
        if made == read:
            return None
        if (made_at := _in_same_frame(made, read)) is not None:
            inside = [node for node in nodes if site.at(node).contains(made_at)]
            if inside:
                return inside[0]
    if len(nodes) == 1 or (nodes and not isinstance(site.node, ast.BinOp) and len(op.inputs) == 1 and op.is_call):
        return nodes[0] if atom is op.inputs[0] or isinstance(site.node, ast.Call) else None
    if len(nodes) >= 2 and (isinstance(site.node, ast.BinOp) or site.callee in _IN_ORDER):
        while len(op.inputs) == 1 and (users := scope.users(op.outputs[0])) and syntax.own_sites(users[0]) == read:
            atom, op = op.outputs[0], users[0]
        return nodes[op.inputs.index(atom)] if len(op.inputs) == 2 else None
    if site.callee == "einsum":
        return _einsum_operand(scope, operand, site, nodes)
    return nodes[0] if nodes and atom is op.inputs[0] and site.callee in _FIRST_IS_ARRAY else None


def _in_same_frame(made: Sequence[Site], at: Sequence[Site]) -> Site | None:
    """Where the op behind `made` was written, within the function call that `at` is in; None if outside it."""
    extra = len(made) - len(at)
    return made[extra] if extra >= 0 and made[extra + 1 :] == at[1:] else None


def _operand_nodes(site: Site) -> list[ast.expr]:
    """The parts of an expression that may be arrays."""
    match site.node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.UnaryOp(_, value) | ast.Attribute(value) | ast.Subscript(value):
            return [value]
        case ast.Call(called, arguments):
            given = [node for node in arguments if not isinstance(node, ast.Constant)]
            return (
                [called.value, *given] if isinstance(called, ast.Attribute) and not _is_module(called.value) else given
            )
    return []


def _is_module(node: ast.expr) -> bool:
    return re.fullmatch(r"(jax|jnp|jsp|lax|nn|np|numpy|linalg|jla|la)(\.\w+)*", ast.unparse(node)) is not None


def _einsum_operand(scope: Scope, operand: PatternValue, site: Site, nodes: list[ast.expr]) -> ast.expr | None:
    """The argument of `einsum` that gave a value. It reorders its operands, so this rules out all the others."""
    others = [atom for atom in operand.reader.inputs if atom is not operand.atom]
    made = [place for atom in others if atom in scope.producer for place in syntax.own_sites(scope.producer[atom])]
    names = {_variable(scope, atom, syntax.own_sites(operand.reader)) for atom in others if isinstance(atom, Value)}
    left = [n for n in nodes if not any(map(site.at(n).contains, made)) and site.file.text_of(n) not in names]
    return left[0] if len(left) == 1 else None


def _variable(scope: Scope, value: Value, at: list[Site]) -> str | None:
    """The variable or the parameter that holds a value at a site."""
    if (producer := scope.producer.get(value)) is not None:
        site = _in_same_frame(syntax.own_sites(producer), at)
        if site is None or len(producer.outputs) > 1:
            return None
        match site.parent.node:
            case ast.Assign([ast.Name() as target]) if site.function is at[0].function and site.line < at[0].line:
                return target.id if is_unchanged(target, site.line + 1, at[0]) else None
        return None
    try:
        node = ast.parse(value.name, mode="eval").body
    except SyntaxError:
        return None
    function = at[0].function
    if len(at) != 1 or scope.is_loop_body:
        return None
    if isinstance(function, syntax.FUNCTIONS) and syntax.variables(node)[0] not in syntax.parameters(function.args):
        return None
    return value.name if is_unchanged(node, 0, at[0]) else None


def is_unchanged(expression: ast.AST, line: int, site: Site) -> bool:
    """Whether no variable of an expression is assigned, whole or in part, from a line up to the statement of a site."""
    names, end = set(syntax.variables(expression)), site.statement.line
    stores = (node for node in syntax.stores(site.function) if line <= syntax.span_of(node)[0] < end)
    changed = (syntax.variables(node)[:1] for node in stores)
    return line <= end and all(map(names.isdisjoint, changed))
