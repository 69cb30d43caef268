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
