"""Which variables some statements read and assign, and which assignments an edit has made dead."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tenzr_lab.advice import syntax
from tenzr_lab.advice.syntax import File, Site


def assigned(statements: Sequence[ast.AST]) -> list[str]:
    """The variables that statements assign, in order, without those of a comprehension."""
    inner = [part.target for node in statements for part in ast.walk(node) if isinstance(part, ast.comprehension)]
    own = {name for target in inner for name in ast.walk(target)}
    stores = (part for node in statements for part in ast.walk(node) if isinstance(part, ast.Name) and part not in own)
    return syntax.variables(*stores, how=ast.Store)


def free_reads(node: ast.AST, bound: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Each read of a variable that does not belong to a function or a comprehension inside the node."""
    if isinstance(node, syntax.FUNCTIONS):
        defaults = (*node.args.defaults, *filter(None, node.args.kw_defaults))
        yield from (read for default in defaults for read in free_reads(default, bound))
        shared = _declared_outside(node)
        bound |= syntax.parameters(node.args) | (set(assigned([node])) - shared)
    elif hasattr(node, "generators"):
        yield from free_reads(node.generators[0].iter, bound)
        bound |= set(syntax.variables(*(generator.target for generator in node.generators)))
    match node:
        case ast.AugAssign(ast.Name() as name) | (ast.Name(_, ast.Load() | ast.Del()) as name) if name.id not in bound:
            yield name
    for child in ast.iter_child_nodes(node):
        yield from free_reads(child, bound)


def _declared_outside(function: ast.AST) -> set[str]:
    """The variables that a function declares `global` or `nonlocal`."""
    return {name for node in ast.walk(function) if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}


def reads(name: str, *nodes: ast.AST) -> bool:
    return any(read.id == name for node in nodes for read in free_reads(node))


def first_use(name: str, statements: Sequence[ast.stmt]) -> Literal["read", "assigned"] | None:
    """`read` if the statements may read a variable before they assign it, `assigned` if they assign it first."""
    for statement in statements:
        if isinstance(statement, ast.For) and not reads(name, statement.iter):
            if use := "assigned" if name in assigned([statement.target]) else first_use(name, statement.body):
                return use
        elif reads(name, statement):
            return "read"
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)) and name in assigned([statement]):
            return "assigned"
    return None


def is_read_after(statement: Site, name: str) -> bool:
    """Whether the value that a variable has after a statement may be read in the same function or cell."""
    scope = statement.function
    inner = (node for node in ast.walk(scope) if isinstance(node, syntax.FUNCTIONS) and node is not scope)
    if any(reads(name, function) and not statement.contains(statement.at(function)) for function in inner):
        return True
    for site in (site for site in statement.outwards() if isinstance(site.node, ast.stmt)):
        if site.node is scope:
            break
        block, around = syntax.block_of(site), site.parent.node
        if use := first_use(name, block[block.index(site.node) + 1 :]):
            return use == "read"
        is_tested = isinstance(around, ast.While) and reads(name, around.test)
        if is_tested or (isinstance(around, (ast.For, ast.While)) and first_use(name, around.body) == "read"):
            return True
    return False


def is_read_in_another_cell(name: str, cell: File) -> bool:
    """Whether another cell reads a variable without assigning it first, as an earlier form of this cell would."""
    return any(file is not cell and first_use(name, file.tree.body) == "read" for file in syntax.cells_with(name))


def without_dead_lines(old: File, text: str, may_go: Callable[[str], bool]) -> str:
    """Edited text, without the assignments whose values only the replaced code read.

    Args:
        may_go: Says whether a variable of the top level may be left unset.
    """
    were_read = {_identity(site) for site, name in _assignments(old) if is_read_after(site, name)}
    while True:
        new = File(old.name, text)
        dead = (
            site
            for site, name in _assignments(new)
            if _identity(site) in were_read and not is_read_after(site, name) and len(syntax.block_of(site)) > 1
            if site.function is not new.tree or may_go(name)
        )
        if (site := next(dead, None)) is None:
            return text
        first, _, last, _ = syntax.span_of(site.node)
        text = "\n".join([*new.lines[: first - 1], *new.lines[last:]])


def _assignments(file: File) -> Iterator[tuple[Site, str]]:
    """The statements that assign one variable and have their lines to themselves, each with that variable."""
    for node in file.parents:
        match node:
            case ast.Assign([ast.Name(name)]) if not isinstance(file.parents[node], ast.ClassDef):
                first, start, last, end = syntax.span_of(node)
                before, after = file.lines[first - 1].encode()[:start], file.lines[last - 1].encode()[end:]
                site = Site(file, node)
                is_shared = name in _declared_outside(site.function)
                if not before.strip() and after.strip()[:1] in (b"", b"#") and not is_shared:
                    yield site, name


def _identity(site: Site) -> tuple[str, ...]:
    """A key that tells a statement from the others of its file, and stays the same when an edit moves it."""
    return *(getattr(outer.node, "name", "") for outer in site.outwards()), ast.dump(site.node)


def is_temporary(name: str, cell: File) -> bool:
    """Whether a cell sets a variable only as a loop's index, or in order to compute another variable."""
    is_index = any(isinstance(node, ast.For) and name in assigned([node.target]) for node in cell.parents)
    return is_index or reads(name, cell.tree)
