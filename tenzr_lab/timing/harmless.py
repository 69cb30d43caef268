"""The functions and methods that are known to have no effect."""

import builtins
import dataclasses
import functools
import operator
import sys
import types
from typing import Any

import jax
import numpy as np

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


def is_of_numpy(value: Any) -> bool:
    """Whether a value is one of NumPy's functions whose only possible effect is to write to an array."""
    return type(value) is np.ufunc or id(value) in _of_numpy()


@functools.cache
def _of_numpy() -> dict[int, Any]:
    functions = [*(getattr(np, name) for name in _NUMPY), *(getattr(np.linalg, name) for name in np.linalg.__all__)]
    return {id(function): function for function in functions}


def is_listed(value: Any) -> bool:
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
