"""Each exercise of the course passes right answers other than its own, and refuses wrong ones for the right reason."""

import re
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "notebooks"
RIGHT = "Solved"
VALUES = "the values are not right"

UPDATE = "def update(w, b, rate):\n    return w - rate * b.T @ (b @ w - 1)\n"
TRAIN = "weights = jnp.zeros(4)\nfor rate in (0.01, 0.005):\n    for i in range(0, {}, 32):\n        weights = step(weights, {}, rate)"
PADDED = "jnp.pad(data, ((0, 28), (0, 0)))"
BLEND = "def blend(a, v):\n    a = 0.9 * a + 0.1 * v\n    return a, a\n"
RUNNER_UP = "def runner_up(p):\n    return jax.lax.top_k(points @ p, 2)[0][1]\n"
CHUNKS = RUNNER_UP + "second = jnp.concatenate([jax.vmap(runner_up)(points[i : i + {0}]) for i in range(0, 1000, {0})])"
ENTROPY = "def entropy(p):\n    return {}\nvalue, gradient = jax.value_and_grad(entropy)(probabilities)"
POWER = "v = jnp.ones(64)\nfor _ in range({}):\n    v = matrix @ v\n    v = v / jnp.linalg.norm(v)\nlargest = v @ matrix @ v"

# For each lesson: the cells before the exercise that it needs, by the text that they start with; then the answers.
ANSWERS = {
    1: (["def shrink"], [
        ("z = jax.lax.cond(x.max() > 0.5, lambda v: v / 2, jnp.exp, x)", RIGHT),
        ("big = (x > 0.5).any()\nz = big * x / 2 + ~big * jnp.exp(x)\nprint(z.shape, z.max())", RIGHT),
        ("z = jnp.where(x > 0.5, x / 2, jnp.exp(x))", VALUES),
        ("z = x / 2", "['for x / 10'] differs"),
    ]),
    2: (["mystery"], [
        ("top = jnp.max(x, axis=1)\ny = jnp.exp(x - top[:, None])", RIGHT),
        ("y = jnp.exp(x.T - x.max(1)).T\nprint(jnp.allclose(y, mystery(x)[0]), y.max(), y.min(), y.mean())", RIGHT),
        ("y = jnp.exp(x - x.max())", VALUES),
        ("y = jnp.stack([jnp.exp(row - row.max()) for row in x])", "ops: "),
    ]),
    3: ([], [
        ("y = 1 + jnp.tanh(scales[None, :] * x)\nprint(jnp.allclose(y, jnp.tanh(x @ jnp.diag(scales)) + 1))", RIGHT),
        ("y = jax.vmap(lambda row: jnp.tanh(row * scales) + 1)(x)\ny.mean()", RIGHT),
        ("y = jnp.tanh(x) * scales + 1", VALUES),
        ("y = jnp.tanh(x @ (jnp.eye(250) * scales)) + 1\nprint(y.sum())", "kernels: "),
    ]),
    4: ([], [
        ("unit = x / jnp.linalg.norm(x, axis=1, keepdims=True)\nprint((unit * unit).sum(axis=1))", RIGHT),
        ("unit = jax.vmap(lambda row: row / jnp.sqrt(row @ row))(x)\nassert jnp.allclose((unit**2).sum(1), 1)", RIGHT),
        ("unit = x / jnp.sqrt((x * x).sum(axis=1))", VALUES),
        ("unit = jnp.stack([row / jnp.linalg.norm(row) for row in x])", "ops: "),
    ]),
    5: ([], [
        (UPDATE + "step = jax.jit(update)\n" + TRAIN.format(100, PADDED + "[i : i + 32]") + "\nprint(weights.sum())", RIGHT),
        (UPDATE + "@jax.jit\ndef train(w):\n    for rate in (0.01, 0.005):\n        for b in jnp.split(data, [32, 64, 96]):\n            w = update(w, b, rate)\n    return w\nweights = train(jnp.zeros(4))", RIGHT),
        (UPDATE + "step = jax.jit(update)\n" + TRAIN.format(96, "data[i : i + 32]"), VALUES),
        (UPDATE + "step = jax.jit(update)\n" + TRAIN.format(100, "data[i : i + 32]"), "compiles: 2"),
        (UPDATE + "step = update\n" + TRAIN.format(100, "data[i : i + 32]"), "compiles: none"),
    ]),
    6: (["values ="], [
        (BLEND + "smooth = jax.lax.scan(blend, jnp.zeros(()), values, unroll=2)[1]\nprint(smooth[-1], smooth.mean(), smooth.std())", RIGHT),
        ("smooth = jax.lax.scan(lambda a, v: (0.9 * a + v,) * 2, 0.0, 0.1 * values)[1]", RIGHT),
        ("smooth = jax.lax.scan(lambda a, v: (0.9 * a + 0.1 * v, a), 0.0, values)[1]", VALUES),
        (BLEND + "a, smooth = 0.0, jnp.zeros(12)\nfor i in range(12):\n    a, _ = blend(a, values[i])\n    smooth = smooth.at[i].set(a)", "ops: "),
    ]),
    7: (["queries ="], [
        ("answers = jax.vmap(lambda query: query @ a)(queries)\nprint(jnp.abs(answers[0] - queries[0] @ a).max())", RIGHT),
        ("answers = jnp.einsum('qi,ij->qj', queries, a)", RIGHT),
        ("answers = queries @ a.T", VALUES),
        ("answers = jax.lax.map(lambda query: query @ a, queries)", "memory traffic: "),
    ]),
    8: ([], [
        ("diagonal = jnp.einsum('ij,ji->i', A, B)\nprint(jnp.allclose(diagonal, jnp.diag(A @ B), atol=1e-3))", RIGHT),
        ("diagonal = jax.vmap(jnp.dot, in_axes=(0, 1))(A, B)", RIGHT),
        ("diagonal = (A * B).sum(axis=1)", VALUES),
        ("print((product := A @ B).shape)\ndiagonal = product.diagonal()", "FLOPs: "),
    ]),
    9: ([], [
        ("gradients = jax.vmap(lambda v: jax.grad(loss)(w, v))(batch)\nprint(jnp.allclose(gradients[0], jax.grad(loss)(w, batch[0])))", RIGHT),
        ("gradients = jnp.einsum('bi,bj->bij', batch, jnp.cos(batch @ w))", RIGHT),
        ("gradients = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, batch).sum())(w)", "should be f32[5,8,3]"),
        ("gradients = jnp.array([jax.grad(loss)(w, batch[i]) for i in range(5)])", "ops: "),
    ]),
    10: (["points ="], [
        (CHUNKS.format(100), RIGHT),
        (CHUNKS.format(10), RIGHT),
        (RUNNER_UP + "second = jax.lax.map(runner_up, points)\nprint(jnp.allclose(second, jax.vmap(runner_up)(points)))", RIGHT),
        (CHUNKS.format(500), "peak memory: "),
        (RUNNER_UP + "second = jax.jit(jax.vmap(runner_up))(points)", "peak memory: "),
        ("rows = [points[i : i + 10] @ points.T for i in range(0, 1000, 10)]\nsecond = jnp.concatenate([jax.lax.top_k(r, 2)[0][:, 1] for r in rows])", "peak memory: "),
        ("second = jax.lax.map(lambda p: (points @ p).max(), points, batch_size=100)", VALUES),
    ]),
    11: (["probabilities ="], [
        (ENTROPY.format("-(p * jnp.log(jnp.where(p > 0, p, 1))).sum()"), RIGHT),
        (ENTROPY.format("-(p * jnp.log(p + (p == 0))).sum()") + "\nprint(jnp.isfinite(gradient).all())", RIGHT),
        (ENTROPY.format("-(p * jnp.log(p + 1e-9)).sum()"), VALUES),
        (ENTROPY.format("-jnp.nansum(p * jnp.log(p))"), "NaN"),
    ]),
    12: (["wide ="], [
        ("y = jnp.einsum('ij,jk->ik', xs['whole'], ws['columns'])\nprint(y.sum())", RIGHT),
        ("y = jnp.dot(place(x), ws['columns'])", RIGHT),
        ("y = xs['rows'] @ ws['whole']", "peak memory: "),
        ("y = xs['rows'] @ ws['columns']", "collectives: "),
    ]),
    13: (["h ="], [
        ("y = (jnp.maximum(h, 0) * gains).astype(h.dtype)", RIGHT),
        ("y = jax.nn.relu(h) * jnp.bfloat16(gains)\nprint(y.dtype, y.astype(float).mean())", RIGHT),
        ("y = h * gains.astype(h.dtype)", VALUES),
        ("y = jnp.maximum(h, 0).astype(jnp.float32) * gains.astype(h.dtype)", "memory traffic: "),
    ]),
    14: (["def attention", "matrix ="], [
        (POWER.format(20) + "\nprint(largest - jnp.linalg.eigvalsh(matrix)[-1])", RIGHT),
        ("def step(v, _):\n    n = jnp.linalg.norm(u := matrix @ v)\n    return u / n, n\nlargest = jax.lax.scan(step, jnp.ones(64), length=25)[1][-1]", RIGHT),
        ("largest = matrix.max()", VALUES),
        (POWER.format(100), "FLOPs: "),
    ]),
}  # fmt: skip


