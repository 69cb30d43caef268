import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenzr_lab as tz
from tenzr_lab.program.evaluate import evaluate, run
from tenzr_lab.program.ir import op_at, walk

X = np.arange(1.0, 4.0, dtype=np.float32)
TABLE = np.arange(3, dtype=np.float32)


def nested(wave):
    """Calls `wave` once at the top, and once in each kind of body."""

    def function(x):
        x = jax.jit(lambda v: wave(v) * 2)(wave(x))
        x, _ = lax.scan(lambda c, v: (jax.jit(lambda u: wave(u))(c) + v, v), x, x)
        x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, wave(s[1])), (0, x))[1]
        x = lax.cond(x[0] > -9, lambda v: wave(v), jnp.negative, x)
        return jax.checkpoint(lambda v: wave(v))(x)

    return function


def sine(x):
    return jnp.sin(x)


def test_a_hook_replaces_an_op_eagerly_and_under_jit():
    program, seen = tz.trace(nested(sine), X), {}

    def hook(op_id, op, operands):
        seen[op_id] = op
        return [jnp.sin(operands[0] + TABLE)] if op.name == "sin" else run(op_id, op, operands)

    expected = jax.jit(nested(sine))(X + TABLE)
    np.testing.assert_allclose(evaluate(program, [X], hook)[0], expected, rtol=1e-4)
    assert seen == {(index,): op for index, op in enumerate(program.ops)}
    np.testing.assert_allclose(jax.jit(lambda x: evaluate(program, [x], hook))(X)[0], expected, rtol=1e-4)


def test_an_op_is_found_by_its_id_in_each_kind_of_body():
    program = tz.trace(nested(sine), X)
    assert all(op_at(program.ops, op_id).operator is op.operator for op_id, op in walk(program.ops))
    assert sum(op.name == "sin" for _, op in walk(program.ops)) == 6


def test_evaluating_donates_nothing_and_repeats_no_effect():
    x, calls = jnp.asarray(X), []
    evaluate(tz.trace(jax.jit(lambda v: v + 1, donate_argnums=0), x), [x])
    assert not x.is_deleted()
    program = tz.trace(jax.jit(lambda v: jax.pure_callback(lambda a: calls.append(a) or a, v, v)), x)
    with pytest.raises(tz.InvalidProgramError, match="would repeat its pure_callback"):
        evaluate(program, [x])
    assert not calls


def test_name_stacks_are_kept_and_are_not_in_the_key():
    def gradient(scope):
        def loss(x):
            with jax.named_scope(scope):
                return jax.jit(jax.named_scope("inner")(lambda v: jnp.exp(v)))(x).sum()

        return tz.trace(jax.grad(loss), X)

    program = gradient("block")
    stacks = {op.name: op.name_stack for _, op in walk(program.ops)}
    assert stacks["exp"].scopes == stacks["mul"].scopes == ("block", "inner")
    assert ("transpose" in stacks["exp"].transforms, "transpose" in stacks["mul"].transforms) == (False, True)
    assert gradient("other") == program
