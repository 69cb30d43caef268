import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.extensions.driver import CELL, KERNEL, PANEL, Driver, prepare
from tests.support.jupyter import jupyterlab

pytestmark = pytest.mark.slow

TOGGLE = "tenzr-lab:toggle-magic"
SETUP = """\
%load_ext tenzr_lab
import os, time, jax.numpy as jnp, tenzr_lab as tz
@tz.jit
def double(x): return x * 2
x = jnp.ones(4)
"""
LISTENERS = "len(tz.get_cache()._ledger.listeners)"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    prepare(folder)
    with jupyterlab(folder) as running:
        yield Driver(running)


@pytest.fixture
def lab(driver):
    """Every test also checks that the browser's console and the kernels' log stay clean."""
    driver.errors.clear()
    start = len(driver.log())
    driver.page.evaluate("jupyterapp.shell.collapseRight()")
    yield driver
    # JupyterLab's debugger logs an error when a restart overtakes one of its requests.
    assert [error for error in driver.errors if "debug" not in error] == []
    assert not re.findall(
        r".*(?:No such comm|Exception (?:in|opening) comm|Error in callback|tenzr_lab\.status).*", driver.log()[start:]
    )


def run_elsewhere(lab, code):
    """Runs code as a console on the same kernel would, and returns the number of the cache's listeners."""
    request = {"code": code, "user_expressions": {"n": LISTENERS}}
    reply = lab.page.evaluate("async request => (await other.requestExecute(request).done).content", request)
    return int(reply["user_expressions"]["n"]["data"]["text/plain"])


def connect_again(lab):
    lab.page.evaluate(f"async () => {{ window.other = {KERNEL}.clone(); await other.info }}")


def test_loading_reloading_and_unloading(lab):
    lab.open()
    lab.command("tenzr-lab:show-inspector")
    expect(lab.sidebar).to_contain_text("Run %load_ext tenzr_lab")
    assert lab.execute("import sys; print('tenzr_lab' in sys.modules, 'jax' in sys.modules)") == "False False"
    expect(lab.item).to_be_hidden()
    lab.execute(SETUP)
    expect(lab.item).to_have_text("tenzr: 0 hits, 0 misses")
    expect(lab.sidebar).to_contain_text("The cache is empty")
    lab.execute("%reload_ext tenzr_lab\ndouble(x); double(x);")
    expect(lab.item).to_have_text("tenzr: 1 hit, 1 miss")
    expect(lab.sidebar.locator(".tz-inspector")).to_contain_text("1 hit, 1 miss")
    lab.execute("%unload_ext tenzr_lab")
    expect(lab.item).to_be_hidden()
    expect(lab.sidebar.locator(".tz-inspector")).to_have_count(0)
    assert lab.execute(f"print({LISTENERS}, len(In) - 1, get_ipython().history_manager.input_hist_raw[1][:10])") == (
        "0 5 import sys"
    )
    connect_again(lab)
    run_elsewhere(lab, "%load_ext tenzr_lab")
    expect(lab.item).to_have_text("tenzr: 1 hit, 1 miss")


def test_run_all_updates_during_a_busy_cell_across_switches_and_restarts(lab):
    busy = lab.open(SETUP, "for _ in range(1201): double(x)\nwhile not os.path.exists('go'): time.sleep(0.02)")
    lab.start_all_cells()
    expect(lab.item).to_have_text("tenzr: 1,200 hits, 1 miss")
    lab.item.click()
    expect(lab.sidebar.get_by_text("Waiting for the kernel")).to_be_visible()
    lab.switch("first.ipynb")
    expect(lab.item).to_be_hidden()
    expect(lab.sidebar).to_contain_text("Run %load_ext tenzr_lab")
    lab.switch(busy)
    expect(lab.item).to_have_text("tenzr: 1,200 hits, 1 miss")
    (lab.lab.folder / "go").touch()
    expect(lab.sidebar.get_by_role("button", name="double")).to_be_visible()
    expect(lab.page.locator(".jp-Notebook:visible .jp-OutputArea-child")).to_have_count(0)

    lab.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
    expect(lab.item).to_be_hidden()
    expect(lab.sidebar.locator(".tz-inspector")).to_have_count(0)
    lab.execute(SETUP)
    expect(lab.item).to_have_text("tenzr: 0 hits, 0 misses")
    expect(lab.sidebar).to_contain_text("The cache is empty")


def test_the_inspector_survives_a_page_reload_and_nothing_listens_afterwards(lab):
    path = lab.open()
    lab.execute(SETUP + "double(x); double(x);")
    lab.item.click()
    expect(lab.sidebar.get_by_role("button", name="double")).to_be_visible()
    lab.command("docmanager:save")
    lab.page.goto(f"{lab.lab.url}/lab/workspaces/reloaded/tree/{path}")
    expect(lab.item).to_have_text("tenzr: 1 hit, 1 miss")
    assert lab.execute("print(len(In) - 1)") == "2"
    # The page before the reload has now missed its roll call, and its inspector is closed.
    assert lab.execute(f"print({LISTENERS})") == "1"

    lab.item.click()
    lab.sidebar.get_by_role("button", name="Clear cache").click()
    lab.sidebar.get_by_role("button", name="Yes, forget all").click()
    expect(lab.item).to_have_text("tenzr: 0 hits, 0 misses")
    connect_again(lab)
    run_elsewhere(lab, "double(x)")
    expect(lab.item).to_have_text("tenzr: 0 hits, 1 miss")
    assert lab.execute(f"print({LISTENERS})") == "2"
    lab.wait_until_idle()
    lab.item.click()
    expect(lab.sidebar.locator(".tz-inspector")).to_have_count(0)
    assert lab.execute(f"print({LISTENERS})") == "1"

    lab.page.evaluate(f"{PANEL}.dispose()")
    expect(lab.item).to_be_hidden()
    assert [run_elsewhere(lab, "pass") for _ in range(2)] == [1, 0]


