import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax.interpreters import mlir

import tenzr_lab as tz
from tenzr_lab.cache.store import MAX_EVENTS

X = jnp.ones(3)


def program(n):
    return tz.trace(lambda v: v + n, X)


def fill(cache, *numbers):
    return [tz.compile(program(n), cache=cache) for n in numbers]


def live_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


def test_the_least_recently_used_goes_and_its_return_is_explained():
    cache = tz.Cache(capacity=2)
    a, b, _, c = fill(cache, 1, 2, 1, 3)
    assert [exe.key in cache for exe in (a, b, c)] == [True, False, True]
    assert b(X)[0][0] == 3, "an evicted executable keeps working"
    fill(cache, 2)
    assert cache.events().reason.iloc[-2] == "evicted earlier: the cache was at its capacity of 2"
    stats = cache.stats()
    assert (stats.hits, stats.misses, stats.compiles, stats.evictions, stats.entries) == (1, 4, 4, 2, 2)
    assert stats.saved_seconds == a.compile_seconds
    assert stats.bytes == cache.entries().bytes.sum()
    assert len(tz.get_cache()) == 0


def test_the_bound_on_bytes():
    cache = tz.Cache()
    fill(cache, 1, 2, 3)
    cache.max_bytes = cache.stats().bytes - 1
    assert len(cache) == 2
    (large,) = [tz.compile(tz.trace(lambda v: v.sum() * jnp.asarray(range(9000)), X), cache=cache)]
    assert large.key not in cache
    assert len(cache) == 2, "an entry that cannot fit does not push out the others"


def test_pinning_evicting_resizing_and_clearing():
    cache = tz.Cache(capacity=3)
    a, b, c = fill(cache, 1, 2, 3)
    cache.pin(a.key)
    cache.capacity = 1
    assert cache.entries().key.tolist() == [a.key]
    fill(cache, 2)
    assert (a.key in cache, b.key in cache) == (True, False)
    cache.pin(a.key, False)
    fill(cache, 3)
    assert (cache.evict(c.key), cache.evict(c.key), len(cache)) == (True, False, 0)
    with pytest.raises(KeyError):
        cache.pin(c.key)
    cache.clear()
    fill(cache, 3)
    assert cache.events().reason.tolist() == ["first seen"]
    assert cache.capacity == 1


def test_get_and_put():
    (executable,), cache = fill(tz.Cache(), 1), tz.Cache()
    assert cache.get(executable.key) is None
    cache.put(executable.key, executable)
    assert cache.get(executable.key) is executable
    assert fill(cache, 1) == [executable]
    assert (cache.stats().hits, cache.stats().misses, cache.stats().compiles) == (2, 1, 0)


def test_an_executable_under_the_wrong_key_is_not_a_hit():
    (one, two), cache = fill(tz.Cache(), 1, 2), tz.Cache()
    cache.put(two.key, one)
    assert fill(cache, 2)[0](X)[0][0] == 3


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: tz.Cache(capacity=0), ValueError),
        (lambda: tz.Cache(max_bytes=-1), ValueError),
        (lambda: tz.Cache(capacity=2.5), TypeError),
        (lambda: setattr(tz.Cache(), "capacity", 0), ValueError),
        (lambda: tz.Cache().stats("lazy"), ValueError),
        (lambda: tz.Cache().put("key", jnp.sin), TypeError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()


def test_history_is_bounded():
    cache = tz.Cache()
    keys = [exe.key for exe in fill(cache, 1, 2)]
    for index in range(2 * MAX_EVENTS):
        cache.get(keys[index % 2])
    assert len(cache.events()) == MAX_EVENTS


@pytest.mark.slow
@pytest.mark.parametrize("through", ["compile", "jit"])
def test_eviction_frees_executables(through):
    cache, before = tz.Cache(capacity=8), live_executables()
    scaled = tz.jit(lambda v, n: v * n, static_argnums=1, cache=cache)
    for n in range(120):
        scaled(X, n) if through == "jit" else fill(cache, n)[0](X)
    assert live_executables() - before <= 8
    assert len(cache) == 8
    cache.clear()
    assert live_executables() <= before


def test_threads_that_miss_on_one_key_compile_it_once():
    cache, barrier = tz.Cache(), threading.Barrier(16)

    def work(_):
        traced = program(7)
        barrier.wait()
        return tz.compile(traced, cache=cache)

    with ThreadPoolExecutor(16) as pool:
        executables = list(pool.map(work, range(16)))
    assert len(set(executables)) == 1
    assert (cache.stats().compiles, cache.stats().misses, cache.stats().hits) == (1, 1, 15)


def test_a_compile_blocks_no_other_lookup_and_its_failure_is_not_kept():
    cache, started, release = tz.Cache(), threading.Event(), threading.Event()
    slow = jax.extend.core.Primitive("slow")
    slow.def_abstract_eval(lambda v: v)

    def lowering(ctx, v):
        started.set()
        assert release.wait(60)
        raise ValueError("refused")

    mlir.register_lowering(slow, lowering)
    fill(cache, 1)
    traced = tz.trace(slow.bind, X)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(tz.compile, traced, cache=cache)
        assert started.wait(60)
        fill(cache, 1, 2)
        assert not stuck.done()
        release.set()
        with pytest.raises(tz.InvalidProgramError, match="refused"):
            stuck.result()
    mlir.register_lowering(slow, lambda ctx, v: [v])
    assert tz.compile(traced, cache=cache)(X)[0][0] == 1


def test_eager_runs_op_by_op_in_its_own_domain(nb, cache):
    cell = "y = jnp.sin(jnp.sin(x) * 2) * 3"
    report = nb.tenzr(cell, "--eager --budget 50ms")
    assert report.op_by_op[["op", "hits", "misses"]].values.tolist() == [["sin", 1, 1], ["mul", 1, 1]]
    assert "the results agree" in str(report)
    assert nb.tenzr(cell, "--eager --no-time").op_by_op.misses.sum() == 0
    assert not nb.tenzr("y = jnp.sin(x)").lookup.hit, "the domains share nothing"
    eager, fused = cache.stats("eager"), cache.stats()
    assert (eager.hits, eager.misses, eager.entries, fused.hits, fused.misses) == (6, 2, 2, 1, 2)
    cache.capacity = 1
    assert cache.entries().domain.value_counts().to_dict() == {"eager": 2, "jit": 1}


def test_the_line_magic_in_a_terminal(nb, cache):
    nb.tenzr("total = x.sum()")
    assert "jit: 0 hits, 1 miss" in nb.run("%tenzr stats").out
    assert "total = x.sum()" in nb.run("%tenzr cache").out
    assert "did you mean stats?" in nb.attempt("%tenzr stat").err
    assert "did you mean --disk?" in nb.attempt("%tenzr clear --dsk").err
    assert len(cache) == 1
    assert nb.run("%tenzr clear").out == "Cleared 1 executable from memory.\n"
    assert len(cache) == 0
