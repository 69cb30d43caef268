"""Rules that save work in the factorisation of a matrix."""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import flow, formulas, syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, is_library_call
from tenzr_lab.advice.selections import selection_of
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.program.ir import Op, Value, shape_of

_FACTORISING = "solve _solve inv cholesky _cholesky eigh _eigh svd qr _qr pinv _pinv expm".split()  # noqa: SIM905
_LEAST_STEPS = 4  # One factorisation is still needed, so fewer steps gain little.
_IN_ANOTHER_CELL = "The factors must be computed again if the matrix changes."
_ON_THE_OBJECT = "The object keeps the factors, so make a new one if the matrix changes."
_FIELDS = {"U": 0, "S": 1, "Vh": 2, "Q": 0, "R": 1}  # The place of each named factor among the results.
_RANKS = {"svd": [0, -1, 0], "qr": [0, 0]}  # Each factor's rank, minus the matrix's.


@rule(
    "inverse",
    "An inverse is found by solving one system for every column of the identity. "
    "Solving for the right-hand side itself skips that work, and is usually more accurate too.",
)
def inverse_to_solve(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jnp.linalg.inv(A) @ b` → `jnp.linalg.solve(A, b)`."""
    for scope, inverse in subject.written("inv"):
        root = scope.only_user(inverse.outputs[0])
        if root is None or root.name != "dot_general" or not is_library_call(inverse):
            continue
        side = root.inputs.index(inverse.outputs[0])
        other, contracted = root.inputs[1 - side], root.call.params["dimension_numbers"][0]
        rank = len(shape_of(other))
        if other is inverse.outputs[0] or len(inverse.shape or ()) != 2 or rank > 2 or not contracted[0]:
            continue
        holes = formulas.Holes()
        a = holes.of(inverse.inputs[0], inverse) + (".T" if tuple(contracted[side]) == (0,) else "")
        b = holes.of(other, root) + (".T" if rank == 2 and tuple(contracted[1 - side]) == (1,) else "")
        formula = f"jnp.linalg.solve({a}, {b})" + (".T" if rank == 2 and side == 1 else "")
        yield from formulas.propose(subject, scope, root, formula, holes, guess_seconds([inverse]) / 2)


@rule(
    "repeated-factorisation",
    "Every step factorises the same matrix again, and the factorisation costs far more than using it. "
    "Done once before the loop, it leaves each step only the cheap part.",
    cause="The same matrix is factorised again in every step.",
)
def repeated_factorisation(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jnp.linalg.solve(A, b)` in every step of a loop → factorise `A` once, before the loop."""
    for scope in subject.having(*_FACTORISING):
        ops = [op for op in scope.written(*_FACTORISING) if is_library_call(op) and op.inputs]
        for op in ops:
            repeats = sum(other.inputs[0] is op.inputs[0] and other.source == op.source for other in ops)
            is_repeated = scope.runs * repeats >= _LEAST_STEPS or subject.record.is_iteration
            if is_repeated and (site := syntax.site_of(op)) is not None and isinstance(site.node, ast.Call):
                yield from _hoisted(subject, scope, op, site)


def _hoisted(subject: SearchedProgram, scope: Scope, op: Op, site: Site) -> Iterator[Proposal]:
    """The proposal to factorise before the loop, or in a cached property of the object whose method does it."""
    assert isinstance(site.node, ast.Call)
    arguments, is_solve = site.node.args, site.callee == "solve"
    if not arguments or (is_solve and len(arguments) != 2):
        return
    invariant = arguments[0] if is_solve else site.node
    name = syntax.unused_name(site, *(("lu", "factors") if is_solve else (f"{site.callee}_once",)))
    once = site.text
    if is_solve:
        once = subject.fill(site, "jax.scipy.linalg.lu_factor(_0)", [site.at(invariant).text])
    caveat, needed = "", set(syntax.variables(invariant))
    if _is_changed_in_a_loop(op, invariant):
        return
    if (step := _step_around(site, needed)) is not None:
        later = (cell for name in needed for cell in syntax.cells_after(step.file, name))
        is_earlier = step.function is step.file.tree and step.file.name != subject.file
        if is_earlier and syntax.is_cell(step.file.name) and any(needed & _stored(cell.tree) for cell in later):
            return  # Where the factors would be computed, the matrix is not yet the one that is solved.
        before = Edit(step, f"{name} = {once}", adds="before")
        caveat = _IN_ANOTHER_CELL if isinstance(step.node, ast.FunctionDef) and step.function is step.file.tree else ""
    elif (owner := _owner(site, needed)) and subject.is_eager and scope.outer is None and not scope.transforms(op):
        cached = f"@{subject.module('functools', site)}.cached_property\ndef {name}({owner}):\n    return {once}\n"
        before, name, caveat = Edit(site.at(site.function), cached, adds="before"), f"{owner}.{name}", _ON_THE_OBJECT
    else:
        return
    if is_solve:
        name = subject.fill(site, "jax.scipy.linalg.lu_solve(_0, _1)", [name, site.at(arguments[1]).text])
    saving, line = 0.8 * scope.runs * guess_seconds([op]), subject.line_of(scope, op)
    yield Proposal(site, (before, Edit(site, name)), saving=saving, caveat=caveat, line=line)


def _stored(code: ast.AST) -> set[str]:
    """The variables and attributes that some code assigns, whole or in part."""
    found = set()
    for target in syntax.stores(code):
        while isinstance(target, ast.Subscript):
            target = target.value
        found.add(getattr(target, "id", None) or getattr(target, "attr", ""))
    return found


def _is_changed_in_a_loop(op: Op, invariant: ast.expr) -> bool:
    """Whether the innermost loop around an op changes the matrix. It may be a caller's, if that sees the matrix."""
    site, loops = syntax.own_sites(op)[0], syntax.loops_around(op)
    attributes = {node.attr for node in ast.walk(invariant) if isinstance(node, ast.Attribute)}
    own = syntax.local_names(site.function) if site.function is not site.file.tree else set()
    names = {*syntax.variables(invariant), *attributes}
    return any(_stored(loop.node) & (names if loop.contains(site) else names - own) for loop in loops[:1])


def _owner(site: Site, needed: set[str]) -> str | None:
    """In a method, the name of its object, if the matrix depends on none of its other variables."""
    method = site.function
    if not isinstance(method, ast.FunctionDef) or not isinstance(site.file.parents[method], ast.ClassDef):
        return None
    first = [parameter.arg for parameter in method.args.args[:1]]
    return first[0] if first and needed & syntax.local_names(method) == {*first} and not method.decorator_list else None


def _step_around(site: Site, needed: set[str]) -> Site | None:
    """The statement with the innermost loop or function around a site, if none of these variables changes in it."""
    for outer in site.outwards():
        if isinstance(outer.node, (*syntax.FUNCTIONS, ast.For, ast.While, *syntax.COMPREHENSIONS)):
            changed = syntax.local_names(outer.node)
            if isinstance(outer.node, syntax.FUNCTIONS):  # It may be called long after it is defined.
                block = syntax.block_of(outer.statement)
                changed.update(flow.assigned(block[block.index(outer.statement.node) :]))
            is_in_class = isinstance(outer.statement.parent.node, ast.ClassDef)
            return outer.statement if needed.isdisjoint(changed) and not is_in_class else None
    return None


@rule(
    "thin-factorisation",
    "A full SVD or QR also computes basis vectors that the code then cuts off or never reads. "
    "It runs in a library that the compiler cannot trim, so the smaller form has to be asked for.",
    cause="A full factorisation is computed, and most of it is cut off or never read.",
)
def thin_factorisation(subject: SearchedProgram) -> Iterator[Proposal]:
    """`svd(A)` → `svd(A, full_matrices=False)`, and `qr(A, mode="complete")` → `qr(A)`, if the rest is unused."""
    for scope, op in subject.written("svd", "qr", "_qr", "_svd"):
        site = syntax.site_of(op)
        if not is_library_call(op) or site is None or site.callee not in ("svd", "qr"):
            continue
        # Under `grad` or `jvp` a call has further results, and some options return other things than factors.
        rank = len(shape_of(op.inputs[0])) if op.inputs else 0
        if [len(value.shape) - rank for value in op.outputs] != _RANKS[site.callee]:
            continue
        thrown_away = _thrown_away(op, site)
        used = [v for v in op.outputs if scope.users(v) or (scope.is_kept(v) and v not in thrown_away)]
        least = min(shape_of(op.inputs[0])[-2:])
        edit = _values_only(site) if site.callee == "svd" and used == [op.outputs[1]] else None
        is_full = any(_is_full(op, value, least) for value in op.outputs)
        if edit is None and is_full and all(_is_cut(scope, op, value, least) for value in used):
            edit = _thin(site)
        if edit is not None:
            saving = scope.runs * guess_seconds([op]) / 2
            yield Proposal(site, (edit,), ("time", "memory"), saving, line=subject.line_of(scope, op))


def _thrown_away(op: Op, site: Site) -> frozenset[Value]:
    """The factors that the code never looks at. A recorded cell has them among its outputs all the same."""
    match site.parent.node:
        case ast.Subscript(_, ast.Constant(int(index))):
            wanted = [index]
        case ast.Attribute(_, name) if name in _FIELDS:
            wanted = [_FIELDS[name]]
        case ast.Assign([ast.Tuple(targets)]):
            read, is_local = syntax.variables(site.function, how=ast.Load), site.function is not site.file.tree
            names = enumerate(map(ast.unparse, targets))
            wanted = [index for index, name in names if name in read or not (is_local or name == "_")]
        case _:
            return frozenset()
    return frozenset(value for index, value in enumerate(op.outputs) if index not in wanted)


def _spare_axis(op: Op, value: Value) -> int:
    """The axis of a factor that the thin form shortens: the first factor's columns, and the last one's rows."""
    return -2 if value is op.outputs[-1] else -1


def _is_full(op: Op, value: Value, least: int) -> bool:
    return value.shape[_spare_axis(op, value)] > least


def _is_cut(scope: Scope, op: Op, value: Value, least: int) -> bool:
    """Whether all that is used of a factor is in its thin form too, and is not counted from the end."""
    if not _is_full(op, value, least):
        return True
    if (selection := selection_of(scope, value)) is None:
        return False
    kept, site = selection.indices[_spare_axis(op, value)], syntax.site_of(selection.ops[-1])
    is_within = max(kept, default=0) < least if isinstance(kept, range) else kept < least
    parts = [] if site is None else syntax.index_parts(site)
    return is_within and bool(parts) and not any("-" in part.text for part in parts)


def _thin(site: Site) -> Edit:
    arguments = syntax.positional(site)[:1] + syntax.keywords(site, without=("full_matrices", "mode"))
    if site.callee == "svd":
        arguments.append("full_matrices=False")
    elif "scipy" in site.text.partition("(")[0] or site.text.startswith("jsp"):
        arguments.append("mode='economic'")
    return syntax.with_arguments(site, *arguments)


def _values_only(site: Site) -> Edit | None:
    if (matrix := site.argument(0, "a")) is None:
        return None
    call = f"{syntax.called(site).text}({site.at(matrix).text}, compute_uv=False)"
    match site.parent.node:
        case ast.Subscript() | ast.Attribute():
            return Edit(site.parent, call)
        case ast.Assign([ast.Tuple([_, ast.Name(name), _])]):
            return Edit(site.parent, f"{name} = {call}")
    return None
