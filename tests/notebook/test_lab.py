import re

import nbformat
import pytest
from playwright.sync_api import expect

from tenzr_lab.views.page import TABS
from tests.support.jupyter import jupyterlab

pytestmark = pytest.mark.slow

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
    picture = report.get_by_role("img", name="Graph")
    expect(picture).to_be_hidden()
    report.get_by_role("button", name="Graph").click()
    expect(picture).to_contain_text("tanh")
    width = picture.bounding_box()["width"]
    report.get_by_role("button", name="Zoom in").click()
    assert picture.bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)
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


STEPS = """
import os, time
@tz.jit
def train_step_with_gradient_accumulation(params, batch):
    return sum(params) + batch.sum()
def step(size):
    train_step_with_gradient_accumulation([x] * 12, jnp.ones(size))
for size in (110, 11, 109):
    step(size)
"""
BUSY = (
    "while not os.path.exists('compile'): time.sleep(0.02)\nstep(64)\nwhile not os.path.exists('end'): time.sleep(0.02)"
)


def test_the_inspector_when_busy_narrow_and_restarted(lab):
    lab.open("traps", [SETUP + STEPS, "%tenzr cache", BUSY])
    lab.run(0, 1)
    inspector = lab.output(1).locator(".tz-inspector")
    rows, signatures = inspector.locator(".tz-row:visible"), inspector.locator(".tz-cells > :first-child")

    def expect_sizes(*sizes):
        expect(signatures).to_have_text([f"batch: f32[{size}] and 12 more" for size in sizes])

    expect_sizes(109, 11, 110)
    rows.nth(2).get_by_role("button").click()
    expect(inspector).to_contain_text("Selected:")
    lab.page.evaluate("""() => {
        jupyterapp.shell.currentWidget.content.activeCellIndex = 2;
        jupyterapp.commands.execute('notebook:run-cell');
    }""")
    lab.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'")
    rows.nth(0).get_by_role("button").click()
    inspector.get_by_role("button", name="Evict").click()
    (lab.folder / "compile").touch()
    expect(signatures.first).to_contain_text("f32[64]")
    (lab.folder / "end").touch()
    expect_sizes(64, 11, 110)

    inspector.get_by_role("button", name="signature").click()
    expect_sizes(11, 64, 110)
    inspector.get_by_placeholder("Filter").fill("64")
    expect_sizes(64)
    inspector.get_by_role("button", name="Clear cache").click()
    expect(inspector).to_contain_text("Forget 3 executables")
    inspector.get_by_role("button", name="Cancel").click()
    expect(inspector.get_by_role("button", name="Yes, forget all")).to_be_hidden()
    expect_sizes(64)

    inspector.evaluate("e => { e.style.width = '400px' }")  # As in the side bar.
    for part in (rows.first.get_by_role("button"), signatures.first):
        assert part.evaluate("e => e.clientWidth > 350 && e.scrollWidth <= e.clientWidth && e.clientHeight < 30")

    stale = inspector.get_by_text("This cache is gone")
    expect(stale).to_be_hidden()
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(stale).to_be_visible()
    expect(rows.first).to_have_css("pointer-events", "none")


LINKED = "%%tenzr --no-time --show source,program,hlo,graph\nh = jnp.tanh(x)\ny = jnp.sort(h)"


def marked(report):
    """The text of the lines and nodes that stand out."""
    return "|".join(report.locator(".tz-lit").all_text_contents())


def test_pointing_at_a_line_marks_it_in_the_other_views_of_that_report_only(lab):
    lab.open("linked", [SETUP, LINKED, LINKED])
    lab.run(0, 1, 2)
    report, other = lab.output(1), lab.output(2)
    expect(report.locator(".tz-graph svg").first).to_be_visible()
    assert marked(report) == ""
    report.locator(".tz-view-hlo .tz-code > span", has_text=" tanh(").hover()
    assert all(text in marked(report) for text in ("h = jnp.tanh(x)", "= tanh(x)", "tanhline 1"))
    assert ("line 2" in marked(report), marked(other)) == (False, "")


EXPLORED = """%%tenzr --no-time --show source,program,stablehlo,hlo
h = x @ w
g = jax.nn.gelu(h)
y = jax.nn.softmax(g)"""
IS_IN_VIEW = """(root, line) => [...root.querySelectorAll('.tz-pane:not([hidden]) .tz-code')].map(code => {
    const first = code.querySelector(line), box = first.getBoundingClientRect(), pane = code.getBoundingClientRect();
    const seen = document.elementFromPoint(pane.x + 20, box.y + 5);
    return first.matches('.tz-pinned') && first.contains(seen) && pane.bottom <= innerHeight;
})"""


