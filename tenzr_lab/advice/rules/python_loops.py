"""Rules for loops that Python runs one step at a time.

A `while` loop, or a loop that prints or can end early, never becomes a scan. The rule `jit` can still compile its body.
"""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import loops, syntax
from tenzr_lab.advice.loops import LoopBody, Rows
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.syntax import Edit, File, Site

_SHARE_OF_A_READ, _SECONDS_OF_A_READ = (
    0.2,
    1e-4,
)  # The saving is put low, so that replacing the whole loop is tried first.
_JOINING = ("stack", "vstack", "array", "asarray")
_SHARE_OF_WORK = 0.2  # Many products with a vector become one with a matrix, which is quicker.


@rule(
    "builtin-sum",
    "Python's own sum, max and min take an array apart and handle it one row at a time, with a JAX operation for each. "
    "The array's method does it all in one operation.",
)
def builtin_sum(subject: SearchedProgram) -> Iterator[Proposal]:
    """Python's `sum(x)`, `max(x)` and `min(x)` over an array → `x.sum(axis=0)`."""
    for repeated in loops.repeated_ops(subject):
        site = repeated.sites[0]
        match site.node:
            case ast.Call(ast.Name("sum" | "max" | "min" as name), [array], []):
                if not isinstance(array, (ast.Starred, *syntax.COMPREHENSIONS)):
                    edit = Edit(site, f"{syntax.wrapped(site.at(array).text)}.{name}(axis=0)")
                    yield from loops.proposal(subject, repeated, site, edit)


@rule(
    "host-read",
    "Reading a value makes Python wait until the device has finished, so the two take turns in every step. "
    "If the values are read after the loop, Python can prepare the next step while the device runs this one.",
)
def host_read(subject: SearchedProgram) -> Iterator[Proposal]:
    """`losses.append(float(loss))` in every step → keep the arrays, and read them all after the loop."""
    for repeated, loop in loops.python_loops(subject):
        if isinstance(loop.node, (ast.For, ast.While)) and repeated.is_eager:
            for statement in loop.node.body:
                if (edits := _read_afterwards(subject, loop, statement)) is not None:
                    line = loops.line_of(subject, repeated, loop.at(statement))
                    yield Proposal(
                        loop.at(statement),
                        edits,
                        saving=min(_SECONDS_OF_A_READ, _SHARE_OF_A_READ * subject.seconds),
                        line=line,
                    )


def _read_afterwards(subject: SearchedProgram, loop: Site, statement: ast.stmt) -> tuple[Edit, Edit] | None:
    if (appended := loops.appended(statement)) is None or (read := loops.array_read(appended[1])) is None:
        return None
    (name, value), (how, array) = appended, read
    if name in syntax.variables(*(other for other in ast.iter_child_nodes(loop.node) if other is not statement)):
        return None
    each = "value.item()" if how == "item" else f"{how}(value)"
    after = subject.fill(loop, f"_0 = [{each} for value in jax.device_get(_0)]", [name])
    return Edit(loop.at(value), loop.at(array).text), Edit(loop, after, adds="after")


@rule(
    "loop-to-scan",
    "A Python loop issues its operations once for each step, and under jit each copy of them is compiled separately. "
    "lax.scan compiles the step once and runs the whole loop in one call.",
)
def loop_to_scan(subject: SearchedProgram) -> Iterator[Proposal]:
    """A Python loop in which each step needs the one before → `lax.scan`."""
    for repeated, loop in loops.python_loops(subject):
        if not isinstance(loop.node, ast.For) or (body := loops.read_body(loop, collects=False)) is None:
            continue
        if any(subject.has_long_loop(loop.at(statement)) for statement in loop.node.body):
            continue
        # Sums and assignments to rows only look like a dependence, and `vmap` does better on those.
        if (as_collected := loops.read_body(loop, collects=True)) is not None and not as_collected.carried:
            continue
        code = [*body.statements, *(item.value for item in body.collected)]
        for rows in loops.rows_of(subject, loop, loop.node.target, loop.node.iter, code) if body.carried else ():
            yield from loops.proposal(subject, repeated, loop, body.edit(_scan(subject, loop, body, rows)))


def _together(items: list[str]) -> str:
    """One expression as it is, and several as a tuple."""
    return items[0] if len(items) == 1 else f"({', '.join(items)})"


def _scan(subject: SearchedProgram, loop: Site, body: LoopBody, rows: Rows) -> str:
    name, carry = syntax.unused_name(loop, "step", "one_step"), _together(body.carried)
    parameters, unpacking = [], []
    for names, whole in ((body.carried, "carry"), (rows.parameters, "row")):
        parameters.append(names[0] if len(names) == 1 else syntax.unused_name(loop, whole))
        if len(names) > 1:
            unpacking += ast.parse(f"{', '.join(names)} = {parameters[-1]}").body
    values = _together([ast.unparse(rows.rewritten(item.value)) for item in body.collected] or ["None"])
    lines = loops.definition(loop.file, name, parameters, rows, [*unpacking, *body.statements], f"{carry}, {values}")
    over = _together(rows.arrays) if rows.length is None else f"length={rows.length}"
    call = f"{subject.module('lax', loop)}.scan({name}, {carry}, {over})"
    results = [item.name for item in body.collected]
    lines.append(f"{carry}, {_together(results)} = {call}" if results else f"{', '.join(body.carried)} = {call}[0]")
    return "\n".join([*lines, *filter(None, (item.finish(item.name, rows) for item in body.collected))])


