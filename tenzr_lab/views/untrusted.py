"""The checks on a page that was loaded from a file, which anyone may have written.

Its text is escaped wherever it is shown, and the annotations in `page.py` limit all that goes into an attribute.
"""

import dataclasses
import re
from xml.etree import ElementTree

from tenzr_lab.views.page import Content, Page, Table

_MAX_DEPTH = 8  # The deepest nesting of sections. Rendering recurses into each.
_MAX_PADDED = 10**7  # Text pads each column to its widest cell, so a small file could ask for terabytes.
_SVG = "{http://www.w3.org/2000/svg}"
_GRAPH_TAGS = frozenset(f"{_SVG}{name}" for name in ("svg", "g", "title", "path", "polygon", "polyline", "text"))
_GRAPH_ATTRIBUTES = re.compile(
    r"class|d|fill|font-(family|size)|height|points|stroke(-dasharray|-width)?|text-anchor|transform|viewBox|width|x|y"
)
_GRAPH_VALUE = re.compile(r"(?:(?:scale|rotate|translate)\(|[\w #.,)-])*")


def checked(page: Page) -> Page:
    """The page in a form that is safe to render. Raises `ValueError` if it cannot be rendered."""
    if len(page.note_places) not in (0, len(page.notes)):
        raise ValueError("The notes and their places differ in number")
    if page.timings is not None:
        _check_table(page.timings)
    views = [
        dataclasses.replace(view, content=_content(view.content), as_text=view.as_text and _content(view.as_text))
        for view in page.views
    ]
    footnotes = [page.parts, *page.footnotes] if page.parts else page.footnotes
    return dataclasses.replace(page, parts="", footnotes=footnotes, views=views)


def _content(content: Content, depth: int = 1) -> Content:
    if depth > _MAX_DEPTH:
        raise ValueError("The sections of a view are nested too deeply")
    if content.listing and len(content.listing) * max(len(line.gutter) for line in content.listing) > _MAX_PADDED:
        raise ValueError("A listing is too large to display")
    for table in content.tables:
        _check_table(table)
    return dataclasses.replace(
        content,
        is_graph=content.is_graph and is_plain_drawing(content.svg),
        sections=[dataclasses.replace(each, content=_content(each.content, depth + 1)) for each in content.sections],
        to_copy="",  # A button would put text that the reader never saw on the clipboard.
    )


def _check_table(table: Table) -> None:
    if any(len(row) != len(table.header) for row in table.rows) or len(table.links) not in (0, len(table.rows)):
        raise ValueError("The rows of a table differ in length")
    width = sum(max(map(len, column)) for column in zip(table.header, *table.rows, strict=True))
    if width * len(table.rows) > _MAX_PADDED:
        raise ValueError("A table is too large to display")


def is_plain_drawing(svg: str) -> bool:
    """Whether an SVG has only shapes and text, so that it can go into the page itself and need not stay an image."""
    if "<!" in svg or "<?" in svg:
        return False
    try:
        elements = list(ElementTree.fromstring(svg).iter())
    except (ElementTree.ParseError, UnicodeError):
        return False
    return all(element.tag in _GRAPH_TAGS for element in elements) and all(
        _GRAPH_ATTRIBUTES.fullmatch(name) and _GRAPH_VALUE.fullmatch(value)
        for element in elements
        for name, value in element.items()
    )
