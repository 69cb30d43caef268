"""Making a jitted function of some statements: its parameters, its results, and the place where it is defined."""

import ast
import inspect
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax

from tenzr_lab.advice import flow, syntax
from tenzr_lab.advice.guesses import guess_dispatch
from tenzr_lab.advice.proposal import UNKNOWN, Proposal, SearchedProgram
from tenzr_lab.advice.syntax import Edit, File, Site
from tenzr_lab.advice.versions import IMPORTS
from tenzr_lab.compat import arrays
from tenzr_lab.introspect import objects

_NEEDS_PYTHON = frozenset(
    "append block_until_ready bool device_get display float int item next print tolist".split()  # noqa: SIM905
)
_MAX_SEARCHED = 50  # Only this many objects of a value are searched for an array.
CAVEAT = "A jitted function reads its globals once, at its first call, so define it again if one of them changes."


def library_of(kind: Any) -> str:
    """`nn`, `nnx` or `eqx` for a class of Flax linen, Flax nnx or Equinox, or a subclass of one; otherwise empty."""
    modules = [str(base.__module__) for base in getattr(kind, "__mro__", ())]
    return next((name for name in ("nn", "nnx", "eqx") if any(m.startswith(IMPORTS[name][0]) for m in modules)), "")


def kind_of(value: Any) -> str:
    """`array` for a value that `jit` can trace, `int`, `nnx` or `eqx` for a model of those libraries, or `other`."""
    if type(value) in (int, bool):
        return "int"
    if type(value) is float:
        return "array"
    if (library := library_of(type(value))) in ("nnx", "eqx"):
        return library
    walk = objects.walk([("", value)], lambda _, part: objects.children(part), max_objects=_MAX_SEARCHED)
    parts = [part for _, part in walk]
    is_data = [arrays.is_device_array(p) or arrays.is_host_array(p) or isinstance(p, jax.core.Tracer) for p in parts]
    if not is_data[0] and (not any(is_data) or jax.tree_util.all_leaves([value])):
        return "other"
    return "eqx" if any(library_of(type(part)) == "eqx" for part in parts) else "array"


def jit_for(subject: SearchedProgram, site: Site, kinds: Collection[str], static: str | tuple[str, ...]) -> str:
    """The `jit` that suits arguments of these kinds, as a decorator that makes the named ones static."""
    if "eqx" in kinds and "nnx" not in kinds:
        return subject.fill(site, "eqx.filter_jit")  # It finds the static arguments by itself.
    jit = subject.fill(site, "nnx.jit" if "nnx" in kinds else "jax.jit")
    return with_option(subject, site, jit, f"static_argnames={static!r}".replace("'", '"')) if static else jit


def with_option(subject: SearchedProgram, site: Site, jit: str, option: str) -> str:
    """A `jit` decorator with an option. In old releases, `jax.jit` cannot take one without the function."""
    needs_function = inspect.signature(jax.jit).parameters["fun"].default is inspect.Parameter.empty
    if needs_function and not jit.endswith("nnx.jit"):
        return f"{subject.module('functools', site)}.partial({jit}, {option})"
    return f"{jit}({option})"


def needs_python(statement: Site) -> bool:
    """Whether a statement surely needs to run in Python each time."""
    calls = (statement.at(node) for node in ast.walk(statement.node))
    return any(call.callee in _NEEDS_PYTHON and not _converts_a_length(call.text) for call in calls)


def _converts_a_length(call: str) -> bool:
    """Whether a call is like `int(x.shape[0] / 2)`, which works under jit."""
    return call.startswith(("int", "float")) and (".shape" in call or "len(" in call)


