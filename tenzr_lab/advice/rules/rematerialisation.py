"""Rules that save a gradient's memory, by computing intermediate values again in the backward pass."""

import ast
import collections
from collections.abc import Iterator

from tenzr_lab.advice import outlining, syntax
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.scopes import Scope
from tenzr_lab.advice.syntax import Edit, Site
from tenzr_lab.advice.verdicts import LEAST_SAVING
from tenzr_lab.program.ir import Op

_LEAST_BYTES = 10**7  # A smaller saving of memory would not pay.
# For each way to write a loop, the place and the keyword of its body.
_BODIES = {"scan": (0, "f"), "map": (0, "f"), "fori_loop": (2, "body_fun")}


@rule(
    "checkpoint",
    "For the backward pass, a gradient keeps the intermediate values of every step of the loop. "
    "With jax.checkpoint it keeps only what each step starts from, and computes the rest again when it is needed.",
)
def checkpoint(subject: SearchedProgram) -> Iterator[Proposal]:
    """`lax.scan(step, ...)` → `lax.scan(jax.checkpoint(step), ...)` under a gradient."""
    for scope, loop in subject.written("scan"):
        kept = sum(value.nbytes for value in loop.outputs if value.shape[:1] == (loop.call.params["length"],))
        if kept < _LEAST_BYTES or "jvp" not in scope.transforms(loop):
            continue
        site = syntax.site_of(loop)
        if site is None or site.callee not in _BODIES or (body := site.argument(*_BODIES[site.callee])) is None:
            continue
        if not _is_checkpointed(scope, loop):
            edit = Edit(site.at(body), subject.fill(site, "jax.checkpoint(_0)", [site.at(body).text]))
            yield Proposal(site, (edit,), ("memory",), line=subject.line_of(scope, loop))


def _is_checkpointed(scope: Scope, loop: Op) -> bool:
    """Whether the backward pass of a loop already computes its steps again."""
    backward = (op for op in scope.by_name["scan"] if op is not loop and op.source == loop.source)
    return any(inner.name == "remat2" for op in backward for inner in op.operator.bodies[0].ops)


@rule(
    "remat-layers",
    "For the backward pass, a gradient keeps the intermediate values of every layer. "
    "Under remat it keeps only each layer's input, and computes the rest again when it is needed.",
)
def remat_layers(subject: SearchedProgram) -> Iterator[Proposal]:
    """`h = layer(h)` in a loop under a gradient → the same under `remat`."""
    for scope in subject.scopes if subject.is_tuning else ():
        nbytes, ops = collections.Counter[object](), {}
        for op in scope.ops:
            if "jvp" in (transforms := scope.transforms(op)) and "transpose" not in transforms:
                nbytes[op.traceback] += sum(value.nbytes for value in op.outputs)
                ops[op.traceback] = op
        held, first = collections.Counter[Site](), dict[Site, Op]()
        for stack, op in ops.items() if nbytes.total() >= LEAST_SAVING["memory"] else ():
            if (call := next(filter(_carried, reversed(syntax.own_sites(op))), None)) is not None:
                held[call] += nbytes[stack]
                first.setdefault(call, op)
        for call in (call for call, size in held.most_common() if size >= LEAST_SAVING["memory"]):
            for text in _under_remat(subject, call):
                line = subject.line_of(scope, first[call])
                yield Proposal(call, (Edit(call, text),), ("memory",), line=line, nbytes=held[call])


def _carried(call: Site) -> str | None:
    """The variable that a call in the body of a `for` passes from round to round: `h` in `h = layer(h)`."""
    if not isinstance(call.node, ast.Call) or not isinstance(statement := call.parent.node, ast.Assign):
        return None
    if not isinstance(call.parent.parent.node, ast.For) or "remat" in call.text or "checkpoint" in call.text:
        return None
    given = [*map(ast.unparse, call.node.args)]
    return next((name for name in syntax.variables(*statement.targets) if name in given), None)


def _under_remat(subject: SearchedProgram, call: Site) -> Iterator[str]:
    """The ways to write a call under remat. Only the carried argument is passed, since others may not be arrays."""
    assert isinstance(call.node, ast.Call)
    owner = next((site for site in call.outwards() if isinstance(site.node, ast.ClassDef)), None)
    library = "" if owner is None else outlining.library_of(subject.value_of(owner))
    layer, carried = syntax.called(call).text, str(_carried(call))
    arguments = ", ".join(syntax.positional(call) + syntax.keywords(call))
    if library in ("nn", "nnx"):
        name = next(name for name in ("layer", "module", "layer_") if name not in syntax.variables(*call.node.args))
        function = f"lambda {name}, {carried}: {name}({arguments})"
        yield f"{subject.module(library, call)}.remat({function})({layer}, {carried})"
    elif library == "eqx":
        yield f"{subject.module('eqx', call)}.filter_checkpoint({layer})({arguments})"
    else:
        if not call.node.keywords:
            yield f"{subject.module('jax', call)}.checkpoint({layer})({arguments})"
        yield f"{subject.module('jax', call)}.checkpoint(lambda {carried}: {call.text})({carried})"
