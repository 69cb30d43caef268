"""Finding and installing what compiles for a GPU: JAX's CUDA plugin, and NVIDIA's `ptxas` and `libdevice`.

They go in a separate folder. If JAX can find the plugin and there is no GPU, it prints a traceback at every start.
"""

import dataclasses
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

from tenzr_lab.compat.versions import JAXLIB
from tenzr_lab.errors import PluginError
from tenzr_lab.files import own_folder
from tenzr_lab.units import clip, size

FOLDER_VARIABLE = "TENZR_TARGETS_DIR"
SIZE = "about 600 MB"
_PLUGIN, _NVCC = "jax-cuda12-pjrt", "nvidia-cuda-nvcc-cu12"
_CUDA_FOLDERS = {"12": "nvidia/cuda_nvcc", "13": "nvidia/cu13"}


@dataclasses.dataclass(frozen=True)
class Toolchain:
    plugin: Path
    cuda: Path | None
    """The folder with `bin/ptxas` and `nvvm/libdevice`. If None, XLA looks for the system's CUDA."""
    versions: str


def folder() -> Path:
    """The folder that the wheels for this jaxlib are installed in."""
    return own_folder("targets", FOLDER_VARIABLE) / f"jaxlib-{JAXLIB}"


def find() -> Toolchain:
    """The toolchain in `folder()`, or else the one that JAX itself uses. Nothing is loaded, and nothing is fetched.

    Raises:
        PluginError: there is none. The message says how to get one.
    """
    if (found := _among([str(folder())]) or _among(sys.path)) is not None:
        return found
    _check_system()
    raise PluginError(
        f"the GPU compiler for jaxlib {JAXLIB} is not installed; run %tenzr targets install, or tz.install_targets(), "
        f"which takes {SIZE}. If {_PLUGIN} has no release for this jaxlib yet, that names the JAX to use"
    )


def _among(paths: Iterable[str]) -> Toolchain | None:
    """The toolchain whose wheels are in these folders, if there is one."""

    def wheel(*names: str) -> metadata.Distribution | None:
        return next((found for name in names for found in metadata.distributions(name=name, path=[*paths])), None)

    for major, cuda_folder in _CUDA_FOLDERS.items():
        if (plugin := wheel(f"jax-cuda{major}-pjrt")) is None:
            continue
        library = Path(str(plugin.locate_file(f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so")))
        nvcc = wheel(_NVCC if major == "12" else "nvidia-cuda-nvcc")
        cuda = None if nvcc is None else Path(str(nvcc.locate_file(cuda_folder)))
        if library.is_file():
            versions = ", ".join(f"{found.name} {found.version}" for found in (plugin, nvcc) if found is not None)
            return Toolchain(library, cuda if cuda is not None and cuda.is_dir() else None, versions)
    return None


def _check_system() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise PluginError(
            f"JAX's GPU compiler is made only for Linux, and this is {platform.system()} on {platform.machine()}; "
            "use Colab, WSL or a Linux container, none of which needs a GPU"
        )


def install(say: Callable[[str], object]) -> Toolchain:
    """Have pip or uv fetch the wheels, unless a complete toolchain is here already. A failure leaves nothing behind.

    Raises:
        PluginError: the installer failed, or has no plugin for this jaxlib or this system.
    """
    found = _among([str(folder())]) or _among(sys.path)
    if found is not None and (found.cuda is not None or shutil.which("ptxas")):
        say(f"The GPU compiler is here already ({found.versions}), in {found.plugin.parents[2]}.")
        return found
    _check_system()
    wheels, home = [f"{_PLUGIN}=={JAXLIB}", _NVCC], folder()
    tool, command = _installer()
    say(f"Installing {' and '.join(wheels)} with {tool}. They take {SIZE} in {home}.")
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".installing-", dir=home.parent) as work:
            _fetch(tool, [*command, "--target", str(Path(work) / "wheels")], wheels)
            if _among([str(home)]) is None:  # Another process may have finished first.
                shutil.rmtree(home, ignore_errors=True)
                (Path(work) / "wheels").rename(home)
    except OSError as error:
        raise PluginError(f"{home} cannot be written ({error}); set {FOLDER_VARIABLE} to another folder") from error
    taken = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
    say(f"Installed {size(taken)}. Try %%tenzr --target a100. To uninstall, delete that folder.")
    return find()


def _installer() -> tuple[str, list[str]]:
    """The name and the command of pip, or of uv, whose environments have no pip."""
    only_wheels = ["--no-deps", "--only-binary", ":all:"]
    if importlib.util.find_spec("pip") is not None:
        quietly = ["--disable-pip-version-check", "--no-input", "--no-user"]
        return "pip", [sys.executable, "-m", "pip", "install", *quietly, *only_wheels]
    if (uv := shutil.which("uv")) is not None:
        return "uv", [uv, "pip", "install", "--color", "never", "--python", sys.executable, *only_wheels]
    raise PluginError("this Python has no pip; run python -m ensurepip, and then try again")


def _fetch(tool: str, command: list[str], wheels: list[str]) -> None:
    """Run the installer. If it fails, the error names the newest JAX with a plugin, where that can be found."""

    def run(*more: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*command, *more], input="", capture_output=True, text=True, errors="replace", check=False
        )

    if (done := run(*wheels)).returncode == 0:
        return
    if tool == "pip":
        cause = done.stderr.strip().rpartition("\n")[2]
        newest = re.search(rf"{_PLUGIN}==\S+ \(from versions: [^)]*?([0-9][\w.]*)\)", done.stderr)
    else:  # uv spreads its reason over several lines, and lists no versions.
        cause, newest = " ".join(re.sub("(?m)^Using .*|[×╰├─▶│]", "", done.stderr).split()), None
        if f"no version of {_PLUGIN}" in cause:
            newest = re.search(rf"\+ {_PLUGIN}==(\S+)", run("--dry-run", f"{_PLUGIN}<{JAXLIB}").stderr)
    if newest:
        error = PluginError(
            f"{_PLUGIN} has no release for jaxlib {JAXLIB} yet. Its newest is {newest[1]}: run "
            f"{'pip' if tool == 'pip' else 'uv pip'} install jax=={newest[1]} jaxlib=={newest[1]}, restart Python, "
            "and try again"
        )
    else:
        error = PluginError(f"{tool} could not install the GPU compiler; is its index in reach? {clip(cause, 250)}")
    error.diagnostics = done.stderr
    raise error
