"""PJRT clients, used directly and through JAX's lowered and compiled stages."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import backend

from tenzr_lab.compat import arrays, bodies, private
from tenzr_lab.compat.describe import array_digest, describe
from tenzr_lab.compat.versions import JAXLIB


def lower(traced: Any, platform: str | None = None) -> Any:
    """Lower a traced function so that nothing but the result holds on to the module and its executable."""
    try:
        return traced.lower(lowering_platforms=platform and (platform,))
    finally:
        # In 0.12, with `keep_unused`, this weak cache's value is its own key, so neither would ever be freed.
        if private.dce_cache is not None:
            private.dce_cache(traced.jaxpr)


def as_lowered(lowering: Any, inputs: Sequence[Any], outputs: Sequence[Any], donated: Sequence[int]) -> Any | None:
    """A module that JAX has compiled for a call, as a stage that takes and returns flat arrays of these types.

    Its `compile` gives that executable. None if there is none, or if JAX fitted it to more than the types and devices.
    """
    if getattr(lowering, "_executable", None) is None or not private.has(private.make_args_info):
        return None
    args, hidden = lowering.compile_args, lowering.const_args
    has_every_input = len(args["global_in_avals"]) == len(hidden) + len(inputs)
    if not has_every_input or len(args["global_out_avals"]) != len(outputs) or args.get("pgle_profiler") is not None:
        return None
    if any(layout is not None for layout in (*args["in_layouts"], *args["out_layouts"])):
        return None
    # The executable reads these at each call, and a NumPy array may have changed since the program was keyed.
    if not all(arrays.is_device_array(constant) and not constant.is_deleted() for constant in hidden):
        return None
    own = copy.copy(lowering)
    parts, every = lowering._executable._unloaded_executable, set(range(len(args["global_in_avals"])))
    # JAX's own would expect the arguments that it has pruned.
    own._executable = dataclasses.replace(parts, kept_var_idx=every, all_args_info=None).load()
    own.const_args = [bodies.copy_of_array(constant, constant.aval) for constant in hidden]
    arguments = private.make_args_info(jax.tree.structure(((0,) * len(inputs), {})), list(inputs), tuple(donated))
    return jax.stages.Lowered(own, arguments, jax.tree.structure([0] * len(outputs)))


@contextlib.contextmanager
def without_persistent_cache() -> Iterator[None]:
    """Turn off JAX's own disk cache, since a hit there runs no pass. JAX remembers that it is on, so reset it."""
    if not jax.config.jax_compilation_cache_dir:
        yield
        return
    try:
        with private.enable_compilation_cache(False):
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()


def client_revision() -> str:
    client = jax_client()
    return f"jaxlib {JAXLIB}, {client.platform} ({client.platform_version})"


def devices_of(compiled: Any) -> Sequence[Any]:
    """The devices that an executable runs on, those of other processes included."""
    return compiled._executable._unloaded_executable.device_list


def code_bytes(loaded: Any) -> int:
    """The size of a PJRT executable when serialised. On CPU, PJRT reports a code size of 0."""
    try:
        return len(loaded.client.serialize_executable(loaded))
    except RuntimeError:
        return loaded.size_of_generated_code_in_bytes() or len(optimised_text(loaded))


def executable_bytes(compiled: Any) -> int:
    return code_bytes(compiled.runtime_executable()) + sum(constant.nbytes for constant in compiled._params.const_args)


def hidden_constants(module: Any) -> Sequence[Any]:
    """The large constants that a lowered module takes as leading arguments."""
    return module._lowering.const_args


def module_identity(module: Any, text: str) -> list[str] | None:
    """Everything in a lowered module that an executable depends on, or None if that includes Python objects.

    The text alone is not enough. It has neither weak types nor devices, and in 0.12 large constants are
    hidden arguments.
    """
    lowering = module._lowering
    args = lowering.compile_args
    if args["host_callbacks"] or args["keepalive"] or args["mut"] is not None:
        return None
    names = "global_in_avals global_out_avals in_shardings out_shardings in_layouts out_layouts committed"
    return [
        _without_function_names(text),
        describe([tuple(value) if type(value) is list else value for value in map(args.get, names.split())]),
        describe((tuple(lowering._device_list or ()), tuple(lowering._donated_invars), args["context_mesh"])),
        describe(tuple(args["intermediate_shardings"] or ())),
        *(array_digest(constant) + describe(arrays.placement(constant)) for constant in lowering.const_args),
    ]


_FUNCTION = re.compile(r'(func\.func private |(?<![\w])call )@("[^"\n]*"|[\w$.-]+)')


def _without_function_names(text: str) -> str:
    """A module's text with its private functions numbered, so that renaming one changes no key."""
    if "decomposition" in text or "called_computations" in text:
        return text  # These refer to functions in other ways.
    numbers: dict[str, int] = {}
    return _FUNCTION.sub(lambda match: f"{match[1]}@{numbers.setdefault(match[2], len(numbers))}", text)


Client = Any
Loaded = Any

_plugin_numbers = itertools.count()


def jax_client() -> Client:
    return backend.get_backend()


@functools.cache
def _loaded_plugin(path: str) -> str:
    """Load a plugin once, and return the name that it is registered under."""
    name = f"tenzr{next(_plugin_numbers)}"
    private.load_plugin(name, path)
    if not private.is_plugin_initialised(name):
        private.initialise_plugin(name)
    return name


def plugin_client(path: str, options: Mapping[str, Any]) -> Client:
    """A client that JAX does not know of. Its arrays and JAX's crash each other's executables."""
    return private.make_plugin_client(_loaded_plugin(path), dict(options), None)


def compile_text(client: Client, text: str, partitions: int, options: Mapping[str, Any]) -> Loaded:
    prepare_for(text)
    devices = (client.local_devices() * partitions)[:partitions]
    assignment = np.array([[device.id for device in devices]])
    settings = backend.get_compile_options(1, partitions, assignment, env_options_overrides=dict(options))
    return client.compile_and_load(text, private.DeviceList(tuple(devices)), settings)


@functools.cache
def has_option(client: Client, name: str) -> bool:
    """Whether a client's XLA knows an option whose value is text."""
    try:
        compile_text(client, "func.func @main() { return }", 1, {name: ""})
    except RuntimeError as error:
        return "No such compile option" not in str(error)
    return True


def deserialise(client: Client, code: bytes) -> Loaded:
    return client.deserialize_executable(code, executable_devices=private.DeviceList((client.local_devices()[0],)))


def prepare_for(text: str) -> None:
    """Load LAPACK if a module calls it. Only lowering would do that, and without it the call segfaults."""
    if "lapack_" in text:
        private.initialise_lapack()


def optimised_text(loaded: Loaded) -> str:
    try:
        return "\n\n".join(module.to_string() for module in loaded.hlo_modules())
    except RuntimeError:
        return ""  # A plugin need not give its HLO.


def forbid_core_dumps() -> None:
    """Keep this process from writing a core file. It is for a child process that XLA may abort."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