@pytest.fixture
def laptop(lab):
    size = lab.page.viewport_size
    lab.page.set_viewport_size({"width": 1366, "height": 768})
    yield lab
    lab.page.set_viewport_size(size)


def test_the_explorer_on_a_laptop_in_both_themes(laptop):
    lab, page = laptop, laptop.page
    lab.open("explorer", [SETUP + "\nw = jnp.ones((4, 64))", EXPLORED])
    lab.run(0, 1)
    report = lab.output(1)
    panes, source = report.locator(".tz-pane:visible"), report.locator(".tz-view-source .tz-code")
    expect(panes).to_have_count(4)
    for theme, is_dark in (("JupyterLab Dark", True), ("JupyterLab Light", False)):
        lab.command("apputils:change-theme", theme=theme)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        for selector in (".tz-headline", ".tz-code em"):
            colour = report.locator(selector).first.evaluate("e => getComputedStyle(e).color")
            assert (int(re.search(r"\d+", colour)[0]) > 128) == is_dark
        report.locator(".tz-report").evaluate("e => e.scrollIntoView({block: 'start'})")
        source.locator(".tz-s0").click()
        top = report.locator(".tz-headline").bounding_box()["y"]
        for line in (".tz-s2", ".tz-s0", ".tz-s1"):
            source.locator(line).click()
            assert report.evaluate(IS_IN_VIEW, line) == [True] * 4
            assert report.locator(".tz-headline").bounding_box()["y"] == top, "the page stays where it is"

    page.keyboard.press("ArrowDown")
    assert report.evaluate(IS_IN_VIEW, ".tz-s2") == [True] * 4
    width = panes.first.bounding_box()["width"]
    report.get_by_role("separator").first.press("ArrowRight")
    assert panes.first.bounding_box()["width"] == pytest.approx(width + 30, abs=3)
    report.get_by_role("button", name="Program").click()
    expect(panes).to_have_count(3)
    report.get_by_role("button", name="Hide types").click()
    assert "tensor<" not in report.locator(".tz-view-stablehlo").inner_text()
    report.get_by_role("button", name="Fill window").click()
    assert report.locator(".tz-explorer").bounding_box() == {"x": 0, "y": 0, "width": 1366, "height": 768}
    page.keyboard.press("Escape")

    tab = report.get_by_role("button", name="Memory")
    tab.scroll_into_view_if_needed()
    place = tab.bounding_box()["y"] - report.locator(".tz-headline").bounding_box()["y"]
    tab.click()
    expect(panes).to_have_count(0)
    assert tab.bounding_box()["y"] - report.locator(".tz-headline").bounding_box()["y"] == place
    row = report.locator(".tz-view-memory tr.tz-s1").last
    report.locator(".tz-view-memory").evaluate("e => e.style.paddingTop = '2000px'")  # As tall as a model's tables.
    row.click()
    expect(source.locator(".tz-pinned")).to_contain_text("g = jax.nn.gelu(h)")
    expect(source.locator(".tz-pinned")).to_be_in_viewport()


MODEL = """import flax.linen as nn, optax
from flax.training.train_state import TrainState
class Net(nn.Module):
    @nn.compact
    def __call__(self, h):
        for _ in range(2):
            h = h + nn.Dense(4)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(h))))
        return h
state = TrainState.create(apply_fn=Net().apply, params=Net().init(jax.random.key(0), x), tx=optax.adam(1e-3))
def train_step(state, batch):
    return state.apply_gradients(grads=jax.grad(lambda p: (state.apply_fn(p, batch) ** 2).mean())(state.params))
step, w = jax.jit(train_step, donate_argnums=0), jnp.ones(4)"""
FIRST_SCREENS = [
    "y = x + 1",
    "for i in range(100):\n    w = w - 0.1 * (x @ w) @ x\n    if float(w[0]) > 1e30 or int(w[1]) == 7 or bool(w[2] == 7): break",
    "state = step(state, x)",
]
LINES = """report => {
    const walker = document.createTreeWalker(report, NodeFilter.SHOW_TEXT), range = document.createRange(), middles = [];
    while (walker.nextNode()) {
        range.selectNodeContents(walker.currentNode);
        const clip = walker.currentNode.parentNode.closest('.tz-message') ?? report;
        for (const box of range.getClientRects()) {
            const middle = box.y + box.height / 2, isSeen = box.width && middle < clip.getBoundingClientRect().bottom;
            if (isSeen && middles.every(other => Math.abs(other - middle) > 8)) middles.push(middle);
        }
    }
    return middles.length;
}"""


