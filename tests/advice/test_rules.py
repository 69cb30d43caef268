"""Each rule's change goes through its trial, and means what the code meant when it is pasted."""

import jax
import numpy as np
import pytest

from tenzr_lab.advice import prospects
from tenzr_lab.api.report import findings_of
from tests.advice.cells import CASES, SETUP, pasted

pytestmark = pytest.mark.slow

RESULTS = (
    "y",
    "ys",
    "g",
    "e",
    "d",
    "s",
    "J",
    "w",
    "p",
    "total",
    "memory",
    "losses",
    "counts",
    "state",
    "model",
    "loss",
)


def left_by(nb):
    found = {name: nb.ns[name] for name in RESULTS if name in nb.ns}
    found |= {"fit": nb.ns["fit"].w} if "fit" in nb.ns else {}
    return [np.array(leaf) for leaf in jax.tree.leaves(found) if not callable(leaf)]


@pytest.mark.parametrize("name", CASES)
def test_a_change_passes_its_trial_and_gives_the_same_values_when_pasted(nb, only, name):
    case = CASES[name]
    only(case.rule)
    first = f"N = {min(case.size, 48 if case.rule.startswith(('loop-to', 'jit', 'fft')) else 96)}\n{SETUP}"
    nb.run(first)
    nb.run(case.setup)
    report = nb.tenzr(case.cell, "--tune")
    found, expected = findings_of(report).advice, left_by(nb)
    patch = found.others[-1] if case.rule == "bfloat16-layers" else report.patch
    assert patch is not None, (report.notes, found.others)
    assert len(report.advice) <= 2
    assert case.change in (patch.change if case.rule == "bfloat16-layers" else report.advice[0].change)

    texts = [pasted(text, patch) for text in (first, case.setup, case.cell)]
    assert sum(new != old for new, old in zip(texts, (first, case.setup, case.cell), strict=True)) == len(patch.changes)
    for variable in nb.variables().keys() & {*RESULTS}:
        del nb.ns[variable]
    for text in texts:
        nb.run(text)
    tolerance = 2e-2 if case.rule == "bfloat16-layers" else 2e-3
    assert expected
    for want, got in zip(expected, left_by(nb), strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max(), strict=True)


def test_every_rule_has_a_cell_and_a_reason_of_its_own():
    assert {rule.name for rule in prospects.all_rules()} == {case.rule for case in CASES.values()}
    assert len({rule.reason for rule in prospects.all_rules() if rule.reason}) == len(prospects.all_rules())


# Each letter of a signature is a random length, and `b` is a batch.
REWRITES = [
    ("product-order", "bij bjk bk1", "a, b, v", "a @ b @ v"),
    ("product-order", "bij bjk bk", "a, b, v", "a @ b @ v[..., None]"),
    ("product-order", "ji jk k", "a, b, v", "jnp.tensordot(a, b, (0, 0)) @ v"),
    ("diagonal-factor", "j bij", "v, a", "a @ jnp.diag(v)"),
    ("outer-factor", "i j ki", "u, v, a", "a @ jnp.outer(u, v)"),
    ("common-factor", "bij bij jk", "a, b, c", "a @ c - b @ c"),
    ("distribute", "ii ji i", "a, h, v", "(a - h.T @ h) @ v"),
    ("part-of-product", "bij bjk", "a, b", "(a @ b)[1, 2:5]"),
    ("part-of-product", "bij bji", "a, b", "jnp.trace(a @ b, axis1=1, axis2=2)"),
    ("broadcast-sum", "ij kj", "a, b", "(a[:, None] * b[None]).sum(-1)"),
    ("kronecker-factor", "bb ij x2", "a, b, x", "jnp.kron(a, b) @ x"),
    ("top-k", "bij", "a", "jnp.sort(a, axis=1)[:, -4:-1]"),
    ("top-k", "bi", "a", "jnp.sort(a, descending=True)[:, 0]"),
]


