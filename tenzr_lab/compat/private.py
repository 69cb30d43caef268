"""The table of JAX's private names that the workbench uses, each with the feature that needs it.

`private.eval_trace` finds a name on first use. One that this JAX lacks gives a placeholder that raises when it is used,
so that modules still import; `features.py` turns off what needs it. To use another private name, add a row.
A row that no code asks for by name checks attributes or locals that are read from JAX's own objects and frames.
"""

import dataclasses
import enum
import functools
import inspect
import pkgutil
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from tenzr_lab.errors import TenzrError


class Feature(enum.Enum):
    """A part of the workbench that can be turned off by itself. The value is its name in messages."""

    PROGRAMS = "tracing and compiling"
    RECORDING = "recording"
    READS = "noticing reads of values"
    REFS = "recording refs"
    JIT = "tz.jit's cache"
    RECOMPILES = "explaining recompiles"
    DISK = "the disk cache"
    PROFILE = "the profile"
    OTHER_COMPILERS = "compiling StableHLO text, or with other compilers"


class UnsupportedJaxError(TenzrError):
    """This JAX lacks something that the request needs."""


@dataclasses.dataclass(frozen=True)
class Name:
    """A row of the table."""

    places: str
    """Where releases keep it, as `module:attribute`, with spaces between. A leading dot stands for `jax._src.`."""
    members: str = ""
    """The names that it must have: a class's attributes, or a function's locals, callees and inner functions."""
    is_optional: bool = False
    """Whether some supported release lacks it. It is then `None`, and nothing is turned off."""


_COMPILE_ARGS = (
    "global_in_avals global_out_avals in_shardings out_shardings in_layouts out_layouts committed host_callbacks "
    "keepalive mut context_mesh intermediate_shardings"
)
_EXECUTABLE_FIELDS = (
    "xla_executable backend input_avals input_shardings output_avals output_shardings committed name unordered_effects "
    "ordered_effects keepalive host_callbacks kept_var_idx mut xla_in_layouts dispatch_in_layouts xla_out_layouts "
    "all_args_info pgle_profiler load"
)

