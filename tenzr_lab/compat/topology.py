"""Compiling for devices that are not here, from a plugin and a description of them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import mlir

from tenzr_lab.compat import private

Tiling = tuple[str, list[int], list[int]]
"""A partition spec as text; into how many parts each axis is cut, and then copied; and the devices of those parts."""


def load_devices(plugin: str, config: str, topology: str) -> list[Any]:
    """Devices that can only be compiled for. The plugin opens no card, and starts no client."""
    if private.make_topology is None:
        raise private.UnsupportedJaxError(f"jax {jax.__version__} cannot compile for a device that is not here")
    api = private.load_plugin("tenzr_target", plugin)
    return private.make_topology(api, "", target_config=config, topology=topology)._make_compile_only_devices()


def compile_for(devices: list[Any], text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The optimised `hlo`, the bytes of `working_memory`, and the `shardings` of the inputs and of the outputs."""
    settings = backend.get_compile_options(
        1, len(devices), np.arange(len(devices))[None], env_options_overrides=dict(options)
    )
    client, listed = devices[0].client, private.DeviceList(tuple(devices))
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        main = ir.SymbolTable(module.operation)["main"]
        if len(devices) > 1:
            # As under `jax.jit`, the partitioner lays out each array that has no sharding of its own.
            build = settings.executable_build_options
            build.allow_spmd_sharding_propagation_to_parameters = _are_free(main, "arg_attrs", main.type.inputs)
            build.allow_spmd_sharding_propagation_to_output = _are_free(main, "res_attrs", main.type.results)
        try:
            executable = client.compile(module, listed, settings)
        except TypeError:  # jaxlib 0.7 takes bytes.
            executable = client.compile(text.encode(), listed, settings)
    try:
        memory, modules = executable.get_compiled_memory_stats(), executable.hlo_modules()
    except RuntimeError:  # jaxlib 0.7 gives neither for such an executable.
        return {"shardings": []}
    sides = (executable.get_parameter_shardings(), executable.get_output_shardings()) if len(devices) > 1 else ()
    return {
        "hlo": "\n\n".join(each.to_string() for each in modules),
        "working_memory": memory.temp_size_in_bytes + memory.output_size_in_bytes,
        "shardings": [[proto.SerializeToString().hex() for proto in side or ()] for side in sides],
    }


def _are_free(main: Any, name: str, types: Any) -> list[bool]:
    """For each input or output of `@main`, whether the partitioner may choose its sharding."""
    if name not in main.attributes:
        return [True] * len(types)
    # A question mark stands for an axis that is left open.
    given = (
        [str(each[key]) for key in ("sdy.sharding", "mhlo.sharding") if key in each] for each in main.attributes[name]
    )
    return [not shardings or "?" in shardings[0] for shardings in given]


def tiling(serialised: str, lowered: Any) -> Tiling:
    """Read one of the shardings that `compile_for` gave. `lowered`, if there is one, has the names of the axes."""
    proto = private.OpSharding()
    proto.ParseFromString(bytes.fromhex(serialised))
    sharding = private.HloSharding.from_proto(proto)
    if not sharding.is_tiled():
        return "P()", [], []
    spec, arguments = "", {} if lowered is None else lowered._lowering.compile_args
    named = (*arguments.get("in_shardings", ()), *arguments.get("out_shardings", ()))
    for mesh in dict.fromkeys(each.mesh for each in named if isinstance(each, jax.sharding.NamedSharding)):
        try:
            spec = spec or str(private.specs_on_mesh(sharding, mesh)[0])
        except (AssertionError, KeyError, TypeError, ValueError, NotImplementedError):
            continue  # The partitioner may cut an array in a way that this mesh has no name for.
    return spec, list(sharding.tile_assignment_dimensions()), list(sharding.tile_assignment_devices())
