"""The defaults of `%%tenzr`'s options, as `%config` traits."""

from typing import Any

import traitlets
from traitlets.config import Configurable

from tenzr_lab.errors import TenzrError
from tenzr_lab.workbench import choices
from tenzr_lab.workbench.options import CELL_OPTIONS, parse

_OPTIONS = ("budget", "max_ops", "show", "compiler", "options", "no_time", "eager")


class Defaults(Configurable):
    budget = traitlets.Union(
        [traitlets.Float(), traitlets.Unicode()], default_value=choices.DEFAULT_BUDGET, help="Time for measuring."
    ).tag(config=True)
    max_ops = traitlets.Int(choices.DEFAULT_MAX_OPS, help="Stop recording past this many ops.").tag(config=True)
    show = traitlets.Union(
        [traitlets.Unicode(), traitlets.List(traitlets.Unicode())], default_value="", help="The views to open."
    ).tag(config=True)
    compiler = traitlets.Unicode("xla", help="The compiler, or several with commas between them.").tag(config=True)
    no_time = traitlets.Bool(False, help="Measure nothing without --time, --budget or --sweep.").tag(config=True)
    eager = traitlets.Bool(False, help="Also run each program op by op.").tag(config=True)
    quiet = traitlets.Bool(False, help="Display no report.").tag(config=True)
    options: Any = traitlets.Dict(help="Compiler options; --option adds to them.").tag(config=True)

    @traitlets.validate(*_OPTIONS)
    def _check(self, proposal: Any) -> Any:
        try:
            parse({proposal.trait.name: proposal.value}, CELL_OPTIONS)
        except (ValueError, TenzrError) as error:
            # `%config` has stored it already, and it would stop the extension from loading again.
            for holder in filter(None, (self, self.parent)):
                holder.config.get(type(self).__name__, {}).pop(proposal.trait.name, None)
            raise traitlets.TraitError(str(error)) from None
        return proposal.value

    def defaults(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_OPTIONS, "quiet")}
