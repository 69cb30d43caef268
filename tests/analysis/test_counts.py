"""FLOPs and memory traffic, each against a count by hand."""

import functools
import inspect
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import tenzr_lab as tz
from tenzr_lab.analysis.costs import counts, kernel_work, op_work
from tenzr_lab.analysis.costs.formulas import Work
from tenzr_lab.analysis.stages import hlo
from tenzr_lab.api.report import findings_of
from tenzr_lab.pipeline import analyses
from tests.support.pages import text_of


def of(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


N = 64
A, MATRIX_BYTES, MATMUL = of(N, N), 4 * N * N, 2 * N**3
TABLE, ROW_BYTES = of(8192, 1024), 4096


def counted(fn, *args):
    program = tz.trace(fn, *args)
    return op_work.of_program(program), kernel_work.of_module(hlo.of_executable(tz.compile(program)))


def steps(a, length=100):
    return lax.scan(lambda h, _: (h @ a, None), a, length=length)[0]


@pytest.mark.parametrize(
    ("fn", "args", "expected"),
    [
        (lambda a: jax.nn.relu(a.T @ a).sum(), [A], MATMUL + 2 * N * N),
        (lambda a: a @ a, [of(N, N, dtype="complex64")], 4 * MATMUL),
        (lambda a, b: a * b + a, [of(N, dtype="complex64")] * 2, 8 * N),
        (lambda a: lax.scan(lambda c, _: (steps(c, 3), None), a, length=5)[0], [A], 15 * MATMUL),
        (lambda x, w: lax.conv(x, w, (2, 2), "SAME"), [of(2, 3, 16, 16), of(8, 3, 3, 3)], 2 * (2 * 8 * 3) * 23**2),
        (lambda a: lax.dot(a, a, preferred_element_type="int32"), [of(N, N, dtype="int8")], MATMUL),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 3), (1, 1), "SAME"), [of(4, 4)], 10**2),
        (lambda a: a.astype("int32") * 2, [A], 0),
        (lambda t, i, u: t.at[i].add(u), [TABLE, of(16, dtype="int32"), of(16, 1024)], 16 * 1024),
        (jnp.fft.fft, [of(8, 1024, dtype="complex64")], 8 * 5 * 1024 * 10),
        (lambda a: lax.linalg.cholesky(a, symmetrize_input=False), [of(3, N, N)], 3 * N**3 / 3),
        (jnp.linalg.solve, [A, of(N, 4)], 2 * N**3 / 3 + 2 * N * N * 4),
        (jnp.linalg.qr, [A], 8 * N**3 / 3),
        (lambda a: lax.linalg.eigh(a, symmetrize_input=False), [A], 9 * N**3),
        (lambda a: lax.linalg.svd(a, compute_uv=False), [A], 8 * N**3 / 3),
        (lambda a: lax.linalg.svd(a, full_matrices=False), [of(8 * N, N)], (14 * 8 + 8) * N**3),
        (lambda a: lax.linalg.svd(a, full_matrices=True), [of(8 * N, N)], (14 * 8 + 8 + 4 * 8 * 7) * N**3),
        (lambda a: lax.while_loop(lambda c: c[0, 0] < 9, jnp.exp, a), [A], math.nan),
        (lambda a: lax.cond(a[0, 0] > 0, jnp.sin, lambda b: b @ b, a), [A], math.nan),
        (lambda a: lax.cond(a[0, 0] > 0, jnp.sin, jnp.cos, a), [A], N * N),
    ],
)
def test_flops_as_written_and_as_compiled(fn, args, expected):
    assert [side.flops for side in counted(fn, *args)] == pytest.approx([expected] * 2, rel=0.02, nan_ok=True)


def lowered_flops(fn, *args, platform="cpu"):
    """The count from HLO that no pass has rewritten. Lowering needs no device of that platform."""
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))
    return kernel_work.of_module(hlo.parse(lowered.compiler_ir("hlo").as_hlo_module().to_string())).flops


@pytest.mark.parametrize("seed", range(4))
def test_a_convolution_counts_the_products_of_real_elements(seed):
    """A convolution of ones adds up exactly those products, and so does each of its gradients."""
    rng = np.random.default_rng(seed)
    for dtype in ("float32", "int8") * 3:
        rank, groups = int(rng.integers(1, 3)), int(rng.integers(1, 3))
        strides, lhs_dilation, rhs_dilation, window = rng.integers(1, 5, (4, rank)).tolist()
        by_batch = rng.random() < 0.3
        image = np.ones((4, *rng.integers(14, 18, rank), 2 if by_batch else 2 * groups), dtype)
        kernel = np.ones((*window, 2, 3 * groups), dtype)
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=[(int(rng.integers(-1, 9)), int(rng.integers(0, 9))) for _ in range(rank)],
            lhs_dilation=lhs_dilation,
            rhs_dilation=rhs_dilation,
            dimension_numbers=tuple(spec.replace("H", "H" * (rank - 1)) for spec in ("NHWC", "HWIO", "NHWC")),
            **{"batch_group_count" if by_batch else "feature_group_count": groups},
        )
        expected = 2 * np.asarray(convolve(image.astype("f4"), kernel.astype("f4"))).sum()
        cases = [(convolve, (image, kernel), expected)]
        if dtype == "float32":
            output = jax.eval_shape(convolve, image, kernel)
            cases.append((lambda x, w, g, f=convolve: jax.vjp(f, x, w)[1](g), (image, kernel, output), 2 * expected))
        for fn, args, flops in cases:
            assert lowered_flops(fn, *args) == flops
            assert op_work.of_program(tz.trace(fn, *args)).flops == flops


