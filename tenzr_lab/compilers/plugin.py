"""A PJRT plugin, loaded beside JAX's own client."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from tenzr_lab.compat import clients
from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.compilers import pjrt
from tenzr_lab.compilers.protocol import Compiled, Options
from tenzr_lab.errors import PluginError, UnsupportedOpError, first_line
from tenzr_lab.program.program import Program

VARIABLE = "TENZR_PJRT_PLUGIN"


class Plugin:
    name = "plugin"

    def __init__(self, path: str) -> None:
        try:
            self._client = clients.load_plugin(path)
        except RuntimeError as error:
            raise PluginError(f"{path} is not a PJRT plugin that this jaxlib can use: {first_line(error)}") from error
        # Plugins say little of their version, and may call their platform `cpu`, so the file stands for it.
        self._path, status = path, os.stat(path)
        version = " ".join(self._client.platform_version.split())
        self._revision = (
            f"{path} ({status.st_size} bytes, modified at {status.st_mtime_ns}), "
            f"{self._client.platform} ({version}), jaxlib {JAXLIB}"
        )

    def revision(self) -> str:
        return self._revision

    def devices(self) -> list[str]:
        return [device.device_kind for device in self._client.devices()]

    def start(self) -> "PluginJob":
        return PluginJob(self, self._client, f"plugin:{self._path}")

    def load(self, header: dict[str, Any], blobs: Sequence[bytes], program: Program, stablehlo: str) -> Compiled:
        return pjrt.load(self._client, header, blobs, program)


class PluginJob(pjrt.PjrtJob):
    def compile_here(self, flags: Options) -> Compiled:
        if self.module.devices > 1:
            raise UnsupportedOpError(f"plugin runs on one device, and the program on {self.module.devices}; use xla")
        return super().compile_here(flags)


_loaded: dict[str, Plugin] = {}
_lock = threading.Lock()


def find(path: str | None) -> Plugin:
    """The plugin at this path, or else at the one in the environment. A library is loaded once."""
    given = path or os.environ.get(VARIABLE)
    if not given:
        raise PluginError(
            f"{VARIABLE} is not set; set it to the path of a PJRT plugin, or use the compiler plugin:PATH"
        )
    if not os.path.isfile(expanded := os.path.expanduser(given)):
        source = "" if path else f", which {VARIABLE} names,"
        raise PluginError(f"the file {given}{source} does not exist; give the path of the plugin's shared library")
    with _lock:
        if (real := os.path.realpath(expanded)) not in _loaded:
            _loaded[real] = Plugin(real)
        return _loaded[real]
