"""The GPUs that can be compiled for without having one, and the names that `--target` takes."""

import dataclasses
import difflib
import functools
import importlib.resources
import re
import tomllib
from collections.abc import Mapping

from tenzr_lab.errors import CompileError

HERE = ("cpu", "here")
"""The targets that stand for JAX's own device."""
MAX_CARDS = 1024
_CARDS_PER_HOST = 8
_ALIASES = {"a100-80gb": "a100", "h100-80gb": "h100"}
_NAME = re.compile(
    r"(?:nvidia)?(?:tesla)?(?:([0-9]+)x)?([a-z]+[0-9]+?)(?:(?:sxm4)?([48]0)(?:gb?)?)?(?:x([0-9]+))?", re.ASCII
)


@dataclasses.dataclass(frozen=True, eq=False)
class Card:
    """One table of `cards.toml`, which explains the fields."""

    name: str
    title: str
    capability: tuple[int, int]
    tflops: Mapping[str, float]
    device: Mapping[str, float]
    sources: Mapping[str, str]
    smaller: str = ""

    @property
    def memory(self) -> int:
        return int(self.device["device_memory_size"])

    def config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        # From Hopper on, XLA uses instructions that only this one architecture has.
        features = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        fields = " ".join(f"{name}: {value}" for name, value in self.device.items())
        return (
            f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor}{features} }} }} "
            f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{self.title}"'
        )


@dataclasses.dataclass(frozen=True)
class Target:
    """One or more cards of a kind."""

    card: Card
    count: int = 1

    @property
    def name(self) -> str:
        return self.card.name if self.count == 1 else f"{self.card.name}x{self.count}"


def topology(count: int) -> str:
    """Slices, hosts and cards per host, as XLA spells them."""
    per_host = max(size for size in range(1, _CARDS_PER_HOST + 1) if count % size == 0)
    return f"1x{count // per_host}x{per_host}"


@functools.cache
def cards() -> dict[str, Card]:
    data = tomllib.loads(importlib.resources.files("tenzr_lab.compilers").joinpath("cards.toml").read_text("utf-8"))
    common = data["every_card"]["device"]
    return {
        name: Card(name, **row | {"capability": tuple(row["capability"]), "device": common | row["device"]})
        for name, row in data["cards"].items()
    }


def target_named(text: str) -> Target:
    """The target with a name such as `a100` or `a100x8`, or `8 × A100`, `Tesla T4` or `A100-SXM4-40GB`.

    Raises:
        CompileError: there is no such target.
    """
    word = re.sub(r"[\s_-]", "", re.sub("[×*]", "x", text.lower()))
    match = _NAME.fullmatch(word)
    count_before, model, gigabytes, count_after = match.groups() if match else ("", "", "", "")
    name = f"{model}-{gigabytes}gb" if gigabytes else model
    name = _ALIASES.get(name, name)
    if name not in cards() or (count_before and count_after):
        close = difflib.get_close_matches(word, [*cards(), *HERE], n=1, cutoff=0.75) if word != "gpu" else []
        choices = f"the targets are {', '.join([*cards(), 'cpu'])}, and several cards as in a100x8"
        advice = f"did you mean {close[0]}? " + choices.capitalize() if close and word != "tpu" else choices
        raise CompileError(f"there is no target {text!r}; {advice}")
    if not 1 <= (count := int((count_before or count_after or "1")[:9])) <= MAX_CARDS:
        raise CompileError(f"a target has from 1 to {MAX_CARDS:,} cards, got {text!r}")
    return Target(cards()[name], count)
