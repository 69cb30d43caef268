"""`nn.Dense(n)` → `nn.Dense(n, dtype=jnp.bfloat16)` in each layer of a model that is trained.

An edit to an `__init__` that has run already has no effect, so an nnx model gets this rule only if the cell builds it.
"""

import ast
from collections.abc import Iterator

import jax.numpy as jnp

from tenzr_lab.advice import outlining, syntax
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.syntax import Site

_GRADIENTS = ("grad", "value_and_grad")
_LAYERS = frozenset(
    """
    Conv ConvTranspose Dense DenseGeneral Einsum Embed LayerNorm Linear LinearGeneral MultiHeadAttention
    MultiHeadDotProductAttention RMSNorm SelfAttention
    """.split()  # noqa: SIM905
)


@rule(
    "bfloat16-layers",
    "In bfloat16 the activations take half the memory, and a GPU multiplies them several times faster. "
    "The weights and their updates stay in float32, so small steps are not rounded away.",
)
def bfloat16_layers(subject: SearchedProgram) -> Iterator[Proposal]:
    for scope in subject.having("dot_general", "conv_general_dilated") if subject.is_tuning else ():
        ops = [op for op in scope.written("dot_general", "conv_general_dilated") if "jvp" in scope.transforms(op)]
        if not (ops := [op for op in ops if op.dtype == jnp.float32]):
            continue
        sites = (site for op in {op.traceback: op for op in ops}.values() for site in syntax.own_sites(op))
        classes = {outer: None for site in sites for outer in site.outwards() if isinstance(outer.node, ast.ClassDef)}
        layers = [layer for owner in classes if _is_built_again(subject, owner) for layer in _layers(subject, owner)]
        uses = (use for op in ops for use in syntax.transformations(scope, op, _GRADIENTS))
        if layers and (use := next(uses, None)) is not None:
            edits = tuple(syntax.with_keyword(layer, subject.fill(layer, "dtype=jnp.bfloat16")) for layer in layers)
            line = subject.line_of(scope, ops[0])
            yield Proposal(layers[0], edits, ("time", "memory"), line=line, gradient=use.applied)


def _is_built_again(subject: SearchedProgram, owner: Site) -> bool:
    """Whether an edit to a class's layers takes effect. Linen makes its layers in each call, and nnx only once."""
    library = outlining.library_of(subject.value_of(owner))
    builds = any(getattr(site.node, "name", "") == "__init__" and owner.contains(site) for site in subject.ops_inside)
    return library == "nn" or (library == "nnx" and builds)


def _layers(subject: SearchedProgram, owner: Site) -> Iterator[Site]:
    """The calls in a class that make a Flax layer without a `dtype`."""
    for site in (owner.at(node) for node in ast.walk(owner.node)):
        if site.callee in _LAYERS and isinstance(call := site.node, ast.Call):
            is_flax = str(getattr(subject.value_of(site.at(call.func)), "__module__", "")).startswith("flax.")
            if is_flax and all(given.arg not in ("dtype", None) for given in call.keywords):
                yield site