def code_cells(lesson):
    (path,) = FOLDER.glob(f"{lesson:02}_*.ipynb")
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def test_each_exercise_has_two_right_answers_and_two_wrong_ones():
    assert len(ANSWERS) == len(list(FOLDER.glob("[0-9][0-9]_*.ipynb")))
    for _, answers in ANSWERS.values():
        assert 2 <= sum(says == RIGHT for _, says in answers) <= len(answers) - 2


@pytest.mark.parametrize("lesson", ANSWERS)
def test_the_answers(nb, lesson):
    (needed, answers), cells = ANSWERS[lesson], code_cells(lesson)
    index = next(i for i, cell in enumerate(cells) if "exercise" in cell.metadata.get("tags", ()))
    for cell in cells[:index]:
        if cell.source.startswith(("%load_ext", *needed)):
            # No exercise needs the machine measured, or a program compiled by each compiler.
            nb.run(re.split(r"(?m)^(?:machine|info|program) = |^try:\n    report", cell.source)[0])
    magic, check = re.sub(r" --show \S+", "", cells[index].source.splitlines()[0]), cells[index + 1].source

    def verdict(answer):
        nb.run(f"{magic} -q\n{answer}")
        return nb.run(check).value

    for answer, says in answers:
        found = verdict(answer)
        assert says in str(found) and found.passed == (says == RIGHT), f"{answer}\n{found}"

    # The variable still holds a right answer, which must not pass for that of a cell with another name.
    right = answers[1][0]
    assert verdict(right)
    name = re.search(r'tz\.check\(\s*(?:\{"[^"]*": )?"(\w+)"', check)[1]
    found = verdict(re.sub(rf"\b{name}\b(?!_)", "mine", right))
    assert not found and f"must be in a variable called {name}" in str(found)
