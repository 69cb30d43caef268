"""What a run of the code leaves, and whether edited code leaves the same: every variable, with its type and shape."""

import dataclasses
import math
import pickle
import random
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tenzr_lab import units
from tenzr_lab.analysis.numerics import agreement
from tenzr_lab.compat import arrays
from tenzr_lab.introspect import objects
from tenzr_lab.program.ir import type_text
from tenzr_lab.timing.originals import kind_of

Leaves = dict[str, Any]
"""The contents of one variable by their paths: each array and number itself, and a description of each other thing."""
Results = dict[str, Leaves]
"""The leaves of each variable."""

SHOWN, READ, RANDOM = "what the cell shows", "the values that Python reads", "the state of random numbers"
_DELETED = "a deleted array"


class Differs(Exception):
    """Edited code does not do what the original does. The message says how."""


class Pair(NamedTuple):
    """One result of the code, before and after a change."""

    old: np.ndarray
    new: np.ndarray
    difference: agreement.Difference


@dataclasses.dataclass
class Comparison:
    pairs: dict[str, Pair] = dataclasses.field(default_factory=dict)
    """The numbers that the code computed, by their paths."""
    stacked: list[str] = dataclasses.field(default_factory=list)
    """The lists that have become arrays."""


def leaves(name: str, value: Any, originals: Mapping[int, Any]) -> Leaves:
    """A variable's leaves. `originals` maps the `id` of a copied array to its original, which needs no comparing."""
    found: Leaves = {}
    for path, part in _parts(name, value, set(), with_scalars=True):
        if arrays.is_ref_class(type(part)):
            part = part[...]
        if arrays.is_device_array(part):
            leaf = _DELETED if part.is_deleted() else originals.get(id(part), part)
        elif isinstance(part, (np.ndarray, np.generic)) and part.dtype.kind not in "OSUMm":
            leaf = part.copy()
        elif isinstance(part, (float, complex, int)):
            leaf = part
        elif isinstance(part, str):  # A number in it may have been rounded the other way.
            leaf = repr(re.sub(r"\s*[-+]?[0-9][-+.e0-9]*\s*", "#", part))
        else:
            size = f" of {len(part):,}" if type(part) in (list, tuple, dict) else ""
            leaf = "a function" if callable(part) else f"a {type(part).__qualname__}{size}"
        found[path if path not in found else f"{path} #{len(found)}"] = leaf
    return found


def _parts(path: str, value: Any, seen: set[int], *, with_scalars: bool) -> Iterator[objects.Named]:
    """A value and all that is in it. In a library's object only arrays count, since it may hold a clock or a cache."""
    if with_scalars or arrays.is_device_array(value):
        yield path, value
    if (package := str(type(value).__module__).partition(".")[0]) in ("pandas", "scipy", "torch"):
        yield from _arrays_in(path, value, package)
    if id(value) in seen or not (isinstance(value, tuple) or kind_of(value) in ("container", "object")):
        return
    if type(value) in (list, tuple):
        inside: Any = ((f"{path}[{index}]", item) for index, item in enumerate(value))
    else:
        inside = objects.children(value, path, scalars=True)
        with_scalars &= isinstance(value, (list, tuple, dict)) or objects.is_user_class(type(value))
    seen.add(id(value))
    for label, child in inside:
        yield from _parts(label, child, seen, with_scalars=with_scalars)
    if type(value) in (list, tuple):  # A list that appears twice must read the same as two copies of it.
        seen.discard(id(value))


def _arrays_in(path: str, value: Any, package: str) -> Iterator[objects.Named]:
    """The numbers in a table, a sparse matrix or a tensor of pandas, SciPy or PyTorch."""
    if hasattr(value, "columns"):
        yield from ((f"{path}[{name!r}]", np.asarray(column)) for name, column in value.items())
    elif hasattr(value, "nnz"):
        yield f"{path}.data", value.tocsr().data
    elif hasattr(value, "__array__"):
        yield f"{path}.values", np.asarray(value.detach().cpu() if package == "torch" else value)