@pytest.mark.parametrize(
    ("numbers", "left", "right"),
    [
        (((([1], [1]), ([], [])), [0], [0]), (48, 8), (6, 8, 5)),
        (((([0], [0]), ([], [])), [0], []), (48, 8), (48, 5)),
        (((([2], [1]), ([0], [0])), [0], []), (12, 4, 8), (12, 8, 5)),
    ],
    ids=["rows", "terms", "batch"],
)
def test_a_ragged_product_counts_each_row_once(numbers, left, right):
    """With ones, the result adds up to the number of products."""
    sizes = np.full(6, left[0] // 6, "int32")
    args, numbers = (np.ones(left, "f4"), np.ones(right, "f4")), lax.RaggedDotDimensionNumbers(*numbers)

    def product(a, b):
        return lax.ragged_dot_general(a, b, sizes, numbers)

    program, expected = tz.trace(product, *args), 2 * float(product(*args).sum())
    assert counts.flops(program, tz.compile(program))[0] == expected == 2 * 48 * 8 * 5
    assert lowered_flops(product, *args, platform="tpu") == expected


def test_the_gradient_of_a_ragged_product_is_two_more():
    gradient = jax.value_and_grad(lambda a, b, sizes: lax.ragged_dot(a, b, sizes).sum(), (0, 1))
    program = tz.trace(gradient, of(512, 64), of(16, 64, 32), of(16, dtype="int32"))
    assert counts.flops(program, tz.compile(program))[0] == pytest.approx(3 * 2 * 512 * 64 * 32, rel=0.01)


@pytest.mark.parametrize("layout", ["BTNH", "BNTH"])
@pytest.mark.parametrize(("mask", "window"), [("NO_MASK", None), ("CAUSAL", None), ("CAUSAL", 10)])
def test_cudnns_attention_counts_its_products(layout, mask, window):
    """JAX's own function needs a GPU even to be traced, so this binds the primitives behind it."""
    batch, heads, queries, keys, width = 2, 4, 128, 96, 16
    order = ["BTNH".index(axis) for axis in layout]
    q, k = (
        of(*np.take((batch, length, n, width), order).tolist(), dtype="bfloat16")
        for length, n in ((queries, heads), (keys, heads // 2))
    )
    params = {"scale": 1.0, "seed": 0, "dropout_rate": 0.0, "variadic_args": (False, False)}
    params |= {"mask_type": cudnn.MaskType[mask], "layout": cudnn.AttentionLayout[layout].value}
    params |= {"sliding_window_length": window}
    if "score_mod_name" in inspect.signature(cudnn._dot_product_attention_fwd_cuda_lowering).parameters:
        params |= {"score_mod_name": None, "score_mod_jaxpr": None}
    unused = [of(0, dtype="bfloat16")] * 7

    def forward(*args):
        return cudnn._dot_product_attention_fwd_p.bind(*args, is_training=True, **params)

    def backward(*args):
        return cudnn._dot_product_attention_bwd_p.bind(*args, **params)

    distance = np.subtract.outer(np.arange(queries), np.arange(keys))
    pairs = distance.size if mask == "NO_MASK" else ((distance >= 0) & (distance < (window or queries))).sum()
    product = 2 * batch * heads * pairs * width
    for fn, more, expected in ((forward, [], 2 * product), (backward, [of(batch, heads, queries), q, q], 4 * product)):
        args = q, k, k, *unused, *more
        assert op_work.of_program(tz.trace(fn, *args)).flops == expected
        assert lowered_flops(fn, *args, platform="cuda") == expected


@pytest.mark.parametrize(
    ("fn", "args", "unfused", "compiled"),
    [
        (lambda x: x * 2 + 1, [of(10**6)], 16e6, 8e6),
        (lambda x: jnp.tanh(x * x + x) * x, [of(250_000)], 11e6, 2e6),
        (lambda t, i: t[i], [TABLE, of(16, dtype="int32")], 32 * ROW_BYTES, 32 * ROW_BYTES),
        (lambda t: jnp.sin(t)[:4], [TABLE], (2 * 8192 + 8) * ROW_BYTES, 8 * ROW_BYTES),
        (lambda x: x.at[0].set(1), [of(10**7)], 80e6, 80e6),
        (lambda a: lax.scan(lambda h, _: (jnp.sin(h), None), a, length=100)[0], [A], *[200 * MATRIX_BYTES] * 2),
        (lambda t: lax.map(jnp.sin, t), [TABLE], 2 * 8192 * ROW_BYTES, None),
    ],
)
def test_traffic(fn, args, unfused, compiled):
    before, after = counted(fn, *args)
    assert before.bytes == pytest.approx(unfused, rel=0.02)
    if compiled is None:  # Some versions fill the result with zeros first.
        assert unfused <= after.bytes <= 1.52 * unfused
    else:
        assert after.bytes == pytest.approx(compiled, rel=0.02)


def test_an_update_of_a_donated_array_moves_only_the_new_values():
    text = jax.jit(lambda t, row: t.at[3].set(row), donate_argnums=0).lower(TABLE, of(1024)).compile().as_text()
    assert kernel_work.of_module(hlo.parse(text)).bytes == pytest.approx(2 * ROW_BYTES, rel=0.02)


def test_work_that_the_compiler_removed_is_not_counted():
    program = tz.trace(lambda a: [a @ a for _ in range(8)], A)
    assert op_work.of_program(program).flops == 8 * MATMUL
    assert counts.flops(program, tz.compile(program)) == (MATMUL, True)


def test_kernels_in_a_loop_are_launched_once_a_step():
    module = hlo.of_executable(tz.compile(tz.trace(steps, A)))
    (kernel,) = (step for step in module.scheduled() if step.is_kernel and kernel_work.flops_of(module, step))
    assert kernel_work.of_kernel(module, kernel) == Work(MATMUL, 3 * MATRIX_BYTES)
    assert module.launches[kernel.name] == 100


def test_the_counts_hold_through_the_pjrt_c_api(plugin):
    report = tz.explore(lambda x: x * 2 + 1, jnp.ones(10**6), compiler="plugin", no_time=True)
    assert "16.0 MB with each op on its own, and 8.00 MB as compiled" in text_of(report, "fusion")


def kernels_of(report):
    return analyses.result("fusion", findings_of(report).main).kernels


@pytest.mark.parametrize("wrapper", ["", "jax.jit"])
def test_a_weight_gradients_matmul_is_called_a_matmul(nb, wrapper):
    nb.run("w, h = jnp.ones((128, 64)), jnp.ones((32, 128))")
    kernels = kernels_of(nb.tenzr(f"g = {wrapper}(jax.grad(lambda w: jnp.tanh(h @ w).sum()))(w)"))
    assert sum("dot_general" in kernel.ops for kernel in kernels) == 2


@pytest.mark.parametrize(
    "cell",
    [
        "y = jax.nn.dot_product_attention(q, q, q)",
        "y = jax.jit(jax.grad(lambda q: jax.nn.dot_product_attention(q, q, q).sum()))(q)",
        "y = jnp.tanh(q.reshape(32, 32) @ q[0, 0].ravel())",
        "y = jax.grad(lambda a, w: jnp.tanh(lax.conv(a, w, (2, 2), 'SAME')).sum(), (0, 1))(q, q[..., :3, :3])",
    ],
)
def test_a_kernel_lists_a_product_exactly_if_it_has_one(nb, cell):
    nb.run("q = jnp.ones((2, 16, 4, 8))")
    report = nb.tenzr(cell)
    module = hlo.parse(report.hlo)
    for kernel in kernels_of(report):
        opcodes = {step.opcode for step in (module.by_name[kernel.name], *module.inside(module.by_name[kernel.name]))}
        assert ("dot_general" in kernel.ops) == ("dot" in opcodes), kernel
        assert ("conv_general_dilated" in kernel.ops) == ("convolution" in opcodes), kernel
        assert ("tanh" in kernel.ops) == ("tanh" in opcodes), kernel


def test_every_kernel_of_a_cumsum_has_its_name_and_line(nb):
    nb.run("u, v = jnp.ones(5000), jnp.ones(3000)")
    kernels = kernels_of(nb.tenzr("a = jnp.cumsum(u)\nb = jnp.cumsum(v)\nc = v.sum()"))
    found = {(kernel.ops, tuple(source.line for source in kernel.sources)) for kernel in kernels}
    assert found == {(("cumsum",), (1,)), (("cumsum",), (2,)), (("reduce_sum",), (3,))}


def test_a_diff_compares_the_counts_without_timing(nb):
    nb.run("v = jnp.ones(250_000)")
    text = str(tz.diff(nb.tenzr("y = v * 2"), nb.tenzr("y = v * 2\nz = v + 3")))
    assert re.search(r"peak memory +2.00 MB +3.00 MB +1.5×", text)
    assert re.search(r"FLOPs +250 k +500 k +2.0×", text)


def test_the_costs_are_there_without_timing(nb):
    report = nb.tenzr("y = x * 2 + 1", "--no-time --show Costs")
    assert (report.counts.flops, report.counts.traffic) == (8, (64, 32))
    assert re.search(r"x: f32\[4\] .* 8 +32 B +32 B", str(report))
    assert report.timings.empty


def test_a_sweep_plots_its_peak():
    table = tz.sweep(jnp.sin, lambda n: (jnp.ones(n),), {"n": [1000, 4000]}, budget=0.1)
    assert list(tz.plot(table, y="peak_bytes").axes[1].lines[0].get_ydata()) == [8000, 32000]
    with pytest.raises(ValueError, match="choose from peak_bytes"):
        tz.plot(table, y="peak")
