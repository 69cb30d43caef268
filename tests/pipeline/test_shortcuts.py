"""Each shortcut that is there for speed is taken, and gives what the long way gives. Speed is in `benchmarks/`."""

import gc
import urllib.parse
from base64 import b64encode

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenzr_lab as tz
from tenzr_lab.advice import prospects
from tenzr_lab.cache import lookup
from tenzr_lab.cache.store import uncounted
from tenzr_lab.compat import jaxprs, sources
from tenzr_lab.compilers import find
from tenzr_lab.introspect.collector import collector_paused
from tenzr_lab.pipeline import stacks
from tenzr_lab.program import builder
from tenzr_lab.views import graph, render
from tenzr_lab.views import report as report_view
from tenzr_lab.views.page import CodeLine


def counted(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append((args, kwargs)) or real(*args, **kwargs))
    return calls


def test_a_stack_is_read_once_however_many_calls_come_from_it(nb, monkeypatch):
    nb.run("def many(n):\n    y = x\n    for _ in range(n):\n        y = lax.sin(y)\n    return y\nmany(1)")
    nb.tenzr("y = many(1)")
    walks, reads = counted(monkeypatch, sources.CallSites, "_find_entries"), counted(monkeypatch, stacks, "read")
    report = nb.tenzr("y = many(40)")
    assert [op.line for op in report.program.ops] == [4] * 40
    # Python specialises a hot call, and its offset may then move once.
    assert len(walks) <= 2 and sum(not kwargs["is_sample"] for _, kwargs in reads) <= 2


def test_an_op_with_plain_parameters_is_described_once(nb, monkeypatch):
    nb.tenzr("y = lax.integer_pow(lax.sin(x), 3)")
    digests = counted(monkeypatch, builder, "_new_operator")
    assert nb.tenzr("y = lax.integer_pow(lax.sin(x), 3)").lookup.hit and not digests
    assert not nb.tenzr("y = lax.integer_pow(lax.sin(x), 4)").lookup.hit


def test_remembered_numbers_keep_their_bits_and_types():
    nan = np.array([0x7FC00000, 0x7FC00001], np.uint32).view(np.float32)
    numbers = [0.0, -0.0, 0, False, 1, True, 1.0, np.float32(1), np.float16(1), np.int32(1), *nan]
    rounds = [[builder.constant(number, jax.typeof(number)) for number in numbers] for _ in range(2)]
    first, second = ([constant.digest for constant in constants] for constants in rounds)
    assert first == second and len(set(first)) == len(numbers) and rounds[0][0] is not rounds[1][0]


def test_a_remembered_key_is_the_one_computed_and_options_are_never_remembered():
    program, xla = tz.trace(jnp.sin, jnp.ones(2)), find("xla")
    usual = lookup.Request(program, xla, {}, "f")
    assert usual.key == lookup._key("jit", program.key, *usual.compiling.items())
    keys = {lookup.Request(program, xla, {"a": value}, "f").key for value in (1, True, 1.0, 0.0, -0.0)}
    assert len(keys - {usual.key}) == 5


def test_warm_calls_are_counted_in_order_and_keep_their_entry_recent():
    cache, v = tz.Cache(capacity=2), jnp.ones(2)
    f, g = (tz.jit(function, cache=cache) for function in (jnp.sin, jnp.cos))
    for function in (f, g, f, f, f, f, g, f, f):
        function(v)
    with uncounted():
        f(v)
    cache.put("other", tz.compile(tz.trace(jnp.tan, v)))
    events = cache.events()
    hits = events[events.event == "hit"]
    assert list(zip(hits.name, hits["count"], strict=True)) == [("sin", 4), ("cos", 1), ("sin", 2)]
    assert cache.stats().hits == 7 and list(zip(*(cache.entries()[c] for c in ("name", "hits")), strict=True)) == [
        ("sin", 6),
        ("put", 0),
    ]


def test_the_other_views_are_made_while_graphviz_runs_and_each_once(nb, monkeypatch):
    order, inside, run = [], render._inside, graph._run
    monkeypatch.setattr(render, "_inside", lambda view: order.append(view.name) or inside(view))
    monkeypatch.setattr(graph, "_run", lambda *args: (run(*args), order.append("laid out"))[0])
    page = nb.tenzr("only_here = jnp.sinh(x) * 7").to_html()
    assert order[0] == "graph" and order[-1] == "laid out" and len(set(order)) == len(order) > 5
    assert page.index('class="tz-view-program') < page.index('class="tz-view-graph')


def test_text_and_html_share_a_page_until_the_report_learns_more(nb, monkeypatch):
    report, pages = nb.tenzr("y = jnp.sin(x) * 53", "--no-time -q"), counted(monkeypatch, report_view, "page")
    assert str(report) and "Add --show passes" in report.to_html() and len(pages) == 1
    assert report.passes() and "Add --show passes" not in report.to_html()


def test_the_ops_of_a_function_that_jax_compiles_are_read_once(nb, monkeypatch):
    reads = counted(monkeypatch, jaxprs, "argument_names")  # Reading a body asks for them once.
    nb.run("def read_once(v): return lax.cos(lax.sin(v))")
    nb.tenzr("y = jax.jit(read_once)(x)", "--no-time -q")
    assert len(reads) == 1


def test_a_listing_and_a_packed_picture_are_escaped():
    line = CodeLine([("", "<a>{}", ""), ("op", "&", '"'), ("type", "<", "")], "<g>", [3])
    assert render._lines([line, line], 1) == (
        '<span class="tz-s3" style="background-color:rgba(6,182,212,0.14)"><em>&lt;g&gt; │ </em>'
        '&lt;a&gt;{}<b title="&quot;">&amp;</b><i>&lt;</i>\n</span>'
    )
    picture = '<svg a="#1">é 100% &amp; \n</svg>'
    encoded = render._percent_encoded([None, b64encode(picture.encode())])
    assert urllib.parse.unquote(encoded[1:]) == picture and not set(encoded) & set('"#&\né')


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_left_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(KeyError), collector_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


def test_the_lines_of_a_warm_function_are_read_once_and_an_edit_still_shows(nb, monkeypatch):
    nb.run("f = jax.jit(lambda v: lax.sin(v))  # first")
    assert "# first" in nb.tenzr("y = f(x)", "--no-time --show program").to_html()
    digests = counted(monkeypatch, render, "digest")
    seen = render.appearance((report := nb.tenzr("y = f(x)")).program, report.executable)
    assert len(digests) <= 2  # The whole appearance, and the names in a new program, but none for the body of f.
    nb.run("\nf = jax.jit(lambda v: lax.sin(v))  # second")
    edited = nb.tenzr("y = f(x)")
    assert edited.lookup.hit and render.appearance(edited.program, edited.executable) != seen


def test_the_search_for_advice_outlasts_an_eviction_but_not_a_clear(nb, cache, monkeypatch):
    searches = counted(monkeypatch, prospects, "proposals")
    cache.evict(nb.tenzr("y = jnp.sin(x)").executable.key)
    assert not nb.tenzr("y = jnp.sin(x)").lookup.hit and len(searches) == 1
    cache.clear()
    nb.tenzr("y = jnp.sin(x)")
    assert len(searches) == 2
