"""Proving that running some Python again can have no effect.

Syntax alone cannot: `keep(x)` may be `history.append`. So every value that the code can reach must be of an
allowed kind, and the bytecode, which is there even when the source is not, must use only allowed instructions.
"""

import builtins
import collections
import dataclasses
import dis
import enum
import functools
import operator
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from tenzr_lab.compat import arrays, dispatch
from tenzr_lab.introspect import bytecode, objects
from tenzr_lab.introspect.objects import Named
from tenzr_lab.timing import originals

# Every public member of these modules is harmless, except those whose names start like one of `_EXCEPTIONS`.
_MODULES = """
    math cmath jax.numpy jax.numpy.fft jax.numpy.linalg jax.lax jax.lax.linalg jax.nn jax.nn.initializers
    jax.random jax.image jax.ops jax.tree jax.tree_util jax.scipy.fft jax.scipy.linalg jax.scipy.ndimage
    jax.scipy.signal jax.scipy.special jax.scipy.sparse.linalg jax.scipy.stats.norm jax.typing
""".split()  # noqa: SIM905
# These read or write a file, or change a setting or a registry.
_EXCEPTIONS = ("register_", "save", "load", "fromfile", "set_printoptions", "printoptions", "infeed", "outfeed")

_JAX = """
    Array ShapeDtypeStruct block_until_ready checkpoint custom_jvp custom_vjp device_get device_put eval_shape
    grad hessian jacfwd jacobian jacrev jit jvp linear_transpose linearize named_scope remat typeof
    value_and_grad vjp vmap P NamedSharding
""".split()  # noqa: SIM905
_BUILTINS = """
    abs all any bool complex dict divmod enumerate filter float format int isinstance len list map max min pow
    range repr reversed round slice sorted str sum tuple zip
""".split()  # noqa: SIM905
_OTHERS = (
    dataclasses.replace,
    functools.partial,
    functools.reduce,
    operator.add,
    operator.matmul,
    operator.mul,
    operator.sub,
)
# These, like NumPy's ufuncs, are harmless unless they are given an `out` argument.
_NUMPY = """
    allclose arange argmax argmin argsort array array_equal asarray broadcast_to clip concatenate cumprod cumsum diag
    diff dot einsum expand_dims eye finfo full full_like hstack iinfo isclose linspace logspace max mean median meshgrid
    min moveaxis ndim ones ones_like outer pad prod ravel repeat reshape roll round shape size sort split squeeze stack
    std sum swapaxes tile trace transpose tril triu unique var vstack where zeros zeros_like
""".split()  # noqa: SIM905

# On a NumPy array these can write to an `out` argument, and `append` writes to a list.
MAY_WRITE = frozenset(
    """
    all any append argmax argmin clip conj conjugate cumprod cumsum dot max mean min prod round std sum take trace var
    """.split()  # noqa: SIM905
)
ATTRIBUTES = MAY_WRITE | frozenset(
    """
    T mT argsort astype at block_until_ready copy diagonal dtype flatten imag item itemsize nbytes ndim nonzero
    ravel real repeat reshape shape size squeeze swapaxes tolist transpose view
    add apply divide get multiply power set subtract
    count index items keys values
    endswith format join lower split startswith strip upper
    eps tiny eigenvalues eigenvectors Q R U S Vh
    """.split()  # noqa: SIM905
)
# A field with one of these names could not be told from a method that has an effect.
AMBIGUOUS = {name for kind in (list, dict, set, np.ndarray, jax.Array, jax.stages.Wrapped) for name in dir(kind)}
# The proof is made before each run of a cell, so these bound its time.
_MAX_VALUES, _MAX_CHECKSUM_BYTES = 100_000, 2**28
_IMMUTABLE = objects.SCALARS | {range, types.EllipsisType, *arrays.DEVICE_ARRAYS}
_FORBIDDEN = {
    "STORE_ATTR": "assigns to an attribute",
    "DELETE_ATTR": "deletes an attribute",
    "STORE_SUBSCR": "assigns to an item",
    "STORE_SLICE": "assigns to an item",
    "DELETE_SUBSCR": "deletes an item",
    "STORE_GLOBAL": "uses global",
    "DELETE_GLOBAL": "uses global",
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    "LOAD_SUPER_ATTR": "calls super",
    "MATCH_CLASS": "matches on a class",
    "GET_AWAITABLE": "awaits",
}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NOT_LISTED = "which is not known to be free of effects"
_MISSING = object()


