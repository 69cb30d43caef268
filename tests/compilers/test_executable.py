import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.config import enable_x64

import tenzr_lab as tz

X, W = jnp.ones((2, 3)), jnp.ones((3, 3))


@pytest.fixture
def executable():
    return tz.compile(tz.trace(lambda x, w: (x @ w, x.sum()), X, W))


def test_it_returns_one_array_per_output(executable):
    product, total = executable(X * 2, np.eye(3))
    assert (product.tolist(), total.item()) == ([[2.0] * 3] * 2, 12.0)
    assert executable.compiler == "xla"


@pytest.mark.parametrize(
    ("inputs", "says"),
    [
        ((X,), r"expected 2 inputs \(x, w\), got 1"),
        ((X, W.astype("int32")), r"input 1 \(w\) must be f32\[3,3\], got i32\[3,3\]; cast it"),
        ((X.T, W), r"input 0 \(x\) must be f32\[2,3\], got f32\[3,2\]"),
        ((X, [[1.0]]), "got list; pass an array"),
        ((X, jax.ShapeDtypeStruct((3, 3), "float32")), "got ShapeDtypeStruct"),
    ],
)
def test_inputs_are_checked(executable, inputs, says):
    with pytest.raises(tz.InputMismatchError, match=says):
        executable(*inputs)


def test_deleted_misplaced_and_traced_inputs_are_refused(executable):
    gone = X + 1
    gone.delete()
    for call in (lambda: executable(gone, W), lambda: jax.jit(executable)(X, W)):
        with pytest.raises(tz.InputMismatchError):
            call()
    first, second = (jax.device_put(X, device) for device in jax.devices("cpu"))
    with pytest.raises(tz.InputMismatchError):
        tz.compile(tz.trace(jnp.sin, first))(second)


def test_it_keeps_the_64_bit_setting_that_it_was_compiled_under():
    with enable_x64(True):
        program = tz.trace(lambda a: a / 3, np.ones(2))
    assert tz.compile(program)(np.ones(2))[0].tolist() == [1 / 3] * 2


@pytest.mark.slow
def test_bad_requests_to_compile():
    program = tz.trace(jnp.sin, X)
    with pytest.raises(tz.CompileError, match="no compiler called 'gcc'"):
        tz.compile(program, compiler="gcc")
    with pytest.raises(tz.CompileError, match="xla_no_such_option"):
        tz.compile(program, options={"xla_no_such_option": True})
    with pytest.raises(tz.InvalidProgramError, match=r"tz\.trace makes one"):
        tz.compile(jnp.sin)
    assert len(tz.get_cache()) == 0
