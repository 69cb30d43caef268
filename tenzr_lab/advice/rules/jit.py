"""Eager code → `jax.jit` around it: on a function, or on a new one made of a loop's body or of the cell's lines."""

import ast
from collections.abc import Iterator, Sequence

from tenzr_lab.advice import loops, outlining, syntax
from tenzr_lab.advice.guesses import guess_dispatch, guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import is_library_call
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.program.ir import Op

_MAX_LOOKED_AT = 200  # Only this many ops are looked at, since finding an op's site is slow.
_SHARE_OF_WORK = 0.1  # The share of the arithmetic's time that fusion may save.


@rule(
    "jit",
    "Outside jit, Python starts each operation by itself, and a scan or a library's solver may compile on every call. "
    "Under jit all of it is compiled once, and then runs as one call.",
)
def eager_code(subject: SearchedProgram) -> Iterator[Proposal]:
    if not subject.is_eager:
        return
    eager = ((repeated, loop) for repeated, loop in loops.python_loops(subject) if repeated.is_eager)
    around = [loop for repeated, loop in eager if _is_run_directly(repeated.sites, loop)]
    # Outside a loop, the timing table already says what jit gains.
    if not around and not subject.is_tuning:
        return
    in_loops = {op for loop in around for op in subject.ops_inside[loop]}
    for site, ops in subject.ops_inside.items():
        if isinstance(site.node, ast.FunctionDef) and (subject.is_tuning or ops[0] in in_loops):
            blamed = next((loop for loop in around[::-1] if ops[0] in subject.ops_inside[loop]), site)
            for edit in _decorated(subject, site, ops):
                yield from _proposal(subject, blamed, ops, [edit], 1.0)
    blocks = [(loop, loop.node.body) for loop in around if isinstance(loop.node, (ast.For, ast.While))]
    if subject.is_tuning and (cell := syntax.file_named(subject.file)) is not None:
        blocks.append((Site(cell, cell.tree), cell.tree.body))
    for holder, block in blocks:
        if statements := outlining.array_statements(subject, holder, block):
            ops = [op for statement in statements for op in subject.ops_inside.get(holder.at(statement), ())]
            blamed = holder if isinstance(holder.node, ast.stmt) else holder.at(statements[0])
            # A decorator is the smaller change, so it goes first if it covers nearly as much.
            yield from _proposal(subject, blamed, ops, outlining.edits(subject, holder, statements), 0.9)


def _is_run_directly(sites: Sequence[Site], loop: Site) -> bool:
    """Whether a loop runs outside `grad` and `vmap`. One over a model's layers usually does not."""
    calls = (site for site in syntax.callers_of(loop, sites) if isinstance(site.node, ast.Call))
    made = (wrapper for call in calls for wrapper in syntax.wrappers_of(syntax.called(call)))
    return not any("grad" in each.callee or "map" in each.callee for each in made)


def _proposal(
    subject: SearchedProgram, blamed: Site, ops: Sequence[Op], edits: Sequence[Edit], weight: float
) -> Iterator[Proposal]:
    compiled = [op for op in subject.program.ops if op.operator.bodies and not is_library_call(op)]
    made_anew = {op for op in compiled if not _is_named(op)} if subject.recompiling else set()
    saving = subject.recompiling / subject.record.stretch.repeats * len(made_anew & {*ops}) / max(len(made_anew), 1)
    if _has_several_steps(ops):
        work = guess_seconds({*ops} - {*compiled})
        saving += guess_dispatch(ops) - guess_dispatch(ops[:1]) + _SHARE_OF_WORK * work
    if saving and edits:
        is_here = blamed.file.name == subject.file and not isinstance(blamed.node, ast.FunctionDef)
        line = blamed.line if is_here else subject.line_of(subject.scopes[0], ops[0])
        cause = loops.cause(subject, ops) if loops.is_mostly_eager(ops) else ""
        yield Proposal(blamed, tuple(edits), saving=weight * saving, caveat=outlining.CAVEAT, line=line, cause=cause)


def _is_named(op: Op) -> bool:
    """Whether an op calls a jitted function that the top level defines. Wrapping that saves no compile."""
    site = syntax.site_of(op) if op.is_call else None
    return site is not None and syntax.top_level_definition(site.file, site.callee) is not None


def _has_several_steps(ops: Sequence[Op]) -> bool:
    """Whether the ops are more than one jitted call, the slicing of its data, and its library's work around it."""
    sites = {(op.traceback, op.operator.digest): (syntax.site_of(op), op) for op in ops[:_MAX_LOOKED_AT]}.values()
    jitted = {site for site, op in sites if op.is_call and not is_library_call(op)}
    others = [site for site, _ in sites if site not in jitted and not isinstance(site and site.node, ast.Subscript)]
    return len(jitted) + len(others) > 1


def _decorated(subject: SearchedProgram, function: Site, ops: Sequence[Op]) -> Iterator[Edit]:
    """The edits that jit a plain function: first with its whole numbers traced, and then with them static."""
    node, sites = function.node, syntax.own_sites(ops[0])
    assert isinstance(node, ast.FunctionDef)
    caller = sites[max(index for index, site in enumerate(sites) if function.contains(site)) + 1 :][:1]
    is_plain = not node.decorator_list and function.parent.node is function.file.tree
    if not is_plain or any(site.callee != node.name for site in caller) or subject.has_long_loop(function):
        return
    if any(outlining.needs_python(function.at(statement)) for statement in node.body):
        return
    known = subject.locals.get((function.file.name, node.lineno), {})
    names = [parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)]
    kinds = {name: outlining.kind_of(known[name]) for name in names if name in known}
    if known and {*kinds.values()} <= {"int", "other"}:  # XLA would work the result out as it compiles.
        return
    others = tuple(name for name, kind in kinds.items() if kind == "other")
    with_numbers = tuple(name for name, kind in kinds.items() if kind in ("other", "int"))
    for static in dict.fromkeys([others, with_numbers]):
        jit = outlining.jit_for(subject, function, kinds.values(), static[0] if len(static) == 1 else static)
        yield Edit(function, f"@{jit}", adds="before")