def test_the_first_screen_has_at_most_eight_lines_in_both_themes(laptop):
    lab, page = laptop, laptop.page
    lab.open("first", [f"{SETUP}\n{MODEL}", *(f"%%tenzr --budget 100ms\n{cell}" for cell in FIRST_SCREENS)])
    lab.run(0, 1, 2, 3)
    small, loop, step = reports = [lab.output(index).locator(".tz-report") for index in (1, 2, 3)]
    page.evaluate("jupyterapp.shell.expandLeft()")
    for theme in ("JupyterLab Dark", "JupyterLab Light"):
        lab.command("apputils:change-theme", theme=theme)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        lines = [report.evaluate(LINES) for report in reports]
        assert lines[0] == lines[2] == 5 < lines[1] <= 8
    assert small.locator(".tz-tabs button").all_inner_texts() == [*TABS]
    assert not re.search(r"245, ?158, ?11", small.evaluate("e => e.innerHTML")), "nothing is amber"
    expect(step.get_by_role("columnheader")).to_have_text(["inputs", "time per call", "compile"])

    message = loop.locator(".tz-message:visible", has_text="Python reads a value")
    height = message.bounding_box()["height"]
    message.click()
    assert message.bounding_box()["height"] > 1.5 * height

    page.set_viewport_size({"width": 700, "height": 768})
    expect(small.get_by_role("button", name="Cache")).to_be_visible()
    page.wait_for_function(
        "e => e.offsetHeight > 40 && e.scrollWidth <= e.clientWidth", arg=small.locator(".tz-tabs").element_handle()
    )


def test_an_untrusted_notebook_still_reads_well(lab, nb):
    html = nb.tenzr("h = jnp.tanh(x)\ny = jnp.sort(h)", "--budget 50ms --show graph").to_html()
    cell = nbformat.v4.new_code_cell("", outputs=[nbformat.v4.new_output("display_data", {"text/html": html})])
    lab.open("untrusted", [cell])
    report = lab.output(0)
    expect(report.get_by_role("cell", name="x: f32[4]").first).to_be_visible()
    assert report.locator("style, script").count() == 0
    assert not re.search("(?i)tz-report|querySelector|click|trust", report.text_content())
    report.get_by_text("Explorer", exact=True).click()
    expect(report.locator(".tz-view-source").get_by_text("y = jnp.sort(h)")).to_be_visible()
    assert report.get_by_alt_text("Graph").evaluate("image => image.decode().then(() => image.naturalHeight)") > 50
    report.get_by_text("Program", exact=True).click()
    first, second = (report.locator(f".tz-view-program .tz-s{n}") for n in (0, 1))
    assert first.evaluate("e => getComputedStyle(e).backgroundColor").endswith("0.14)")
    assert first.bounding_box()["y"] < second.bounding_box()["y"]


def test_each_match_and_each_kernel_can_be_reached_in_the_machine_code(lab):
    cell = "h = jnp.sort(jnp.sin(x) * 3) ; g = jnp.tanh(h / 7)\ny = jnp.cos(x[0]) - 1\nz = jnp.exp(x)\nz = z * 1"
    lab.open("code", [SETUP, f"%%tenzr --no-time --show program,stablehlo,hlo,code\n{cell}"])
    lab.run(0, 1)
    report = lab.output(1)
    expect(report.locator(".tz-pane:visible")).to_have_count(6)
    assembly, hlo = (report.get_by_role("region", name=title) for title in ("Assembly", "Optimised HLO"))
    report.locator(".tz-view-source .tz-s0").click()
    matches = assembly.locator(".tz-pinned")
    expect(assembly.get_by_role("status")).to_have_text(f"1 of {matches.count()}")
    expect(assembly.locator(".tz-marks i")).to_have_count(matches.count())
    expect(matches.first).to_be_in_viewport()
    expect(matches.last).not_to_be_in_viewport()
    assembly.get_by_role("button", name="Previous match").click()
    expect(matches.last).to_be_in_viewport()
    assembly.get_by_role("button", name="Next match").click()
    expect(matches.first).to_be_in_viewport()

    kernel = report.locator(".tz-view-code tr.tz-s0", has_text="tanh")
    kernel.click()
    expect(matches).to_have_count(1)
    expect(matches).to_contain_text(kernel.locator("td").first.inner_text())
    expect(matches).to_be_in_viewport()
    inside = "".join(hlo.locator(".tz-pinned").all_inner_texts())
    assert " tanh(" in inside and " sine(" not in inside

    report.locator(".tz-view-source .tz-s3").click()  # XLA removes a product with one.
    expect(assembly.get_by_role("status")).to_have_text("no match")