def test_the_side_bar_fits_a_laptop_and_asks_before_it_evicts(lab):
    def cut_off():
        return lab.sidebar.evaluate(
            """bar => [...bar.querySelectorAll('th, td, .tz-cells span, .tz-header button')].filter(cell =>
                cell.scrollWidth > cell.clientWidth + 1
                || cell.getBoundingClientRect().right > bar.getBoundingClientRect().right
            ).map(cell => cell.textContent)"""
        )

    lab.open()
    lab.execute(
        SETUP + "import jax\ndef a_training_step_with_a_long_name(parameters): return parameters['weights'] * 2\n"
        "step = jax.jit(a_training_step_with_a_long_name)\nfor n in (2, 3): double(x[:n]), step({'weights': x[:n]})"
    )
    size = lab.page.viewport_size
    lab.page.set_viewport_size({"width": 1366, "height": 768})
    try:
        lab.item.click()
        expect(lab.sidebar.get_by_role("button", name="double")).to_have_count(2)
        assert cut_off() == []
        lab.sidebar.get_by_label("Capacity").fill("1")
        lab.page.keyboard.press("Enter")
        expect(lab.sidebar).to_contain_text("evicts 1 executable")
        expect(lab.sidebar.get_by_role("button", name="double")).to_have_count(2)
        lab.sidebar.get_by_role("button", name="Yes, evict").click()
        expect(lab.sidebar.get_by_role("button", name="double")).to_have_count(1)
        lab.sidebar.get_by_text("JAX's functions").click()
        expect(lab.sidebar.get_by_text("time", exact=True)).to_be_in_viewport(ratio=1)
        assert cut_off() == []
    finally:
        lab.page.set_viewport_size(size)


def test_another_language_is_left_alone(lab):
    lab.open("hello", kernel="echo", language="echo")
    assert lab.execute("hello") == "hello"
    expect(lab.item).to_be_hidden()
    lab.command(TOGGLE)
    assert lab.source() == "hello"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = x", "%%tenzr\ny = x"),
        ("", "%%tenzr\n"),
        ("\n\ny = x\n", "%%tenzr\n\n\ny = x\n"),
        ("%%tenzr", ""),
        ("%%tenzr -o r --sweep n=1,2\ny = x", "y = x"),
        ("\n  \n%%tenzr -q\ny = x", "\n  \ny = x"),
        ("# note\n%%tenzr\ny = x", "# note\ny = x"),
        ("%tenzr stats", "%%tenzr\n%tenzr stats"),
        ("s = '''\n%%tenzr\n'''", "%%tenzr\ns = '''\n%%tenzr\n'''"),
        ("%%time\ny = x", "%%time\n%%tenzr\ny = x"),
        ("%%time", "%%time\n%%tenzr\n"),
        ("%%time\n%%tenzr -q\ny = x", "%%time\ny = x"),
        ("%%capture out\ny = x", "%%tenzr\n%%capture out\ny = x"),
        ("\n%%bash\nls", "\n%%bash\nls"),
        ("%%writefile a\n%%tenzr\n", "%%writefile a\n%%tenzr\n"),
        ("%%tenzr2\ny = x", "%%tenzr2\ny = x"),
    ],
)
def test_toggling(lab, before, after):
    lab.switch("first.ipynb")
    lab.set_source(before)
    assert lab.page.evaluate(f"jupyterapp.commands.isEnabled('{TOGGLE}')") == (before != after)
    lab.command(TOGGLE)
    assert lab.source() == after


def test_the_shortcut_the_menu_the_palette_and_undo(lab):
    lab.switch("first.ipynb")
    lab.set_source("")
    keyboard, editor = lab.page.keyboard, lab.page.locator(".jp-Notebook:visible .cm-content")
    editor.click()
    lab.command(TOGGLE)
    keyboard.type("T = 1")
    lab.command(TOGGLE)
    assert lab.source() == "T = 1"
    keyboard.press("ControlOrMeta+z")
    expect(editor).to_have_text("%%tenzrT = 1")
    lab.command("notebook:enter-command-mode")
    keyboard.press("Shift+T")
    expect(editor).to_have_text("T = 1")
    editor.click(button="right")
    lab.page.get_by_role("menu").get_by_text("Toggle %%tenzr").click()
    expect(editor).to_have_text("%%tenzrT = 1")
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("toggle tenzr")
    lab.page.locator(f".lm-CommandPalette-item[data-command='{TOGGLE}']").click()
    expect(editor).to_have_text("T = 1")


def test_markdown_raw_and_locked_cells_are_left_alone(lab):
    v4 = nbformat.v4
    lab.open(v4.new_markdown_cell("a"), v4.new_raw_cell("a"), v4.new_code_cell("a", metadata={"editable": False}))
    for index in range(3):
        lab.page.evaluate(f"{PANEL}.content.activeCellIndex = {index}")
        lab.page.evaluate(f"{CELL}.ready")
        lab.command(TOGGLE)
        assert lab.source() == "a"
