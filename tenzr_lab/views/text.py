"""A page as plain text."""

from collections.abc import Iterator

from tenzr_lab.views import memo
from tenzr_lab.views.page import Content, Page, Table


def render(page: Page) -> str:
    blocks = [[f"tenzr · {page.status}{'  ' if page.status else ''}{' · '.join(page.headline)}"]]
    blocks[0] += [" · ".join(page.summary)] if page.summary else []
    blocks.append([*(table_lines(page.timings) if page.timings else ()), *page.footnotes])
    blocks.append([f"! {note}" + (" (see report.notes[i].traceback)" if note.traceback else "") for note in page.notes])
    for view in page.views:
        if view.is_open:
            inside = memo.rendered(view, "text", view.as_text or view.content, lambda c: "\n".join(content_lines(c)))
            blocks.append([f"▾ {view.title}", inside])
    if folded := [f"▸ {view.title}" for view in page.views if not view.is_open]:
        blocks.append(["   ".join(folded)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def content_lines(content: Content) -> Iterator[str]:
    if content.code:
        yield content.code
    if content.listing is not None:
        width = content.listing.gutter_width
        for line in content.listing.lines:
            yield (f"{line.gutter:<{width}} │ " if width else "") + "".join(text for _, text, _ in line.parts)
    for table in content.tables:
        yield from (*table_lines(table), "")
    for part in content.parts:
        yield from (f"· {part.title}", *content_lines(part.content))
    if content.caption:
        yield content.caption


def table_lines(table: Table) -> Iterator[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "   ".join(c.ljust(w) if i < table.text_columns else c.rjust(w) for i, (c, w) in cells).rstrip()