def array_statements(subject: SearchedProgram, holder: Site, block: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The run of statements in a block that starts the most ops, and could be jitted as a whole."""
    runs: list[list[ast.stmt]] = [[]]
    for node in block:
        site, run = holder.at(node), runs[-1]
        is_call = isinstance(node, ast.Expr) and node is not holder.file.tree.body[-1]  # The last one is displayed.
        sets_an_item = any(isinstance(target, ast.Subscript) for target in syntax.stores(node))
        is_assignment = isinstance(node, (ast.Assign, ast.AugAssign)) and not sets_an_item
        computes = site in subject.ops_inside or any(flow.reads(name, node) for name in flow.assigned(run))
        fits = (is_call or is_assignment) and computes and not needs_python(site) and not subject.has_long_loop(site)
        if fits and (run or not _fetches(node)):
            run.append(node)
        else:
            runs.append([])
    return max(runs, key=lambda run: sum(guess_dispatch(subject.ops_inside.get(holder.at(n), ())) for n in run))


def _fetches(statement: ast.stmt) -> bool:
    """Whether a statement only takes a batch from the data."""
    value = getattr(statement, "value", None)
    return all(isinstance(part, ast.Subscript) for part in getattr(value, "elts", [value]))


def with_jit(subject: SearchedProgram, proposal: Proposal) -> list[Edit]:
    """A proposal's edits, with the cell's statement that leads to them jitted. Empty if that cannot help."""
    if (file := syntax.file_named(subject.file)) is None:
        return []
    cell, ops = Site(file, file.tree), {*subject.ops_inside.get(proposal.blamed.statement, ())}
    for site in (cell.at(node) for node in file.tree.body if isinstance(node, ast.Assign)):
        own = subject.ops_inside.get(site, ())
        leads_there = not ops.isdisjoint(own) or site.line <= (proposal.line or 0) <= syntax.span_of(site.node)[2]
        if leads_there and len(own) > 1 and (statements := array_statements(subject, cell, [site.node])):  # type: ignore[list-item]
            inside = [edit for edit in proposal.edits if site.contains(edit.site)]
            found = edits(subject, cell, statements, inside)
            return found and [*found, *(edit for edit in proposal.edits if edit not in inside)]
    return []


def edits(
    subject: SearchedProgram, holder: Site, statements: Sequence[ast.stmt], inside: Sequence[Edit] = ()
) -> list[Edit]:
    """The edits that define the function, and call it in place of the statements.

    Args:
        holder: The loop or the cell that the statements are in.
        inside: Edits to make to the statements as they move.
    """
    first, last = holder.at(statements[0]), holder.at(statements[-1])
    in_loop = isinstance(holder.node, ast.stmt)
    changing = set(flow.assigned([holder.node] if in_loop else statements))
    names, renamings = ({}, list(inside)) if inside else _parts_to_pass(subject, first, statements, changing)
    if renamings:
        body = syntax.edited_lines(renamings, first.node, last.node)
    else:
        body = syntax.source_of(first.file, statements)
    written = ast.parse(body).body
    given = {name: text for text, name in names.items()}
    own = _own_names(first)

    parameters, kinds, kept_outside = list[str](), dict[str, str](), list[str]()
    reads = {read.id: first.at(read) for node in statements for read in flow.free_reads(node)}
    for name in (name for name in syntax.variables(*written) if flow.first_use(name, written) == "read"):
        kinds[name] = kind = "array" if name in given else _kind_at(subject, reads.get(name))
        if kind not in ("int", "other") or name in changing or (kind == "int" and name in own):
            parameters.append(name)
        else:
            kept_outside.append(name)
    static = tuple(name for name in parameters if kinds[name] == "int" and name not in changing)
    if len(static) == len(parameters):  # XLA would work the results out as it compiles.
        return []
    loop_body = written if in_loop else []
    results = [name for name in flow.assigned(written) if name in given or _is_wanted(subject, last, name, loop_body)]

    name = syntax.unused_name(first, *(("step", "jitted_step") if in_loop else ("compute",)))
    is_in_place = not set(own).isdisjoint(kept_outside)
    place = None if is_in_place else _place_outside(first, [*parameters, *kept_outside])
    place = place or Edit(_outermost_loop(holder) if in_loop else first, "", adds="before")
    jit = jit_for(subject, place.site, kinds.values(), static)
    returned = f"\nreturn {', '.join(results)}" if results else ""
    definition = f"@{jit}\ndef {name}({', '.join(parameters)}):\n{syntax.indented(first.file, body + returned)}"

    def argument(parameter: str) -> str:
        # `filter_jit` would compile again for each value of a Python number.
        is_number = parameter in reads and type(subject.value_of(reads[parameter])) in (int, float)
        if jit.endswith("filter_jit") and is_number and parameter in changing:
            return subject.fill(first, "jnp.asarray(_0)", [parameter])
        return given.get(parameter, parameter)

    call = f"{name}({', '.join(map(argument, parameters))})"
    call = f"{', '.join(given.get(result, result) for result in results)} = {call}" if results else call
    if place.site == first:
        return [Edit(first, f"{definition}\n\n{call}", last.node)]
    spaced = f"\n{definition}" if place.adds == "after" else f"{definition}\n"
    return [Edit(place.site, spaced, adds=place.adds), Edit(first, call, last.node)]


def _is_wanted(subject: SearchedProgram, last: Site, name: str, loop_body: Sequence[ast.stmt]) -> bool:
    """Whether the new function must return a variable.

    A cell keeps all its variables, except a tree that only a loop's body uses, such as the gradients.
    """
    if flow.is_read_after(last, name):
        return True
    if last.function is not last.file.tree or name == "_":
        return False
    value = subject.variables.get(name)
    is_tree = not arrays.is_device_array(value) and kind_of(value) != "other"
    is_temporary = flow.first_use(name, loop_body) == "assigned" and flow.reads(name, *loop_body)
    return not (is_tree and is_temporary) or flow.is_read_in_another_cell(name, last.file)


def _kind_at(subject: SearchedProgram, read: Site | None) -> str:
    """The `kind_of` the variable at a site. A local variable whose value is not known is taken to be an array."""
    if read is None:
        return "other"
    if (value := subject.value_of(read)) is not UNKNOWN:
        return kind_of(value)
    is_local = read.function is not read.file.tree and read.text in syntax.local_names(read.function)
    is_called = getattr(read.parent.node, "func", None) is read.node
    return "array" if is_local and not is_called and read.text != "self" else "other"


def _own_names(site: Site) -> set[str]:
    """The variables of the function or the cell that a site is in. A function defined elsewhere could not see them."""
    functions = [outer.node for outer in site.outwards() if isinstance(outer.node, syntax.FUNCTIONS)]
    scope = functions[-1] if functions else site.file.tree
    defined = {node.name for node in ast.walk(scope) if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    own = syntax.local_names(scope) if functions else set(flow.assigned(site.file.tree.body))
    return own | defined


def _parts_to_pass(
    subject: SearchedProgram, first: Site, statements: Sequence[ast.stmt], changing: set[str]
) -> tuple[dict[str, str], list[Edit]]:
    """Parameter names for what the caller must evaluate, such as `self.w` or `X[i : i + n]`, and edits to use them."""
    names: dict[str, str] = {}
    renamings: list[Edit] = []
    assigned = set(flow.assigned(statements))
    stored = set(map(ast.unparse, syntax.stores(*statements)))

    def is_passed(site: Site) -> bool:
        node, variables = site.node, set(syntax.variables(site.node))
        if not assigned.isdisjoint(variables) or not isinstance(node, (ast.Attribute, ast.Subscript)):
            return False
        if isinstance(node, ast.Attribute):
            value = subject.value_of(site)
            is_data = value is not UNKNOWN and type(value) is not float and kind_of(value) not in ("int", "other")
            is_of_an_object = isinstance(node.value, ast.Name) and _kind_at(subject, site.at(node.value)) == "other"
            return is_of_an_object and (site.text in stored or is_data)
        is_sliced = any(isinstance(part, ast.Slice) and changing & {*syntax.variables(part)} for part in ast.walk(node))
        is_on_device = arrays.is_device_array(whole := subject.value_of(site.at(node.value))) or whole is UNKNOWN
        return is_sliced or (not is_on_device and not changing.isdisjoint(syntax.variables(node.slice)))

    pending = [first.at(statement) for statement in statements]
    for site in pending:
        if is_passed(site):
            word = site.node.attr if isinstance(site.node, ast.Attribute) else f"{syntax.variables(site.node)[0]}_part"
            used = {*names.values(), *syntax.variables(*statements)}
            choices = itertools.chain([word], (f"{word}{number}" for number in itertools.count(2)))
            renamings.append(Edit(site, names.setdefault(site.text, next(c for c in choices if c not in used))))
        elif not isinstance(site.node, (*syntax.FUNCTIONS, *syntax.COMPREHENSIONS)):
            pending += map(site.at, ast.iter_child_nodes(site.node))
    return names, renamings


def _outermost_loop(loop: Site) -> Site:
    """The outermost loop around a loop. A function defined inside that one would be compiled in each round."""
    around = [s for s in loop.outwards() if isinstance(s.node, (ast.For, ast.While)) and s.function is loop.function]
    return around[-1]


def _place_outside(first: Site, names: Sequence[str]) -> Edit | None:
    """A place to define the function so that it compiles only once: a file's top level, or an earlier cell."""
    if first.function is not first.file.tree:
        return Edit([*first.outwards()][-1], "", adds="before")
    found = {_cell_that_sets(name, first) for name in names} - {None}
    found = found or {_cell_that_sets(name, first) for name in syntax.variables(first.file.tree)}
    latest = next((file for file in syntax.cells_with("") if file in found), None)
    if latest is None:
        return None
    is_shown = isinstance(latest.tree.body[-1], ast.Expr)  # What a cell displays must stay last.
    return Edit(Site(latest, latest.tree.body[-1]), "", adds="before" if is_shown else "after")


def _cell_that_sets(name: str, statement: Site) -> File | None:
    """The latest cell that sets a variable, other than the statement's own cell and cells with a magic."""
    for file in syntax.cells_with(name):
        is_this_cell = file is statement.file or statement.line_text in file.text  # Or an earlier form of it.
        defined = [node.name for node in file.tree.body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
        assignments = [node for node in file.tree.body if isinstance(node, (ast.Assign, ast.AnnAssign))]
        if not is_this_cell and "get_ipython()" not in file.text and name in (*defined, *flow.assigned(assignments)):
            return file
    return None
