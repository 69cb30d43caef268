"""Lookups that go on in the background."""

import subprocess
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import tenzr_lab as tz
from tenzr_lab.cache.lookup import Request, finish_lookup, start_lookup
from tenzr_lab.compilers.pjrt import Xla

X = np.arange(3, dtype="float32")


class Gated(Xla):
    """Starts to compile only when told to."""

    def __init__(self):
        self.gate = threading.Event()

    def start(self):
        self.gate.wait(60)
        return super().start()


def test_the_stablehlo_comes_first_and_a_second_lookup_shares_the_compile(cache):
    compiler = Gated()
    requests = [Request(tz.trace(fn, X), compiler, {}, "f") for fn in (lambda a: jnp.sin(a), lambda b: jnp.sin(b))]
    first, second = (start_lookup(cache, request) for request in requests)
    assert "stablehlo.sine" in first.stablehlo.result(60) == second.stablehlo.result(60)
    assert not (first.done() or second.done() or first.cancel())
    compiler.gate.set()
    results = [finish_lookup(cache, pending) for pending in (first, second)]
    assert [(found.inputs[0].name, lookup.hit) for found, lookup in results] == [("a", False), ("b", True)]
    third = start_lookup(cache, requests[0])
    assert third.done() and third.stablehlo.done() and third.result()[1].level == "program"
    assert (cache.stats().hits, cache.stats().misses, cache.stats().compiles) == (2, 1, 1)


def test_a_program_that_cannot_be_lowered_fails_both_futures(cache):
    primitive = Primitive("has_no_rule")
    primitive.def_abstract_eval(lambda aval: aval)
    pending = start_lookup(cache, Request(tz.trace(lambda v: primitive.bind(v), X), Xla(), {}, "f"))
    for future in (pending.stablehlo, pending):
        assert isinstance(future.exception(60), tz.InvalidProgramError)


LEAVING = """
import atexit, ctypes, functools, sys, time
if sys.argv[1] == 'compiling':  # As LLVM does, add an exit handler that must not run, while Python is shutting down.
    atexit.register(lambda libc=ctypes.CDLL(None): libc.on_exit(libc.abort, None))
import jax, jax.numpy as jnp, numpy as np, tenzr_lab as tz
atexit.register(lambda: print('compiled', tz.get_cache().stats().compiles))
from tenzr_lab.cache.lookup import Request, start_lookup
from tenzr_lab.compilers import pjrt, waiting
waiting._SECONDS_AT_EXIT = 0.1

def forever(ctx, operand):
    while True:
        jax.interpreters.mlir.ir_constant(np.float32(1))

endless = jax.extend.core.Primitive('endless')
endless.def_abstract_eval(lambda aval: aval)
jax.interpreters.mlir.register_lowering(endless, forever)

def long(v):
    for i in range(150 if sys.argv[1] == 'ending' else 2000):
        v = jax.lax.sin(v) @ v
    return v

function = long if sys.argv[1] != 'lowering' else lambda v: endless.bind(v)
pending = start_lookup(tz.get_cache(), Request(tz.trace(function, np.ones((3, 3), 'f')), pjrt.Xla(), {}, 'f'))
if function is long:
    pending.stablehlo.result()
if sys.argv[1] == 'ending':  # The compiler returns while Python is shutting down.
    class Slow:
        __del__ = staticmethod(functools.partial(time.sleep, 4))
    sys.slow = Slow()
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="macOS waits for the compiler")
@pytest.mark.parametrize("stage", ["lowering", "compiling", "ending"])
def test_python_exits_with_its_own_status_and_does_not_wait_for_the_compile(stage):
    command = [sys.executable, "-c", "import jax.extend" + LEAVING, stage]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 7, done.stderr
    assert stage == "ending" or done.stdout == "compiled 0\n"
