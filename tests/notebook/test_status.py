"""The kernel's side of the JupyterLab extension, with a plain client as the front end."""

import pytest

from tenzr_lab.cache.cache import ledger_of
from tenzr_lab.notebook.status import NAME, Status
from tests.support.jupyter import Kernel

SETUP = """\
import os, sys, time, jax.numpy as jnp, tenzr_lab as tz
double, x = tz.jit(lambda x: x * 2), jnp.ones(4)
listeners = lambda: len(tz.get_cache()._ledger.listeners)
"""


class Page:
    def __init__(self, kernel, session):
        self.client, self.session = kernel.client, session

    def send(self, kind, content, metadata=None):
        message = self.client.session.msg(kind, content, metadata=metadata)
        message["header"]["session"] = self.session
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def messages(self, parent):
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            assert message["msg_type"] not in ("error", "stream"), message["content"]
            if message["content"].get("execution_state") == "idle" and message["parent_header"]["msg_id"] == parent:
                return
            yield message

    def start(self, code, marked=True):
        return self.messages(
            self.send("execute_request", {"code": code, "silent": False}, {NAME: True} if marked else {})
        )

    def run(self, code, marked=True):
        return list(self.start(code, marked))

    def ask(self, request):
        return list(self.messages(self.send("comm_msg", {"comm_id": NAME, "data": {"request": request}})))


def news(messages):
    return (message["content"]["data"] for message in messages if message["content"].get("comm_id") == NAME)


def texts(messages):
    return (item["counts"] and item["counts"]["text"] for item in news(messages) if "counts" in item)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("status")


@pytest.fixture(scope="module")
def kernel(folder):
    kernel = Kernel(folder)
    kernel.check(SETUP)
    yield kernel
    kernel.close()


@pytest.fixture
def page(kernel):
    page = Page(kernel, "page")
    yield page
    page.run("%unload_ext tenzr_lab\ntz.get_cache().clear()\nassert listeners() == 0")


@pytest.mark.slow
def test_nothing_is_sent_imported_or_listening_until_a_front_end_asks(page):
    messages = page.run("before = set(sys.modules)\n%load_ext tenzr_lab\ndouble(x)", marked=False)
    messages += page.run("assert listeners() == 0 and not {'pandas', 'ipywidgets'} & {*sys.modules} - before", False)
    assert [message for message in messages if message["msg_type"].startswith("comm")] == []
    page.send("comm_info_request", {"target_name": NAME})
    while (reply := page.client.get_shell_msg(timeout=120))["msg_type"] != "comm_info_reply":
        pass
    assert list(reply["content"]["comms"]) == [NAME]
    assert list(texts(page.ask("watch"))) == ["0 hits, 1 miss"]


def test_counts_arrive_throttled_during_the_cell_that_loads(page, folder):
    cell = "%load_ext tenzr_lab\nfor _ in range(5001): double(x)\nwhile not os.path.exists('go'): time.sleep(0.01)"
    seen = []
    for text in texts(page.start(cell)):
        seen.append(text)
        if text == "5,000 hits, 1 miss":
            (folder / "go").touch()
    assert seen[0] == "0 hits, 0 misses"
    assert len(seen) < 100


def test_reloading_and_unloading_are_announced_and_a_late_message_is_ignored(page):
    page.run("%load_ext tenzr_lab")
    assert list(texts(page.run("%reload_ext tenzr_lab\nassert listeners() == 1"))) == [None, "0 hits, 0 misses"]
    messages = page.run("%unload_ext tenzr_lab")
    assert list(texts(messages)) == [None]
    assert "comm_close" not in [message["msg_type"] for message in messages]
    assert list(news(page.ask("watch"))) == []
    page.run("%load_ext tenzr_lab")


def test_a_front_end_that_misses_a_roll_call_is_dropped(page, kernel):
    console = Page(kernel, "console")
    page.run("%load_ext tenzr_lab")
    page.ask("show")
    assert list(news(console.run("pass", marked=False))) == [{"asked": ["page"], "dropped": []}]
    page.ask("watch")
    console.run("assert listeners() == 2", marked=False)
    assert list(news(console.run("assert listeners() == 0", marked=False))) == [{"asked": [], "dropped": ["page"]}]
    assert list(news(console.run("pass", marked=False))) == []


def test_front_ends_share_one_inspector_until_the_last_hides_it(page, kernel):
    other = Page(kernel, "other")
    page.run("%load_ext tenzr_lab\ncells = len(In)")
    first, second = (
        [message["content"]["data"] for message in each.ask("show") if message["msg_type"] == "display_data"]
        for each in (page, other)
    )
    assert first == second
    assert "application/vnd.jupyter.widget-view+json" in first[0]
    assert "comm_close" not in [message["msg_type"] for message in other.ask("hide")]
    page.ask("hide")
    assert list(news(page.ask({"unknown": []}))) == []
    page.run("assert (listeners(), len(In)) == (1, cells + 1)")


def test_a_shell_without_a_kernel_is_left_alone(nb, cache):
    before = list(nb.shell.events.callbacks["pre_run_cell"]), ledger_of(cache).listeners
    status = Status(nb.shell)
    assert (nb.shell.events.callbacks["pre_run_cell"], ledger_of(cache).listeners) == before
    status.close()
