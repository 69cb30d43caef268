"""Rules that let XLA update an array in place, and not copy it."""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from tenzr_lab import units
from tenzr_lab.advice import outlining, syntax
from tenzr_lab.advice.guesses import guess_copy
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope, is_library_call, size_of
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.compat import arrays
from tenzr_lab.introspect import objects
from tenzr_lab.program.ir import Op

_LEAST_BYTES_DONATED = 2 * 10**6  # Less is copied too quickly to matter.
_DELETES_ARGUMENTS = "The call then deletes the arrays that it is given, so no other code may still need those."
_UPDATES = ("scatter", "scatter-add", "dynamic_update_slice")
_LEAST_RATIO = 16  # The buffer must be this many times what a step reads of it, or the copy hardly matters.
_READS_OLD_VALUES = "It means the same only as long as a step never reads what it has just written."


@rule(
    "donation",
    "Arrays never change, so a jitted function writes its result to a new buffer and copies over all that stays the "
    "same. Donating the old array, which the cell replaces anyway, lets it update that buffer in place.",
)
def donation(subject: SearchedProgram) -> Iterator[Proposal]:
    """`state = step(state)` → `jax.jit(step, donate_argnums=0)`."""
    scope = subject.scopes[0]
    for op in scope.ops if subject.is_eager else ():
        if not op.is_call or is_library_call(op) or scope.transforms(op):
            continue
        alike = Counter(atom.aval for atom in op.inputs) & Counter(value.aval for value in op.outputs)
        nbytes, call = sum(map(arrays.nbytes, alike.elements())), syntax.site_of(op)
        if nbytes >= _LEAST_BYTES_DONATED and call is not None and (edit := _donating(subject, call)) is not None:
            cause = f"Each call writes {units.size(nbytes)} of new arrays, though the code drops the old ones."
            line = subject.line_of(scope, op)
            yield Proposal(
                call, (edit,), ("time", "memory"), guess_copy(nbytes), _DELETES_ARGUMENTS, line, cause, nbytes
            )


def _replaced(call: Site) -> tuple[int, ...]:
    """The positions of the arguments that a call's results are assigned to."""
    if not isinstance(call.node, ast.Call) or not isinstance(statement := call.parent.node, ast.Assign):
        return ()
    targets = set(map(ast.unparse, syntax.stores(statement)))
    return tuple(index for index, node in enumerate(call.node.args) if ast.unparse(node) in targets)


def _donating(subject: SearchedProgram, call: Site) -> Edit | None:
    """The edit that makes a call's function donate, at the place where that function is jitted."""
    if not (positions := _replaced(call)) or (made := _made(subject, call)) is None:
        return None
    # A trial runs only this cell, and every other call of the function would donate as well.
    for file in {call.file, made.file, *syntax.cells_after(made.file, call.callee)}:
        others = (Site(file, node) for node in file.parents if isinstance(node, ast.Call))
        if any(other.callee == call.callee and not {*positions} <= {*_replaced(other)} for other in others):
            return None
    option = f"donate_argnums={positions[0] if len(positions) == 1 else positions}"
    for jit in [made] if made.callee == "jit" else map(made.at, getattr(made.node, "decorator_list", ())[:1]):
        if re.fullmatch(r"(jax\.)?jit", jit.text):
            return Edit(jit, outlining.with_option(subject, jit, jit.text, option))
        if re.match(r"((functools\.)?partial\()?(jax\.)?jit\b", jit.text) and "donate" not in jit.text:
            return syntax.with_keyword(jit, option)
    return None


def _made(subject: SearchedProgram, call: Site) -> Site | None:
    """The site that made the called function: in this file or a cell, or else in the file that defines it."""
    called = syntax.called(call)
    if isinstance(called.node, ast.Name) and (made := next(syntax.wrappers_of(called), None)) is not None:
        return made
    code = objects.user_code(subject.value_of(called))
    file = None if code is None else syntax.file_named(code.co_filename)
    return None if file is None else syntax.top_level_definition(file, call.callee)


@rule(
    "copy-in-loop",
    "The step needs both the old buffer and the updated one, so XLA copies the whole buffer in every step. "
    "If it reads from the updated buffer instead, the update can happen in place.",
)
def copy_in_loop(subject: SearchedProgram) -> Iterator[Proposal]:
    """In a loop's body, reading a buffer beside its `.at[].set` → reading the updated one."""
    for scope, update in subject.written(*_UPDATES):
        buffer = update.inputs[0]
        if scope.is_loop_body and buffer in scope.function.inputs and update.outputs[0] in scope.function.results:
            for read in scope.users(buffer):
                is_small = read.outputs and _LEAST_RATIO * size_of(read.outputs[0]) <= size_of(buffer)
                # If the update needs what was read, the order of the two is settled, and XLA makes no copy.
                if is_small and read is not update and not _leads_to(scope, read, update):
                    yield from _from_updated(subject, scope, update, read)


def _leads_to(scope: Scope, first: Op, second: Op) -> bool:
    """Whether the second op depends on a result of the first."""
    reached = set(first.outputs)
    for op in scope.ops[scope.position[first] : scope.position[second]]:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return not reached.isdisjoint(second.inputs)


def _from_updated(subject: SearchedProgram, scope: Scope, update: Op, read: Op) -> Iterator[Proposal]:
    written, site = syntax.site_of(update), syntax.site_of(read)
    if written is None or site is None or written.function is not site.function:
        return
    if (
        isinstance(site.node, ast.Subscript)
        and (edit := _reading_updated(written, site.at(site.node.value))) is not None
    ):
        saving = scope.runs * guess_copy(update.outputs[0].nbytes)
        yield Proposal(site, (edit,), saving=saving, caveat=_READS_OLD_VALUES, line=subject.line_of(scope, read))


def _reading_updated(written: Site, buffer: Site) -> Edit | None:
    """The edit that makes a read use the updated buffer. `written` is the update, and `buffer` the name read."""
    update, read = written.statement, buffer.statement
    block = getattr(read.parent.node, "body", [])
    is_one_block = update.node in block and read.node in block
    match update.node:
        case ast.Assign([ast.Name(new)], value) if value is written.node:
            if update.line < read.line:
                return Edit(buffer, new)
            if is_one_block:  # The read moves to just after the update.
                passed = block[block.index(read.node) + 1 : block.index(update.node) + 1]
                moved = syntax.edited_lines([Edit(buffer, new)], read.node, read.node)
                return Edit(read, "\n".join([*map(ast.unparse, passed), moved]), update.node)
        case ast.Return() if is_one_block and (update == read or read.line < update.line):
            # The update is part of the returned expression, and moves ahead of the read.
            new = syntax.unused_name(written, "updated")
            rest = syntax.edited_lines([Edit(written, new), Edit(buffer, new)], read.node, update.node)
            return Edit(read, f"{new} = {written.text}\n{rest}", update.node)
    return None