def is_of_numpy(value: Any) -> bool:
    """Whether a value is one of NumPy's functions whose only possible effect is to write to an array."""
    return type(value) is np.ufunc or id(value) in _of_numpy()


@functools.cache
def _of_numpy() -> dict[int, Any]:
    functions = [*(getattr(np, name) for name in _NUMPY), *(getattr(np.linalg, name) for name in np.linalg.__all__)]
    return {id(function): function for function in functions}


def is_known_harmless(value: Any) -> bool:
    """Whether a function, or a constant such as `jnp.float32`, is known to have no effect."""
    kind = type(value)
    if kind is type and issubclass(value, BaseException):
        return value.__module__ == "builtins"
    if kind is type and issubclass(value, (np.number, np.bool_)):
        return value.__module__ in ("numpy", "ml_dtypes")
    return id(value) in _listed(tuple(name for name in _MODULES if name in sys.modules))


@functools.lru_cache(maxsize=1)
def _listed(loaded: tuple[str, ...]) -> dict[int, Any]:
    values = [
        *_OTHERS,
        *(getattr(builtins, name) for name in _BUILTINS),
        *(vars(jax).get(name) for name in _JAX),
    ]
    for module in loaded:
        members = vars(sys.modules[module]).items()
        values += [value for name, value in members if not name.startswith(("_", *_EXCEPTIONS))]
    return {id(value): value for value in values if not isinstance(value, types.ModuleType)}


class Impure(Exception):
    """The proof failed. The message completes the sentence "The code …"."""


@dataclasses.dataclass
class Proof:
    """A proof that some code has no effect. Once the code has run for real, `still_holds` must confirm it."""

    read: set[str]
    """The global names whose values from before the run matter."""
    to_copy: dict[int, Any]
    """By `id`, the values that another run needs its own copies of, and all that leads to them.

    They are helpers that print or read a variable which the cell assigns, and NumPy arrays that may be written.
    """
    _mutable: list[Any]
    _state: list[Any]

    def still_holds(self) -> bool:
        """Whether the lists, dicts and NumPy arrays within reach are as they were.

        Bytecode does not say whether `h += x` is on an array or on a list. But the code is deterministic:
        if it changed nothing the first time, it changes nothing when run again from the same bindings.
        """
        return all(_is_same(old, new) for old, new in zip(self._state, map(_state, self._mutable), strict=True))


def prove_cell(code: types.CodeType, namespace: Mapping[str, Any], notebook: dict[str, Any]) -> Proof:
    """Raises `Impure` unless a cell's code has no effect but to bind its variables.

    Args:
        namespace: The variables that the code will see, with those that its leading imports will bind.
        notebook: The globals that it shares with the notebook's functions.
    """
    prover = _Prover(bytecode.assigned_names(code), notebook, namespace)
    prover.check_code(code, namespace, {}, is_cell=True)
    return prover.finish()


