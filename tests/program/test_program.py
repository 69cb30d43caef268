import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenzr_lab as tz
from tenzr_lab.compat.monitoring import counting_compiles
from tests.support.shell import names

F32 = jax.ShapeDtypeStruct((8, 4), jnp.float32)


def layer(x, p):
    h = x @ p["w"]
    return {"y": jax.nn.relu(h) * 2}


def test_a_program_reads_one_op_a_line():
    program = tz.trace(layer, F32, {"w": jax.ShapeDtypeStruct((4, 3), jnp.float32)})
    first = layer.__code__.co_firstlineno
    assert [" ".join(line.split()) for line in str(program).splitlines()] == [
        "program(x: f32[8,4], p['w']: f32[4,3]):",
        f"%1: f32[8,3] = dot_general(x, p['w'], contract=[[1],[0]]) # layer, line {first + 1}",
        f"%2: f32[8,3] = call relu(%1) # layer, line {first + 2}",
        f"result['y']: f32[8,3] = mul(%2, 2.0) # layer, line {first + 2}",
        "return result['y']",
        "",
        "relu(x: f32[8,3]):",
        "%1: f32[8,3] = max(x, 0.0)",
        "return %1",
    ]
    assert program.signature == "x: f32[8,4], p['w']: f32[4,3]"
    assert [(v.name, v.shape, v.dtype) for v in program.outputs] == [("result['y']", (8, 3), jnp.float32)]


def test_a_rebound_name_is_told_apart(nb):
    text = str(nb.tenzr("old = x\nx = x + 1\ny = x * old").program)
    assert "x': f32[4] = add(x, 1.0)" in text
    assert "mul(x', x)" in text


def test_a_program_is_immutable():
    program = tz.trace(jnp.sin, F32)
    for target, field in (
        (program, "ops"),
        (program, "key"),
        (program.ops[0], "inputs"),
        (program.inputs[0], "name"),
    ):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(target, field, ())
    assert all(type(part) is tuple for part in (program.ops, program.inputs, program.outputs))


def test_tracing_and_lowering_compile_nothing():
    huge = jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)
    with counting_compiles() as compiles:
        text = tz.trace(lambda a: jnp.tanh(a @ a), huge).stablehlo()
    assert "stablehlo.tanh" in text
    assert "1048576x1048576xf32" in text
    assert compiles.count == 0


@pytest.mark.parametrize(
    "expression",
    [
        "jnp.tanh(x) * 2 + 1",
        "jax.nn.softmax(x - x.mean())",
        "jnp.where(x > 2, x, 0).var()",
        "x[1:] - jnp.zeros(3)",
        "jax.nn.gelu(jax.nn.relu(x))",
        "lax.scan(lambda c, v: (c * v, None), jnp.float32(1), x)[0]",
        "jax.grad(lambda v: (jnp.sin(v) ** 2).sum())(x)",
    ],
)
def test_recording_and_tracing_give_the_same_program(nb, expression):
    recorded = nb.tenzr(f"y = {expression}").program
    nb.run(f"traced = tz.trace(lambda x: {expression}, x)")
    assert names(nb.ns["traced"].ops) == names(recorded.ops)
    assert nb.ns["traced"] == recorded


def test_names_lines_and_values_are_not_in_the_key(nb):
    first = nb.tenzr("a = jax.jit(lambda t: t * t)(x) + np.ones(4)")
    nb.run("q = {'k': x + 5}\n@jax.jit\ndef square(u):\n    return u * u")
    second = nb.tenzr("# moved\npass\nz = square(q['k']) + np.zeros(4)")
    assert second.program.key == first.program.key
    assert names(second.executable.inputs) == ["q['k']", "<line 3>"]


@pytest.mark.slow
def test_a_key_is_the_same_in_another_process():
    source = (
        "import jax, jax.numpy as jnp, tenzr_lab as tz\n"
        "f = lambda k, a: jax.lax.scan(lambda c, v: (c + jnp.sort(v), v), jax.random.normal(k, (2,)), jnp.linalg.inv(a))\n"
        "key = tz.trace(jax.checkpoint(f), jax.random.key(0), jnp.eye(2)).key\n"
    )
    here = {}
    exec(source, here)
    there = subprocess.run(
        [sys.executable, "-c", f"import jax.experimental.pallas\n{source}print(key)"],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert there.stdout.strip() == here["key"]
    int(here["key"], 16)


def test_tracing_sees_a_changed_global():
    scale = [2.0]

    def f(a):
        return a * scale[0]

    before = tz.trace(f, F32)
    scale[0] = 3.0
    assert tz.trace(f, F32) != before


def test_static_and_keyword_arguments():
    program = tz.trace(lambda a, n, *, s: a[:n] * s, F32, 2, kwargs={"s": 1.5}, static_argnums=1)
    assert program.signature == "a: f32[8,4], s: f32[]"
    assert program.outputs[0].shape == (2, 4)


def test_inputs_and_constants_can_be_outputs():
    program = tz.trace(lambda a, unused: (a, 3, a), jnp.ones(2), jnp.ones(3))
    assert "return (result[0] = a, result[1] = 3, result[2] = a)" in str(program)
    assert [r.tolist() for r in tz.compile(program)(jnp.zeros(2), jnp.ones(3))] == [[0, 0], 3, [0, 0]]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [300, -1.7, 1e20, float("nan"), True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "bfloat16", "bool", "complex64"])
def test_a_folded_cast_gives_what_jit_gives(value, dtype):
    inline = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    cast = jax.jit(lambda v: lax.convert_element_type(v, dtype), inline=inline)
    with tz.record(no_time=True) as recording:
        cast(value)
    y = jax.jit(lambda: cast(value))()
    np.testing.assert_array_equal(recording.report.executable()[0].astype("complex64"), y.astype("complex64"))


def test_what_cannot_be_traced_is_refused_by_name():
    with pytest.raises(tz.InvalidProgramError, match=r"p\['mode'\] is a str; .* static_argnums"):
        tz.trace(lambda p: p, {"mode": "fast"})
    with pytest.raises(tz.NonStaticShapeError, match="a has the shape"):
        tz.trace(lambda a: a, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32))
    with pytest.raises(tz.InvalidProgramError, match="closes over a tracer"):
        jax.jit(lambda outer: tz.trace(lambda a: a + outer, F32))(1.0)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        tz.trace(lambda a: a if a.sum() else -a, F32)
