"""The functions and methods that are known to have no effect."""

import builtins
import functools
import operator
import sys
from typing import Any

import jax
import numpy as np

_MODULES = """
    math cmath jax.numpy jax.numpy.fft jax.numpy.linalg jax.lax jax.lax.linalg jax.nn jax.nn.initializers
    jax.random jax.image jax.ops jax.tree jax.tree_util jax.scipy.fft jax.scipy.linalg jax.scipy.ndimage
    jax.scipy.signal jax.scipy.special jax.scipy.sparse.linalg jax.scipy.stats.norm jax.typing
""".split()  # noqa: SIM905
# What those modules have that reads or writes a file, or changes a setting or a registry.
_EXCEPTIONS = (
    "register_",
    "save",
    "load",
    "fromfile",
    "set_printoptions",
    "printoptions",
    "infeed",
    "outfeed",
)

_JAX = """
    Array ShapeDtypeStruct block_until_ready checkpoint custom_jvp custom_vjp device_get device_put eval_shape
    grad hessian jacfwd jacobian jacrev jit jvp linear_transpose linearize named_scope remat typeof
    value_and_grad vjp vmap P NamedSharding
""".split()  # noqa: SIM905
_BUILTINS = """
    abs all any bool complex dict divmod enumerate filter float format int isinstance len list map max min pow
    range repr reversed round slice sorted str sum tuple zip
""".split()  # noqa: SIM905
_OTHERS = (functools.partial, functools.reduce, operator.add, operator.matmul, operator.mul, operator.sub)

# On a NumPy array these can write to an `out` argument.
MAY_WRITE = frozenset(
    """
    all any argmax argmin clip conj conjugate cumprod cumsum dot max mean min prod round std sum take trace var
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


def is_listed(value: Any) -> bool:
    """Whether a function, or a constant such as `jnp.float32`, is on the list."""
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
    return {id(value): value for value in values if not isinstance(value, type(sys))}