class _Prover:
    """Checks some code, and then each value that it reaches, which may be a function with more code."""

    def __init__(self, assigned: frozenset[str], notebook: dict[str, Any], namespace: Mapping[str, Any]) -> None:
        self.assigned, self.notebook, self.namespace = assigned, notebook, namespace
        self.pending: list[Named] = []  # Values that were just reached, and are not checked yet.
        self.seen: set[int] = set()
        self.read: set[str] = set()
        self.mutable: list[Any] = []
        self.attributes: list[str] = []  # Attributes that are used and not listed. Each must be among the `fields`.
        self.fields = {"_asdict", "_fields", "_replace"}
        self.may_write = self.has_augmented_assignment = False
        self.current: Named | None = None  # The value being looked into, or None for the cell's own code.
        self.holders: dict[int, list[Named]] = collections.defaultdict(list)  # The values that refer to each.
        self.unshareable: list[Named] = []  # Helpers that print, or read a variable that the cell assigns.

    def finish(self) -> Proof:
        for name, value in objects.walk(self._take_pending(), self._expand, depth_first=True):
            if type(value) is np.ndarray and id(value) not in self.seen:
                if value.dtype.hasobject:
                    raise Impure(f"uses {name}, which holds an object of type ndarray")
                self.mutable.append(value)
            self.seen.add(id(value))
            if len(self.seen) > _MAX_VALUES:
                raise Impure("reaches too many values to check")
        if unknown := [name for name in self.attributes if name not in self.fields or name in AMBIGUOUS]:
            raise Impure(f"uses .{unknown[0]}, {_NOT_LISTED}")
        mutable = self.mutable if self.may_write else []
        if sum(value.nbytes for value in mutable if type(value) is np.ndarray) > _MAX_CHECKSUM_BYTES:
            raise Impure("may work in place on NumPy arrays that are too large to check")
        return Proof(self.read, self._to_copy(), mutable, [_state(value) for value in mutable])

    def _expand(self, name: str, value: Any) -> Iterable[Named]:
        self.current = name, value
        for part in self._parts(name, value):
            if type(part) not in _IMMUTABLE:
                self.pending.append((name, part))
                self.holders[id(part)].append(self.current)
        return self._take_pending()

    def _take_pending(self) -> Iterable[Named]:
        taken, self.pending = self.pending, []
        return [(name, value) for name, value in reversed(taken) if type(value) not in _IMMUTABLE]

    def _to_copy(self) -> dict[int, Any]:
        # A jitted function is shared, since its Python does not run when it is called as in the real run. But a
        # function among its arguments is a new object in each run, and makes it trace again.
        may_trace = jax.config.jax_disable_jit or id(jax.tree_util.Partial) in self.seen
        for name, value in objects.leading_to(self.unshareable, self.holders):
            if dispatch.is_jitted(value) and (may_trace or dispatch.has_static_arguments(value)):
                raise Impure(
                    f"uses {name}, which may be traced again, and prints or reads a variable that the cell sets"
                )
        # `a += 1` and then `a -= 1` leaves an array as it was, but another thread could see it in between.
        written = [("", value) for value in self.mutable if type(value) is np.ndarray and self.has_augmented_assignment]
        needed = objects.leading_to([*self.unshareable, *written], self.holders, skip=dispatch.is_jitted)
        for name, value in needed:
            if type(value) is not types.ModuleType and originals.kind_of(value) in ("class", "shared"):
                raise Impure(f"uses {name}, whose {type(value).__name__} cannot be copied for another run")
        return {id(value): value for _, value in needed}

    def _parts(self, name: str, value: Any) -> Any:
        """The other values that a value lets the code reach. Raises `Impure` if it is not of an allowed kind."""
        kind = type(value)
        if issubclass(kind, np.dtype) or is_known_harmless(value):
            return ()
        if is_of_numpy(value):
            self.may_write = self.has_augmented_assignment = True
            return ()
        if _is_record(kind):
            return kind, *(field for _, field in objects.children(value))
        if kind is type and _is_record(value):
            return self._members(value)
        if kind in (property, staticmethod, classmethod, types.MethodType):
            return [getattr(value, name, None) for name in ("fget", "__func__", "__self__")]
        if issubclass(kind, (np.number, np.bool_)) or (issubclass(kind, enum.Enum) and is_known_harmless(kind)):
            return ()
        if kind in (list, dict):
            self.mutable.append(value)
            return value if kind is list else (*value, *value.values())
        if kind is tuple:
            return value
        if kind is slice:
            return value.start, value.stop, value.step
        if kind is functools.partial:
            return value.func, *value.args, *value.keywords.values()
        if (functions := dispatch.wrapped_functions(value)) is not None:
            return functions
        if objects.is_user_function(value):
            namespace = self.namespace if value.__globals__ is self.notebook else value.__globals__
            self.check_code(value.__code__, namespace, _closure(value), is_cell=False)
            return [default for _, default in objects.defaults(value)]
        if callable(value):
            raise Impure(f"uses {name}, {_NOT_LISTED}")
        raise Impure(f"uses {name}, which holds an object of type {kind.__name__}")

    def _members(self, record: type) -> list[Any]:
        """The user's methods and defaults in a NamedTuple or a dataclass. Its fields and methods may then be used."""
        fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
        members = {name: value for base in record.__mro__[::-1] for name, value in vars(base).items()}
        written = {name: value for name, value in members.items() if _has_source(getattr(value, "fget", value))}
        self.fields.update(written, getattr(record, "_fields", ()), (field.name for field in fields))
        defaults = [default for field in fields for default in (field.default, field.default_factory)]
        defaults += getattr(record, "_field_defaults", {}).values()
        return [*written.values(), *(default for default in defaults if default is not dataclasses.MISSING)]

    def check_code(
        self, code: types.CodeType, namespace: Mapping[str, Any], closure: Mapping[str, Any], *, is_cell: bool
    ) -> None:
        """Check each instruction, and add the values that the code reads to `pending`."""
        steps = [step for step in bytecode.instructions(code) if step.opname != "EXTENDED_ARG" or step.is_jump_target]
        bound: set[str] = set()  # Names that the cell has surely assigned by now: their old values are out of reach.
        is_straight, index = is_cell, 0  # The code is straight until its first jump or `try`.
        while index < len(steps):
            step, index = steps[index], index + 1
            name = step.argval
            is_straight &= not step.is_jump_target and step.opcode not in dis.hasjrel and step.opname != "NOP"
            if step.opname in _FORBIDDEN:
                raise Impure(_FORBIDDEN[step.opname])
            if step.opname in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
                raise Impure("uses nonlocal")
            if step.opname == "STORE_NAME" and is_straight:
                bound.add(name)
            elif step.opname == "DELETE_NAME":
                bound.discard(name)
            elif step.opname == "BINARY_OP" and step.argrepr.endswith("="):
                self.may_write = self.has_augmented_assignment = True
                target = steps[index].argval if steps[index].opname == "STORE_NAME" else ""
                if target not in bound and isinstance(namespace.get(target), (list, dict, np.ndarray)):
                    raise Impure(f"works in place on {target}")
            elif step.opname in _ATTRIBUTE_LOADS:
                if name not in ATTRIBUTES:
                    self.attributes.append(name)
                self.may_write |= name in MAY_WRITE
            elif step.opname == "LOAD_DEREF" and name in closure:
                index = self._reach(name, closure[name], steps, index)
            elif step.opname in bytecode.GLOBAL_LOADS and name not in bound:
                index = self._reach_global(name, namespace, steps, index)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                outer = {name: closure[name] for name in inner.co_freevars if name in closure}
                self.check_code(inner, namespace, outer, is_cell=False)

    def _reach_global(self, name: str, namespace: Mapping[str, Any], steps: list[dis.Instruction], index: int) -> int:
        self.read.add(name)
        value = namespace.get(name, vars(builtins).get(name, _MISSING))
        is_print = name == "print" and value is builtins.print and name not in self.assigned
        if self.current is not None and (is_print or (name in self.assigned and namespace is self.namespace)):
            self.unshareable.append(self.current)
        if is_print:
            return index
        if name in self.assigned and isinstance(value, types.ModuleType):
            raise Impure(f"rebinds the module {name}")
        return index if value is _MISSING else self._reach(name, value, steps, index)

    def _reach(self, name: str, value: Any, steps: list[dis.Instruction], index: int) -> int:
        """Follow `jax.nn.relu` to the function, and return the index of the step after it."""
        holders = [] if self.current is None else [self.current]
        while steps[index].opname in _ATTRIBUTE_LOADS and not steps[index].is_jump_target:
            if issubclass(type(value), types.ModuleType):
                members = vars(value)
            elif issubclass(type(value), enum.EnumMeta) and is_known_harmless(value):
                members = value.__members__
            else:
                break
            self.holders[id(value)] += holders
            holders = [(name, value)]
            name += f".{steps[index].argval}"
            if steps[index].argval not in members:
                raise Impure(f"uses {name}, {_NOT_LISTED}")
            value, index = members[steps[index].argval], index + 1
        self.pending.append((name, value))
        self.holders[id(value)] += holders
        return index


def _is_record(kind: type) -> bool:
    """Whether a class is a NamedTuple, or a frozen dataclass that inherits nothing from a library."""
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields") and (objects.is_user_class(kind) or kind.__bases__ == (tuple,))
    is_frozen = type(kind) is type and getattr(vars(kind).get("__dataclass_params__"), "frozen", False)
    return is_frozen and all(map(objects.is_user_class, kind.__mro__[:-1]))


def _has_source(member: Any) -> bool:
    return (code := objects.user_code(member)) is not None and not objects.is_generated(code)


def _closure(function: types.FunctionType) -> dict[str, Any]:
    closure = dict(objects.closure(function))
    if unassigned := [name for name in function.__code__.co_freevars if name not in closure]:
        raise Impure(f"uses {unassigned[0]} before it is assigned")
    return closure


def _state(value: Any) -> Any:
    """A NumPy array's checksum, or the items of a list or a dict."""
    if type(value) is np.ndarray:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return [*value, *value.values()] if type(value) is dict else list(value)


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, int):
        return old == new
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
