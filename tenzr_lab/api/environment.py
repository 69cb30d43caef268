"""What this machine has: `tz.info` for its compilers, `tz.machine` for its speed, and `tz.install_targets`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from tenzr_lab import compilers, units
from tenzr_lab.compilers import cards, toolchain
from tenzr_lab.errors import TenzrError
from tenzr_lab.timing.machine import Machine, measure

if TYPE_CHECKING:
    import pandas as pd


class Availability(NamedTuple):
    compiler: str
    available: bool
    revision: str = ""
    devices: str = ""
    advice: str = ""


def availabilities() -> list[Availability]:
    found = []
    for name in compilers.NAMES:
        try:
            compiler = compilers.find(name)
        except TenzrError as error:
            example = ". For a start, pip install xla-cpu-pjrt has OpenXLA's CPU plugin" if name == "plugin" else ""
            found.append(Availability(name, False, advice=f"{error}{example}"))
        else:
            devices = ", ".join(f"{count} × {kind}" for kind, count in Counter(compiler.devices()).items())
            found.append(Availability(name, True, " ".join(compiler.revision().split()), devices))
    return found


def info() -> pd.DataFrame:
    """A row per compiler: whether it is `available`, its `revision` and `devices`, or `advice` on getting it."""
    import pandas as pd

    return pd.DataFrame(availabilities())


def describe_targets() -> str:
    """A list of the targets for `%tenzr info`, which also says whether their compiler is installed."""
    try:
        state = toolchain.find().versions
    except TenzrError as error:
        state = f"missing: {error}"
    listed = [f"  {card.name:<11}{card.title}, {units.size(card.memory)}" for card in cards.cards().values()]
    return "\n".join([f"targets {state}", *listed, "  Several cards of a kind are named as in a100x8."])


def install_targets() -> None:
    """Have pip put the GPU compiler for this jaxlib, about 600 MB, in a folder of tenzr-lab's own.

    It needs no GPU and no restart, and does nothing if a compiler is here already.

    Raises:
        PluginError: pip failed, or there is no compiler for this jaxlib or this system.
    """
    toolchain.install(lambda line: print(line, flush=True))


def machine(device: Any = None, *, again: bool = False) -> Machine:
    """The measured matmul rate per dtype, bandwidth and launch cost of a device; by default, of JAX's own.

    The first call takes about a second. `again=True` measures once more, and keeps the better of each figure.

    Raises:
        TypeError: `device` is neither one of `jax.devices()` nor the name of a platform.
    """
    if isinstance(device, str):
        device = jax.local_devices(backend=device.strip().lower())[0]
    if device is not None and not isinstance(device, jax.Device):
        raise TypeError(f"machine takes one of jax.devices(), or a platform such as 'cpu'; got {type(device).__name__}")
    return measure(device, again=again)
