"""Rules that choose between `vmap`, which takes all rows at once, and `lax.map`, which takes them in turn."""

import ast
from collections.abc import Iterator

from tenzr_lab.advice import syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope
from tenzr_lab.advice.syntax import Edit, Transformation
from tenzr_lab.program.ir import Op, Value, all_ops

_LEAST_ROWS = 8  # Fewer rows gain little from going through a kernel together.
_DEPENDS_ON_THE_ROWS = "The gain depends on how many rows take the costly branch."
_LEAST_BYTES = 32 * 10**6  # A smaller intermediate is not worth a loop.
_BATCH_BYTES = 4 * 10**6
_LEAST_RATIO = 2  # The intermediate must be this many times the inputs and outputs, which no batching shrinks.


@rule(
    "map-to-vmap",
    "lax.map is a loop that handles one row at a time, with kernels too small to fill the processor. "
    "vmap gives all the rows to each kernel at once, so that many products with a vector become one with a matrix.",
)
def map_to_vmap(subject: SearchedProgram) -> Iterator[Proposal]:
    """`lax.map(f, xs)` → `jax.vmap(f)(xs)`."""
    for scope, loop in subject.written("scan"):
        site = syntax.site_of(loop) if loop.call.params["length"] >= _LEAST_ROWS else None
        if site is None or site.callee != "map":
            continue
        given = [site.at(node).text for node in (site.argument(0, "f"), site.argument(1, "xs")) if node]
        # `batch_size` is there to save memory, and under `vmap` every row would run every branch.
        is_plain = len(given) == len(syntax.positional(site) + syntax.keywords(site)) == 2
        if is_plain and all(op.name not in ("cond", "while") for op in all_ops([loop])):
            edit = Edit(site, subject.fill(site, "jax.vmap(_0)(_1)", given))
            saving = 0.8 * scope.runs * guess_seconds([loop])
            yield Proposal(site, (edit,), saving=saving, line=subject.line_of(scope, loop))


@rule(
    "branch-under-vmap",
    "Under vmap, a cond runs both of its branches for every row and then picks from the results. "
    "lax.map goes row by row, so each row pays only for the branch that it takes.",
    may_need_jit=True,
)
def branch_under_vmap(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jax.vmap` over a costly `lax.cond` → `lax.map`."""
    for scope in subject.having("select_n"):
        # `vmap` has turned the branch into a choice between the results of both sides.
        choices = {op.source: op for op in scope.written("select_n") if "vmap" in scope.transforms(op)}
        for op in choices.values():
            site = syntax.site_of(op)
            if site is not None and site.callee in ("cond", "switch"):
                saving = scope.runs * guess_seconds(_branches(scope, op))
                for use in syntax.transformations(scope, op, {"vmap"}):
                    if (edit := _as_map(subject, use)) is not None:
                        yield Proposal(
                            site, (edit,), saving=saving, caveat=_DEPENDS_ON_THE_ROWS, line=subject.line_of(scope, op)
                        )


def _branches(scope: Scope, choice: Op) -> list[Op]:
    """The ops of all the branches. They lie between the first and the last op that the `cond` itself made."""
    first = next(op for op in scope.ops if op.source == choice.source)
    return list(scope.ops[scope.position[first] : scope.position[choice]])


@rule(
    "vmap-in-batches",
    "vmap computes each intermediate array for all the rows at once, so memory grows with their number. "
    "lax.map with batch_size works through them a batch at a time, and holds only one batch's intermediates.",
    may_need_jit=True,
)
def vmap_in_batches(subject: SearchedProgram) -> Iterator[Proposal]:
    """`jax.vmap` with a huge intermediate → `lax.map` with `batch_size`."""
    program = subject.program
    least = max(_LEAST_BYTES, _LEAST_RATIO * sum(value.nbytes for value in (*program.inputs, *program.outputs)))
    ops = ((scope, op) for scope in subject.scopes for op in scope.ops if op.outputs)
    mapped = [(scope, op) for scope, op in ops if "vmap" in scope.transforms(op)]
    if not mapped:
        return
    scope, op = max(mapped, key=lambda found: found[1].outputs[0].nbytes)
    if (largest := op.outputs[0]).nbytes < least:
        return
    for use in reversed(list(syntax.transformations(scope, op, {"vmap"}))):
        if (edit := _as_map(subject, use, _batch_size(subject, largest))) is not None:
            yield Proposal(use.made, (edit,), ("memory",), line=subject.line_of(scope, op))


def _batch_size(subject: SearchedProgram, largest: Value) -> int:
    """A power of two that makes the largest intermediate fit in a processor's cache."""
    leading = {value.shape[0] for value in subject.program.inputs if value.shape}
    rows = next((size for size in largest.shape if size in leading), largest.shape[0])
    return 1 << max(0, (rows * _BATCH_BYTES // largest.nbytes).bit_length() - 1)


def _as_map(subject: SearchedProgram, use: Transformation, batch_size: int | None = None) -> Edit | None:
    """The edit that turns a `vmap` into a `lax.map`. None unless the source shows that it maps over leading axes."""
    made, arguments = use.made, syntax.positional(use.applied)
    given = len(syntax.positional(made)) + len(syntax.keywords(made))
    function, in_axes = made.argument(0, "fun"), made.argument(1, "in_axes")
    is_plain = not syntax.keywords(use.applied) and not any(text.startswith("*") for text in arguments)
    if function is None or given > (1 if in_axes is None else 2) or not is_plain:
        return None
    try:
        axes = 0 if in_axes is None else ast.literal_eval(in_axes)
    except ValueError:
        return None
    axes = axes if isinstance(axes, (tuple, list)) else [axes] * len(arguments)
    if len(axes) != len(arguments) or any(axis not in (0, None) for axis in axes):
        return None

    called = made.file.text_of(function)
    if not use.is_direct:  # The `vmap` becomes a lambda, whose parameters are named after the arguments if possible.
        taken = syntax.variables(function)
        are_free_names = all(name.isidentifier() and name not in taken for name in arguments)
        if len(set(arguments)) < len(arguments) or not are_free_names:
            arguments = [syntax.unused_name(made, f"arg{index}") for index in range(len(arguments))]
    mapped = [text for text, axis in zip(arguments, axes, strict=True) if axis == 0]
    row = syntax.unused_name(made, "row", "item")
    if len(mapped) == len(arguments):
        step = called if len(mapped) == 1 else f"lambda {row}: {syntax.wrapped(called)}(*{row})"
    else:
        rows = iter([row] if len(mapped) == 1 else [f"{row}[{index}]" for index in range(len(mapped))])
        passed = [text if axis is None else next(rows) for text, axis in zip(arguments, axes, strict=True)]
        step = f"lambda {row}: {syntax.wrapped(called)}({', '.join(passed)})"
    over = mapped[0] if len(mapped) == 1 else f"({', '.join(mapped)})"
    size = "" if batch_size is None else f", batch_size={batch_size}"
    text = f"{subject.module('lax', made)}.map({step}, {over}{size})"
    if use.is_direct:
        return Edit(use.applied, text)
    return syntax.replacing(made, f"lambda {', '.join(arguments)}: {text}")