@pytest.mark.parametrize(("seed", "rewrite"), list(enumerate(REWRITES)), ids=[f"{r[0]}: {r[1]}" for r in REWRITES])
def test_a_formula_holds_for_other_sizes_and_types(nb, only, seed, rewrite):
    rule, signature, parameters, expression = rewrite
    only(rule)
    nb.run(definition := f"def f({parameters}):\n    return {expression}")
    original, nb.ns["given"] = nb.ns["f"], random_arrays(signature, "float32", seed)
    nb.run(pasted(definition, nb.tenzr("y = f(*given)", "--tune").patch))
    arrays = random_arrays(signature, "int32" if rule == "top-k" or seed % 2 else "complex64", seed + 100)
    assert nb.ns["f"].__code__.co_code != original.__code__.co_code
    np.testing.assert_array_equal(*jax.jit(lambda *given: (nb.ns["f"](*given), original(*given)))(*arrays), strict=True)


def random_arrays(signature, dtype, seed):
    rng = np.random.default_rng([seed, len(signature)])
    sizes = {
        "b": rng.integers(2, 5),
        "1": 1,
        "2": 2,
        **dict(zip("ijk", rng.permutation(np.arange(50, 70)), strict=False)),
    }
    sizes["x"] = sizes["b"] * sizes["j"]
    # Small whole numbers make every order of the arithmetic exact.
    parts = [rng.integers(-3, 4, (2, *(sizes[letter] for letter in shape))) for shape in signature.split()]
    return [jax.numpy.asarray(real + 1j * other if dtype == "complex64" else real, dtype) for real, other in parts]


@pytest.mark.parametrize(
    "cell",
    [
        "AB = A @ B\ny = AB @ v",
        "y = A @ (B @ v)",
        "y = jnp.matmul(A, B, precision='highest') @ v",
        "order = jnp.argsort(v)\ny = order[:3]",
        "y = jnp.trace(A @ B, offset=1)",
        "P = A\nfor M in (B, C):\n    P = P @ M\nP = P @ v",
        "def loss(ws, h):\n    for w in ws:\n        h = jax.nn.relu(h @ w)\n    return (h ** 2).mean()\ng = jax.grad(loss)([A, B, C], A[:8])",
    ],
)
def test_no_change_is_proposed_where_none_would_be_right(nb, only, cell):
    nb.run(f"N = 96\n{SETUP}")
    assert findings_of(nb.tenzr(cell)).advice is None


@pytest.mark.parametrize(
    "cell",
    [
        "g = jax.grad(lambda m: jnp.linalg.svd(m, full_matrices=False)[0][0, 0])(m)",
        "g = jax.jit(jax.vmap(jax.grad(lambda m: jnp.linalg.svd(m, False)[0][:, :2].sum())))(m[None])",
        "y = jax.jvp(lambda m: jnp.linalg.svd(m, compute_uv=False), (m,), (m,))",
        "y = jnp.linalg.svd(a=m)[1]",
        "y = jnp.linalg.svd(**{'a': m})[1]",
        "y = jnp.linalg.qr(m, mode='raw')",
        "y = jax.scipy.linalg.qr(m, pivoting=True)",
    ],
)
def test_other_forms_of_a_factorisation_break_no_rule(nb, cell):
    nb.run("m = jnp.arange(25.0).reshape(5, 5) % 7 + jnp.eye(5)")
    assert not nb.tenzr(cell).notes


@pytest.mark.parametrize(
    "cell",
    [
        "y = max(*v)",
        "y = lax.map(*(jnp.sin, A))",
        "y = jax.hessian(lambda w, k: jnp.cos(w * k).sum())(*(u, 2.0)) @ v",
        "y = jax.jacfwd(*[jnp.sin])(u, *()) @ v",
    ],
)
def test_starred_arguments_break_no_rule(nb, cell):
    nb.run(f"N = 24\n{SETUP}")
    assert "failed" not in [note.kind for note in nb.tenzr(cell).notes]
