import jax
import jax.numpy as jnp
from jax import lax

import tenzr_lab as tz
from tenzr_lab.analysis.explorer import fusion
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.compat import stablehlo
from tenzr_lab.compilers import module
from tenzr_lab.program.ir import op_at, walk
from tenzr_lab.program.sites import Locator

X = jax.ShapeDtypeStruct((4,), jnp.float32)


@jax.jit
def helper(v):
    v = jnp.sin(v)
    return jnp.exp(v) * v


def step(carry, row):
    carry = jnp.tanh(carry)
    return carry + row, None


def model(x):
    y = helper(jnp.cos(x))
    total, _ = lax.scan(step, y, y)
    return total.sum()


def statements(text):
    return [each for function in stablehlo.read(text).values() for each in function.blocks[0].walk()]


def test_an_op_has_one_id_in_the_program_its_stablehlo_and_its_hlo():
    program = tz.trace(model, X)
    executable = tz.compile(program)
    locator, ids = Locator(executable.sites, program.ops), {op.name: op_id for op_id, op in walk(program.ops)}
    lowered = {s.name: locator.op_id(locator.of_statement(s)) for s in statements(executable.stablehlo)}
    compiled = hlo.of_executable(executable)
    steps = [each for computation in compiled.computations.values() for each in computation]
    optimised = {each.opcode: locator.op_id(compiled.location(each), each.primitive) for each in steps}
    for name, opcode in (("cos", "cosine"), ("sin", "sine"), ("tanh", "tanh"), ("scan", "while")):
        assert lowered[f"stablehlo.{opcode}"] == optimised[opcode] == ids[name]
    # Two ops share this line. HLO keeps the primitive's name, and StableHLO's sites only say which call it was in.
    assert (optimised["exponential"], lowered["stablehlo.exponential"]) == (ids["exp"], ids["helper"])
    in_kernels = {i for each in compiled.scheduled() if each.is_kernel for i in fusion.op_ids(compiled, each, locator)}
    assert {"cos", "sin", "exp", "tanh"} <= {op_at(program.ops, op_id).name for op_id in in_kernels}


def test_statements_have_their_lines_operands_and_blocks():
    text = tz.trace(model, X).stablehlo()
    lines, found = text.splitlines(), {each.name: each for each in statements(text)}
    loop, reduction, cosine = (found[f"stablehlo.{name}"] for name in ("while", "reduce", "cosine"))
    assert "stablehlo.while" in lines[loop.lines[0]]
    assert lines[loop.lines[-1]] == "    }"
    assert len(loop.blocks) == 2
    assert ["applies stablehlo.add" in lines[index] for index in reduction.lines] == [True]
    assert cosine.operands == stablehlo.read(text)["main"].blocks[0].arguments
    assert cosine.results[0].type == "f32[4]"


def test_each_line_of_a_loop_leads_back_to_source():
    lowered = module.module_of(tz.trace(model, X))
    where = {line: lowered.where(number) for number, line in enumerate(lowered.text.splitlines(), 1)}
    for op, source in (("stablehlo.while", "lax.scan(step"), ("} do {", "lax.scan(step"), (".tanh", "jnp.tanh")):
        assert [source in said for line, said in where.items() if op in line] == [True]


def test_a_handwritten_module_is_read_by_its_attributes_and_not_its_text():
    parsed = module.parse("""
        module attributes {a.note = "mhlo.num_partitions = 8", mhlo.num_replicas = 2 : i32} {
          func.func @main(%k: tensor<f32> {jax.const = true}, %x: tensor<f32>) -> tensor<f32> {

            %0 = stablehlo.add %k, %x : tensor<f32>
            return %0 : tensor<f32>
          }
        }""")
    assert (parsed.devices, parsed.constant_inputs, parsed.where(3)) == (2, 1, "line 5 of the StableHLO")
