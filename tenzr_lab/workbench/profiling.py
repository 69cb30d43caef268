"""Running an executable under the profiler."""

from tenzr_lab.analysis import hlo, profile
from tenzr_lab.compat import profiling, settings
from tenzr_lab.errors import ExecuteError
from tenzr_lab.program.sites import Locator
from tenzr_lab.timing import ranks
from tenzr_lab.timing.measure import wait
from tenzr_lab.workbench.benchmark import Contender

_MAX_RUNS = 20


def measure(contender: Contender, budget: float) -> profile.Profile:
    program, compiled, inputs = contender.program, contender.executable.compiled, contender.record.inputs
    if compiled.resident is not None:
        raise ExecuteError(f"JAX's profiler cannot see into {contender.executable.compiler}; use the compiler xla")
    seconds = ranks.largest(contender.first_seconds) if contender.record.spans_processes else contender.first_seconds
    runs = max(1, min(_MAX_RUNS, int(budget / 2 / seconds)))

    def run() -> None:
        for _ in range(runs):
            wait(compiled.run(*inputs))

    with settings.backstage(), settings.applied(program.settings):
        module = hlo.of_executable(contender.executable)
        return profile.attribute(
            module, Locator(contender.executable.sites, program.ops), profiling.kernel_events(run, module.name), runs
        )
