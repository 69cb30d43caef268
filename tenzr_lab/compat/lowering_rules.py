"""The rules that lower JAX's primitives. An executable depends on them, and user code can replace any of them."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax

from tenzr_lab.compat import private
from tenzr_lab.compat.describe import is_jax_primitive


def describe(primitive: Any) -> str:
    """The names of the functions in a primitive's lowering rule, which are the same in every process."""
    entry = _platform_rules().get(primitive) or private.lowering_rules.get(primitive)
    return " ".join(f"{part.__module__}.{part.__qualname__}" for part in _functions_in(entry and entry.rule))


def _platform_rules() -> dict[Any, Any]:
    """The rules for this backend alone, which win over the common ones."""
    if (platform := jax.default_backend()) == "gpu":
        platform = "rocm" if "rocm" in jax.devices()[0].client.platform_version else "cuda"
    return private.platform_lowering_rules.get(platform, {})


def _functions_in(rule: Any, depth: int = 4) -> Iterator[Any]:
    """A rule, and the functions that it wraps or closes over."""
    inner: list[Any] = []
    if isinstance(rule, functools.partial):
        inner = [rule.func, *rule.args, *rule.keywords.values()]
    elif isinstance(rule, types.FunctionType):
        yield rule
        for cell in rule.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                inner.append(cell.cell_contents)
    elif callable(rule) and not isinstance(rule, type):
        if wrapped := getattr(rule, "__wrapped__", None) or getattr(rule, "__func__", None):
            inner = [wrapped]
        else:
            yield type(rule)
    if depth:
        for part in inner:
            yield from _functions_in(part, depth - 1)


def _is_from_jax(rule: Any) -> bool:
    packages = {str(part.__module__).partition(".")[0] for part in _functions_in(rule)}
    return all(name in ("jax", "jaxlib", "numpy") or name in sys.stdlib_module_names for name in packages)


class _History:
    """Notices when `mlir.register_lowering` replaces a rule. JAX keeps no record of that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tables: list[list[Any]] = []
        self._seen: dict[Any, list[Any]] = {}
        """For each primitive, its rules in order of appearance. Number 0 is the original, if that was seen."""
        self._replaced: dict[Any, int] = {}

    def replaced(self) -> dict[Any, int]:
        """Each primitive that does not have its original rule, with a number for the rule that it has."""
        common, special = private.lowering_rules, _platform_rules()
        with self._lock:
            if (tables := [list(common.values()), list(special.values())]) != self._tables:
                numbers = {primitive: self._number(primitive, e.rule) for primitive, e in {**common, **special}.items()}
                self._tables, self._replaced = tables, {key: number for key, number in numbers.items() if number}
            return self._replaced

    def _number(self, primitive: Any, rule: Any) -> int:
        if primitive not in self._seen:
            was_replaced = not _is_from_jax(rule) and is_jax_primitive(primitive)
            self._seen[primitive] = [None] if was_replaced else []
        rules = self._seen[primitive]
        if rule not in rules:
            rules.append(rule)
        return rules.index(rule)


replaced = _History().replaced