TABLE: dict[Feature, dict[str, Name]] = {
    Feature.PROGRAMS: {
        "ArrayImpl": Name(".array:ArrayImpl"),
        "TypedArray": Name(".literals:TypedNdArray .literals:LiteralArray"),
        "PRNGKeyArray": Name(".random.prng:PRNGKeyArray .prng:PRNGKeyArray", "_base_array _impl"),
        "prng": Name(".random.prng .prng", "PRNGImpl KeyTy prngs"),
        "canonicalize_value": Name(".dtypes:canonicalize_value"),
        "short_dtype_name": Name(".dtypes:short_dtype_name"),
        "shaped_abstractify": Name(".core:shaped_abstractify"),
        "UNSPECIFIED": Name(".sharding_impls:UNSPECIFIED"),
        "JaxprEqnContext": Name(".core:JaxprEqnContext", "manager __slots__"),
        "context_setting_names": Name(".config:jaxpr_eqn_ctx_names", is_optional=True),
        "compute_type": Name(".config:compute_on_context_manager", is_optional=True),
        "current_xla_metadata": Name(".xla_metadata_lib:current_xla_metadata", is_optional=True),
        "mesh_of_context": Name(".config:abstract_mesh_context_manager", is_optional=True),
        "DebugInfo": Name(".core:DebugInfo", "func_name func_filename func_src_info arg_names with_unknown_names"),
        "lower_jaxpr": Name(".interpreters.partial_eval:lower_jaxpr2 .interpreters.partial_eval:lower_jaxpr"),
        "CopySemantics": Name(".dispatch:ArrayCopySemantics", "DONATE_INPUT ALWAYS_COPY"),
        "Traceback": Name(".lib:xla_client.Traceback", "get_traceback raw_frames code_addr2line code_addr2location"),
        "hide_from_tracebacks": Name(".traceback_util:register_exclusion", is_optional=True),
        "dce_cache": Name(".interpreters.pxla:_dce_jaxpr.evict_weakref", is_optional=True),
        "Lowered": Name(".stages:Lowered", "_lowering"),
        "Lowering": Name(".interpreters.pxla:MeshComputation", "compile_args const_args _device_list _donated_invars"),
        "compile_arguments": Name(".interpreters.pxla:UnloadedMeshExecutable.from_hlo", _COMPILE_ARGS),
        "Compiled": Name(".stages:Compiled", "_executable _params"),
        "CompiledParams": Name(".stages:CompiledCallParams", "const_args"),
        "MeshExecutable": Name(".interpreters.pxla:MeshExecutable", "_unloaded_executable"),
        "SingleDeviceSharding": Name(".sharding_impls:SingleDeviceSharding"),
        "NamedSharding": Name("jax.sharding:NamedSharding", "_logical_device_ids _device_assignment"),
        "ExtendedDType": Name(".dtypes:ExtendedDType"),
        "is_default_layout": Name(".interpreters.pxla:is_default_layout"),
        "Effect": Name("jax.extend.core:Effect .effects:Effect"),
        "lowering_rules": Name(".interpreters.mlir:_lowerings"),
        "platform_lowering_rules": Name(".interpreters.mlir:_platform_specific_lowerings"),
        "Scope": Name(".source_info_util:Scope"),
        "Transform": Name(".source_info_util:Transform"),
        "config": Name(".config", "Flag trace_context enable_x64 pgle_profiling_runs"),
        "State": Name(".config:State", "get_local set_local get_global"),
        "all_settings": Name("jax:config._value_holders"),
        "compiler": Name(".compiler", "get_compile_options"),
        "enable_compilation_cache": Name(".config:enable_compilation_cache"),
        "backends_are_initialised": Name(".xla_bridge:backends_are_initialized"),
        "mesh": Name(".mesh", "get_concrete_mesh empty_concrete_mesh empty_abstract_mesh"),
        "concrete_mesh_setting": Name(".config:device_context .mesh:device_context"),
        "abstract_mesh_setting": Name(".config:abstract_mesh_context_manager .mesh:abstract_mesh_context_manager"),
        "dispatch_cache_setting": Name(".config:jax_jit_cpp_cache_obj", is_optional=True),
        "DispatchCache": Name(".lib:_jax.PjitFunctionCache"),
        "trace_ctx": Name(".core:trace_ctx", "trace axis_env set_trace set_axis_env"),
        "eval_trace": Name(".core:eval_trace", "_weakref process_primitive"),
    },
    Feature.RECORDING: {
        "TracingContext": Name(".core:TracingContext", "is_top_level"),
        "OpaqueTraceState": Name(".core:OpaqueTraceState"),
        "top_axis_env": Name(".core:top_axis_env"),
        "trace_state_clean": Name(".core:trace_state_clean", "is_top_level"),
        "trace_key": Name(".core:trace_state .config:trace_state", "value"),
        "set_current_trace": Name("jax.extend.core:set_current_trace .core:set_current_trace"),
        "stage_p": Name(".core:stage_p", is_optional=True),
        "run_jit": Name(".pjit:_run_python_pjit .pjit:_python_pjit_helper", "trace_state_clean p args kwargs"),
        "pjit": Name(".pjit", "_cpp_pjit"),
        "post_hook": Name(".api:_post_hook_state", "get_global set_global get_local set_local", is_optional=True),
        "old_dispatcher_state": Name(".lib:jax_jit.global_state", is_optional=True),
        "jit_miss_frame": Name(".pjit:_cpp_pjit", "jit_info _jit_info"),
        "random_wrap": Name(".random.prng:random_wrap .prng:random_wrap"),
        "random_unwrap": Name(".random.prng:random_unwrap .prng:random_unwrap"),
        "source_context": Name(".source_info_util:_source_info_context", "context"),
        "TracebackScope": Name(".lib:_jax.TracebackScope", is_optional=True),
        # With `debug_info`, it takes its body as a plain function.
        "run_shard_map": Name(".shard_map:_shard_map_impl", "debug_info", is_optional=True),
    },
    Feature.READS: {
        "core": Name(".core", "concrete_or_error is_concrete"),
        "array_value": Name(".array:ArrayImpl._value"),
        "expand_bool_indices": Name(
            ".numpy.indexing:NDIndexer.expand_bool_indices .numpy.indexing:_expand_bool_indices"
        ),
        "check_slice_element": Name(".numpy.indexing:_is_slice_element_none_or_constant_or_symbolic"),
        "to_static_slice": Name(".numpy.indexing:NDIndexer.to_static_slice", is_optional=True),
        "canonicalize_shape": Name(".core:canonicalize_shape"),
    },
    Feature.PROFILE: {"ProfilerSession": Name(".lib:_profiler.ProfilerSession", "stop")},
    Feature.REFS: {
        "RefImpl": Name(".core:ArrayRefImpl", "_buf"),
        "ref_storage": Name(".core:Ref", "_refs"),
        "ref_p": Name(".core:ref_p"),
    },
    Feature.JIT: {
        "infer_params": Name(".pjit:_infer_params .pjit:_trace_for_jit"),
        "PjitParams": Name(".pjit:PjitParams", "params arg_names out_tree"),
        "PjitInfo": Name(".pjit:PjitInfo", "donate_argnums donate_argnames static_argnums static_argnames"),
        "make_jitted": Name(".pjit:_cpp_pjit", "_fun _jit_info"),
        "make_dispatcher": Name(".lib:_jax.pjit"),
        "Dispatcher": Name(".lib:_jax.PjitFunction", "_clear_cache"),
        "DispatchKeys": Name(".interpreters.pxla:JitGlobalCppCacheKeys", "contains_explicit_attributes"),
        "dispatch_cache": Name(".pjit:_get_cpp_global_cache"),
        "dispatch_registry": Name(".tree_util:dispatch_registry"),
        "dispatch_trace_key": Name(".core:trace_state .config:trace_state", "value"),
        "shard_argument": Name(".interpreters.pxla:cc_shard_arg"),
        "fastpath_data": Name(".pjit:_get_fastpath_data"),
    },
    Feature.RECOMPILES: {
        "TRACE_EVENT": Name(".dispatch:JAXPR_TRACE_EVENT"),
        "LOWER_EVENT": Name(".dispatch:JAXPR_TO_MLIR_MODULE_EVENT"),
        "COMPILE_EVENT": Name(".dispatch:BACKEND_COMPILE_EVENT"),
        "unregister_listener": Name(
            "jax.monitoring:unregister_event_duration_listener "
            ".monitoring:_unregister_event_duration_listener_by_callback"
        ),
        "unregister_span_listener": Name(
            "jax.monitoring:unregister_event_time_span_listener "
            ".monitoring:_unregister_event_time_span_listener_by_callback"
        ),
        "unregister_scalar_listener": Name("jax.monitoring:unregister_scalar_listener", is_optional=True),
        "array_parts": Name(".array:ArrayImpl", "_arrays _committed", is_optional=True),
        "call_frame": Name(".pjit:_run_python_pjit .pjit:_python_pjit_helper", "p args_flat fun args kwargs"),
        "cache_miss_frame": Name(".pjit:_cpp_pjit", "jit_info"),
        "compile_frame": Name(".pjit:_pjit_call_impl_python", "jaxpr"),
        "compile_lowering": Name(".interpreters.pxla:MeshComputation.compile", "self _executable", is_optional=True),
        "traced_call": Name(".pjit:PjitParams", "params arg_names in_avals in_tree"),
        "jit_options": Name(".pjit:PjitInfo", "fun_signature static_argnums static_argnames"),
        "pmap_frame": Name(".pmap:pmap", "wrapped infer_params jitted_f", is_optional=True),
        "tracing_frame": Name(".interpreters.partial_eval:trace_to_jaxpr_dynamic", is_optional=True),
        "backward_frame": Name(".interpreters.ad:backward_pass3 .interpreters.ad:backward_pass"),
    },
    Feature.DISK: {
        "UnloadedExecutable": Name(".interpreters.pxla:UnloadedMeshExecutable", _EXECUTABLE_FIELDS),
        "make_args_info": Name(".stages:make_args_info"),
        "GSPMDSharding": Name(".sharding_impls:GSPMDSharding", "_hlo_sharding _device_assignment"),
        "OpSharding": Name(".lib:xla_client.OpSharding"),
        "stored_devices": Name(".lib:xla_client.DeviceList"),
        "initialise_lapack": Name(".lax.linalg:initialize_lapack .lib:lapack._lapack.initialize"),
    },
    Feature.OTHER_COMPILERS: {
        "DeviceList": Name(".lib:xla_client.DeviceList"),
        "load_plugin": Name(".lib:xla_client.load_pjrt_plugin_dynamically"),
        "is_plugin_initialised": Name(".lib:xla_client.pjrt_plugin_initialized"),
        "initialise_plugin": Name(".lib:xla_client.initialize_pjrt_plugin"),
        "make_plugin_client": Name(".lib:xla_client.make_c_api_client"),
        "make_topology": Name(".lib:xla_client.make_c_api_device_topology", is_optional=True),
        "HloSharding": Name(".lib:xla_client.HloSharding", is_optional=True),
        "specs_on_mesh": Name(".sharding_impls:parse_flatten_op_sharding", is_optional=True),
    },
}
_ROWS = {alias: row for rows in TABLE.values() for alias, row in rows.items()}


