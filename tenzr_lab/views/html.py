"""A page as HTML that needs no script, no kernel and no network."""

import base64
import functools
from typing import Any

from tenzr_lab.views import memo
from tenzr_lab.views.page import Page, View


@functools.cache
def template(name: str) -> Any:
    return _environment().get_template(name)


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tenzr_lab.views"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    # An untrusted notebook strips inline SVG, and keeps it as an image.
    environment.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    environment.filters["inside"] = _inside
    return environment


def _inside(view: View) -> str:
    return memo.rendered(view, "html", view.content, lambda c: template("parts.html").module.content(c, view.title))


def render(page: Page) -> str:
    """A fragment, for a notebook."""
    return template("report.html").render(page=page)


def document(page: Page) -> str:
    """A whole file."""
    return template("document.html").render(page=page)