@rule(
    "loop-to-vmap",
    "A Python loop issues its operations once for each step, and under jit each copy of them is compiled separately. "
    "These steps do not depend on one another, so vmap can do them all with one set of operations on whole arrays.",
)
def loop_to_vmap(subject: SearchedProgram) -> Iterator[Proposal]:
    """A Python loop whose steps are independent → `jax.vmap`."""
    for repeated, loop in loops.python_loops(subject):
        edits = _for_statement(subject, loop) if isinstance(loop.node, ast.For) else _comprehension(subject, loop)
        for edit in edits:
            yield from loops.proposal(subject, repeated, loop, edit, _SHARE_OF_WORK)


def _mapped(subject: SearchedProgram, site: Site, rows: Rows, element: ast.expr) -> str:
    """The text of a `vmap` that evaluates an expression for each row."""
    function = f"lambda {', '.join(rows.parameters)}: {_vectorised(subject, site, rows.rewritten(element))}"
    match rows.rewritten(element):
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as called, arguments, []):
            if [*map(ast.unparse, arguments)] == rows.parameters and syntax.variables(called)[0] not in rows.parameters:
                function = ast.unparse(called)
    return f"{subject.module('jax', site)}.vmap({function})({', '.join(rows.arrays)})"


def _vectorised(subject: SearchedProgram, site: Site, element: ast.expr) -> str:
    """The text of an expression. If it is just a comprehension, or a stack of one, that becomes a `vmap`."""
    inner = element
    if isinstance(element, ast.Call) and site.at(element).callee in _JOINING and len(element.args) == 1:
        inner = element.args[0]
    if isinstance(inner, ast.ListComp) and len(inner.generators) == 1 and not inner.generators[0].ifs:
        (generator,) = inner.generators
        for rows in loops.rows_of(subject, site, generator.target, generator.iter, [inner.elt])[-1:]:
            return _mapped(subject, site, rows, inner.elt)
    return ast.unparse(element)


def _comprehension(subject: SearchedProgram, loop: Site) -> Iterator[Edit]:
    node, around = loop.node, loop.parent
    if not isinstance(node, syntax.COMPREHENSIONS) or len(node.generators) > 2 or any(g.ifs for g in node.generators):
        return
    if isinstance(node.elt, ast.JoinedStr):
        return
    element = node.elt if len(node.generators) == 1 else ast.ListComp(node.elt, node.generators[1:])
    is_alone = isinstance(around.node, ast.Call) and around.node.args == [node] and not around.node.keywords
    for rows in loops.rows_of(subject, loop, node.generators[0].target, node.generators[0].iter, [element]):
        text = _mapped(subject, loop, rows, element)
        text = text if element is node.elt else f"{subject.module('jnp', loop)}.concatenate({text})"
        if is_alone and around.callee in _JOINING and around.text.startswith(f"{subject.module('jnp', loop)}."):
            yield Edit(around, text)
        elif is_alone and around.callee in ("sum", "max", "min") and around.text.startswith(around.callee):
            yield Edit(around, f"{text}.{around.callee}(axis=0)")
        elif isinstance(node, ast.ListComp):
            yield Edit(loop, text)


def _for_statement(subject: SearchedProgram, loop: Site) -> Iterator[Edit]:
    yield from _with_inner_loop(subject, loop)
    if (body := loops.read_body(loop, collects=True)) is None or body.carried or not body.collected:
        return
    assert isinstance(loop.node, ast.For)
    values = [item.value for item in body.collected]
    for rows in loops.rows_of(subject, loop, loop.node.target, loop.node.iter, [*body.statements, *values]):
        if not body.statements and len(values) == 1:
            lines, results = [], [_mapped(subject, loop, rows, values[0])]
        else:
            name = syntax.unused_name(loop, "one_row", "one_step")
            returned = ", ".join(ast.unparse(rows.rewritten(value)) for value in values)
            lines = loops.definition(loop.file, name, rows.parameters, rows, body.statements, returned)
            results = [f"{subject.module('jax', loop)}.vmap({name})({', '.join(rows.arrays)})"]
        if len(values) > 1:
            names = [
                item.name if item.how == "append" else syntax.unused_name(loop, f"all_{item.name}")
                for item in body.collected
            ]
            lines, results = [*lines, f"{', '.join(names)} = {results[0]}"], names
        lines += filter(None, (item.finish(result, rows) for item, result in zip(body.collected, results, strict=True)))
        yield body.edit("\n".join(lines))


def _with_inner_loop(subject: SearchedProgram, loop: Site) -> Iterator[Edit]:
    """The edits for two nested loops: the inner one is replaced first, and then the outer one in that new text."""
    assert isinstance(loop.node, ast.For)
    for inner in [loop.at(node) for node in loop.node.body if isinstance(node, ast.For)][:1]:
        for first in list(_for_statement(subject, inner))[-1:]:
            file = File(loop.file.name, syntax.edited(loop.file, [first]))
            outer = next(node for node in file.parents if isinstance(node, ast.For) and node.lineno == loop.line)
            for edit in _for_statement(subject, Site(file, outer)):
                start = next(node for node in syntax.block_of(loop) if node.lineno == edit.site.line)
                yield Edit(loop.at(start), edit.text, loop.node)
