"""`softmax(q @ k.mT / s) @ v` → `jax.nn.dot_product_attention(q, k, v)`."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from tenzr_lab.advice import syntax
from tenzr_lab.advice.guesses import guess_seconds
from tenzr_lab.advice.proposal import Proposal, SearchedProgram, rule
from tenzr_lab.advice.syntax import Site

_TRANSPOSED = r"(.*?)\.(?:mT|swapaxes\(.*\)|transpose\(.*\))|(?:\w+\.)+(?:swapaxes|transpose)\((\w+),.*\)"
_CAVEAT = "A row whose keys are all masked may then give other values."


class _Product(NamedTuple):
    left: Site
    right: Site
    axes: list[str]
    """For an einsum, the letters of each operand and of the result."""


@rule(
    "attention",
    "Attention by hand keeps a score for every pair of positions, in each layer. "
    "JAX's own function can run as one fused kernel on a GPU, which never stores them.",
)
def attention(subject: SearchedProgram) -> Iterator[Proposal]:
    if not subject.is_tuning:
        return
    for scope, op in subject.written("dot_general", beside=["exp"]):
        site = syntax.site_of(op) if len(op.shape or ()) >= 3 else None
        if site is not None and (formula := _formula(subject, site)) is not None:
            can_use_cudnn = jax.default_backend() == "gpu" and op.dtype.itemsize == 2
            saving, caveat = scope.runs * guess_seconds([op]), _CAVEAT if "mask=" in formula else ""
            for option in (', implementation="cudnn"', "") if can_use_cudnn else ("",):
                edit = syntax.replacing(site, formula.replace("$", option))
                yield Proposal(site, (edit,), ("time", "memory"), saving, caveat, subject.line_of(scope, op))


def _product(site: Site) -> _Product | None:
    match site.node:
        case ast.BinOp(left, ast.MatMult(), right) | ast.Call(ast.Attribute(_, "matmul"), [left, right]):
            return _Product(site.at(left), site.at(right), [])
        case ast.Call(ast.Attribute(_, "einsum"), [ast.Constant(str(equation)), left, right]) if "->" in equation:
            return _Product(site.at(left), site.at(right), re.split(",|->", re.sub(r"\s|\.\.\.", "", equation)))
    return None


def _formula(subject: SearchedProgram, site: Site) -> str | None:
    """The call of JAX's attention for the product at a site, with `$` where a further option could go."""
    if (mixing := _product(site)) is None or (weights := syntax.resolved(mixing.left)).callee != "softmax":
        return None
    scores, options = _scores(weights.at(weights.argument(0, "x") or weights.node))
    if (pairing := _product(scores)) is None or bool(pairing.axes) != bool(mixing.axes):
        return None
    operands, is_time_first = [pairing.left.text, pairing.right.text, mixing.right.text], [False] * 4
    if pairing.axes:
        # JAX wants time, then heads, then features. The scores have the queries' time and then the keys' last.
        (queries, keys, paired), (mixed, values, result) = pairing.axes, mixing.axes
        times = zip((queries, keys, values, result), (paired[-2], paired[-1], mixed[-1], mixed[-2]), strict=True)
        is_time_first = [letters[-3:-2] == time for letters, time in times]
    elif transposed := re.fullmatch(_TRANSPOSED, operands[1]):
        operands[1] = transposed[1] or transposed[2]
    else:
        return None
    q, k, v, turn = (("" if is_first else ".swapaxes(-3, -2)") for is_first in is_time_first)
    call = subject.fill(site, f"jax.nn.dot_product_attention(_0{q}, _1{k}, _2{v}, ", operands)
    return f"{call}{', '.join(f'{name}={text}' for name, text in options.items())}$){turn}"


def _scores(site: Site) -> tuple[Site, dict[str, str]]:
    """The scores without their mask and their scale, and the keywords that give the same mask and scale."""
    options = {"scale": "1.0"}
    while True:
        site = syntax.resolved(site)
        match site.node:
            case ast.Call(ast.Attribute(_, "where"), [mask, inner, _]) if len(options) == 1:
                made = syntax.resolved(site.at(mask))
                is_causal = made.callee == "tril" and "ones(" in made.text
                options |= {"is_causal": "True"} if is_causal else {"mask": site.at(mask).text}
            case ast.BinOp(inner, ast.Div() | ast.Mult() as operator, factor) if options["scale"] == "1.0":
                text = site.at(factor).text
                options["scale"] = f"1 / {syntax.wrapped(text)}" if isinstance(operator, ast.Div) else text
            case _:
                return site, options
        site = site.at(inner)
