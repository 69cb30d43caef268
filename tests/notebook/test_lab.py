import pytest
from playwright.sync_api import expect

from tests.support.jupyter import jupyterlab

SETUP = "%load_ext tenzr_lab\nimport jax, jax.numpy as jnp, tenzr_lab as tz\nx = jnp.ones((8, 4))"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as running:
        yield running


def test_the_report_in_jupyterlab(lab):
    lab.open("report", [SETUP, "%%tenzr --budget 100ms\ny = jnp.tanh(x) * 2"])
    lab.run(0, 1)
    report = lab.output(1)
    expect(report).to_contain_text("MISS")
    expect(report.get_by_role("cell", name="x: f32[8,4]")).to_be_visible()
    picture = report.get_by_alt_text("Graph")
    expect(picture).to_be_hidden()
    report.get_by_text("Graph", exact=True).click()
    expect(picture).to_be_visible()
    assert picture.evaluate("image => image.naturalHeight") > 50
    lab.run(1)
    expect(report).to_contain_text("HIT")


def test_the_inspector_follows_other_cells_and_evicts_with_a_click(lab):
    cells = [
        SETUP,
        "%tenzr cache",
        "%%tenzr -q --no-time --name mine\ny = x * 2",
        "print('left:', len(tz.get_cache()))",
    ]
    lab.open("inspector", cells)
    lab.run(0, 1)
    inspector = lab.output(1)
    expect(inspector).to_contain_text("The cache is empty")
    lab.run(2, 2)
    expect(inspector).to_contain_text("1 hit, 1 miss")
    inspector.get_by_role("button", name="mine").click()
    expect(inspector.get_by_role("cell", name="first seen")).to_be_visible()
    inspector.get_by_role("button", name="Evict").click()
    expect(inspector).to_contain_text("1 eviction")
    lab.run(3)
    expect(lab.output(3)).to_contain_text("left: 0")
