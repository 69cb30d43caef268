"""How the operands of JAX's loops and linear solves are laid out, and what a batched loop does with them."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from tenzr_lab.compat.jaxprs import Call


def scan_layout(call: Call, operands: int) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. The rest are scanned over."""
    if "num_carry" in call.params:
        return call.params["num_consts"], call.params["num_carry"]
    constants, carried, _ = map(list, call.params["ft_in"].update(range(operands)).unpack())
    return len(constants), len(carried)


def while_layout(call: Call) -> tuple[int, int]:
    """How many of a while loop's operands are constants of its condition, and of its body. The rest are carried."""
    return call.params["cond_nconsts"], call.params["body_nconsts"]


def where_active(active: Any, new: Sequence[Any], old: Sequence[Any]) -> list[Any]:
    """The carried values after a round of a `while` loop under `vmap`. A member that is done keeps its old ones."""
    return [
        lax.select(lax.broadcast_in_dim(active, after.shape, range(active.ndim)), after, before)
        for after, before in zip(new, old, strict=True)
    ]


def solve_layout(call: Call, operands: int) -> tuple[int, list[int]]:
    """Which body of a `custom_linear_solve` computes its result, and the positions of the operands that it takes."""
    counts = call.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    solver = 1 if call.params["jaxprs"].vecmat is None else 2  # It comes after `matvec` and any `vecmat`.
    return solver, [*range(start, start + counts.solve), *range(sum(counts), operands)]
