"""An executable as JSON and bytes, and back, without lowering and without pickle.

`jax.experimental.serialize_executable` pickles, and unpickling a file is running it. So the few things that JAX
keeps around a PJRT executable (shardings, layouts, hidden constants) are written out here.
"""

import functools
import platform
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout
from jax.extend.backend import get_backend
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tenzr_lab.compat import arrays, private


class NotSerialisable(Exception):
    """The message says why an executable can live only in this process."""


@functools.cache
def machine() -> list[str]:
    """The system, CPU features and devices that native code compiled here may rely on."""
    client = get_backend()
    devices = [f"{device.id} {device.device_kind}" for device in client.devices()]
    return [sys.platform, platform.machine(), _cpu_features(), f"process {client.process_index()}", *devices]


def _cpu_features() -> str:
    # NumPy's list exists on every system; Linux's is complete.
    features = sorted(name for name, present in np._core._multiarray_umath.__cpu_features__.items() if present)  # type: ignore[attr-defined]
    try:
        with open("/proc/cpuinfo") as info:
            flags = next((line for line in info if line.startswith(("flags", "Features"))), "")
    except OSError:
        flags = platform.processor()
    return " ".join([*features, *sorted(flags.split())])


def dump(compiled: Any) -> tuple[dict[str, Any], list[bytes]]:
    """An executable as a JSON header and bytes. Call this early: one that sorts fails after its first run."""
    if lacking := private.missing(private.Feature.DISK):
        raise NotSerialisable(f"the disk cache is off on jax {jax.__version__}, which has no {lacking[0]}")
    parts = compiled._executable._unloaded_executable
    if parts.host_callbacks or parts.keepalive or parts.ordered_effects or parts.unordered_effects or parts.mut:
        # It would load, and then crash the process by calling a function that is not there.
        raise NotSerialisable("it has a callback or an effect, which belongs to this process")
    constants = compiled._params.const_args
    if any(arrays.key_storage(constant) is not None for constant in constants):
        raise NotSerialisable("it closes over a large array of PRNG keys")
    try:
        code = parts.xla_executable.client.serialize_executable(parts.xla_executable)
    except jax.errors.JaxRuntimeError as error:
        raise NotSerialisable(f"XLA cannot serialise it: {error}") from error
    header = {
        "platform": parts.backend.platform,
        "devices": [device.id for device in parts.device_list],
        "committed": bool(parts.committed),
        "constants": [[aval.dtype.name, aval.shape, aval.weak_type] for aval in parts.input_avals[: len(constants)]],
        "shardings": [[*map(_dump_sharding, group)] for group in (parts.input_shardings, parts.output_shardings)],
        "layouts": [
            [layout and [layout.major_to_minor, layout.tiling, _sub_byte_bits(layout)] for layout in group]
            for group in (parts.xla_in_layouts, parts.dispatch_in_layouts, parts.xla_out_layouts)
        ],
    }
    pairs = zip(constants, parts.input_avals, strict=False)
    return header, [code, *(np.asarray(constant, aval.dtype).tobytes() for constant, aval in pairs)]


def _sub_byte_bits(layout: Any) -> int:
    name = "sub_byte_element_size_in_bits"
    return getattr(layout, name if hasattr(layout, name) else f"_{name}")


def load(header: dict[str, Any], blobs: Sequence[bytes], inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """The inverse of `dump`, given the avals of the inputs and outputs.

    A corrupt executable segfaults on load, so the bytes must have been checked.
    """
    client = get_backend(header["platform"])
    by_id = {device.id: device for device in client.devices()}
    devices = private.stored_devices(tuple(by_id[number] for number in header["devices"]))
    loaded = client.deserialize_executable(blobs[0], executable_devices=devices)
    hidden = [jax.core.ShapedArray(tuple(shape), np.dtype(dtype), weak) for dtype, shape, weak in header["constants"]]
    constants = [
        arrays.host_copy(np.frombuffer(blob, aval.dtype).reshape(aval.shape), aval)
        for blob, aval in zip(blobs[1:], hidden, strict=True)
    ]
    shardings = [[_load_sharding(item, by_id) for item in group] for group in header["shardings"]]
    layouts = [[item and Layout(*item) for item in group] for group in header["layouts"]]
    fields = private.UnloadedExecutable.__dataclass_fields__
    executable = private.UnloadedExecutable(
        xla_executable=loaded,
        device_list=devices,
        backend=client,
        input_avals=[*hidden, *inputs],
        input_shardings=shardings[0],
        output_avals=list(outputs),
        output_shardings=shardings[1],
        committed=header["committed"],
        name="jit(main)",
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=set(range(len(hidden) + len(inputs))),
        mut=None,
        xla_in_layouts=layouts[0],
        dispatch_in_layouts=layouts[1],
        xla_out_layouts=layouts[2],
        all_args_info=None,
        pgle_profiler=None,
        **({"auto_spmd_lowering": False} if "auto_spmd_lowering" in fields else {}),
    ).load()
    arguments = private.make_args_info(jax.tree.structure(((0,) * len(inputs), {})), list(inputs), ())
    return jax.stages.Compiled(executable, constants, arguments, jax.tree.structure([0] * len(outputs)))


def _dump_sharding(sharding: Any) -> dict[str, Any]:
    common = {"devices": [device.id for device in sharding._device_assignment], "memory": sharding.memory_kind}
    if type(sharding) is private.SingleDeviceSharding:
        return common
    if type(sharding) is private.GSPMDSharding:
        return {**common, "proto": sharding._hlo_sharding.to_proto().SerializeToString().hex()}
    if type(sharding) is NamedSharding and sharding._logical_device_ids is None:
        mesh, spec = sharding.mesh, sharding.spec
        if all(type(name) is str for name in mesh.axis_names) and not spec.unreduced and not spec.reduced:
            axes = zip(mesh.axis_names, mesh.axis_sizes, (kind.name for kind in mesh.axis_types), strict=True)
            return {**common, "axes": list(axes), "spec": list(spec)}
    raise NotSerialisable(f"the disk format cannot hold the sharding {sharding}")


def _load_sharding(item: dict[str, Any], by_id: dict[int, Any]) -> Any:
    devices = [by_id[number] for number in item["devices"]]
    if "proto" in item:
        proto = private.OpSharding()
        proto.ParseFromString(bytes.fromhex(item["proto"]))
        return private.GSPMDSharding(devices, proto, memory_kind=item["memory"])
    if "axes" in item:
        names, sizes, kinds = ([axis[field] for axis in item["axes"]] for field in range(3))
        mesh = Mesh(np.reshape(devices, sizes), tuple(names), axis_types=tuple(AxisType[kind] for kind in kinds))
        spec = PartitionSpec(*(tuple(part) if isinstance(part, list) else part for part in item["spec"]))
        return NamedSharding(mesh, spec, memory_kind=item["memory"])
    return private.SingleDeviceSharding(devices[0], memory_kind=item["memory"])
