"""Running an executable under the profiler."""

from tenzr_lab import compilers
from tenzr_lab.analysis import hlo, profile
from tenzr_lab.compat import profiling, settings
from tenzr_lab.program.program import lower
from tenzr_lab.timing.measure import wait
from tenzr_lab.workbench.benchmark import Contender

_MAX_RUNS = 20


def measure(contender: Contender, budget: float, *, was_hit: bool) -> profile.Profile:
    program, compiled, inputs = contender.program, contender.executable.compiled, contender.record.inputs
    runs = max(1, min(_MAX_RUNS, int(budget / 2 / contender.first_seconds)))

    def run() -> None:
        for _ in range(runs):
            wait(compiled.run(*inputs))

    with settings.backstage(), settings.applied(program.settings):
        if was_hit:
            # A cached executable has the source lines of whichever cell compiled it first.
            compiled = compilers.find(contender.executable.compiler).compile(lower(program).module, {})
            wait(compiled.run(*inputs))
        module = hlo.read(compiled.optimised_text())
        return profile.attribute(module, profiling.kernel_events(run, module.name), runs)