class _Missing(type):
    """The type of the placeholder for a name that JAX lacks. That is a class, so it can stand in a tuple of types."""

    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedJaxError(f"this JAX has no {cls.__name__}; update tenzr-lab, or install an older JAX")

    __call__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        cls._refuse()


def __getattr__(alias: str) -> Any:
    if alias not in _ROWS:
        raise AttributeError(f"the table of private names has no row {alias!r}")
    globals()[alias] = value = _find(_ROWS[alias])
    return value


def missing(feature: Feature) -> list[str]:
    """The full names that a feature needs and this JAX lacks."""
    return [value.__name__ for value in map(_find, TABLE[feature].values()) if isinstance(value, _Missing)]


def has(value: Any) -> bool:
    """Whether a value from the table is JAX's own, and neither None nor a placeholder."""
    return value is not None and not isinstance(value, _Missing)


def frame_names(*functions: Any) -> frozenset[str]:
    """The names that these functions have in a stack. Those that this JAX lacks are left out."""
    return frozenset(inspect.unwrap(function).__code__.co_name for function in filter(has, functions))


@functools.cache
def _find(row: Name) -> Any:
    places = [f"jax._src{place}" if place.startswith(".") else place for place in row.places.split()]
    lacks = places[0].replace(":", ".")
    for place in places:
        try:
            value = pkgutil.resolve_name(place)
        except (ImportError, AttributeError, DeprecationWarning):
            continue
        absent = [member for member in row.members.split() if not _has(value, member)]
        if not absent:
            return value
        lacks = f"{absent[0]} in {place.replace(':', '.')}"
    return None if row.is_optional else _Missing(lacks, (), {})


def _has(value: Any, member: str) -> bool:
    if hasattr(value, member):
        return True
    if isinstance(value, type):
        if any(member in inspect.get_annotations(base) for base in value.__mro__):
            return True
        value = value.__init__  # type: ignore[misc]
    code = getattr(inspect.unwrap(value), "__code__", None)
    return code is not None and member in _names_in(code)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
