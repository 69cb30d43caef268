"""How close the report's eager and JIT times are to a careful `timeit` of the same code.

Run it on an idle machine: `make bench`. It exits with 1 if a ratio is off by more than 25%.
"""

import statistics
import sys
import timeit
from collections.abc import Callable

import jax
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import tenzr_lab as tz

ROUNDS = 9
SETUP = """
import jax, jax.numpy as jnp
def chain(v):
    for _ in range(10):
        v = jnp.tanh(v) * 1.01 + 0.1
    return v
def norm(h):
    return (h - h.mean(-1, keepdims=True)) / jnp.sqrt(h.var(-1, keepdims=True) + 1e-5)
def forward(params, h):
    for p in params:
        n = norm(h)
        h = h + jax.nn.softmax((n @ p['q']) @ (n @ p['k']).T / 8) @ (n @ p['v']) @ p['o']
        h = h + jax.nn.gelu(norm(h) @ p['up']) @ p['down']
    return h
gradient = jax.grad(lambda params, h: (forward(params, h) ** 2).mean())
shapes = {'q': (64, 64), 'k': (64, 64), 'v': (64, 64), 'o': (64, 64), 'up': (64, 256), 'down': (256, 64)}
keys = iter(jax.random.split(jax.random.key(0), 26))
params = [{name: jax.random.normal(next(keys), shape) / 8 for name, shape in shapes.items()} for _ in range(4)]
tokens, x = jax.random.normal(next(keys), (32, 64)), jax.random.normal(next(keys), (256, 256))
"""
CASES = {
    "elementwise chain": ("chain", ("x",)),
    "transformer forward": ("forward", ("params", "tokens")),
    "transformer gradient": ("gradient", ("params", "tokens")),
}


def careful(fn: Callable[..., object], args: list[object]) -> float:
    """Seconds per call: warm, waiting for the device, and the median of five calibrated repeats."""
    timer = timeit.Timer(lambda: jax.block_until_ready(fn(*args)))
    timer.timeit(1)
    number = max(1, timer.autorange()[0] // 4)
    return statistics.median(timer.repeat(5, number)) / number


def main() -> int:
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%load_ext tenzr_lab" + SETUP).raise_error()
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}; reported / timeit, median of {ROUNDS} rounds")
    worst = 0.0
    for title, (name, arguments) in CASES.items():
        fn, args = shell.user_ns[name], [shell.user_ns[argument] for argument in arguments]
        jitted, ratios = jax.jit(fn), []
        for _ in range(ROUNDS):
            shell.run_cell(f"%%tenzr -q --budget 1s\ny = {name}({', '.join(arguments)})").raise_error()
            report = tz.last()
            assert report is not None
            row = report.timings.iloc[-1]
            assert row.eager_method == "python", row.remark
            ratios.append((row.eager_s / careful(fn, args), row.jit_s / careful(jitted, args)))
        eager, jit = map(statistics.median, zip(*ratios, strict=True))
        print(f"{title:22} eager {eager:.2f}   jit {jit:.2f}")
        worst = max(worst, abs(eager - 1), abs(jit - 1))
    return int(worst > 0.25)


if __name__ == "__main__":
    sys.exit(main())
