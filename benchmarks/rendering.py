"""How long large reports take to render, and how large they are. Compiling is not included."""

import sys
import time

import jax
import jax.numpy as jnp
from accuracy import SETUP
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import tenzr_lab as tz

CHAIN = "y = x\nfor _ in range({}):\n    y = y @ x\n    y = jnp.tanh(y)"
# Each cell, and the seconds that it may take.
CASES = {
    "transformer gradient": ("grads = gradient(params, tokens)", 2.0),
    "500-op chain": (CHAIN.format(250), 2.0),
    "5,000-op chain": (CHAIN.format(2500), 5.0),
}


def main() -> int:
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%load_ext tenzr_lab" + SETUP).raise_error()
    shell.user_ns["x"] = jnp.eye(8)
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}; the first to_html() of each report")
    is_over = False
    for title, (cell, limit) in CASES.items():
        shell.run_cell(f"%%tenzr -q --no-time --max-ops 6000\n{cell}").raise_error()
        report, start = tz.last(), time.perf_counter()
        assert report is not None
        page = report.to_html()
        seconds, size = time.perf_counter() - start, len(page.encode())
        assert "Not drawn" not in page and "failed with" not in page
        print(f"{title:22} {seconds:.2f} s   {size / 1e6:.2f} MB")
        is_over |= seconds > limit or size > 2e6
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
