"""Which ops and values of a program depend on which, and the parts of a program that follow from that."""

from collections.abc import Iterable, Sequence

from tenzr_lab.analysis.numerics import ops
from tenzr_lab.compat import arrays
from tenzr_lab.program.builder import Builder
from tenzr_lab.program.ir import Atom, Body, Op, all_ops, count_ops, needed_for
from tenzr_lab.program.program import Program


def maker(function: Program | Body, atom: Atom) -> Op | None:
    """The op that computes a value. None for an input or a constant."""
    return next((op for op in function.ops if atom in op.outputs), None)


def upstream(function: Program | Body, atoms: Sequence[Atom], distance: int) -> list[Op]:
    """The ops that these values come from, up to this many ops back, nearest first."""
    makers: dict[Atom, Op] = {value: op for op in function.ops for value in op.outputs}
    found: dict[Op, None] = {}
    for _ in range(distance):
        nearest = dict.fromkeys(makers[atom] for atom in atoms if atom in makers and makers[atom] not in found)
        found |= nearest
        atoms = [atom for op in nearest for atom in op.inputs]
    return list(found)


def downstream(function: Program | Body, atoms: Iterable[Atom]) -> set[Atom]:
    """These values, and all that are computed from them."""
    reached = set(atoms)
    for op in function.ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def flattened(function: Program | Body, *, opens_all: bool = False) -> Body:
    """The same computation, with each jitted function and checkpoint opened. `opens_all` opens JAX's own too."""
    builder = Builder()
    atoms: dict[Atom, Atom] = {}
    for op in function.ops:
        inputs = tuple(atoms.get(atom, atom) for atom in op.inputs)
        if (op.is_call if opens_all else ops.is_jitted(op)) or op.primitive == "remat2":
            body = flattened(op.operator.bodies[0], opens_all=opens_all)
            results = builder.inline(body, inputs, op.source, op.traceback, op.name_stack)
            atoms.update(zip(op.outputs, results, strict=True))
        else:
            builder.ops.append(Op(op.operator, inputs, op.outputs, op.source, op.traceback, op.name_stack))
    whole = Body("", function.inputs, tuple(builder.ops), (), "", 0)
    return computing(whole, [atoms.get(atom, atom) for atom in function.results])


def computing(function: Program | Body, results: Sequence[Atom]) -> Body:
    """The part of a function that computes these of its values."""
    # A read of a ref needs the writes before it, though it takes none of their results.
    kept = tuple(needed_for(results, function.ops)) if all(map(ops.has_only_arrays, function.ops)) else function.ops
    return Body("", function.inputs, kept, tuple(results), "", count_ops(kept))


def working_bytes(function: Program | Body) -> int:
    """The size of a function's largest op, operands and results together."""
    sizes = (
        sum(arrays.nbytes(atom.aval) for atom in (*op.inputs, *op.outputs))
        for op in all_ops(function.ops)
        if ops.has_only_arrays(op)
    )
    return max(sizes, default=0)
