"""The file and the line that each note blames."""

import linecache
import os
from collections.abc import Sequence

from tenzr_lab.analysis.findings import Findings
from tenzr_lab.analysis.stages.listing import source_lines
from tenzr_lab.analysis.summaries.summary import is_cells_file
from tenzr_lab.compat.sources import is_user_file
from tenzr_lab.notes import Note

FileLine = tuple[str | None, int | None]
"""The file is None for a notebook's cell. A path starts at the working folder, if the file is inside that."""


def of_notes(found: Findings, notes: Sequence[Note]) -> list[FileLine]:
    """A note has a line of the cell or the script, and the text of the line that it blames, which may be a helper's."""
    script = found.results.get("script")
    own = script.file if script else found.parts[0].file if found.parts else ""
    folder = script.folder if script else os.getcwd()

    def blamed(note: Note) -> tuple[str, int | None]:
        if (place := note.fields.get("place")) is not None and is_user_file(place[0]) and not is_cells_file(place[0]):
            return place
        if note.source is None or linecache.getline(own, note.line or 0).strip() == note.source:
            return own, note.line
        sources = [source for part in found.parts for source in source_lines(part)]
        lines = {(source.file, source.line) for source in sources if source.text == note.source}
        # A line that makes no op, such as a data loader's, is looked for in the files of the lines that do.
        for file in () if lines else {own, *(source.file for source in sources)}:
            lines |= {(file, n) for n, text in enumerate(linecache.getlines(file), 1) if text.strip() == note.source}
        return min(lines) if len(lines) == 1 and not is_cells_file(min(lines)[0]) else (own, note.line)

    def shown(file: str, line: int | None) -> FileLine:
        if line is None or not file or is_cells_file(file):
            return None, line
        return os.path.normpath(file).removeprefix(os.path.join(folder, "")), line

    return [shown(*blamed(note)) for note in notes]
