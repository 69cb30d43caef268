"""The `recompile` note for eager ops on ever-new shapes."""

import pytest


def recompiles(report):
    return [note for note in report.notes if note.kind == "recompile"]


@pytest.mark.slow
def test_ever_new_lengths_get_one_note_at_the_helpers_line(nb):
    nb.run("def score(v):\n    return jnp.arcsinh(v)")
    cell = "pass\nscores = [score(np.ones(n, 'f4')) for n in range(103, 112)]"
    (note,) = recompiles(nb.tenzr(cell))
    assert (note.line, note.source, note.fields["compiles"]) == (2, "return jnp.arcsinh(v)", 9)
    assert "arcsinh in score, line 2, met f32[103], f32[104], f32[105] and 6 more" in note.message
    assert not recompiles(nb.tenzr(cell)), "JAX has all of these shapes now"


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "z = [jnp.sinh(np.ones(2**n, 'f4')) for n in range(1, 10)]",
        "z = [jnp.cosh(np.ones((n, n + 3), 'f4')) for n in range(2, 11)]",
        "z = jax.tree.map(jnp.arctan, [np.ones(n, 'f4') for n in range(2, 11)])",
    ],
    ids=["buckets", "layers", "leaves"],
)
def test_a_fixed_set_of_shapes_gets_no_note(nb, cell):
    assert not recompiles(nb.tenzr(cell))
