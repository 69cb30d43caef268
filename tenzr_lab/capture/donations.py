"""Remembering which lines donated arrays, to explain an error about a deleted array."""

import dataclasses
import re
import weakref
from collections.abc import Sequence
from typing import Any

import cachetools

from tenzr_lab.compat import arrays, jaxprs, sources
from tenzr_lab.introspect import bytecode
from tenzr_lab.introspect.names import Names, in_frame, mentioned
from tenzr_lab.introspect.parsing import file_named
from tenzr_lab.notes import Note, Wording
from tenzr_lab.program.ir import type_text
from tenzr_lab.program.source import innermost, line_in
from tenzr_lab.units import clip

_IS_DELETED = re.compile(r"has been deleted(?: with shape=(\w+\[[0-9,]*]))?|deleted or donated")
_REUSE = "Use the array that the call returned, or pass a copy, or stop donating that argument"
_DONATED = Wording("memory", "{array} was deleted when `{text}`{where} donated it to {function}. " + _REUSE)
_PROBABLY_DONATED = Wording(
    "memory",
    "{array} was deleted by a call that was not recorded, probably `{text}`{where}, which donates an array of that "
    "type to {function}. " + _REUSE,
)
_MAX_DONORS = 64


@dataclasses.dataclass
class _Donor:
    """A place in the code that donates arrays."""

    function: str
    types: set[arrays.Aval]
    may_be_unseen: bool
    """True if the place may have made unrecorded calls, because it is in a loop or ran without the recorder."""
    donated: weakref.WeakValueDictionary[int, Any] = dataclasses.field(default_factory=weakref.WeakValueDictionary)


class Donations:
    """The latest places that donated arrays, in any cell. It keeps no array alive."""

    def __init__(self) -> None:
        self._donors: cachetools.FIFOCache[sources.Traceback, _Donor] = cachetools.FIFOCache(_MAX_DONORS)

    def add(
        self, call: jaxprs.Call, args: Sequence[Any], stack: sources.Traceback, *, is_recorded: bool = True
    ) -> None:
        """Remember what a call donates. Call this just before the call runs."""
        given = [
            array for array in jaxprs.donated(call, args) if arrays.is_device_array(array) and not array.is_deleted()
        ]
        if not given or (not is_recorded and self._donor_of(given[0]) is not None):
            return
        if (donor := self._donors.pop(stack, None)) is None:
            name = call.params.get("name", call.primitive.name)
            if name.startswith("<") and (calls := sources.user_calls(stack)):
                name = bytecode.callee(*calls[0]) or name
            donor = _Donor(name, {array.aval for array in given}, not is_recorded)
        else:
            donor.may_be_unseen = True
        donor.donated.update({id(array): array for array in given})
        self._donors[stack] = donor

    def _donor_of(self, array: Any) -> sources.Traceback | None:
        return next((at for at, donor in self._donors.items() if id(array) in donor.donated), None)

    def explain(self, error: BaseException, text: str, file: str) -> list[Note]:
        """If the error is about a deleted array, the note on the line that donated it. `text` is the code that ran."""
        if (said := _IS_DELETED.search(str(error))) is None:
            return []
        found = [(name, a) for name, a in _deleted_arrays(error) if said[1] in (None, a.aval.str_short().strip("~"))]
        wording, known = _DONATED, [(name, a, stack) for name, a in found if (stack := self._donor_of(a))]
        if not known and ".delete(" not in text:
            unseen = [(stack, donor) for stack, donor in self._donors.items() if donor.may_be_unseen][::-1]
            known = [(name, a, stack) for name, a in found for stack, donor in unseen if a.aval in donor.types]
            wording = _PROBABLY_DONATED
        if not known:
            return []
        name, array, stack = known[0]
        if (source := innermost(stack)) is None:
            return []
        line = line_in(stack, file)
        where = "" if source.file == file else f" ({source})" if line else " in an earlier cell"
        facts = {"function": self._donors[stack].function, "text": clip(source.text, 60), "where": where}
        return [wording.at(line, source.text, array=f"{name} ({type_text(array.aval)})", **facts)]


def _deleted_arrays(error: BaseException) -> list[tuple[str, Any]]:
    """The deleted arrays that the failing expressions mention, innermost first. JAX's own frames may be missing."""
    found, entry, places = Names(), error.__traceback__, []
    while entry is not None:
        places.append((entry.tb_frame, entry.tb_lasti))
        entry = entry.tb_next
    for frame, offset in reversed(places):
        if sources.is_user_file((code := frame.f_code).co_filename) and (file := file_named(code.co_filename)):
            first, last, start, end = list(code.co_positions())[offset // 2]
            node = file.node_at((first or 0, start or 0, last or 0, end or 0))
            found.learn(mentioned("" if node is None else file.text_of(node), in_frame(frame)))
    return [(name, a) for name, a in found.arrays().items() if arrays.is_device_array(a) and a.is_deleted()]