def random_states(generators: Iterable[Any]) -> list[int]:
    """A hash of the state of each generator of random numbers among some values, and of the global ones."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    own = [generator for generator in generators if isinstance(generator, kinds)]
    return sorted(zlib.crc32(pickle.dumps(state)) for state in (*own, np.random.get_state(), random.getstate()))


def unsteady(first: Results, second: Results) -> set[str]:
    """The paths that differ between two runs of the same code, as a reading of the clock does."""
    found = set()
    for name in first.keys() & second.keys():
        found |= {path for path, old in first[name].items() if not _is_steady(old, second[name].get(path))}
    return found


def _is_steady(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if _type(old) != _type(new):
        return False
    if isinstance(old, float) and not math.isnan(old) and not _is_from_an_array(old):
        return old == new  # Two readings of the clock agree in most of their digits.
    return _pair(old, new).difference.agrees if _is_data(old) else old == new


def compare(old: Results, new: Results, ignored: Collection[str]) -> Comparison:
    """Pair the numbers of two runs, and raise `Differs` if anything else differs. `ignored` has variables and paths."""
    found = Comparison()
    for name in (name for name in old if name not in ignored):
        if name == READ and [*map(_type, old[name].values())] != [*map(_type, new.get(name, {}).values())]:
            continue  # A change may well read less often.
        if name not in new:
            raise Differs(f"{name} is no longer set")
        olds, news = old[name], new[name]
        if (rows := _as_array(name, olds, news[name])) is not None:
            olds = {name: rows}
            found.stacked.append(name)
        for path, before in (item for item in olds.items() if item[0] not in ignored):
            after = news.get(path, "nothing")
            if before is after or before is _DELETED:
                continue
            if _type(before) != _type(after) and name not in found.stacked:
                raise Differs(f"{path} would be {_type(after)}, and not {_type(before)}")
            if _is_data(before):
                found.pairs[path] = _pair(before, after)
            elif before != after:
                raise Differs(f"{path} has another value")
    return found


def numbers(results: Results, stacked: Collection[str]) -> Mapping[str, Any]:
    """A run's numbers by their paths, as `compare` pairs them."""
    found = {path: leaf for each in results.values() for path, leaf in each.items() if _is_data(leaf)}
    rows = {name: _rows(name, results[name]) for name in stacked}
    return {path: _on_host(leaf) for path, leaf in (found | rows).items() if leaf is not None}


def _rows(name: str, leaves: Leaves) -> np.ndarray | None:
    """A list of arrays of one type, stacked into one array. None for any other variable."""
    items = [leaf for path, leaf in leaves.items() if path != name]
    is_list = isinstance(leaves[name], str) and leaves[name].startswith("a list")
    if not is_list or len({*map(_type, items)}) != 1 or not _is_data(items[0]):
        return None
    return np.stack([*map(_on_host, items)])


def _as_array(name: str, old: Leaves, new: Any) -> np.ndarray | None:
    """If a list of arrays has become one array of the same size, the old list stacked into one."""
    if not arrays.is_device_array(new) or not arrays.is_device_array(next(reversed(old.values()))):
        return None
    rows, host = _rows(name, old), _on_host(new)
    return rows if rows is not None and (rows.shape, rows.dtype) == (host.shape, host.dtype) else None


def _is_data(leaf: Any) -> bool:
    return not isinstance(leaf, (str, int)) and leaf is not None


def _is_from_an_array(number: float) -> bool:
    """Whether a Python float has only the digits of a float32."""
    with np.errstate(over="ignore"):
        return float(np.float32(number)) == number


def _type(leaf: Any) -> str:
    if arrays.is_device_array(leaf):
        return type_text(leaf.aval)
    if isinstance(leaf, (np.ndarray, np.generic)):
        return f"NumPy's {leaf.dtype}{list(leaf.shape)}"
    if isinstance(leaf, str):
        return "a text" if leaf[0] in "'\"" else leaf
    return f"a Python {type(leaf).__name__}"


def _on_host(leaf: Any) -> np.ndarray:
    return agreement.read(leaf) if arrays.is_device_array(leaf) else np.asarray(leaf)


def _pair(old: Any, new: Any) -> Pair:
    a, b = _on_host(old), _on_host(new)
    if a.dtype == np.float64 and not jax.config.jax_enable_x64 and not np.array_equal(a, b):
        with np.errstate(over="ignore"):  # What differs has come through JAX's float32.
            a, b = a.astype(np.float32), b.astype(np.float32)
    return Pair(a, b, agreement.difference(a, b))


def digits(pairs: Sequence[Pair]) -> tuple[str, list[str]]:
    """A phrase for how closely the results agree, and one for the digits that are lost, if those are many."""
    if not (inexact := [pair for pair in pairs if pair.difference.relative]):
        return "same result", []
    if not all(pair.difference.is_close for pair in inexact):
        return "same result, apart from rounding", []
    kept = int(-math.log10(max(pair.difference.relative for pair in inexact)))
    errors = (agreement.typical_error(pair.old, pair.new) / agreement.epsilon(pair.old.dtype) for pair in inexact)
    lost = int(math.log10(max(1.0, *errors)))
    costs = [f"it changes the last {lost} digits"] if lost >= 2 else []
    return f"same result to {units.count(max(1, kept), 'digit')}", costs
