"""The cache inspector widget."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from tenzr_lab.cache.cache import Cache, entry_rows, get_cache, ledger_of
from tenzr_lab.notebook.throttle import Throttle
from tenzr_lab.units import clip
from tenzr_lab.views import cache as cache_views
from tenzr_lab.views import inspector as views
from tenzr_lab.views.explorer import Explorer
from tenzr_lab.views.page import Content

_PAGE = 10
_INTERVAL = 0.25
_TABS = ("Reason", "StableHLO", "Graph")


class CacheInspector(widgets.VBox):
    """A live view of a cache, by default the process-wide one. `close()` stops its updates."""

    def __init__(self, cache: Cache | None = None) -> None:
        if cache is not None and not isinstance(cache, Cache):
            raise TypeError(f"expected a tz.Cache, got {type(cache).__name__}")
        self._cache = cache or get_cache()
        # Updates come from the kernel's thread and from the throttle's.
        self._updating = threading.RLock()
        self._parts: list[Any] = []
        self._order, self._is_descending, self._page = "last_used", True, 0
        self._selected: str | None = None
        self._listed: list[str] = []
        self._drawn: tuple[str | None, int | None] = None, None
        self._capacity_shown = self._cache.capacity
        self._throttle = Throttle(self._refresh, _INTERVAL)
        super().__init__(self._build())
        self.add_class("tz-inspector")
        ledger_of(self._cache).listen(self._throttle.poke)
        self._refresh()

    def _make(self, kind: Any, *args: Any, css: str = "", **kwargs: Any) -> Any:
        widget = kind(*args, **kwargs)
        self._parts.append(widget.add_class(css) if css else widget)
        return widget

    def _button(self, text: str, action: Callable[[], object], **layout: str) -> Any:
        button = self._make(widgets.Button, description=text, layout={"width": "auto", **layout})
        button.on_click(lambda _: self._act(action))
        return button

    def _build(self) -> list[Any]:
        make = self._make
        self._summary = make(widgets.HTML)
        self._filter = make(
            widgets.Text, placeholder="Filter by name, domain or signature", layout={"flex": "1 1 auto"}
        )
        self._filter.observe(lambda _: self._act(lambda: self._turn(-self._page)), "value")
        self._capacity = make(widgets.IntText, self._capacity_shown, description="Capacity", layout={"width": "170px"})
        self._capacity.observe(lambda _: self._act(self._resize), "value")
        self._headers = [
            self._button(title, functools.partial(self._sort, field), flex=f"{share} 0 0")
            for title, field, share in views.COLUMNS
        ]
        # A fixed set of rows is filled in anew: each widget made is one more model in the page and the kernel.
        share = views.COLUMNS[0][2]
        self._rows = [
            make(
                widgets.HBox,
                [
                    self._button("", functools.partial(self._select, index), flex=f"{share} 0 0"),
                    make(widgets.HTML, layout={"flex": f"{100 - share} 0 0"}),
                ],
                css="tz-row",
            )
            for index in range(_PAGE)
        ]
        self._position = make(widgets.Label, layout={"flex": "1 1 auto"})
        self._previous = self._button("Previous", lambda: self._turn(-1))
        self._next = self._button("Next", lambda: self._turn(1))
        self._pin = self._button("Pin", self._toggle_pin)
        self._evict = self._button("Evict", lambda: self._cache.evict(self._selected or ""))
        self._details = make(widgets.Tab, [make(widgets.HTML) for _ in _TABS])
        for index, title in enumerate(_TABS):
            self._details.set_title(index, title)
        self._details.observe(lambda _: self._refresh(), "selected_index")
        return [
            make(widgets.HTML, views.style(), layout={"display": "none"}),
            self._summary,
            make(widgets.HBox, [self._filter, self._capacity, self._button("Clear", self._cache.clear)]),
            make(widgets.HBox, self._headers, css="tz-header"),
            *self._rows,
            make(widgets.HBox, [self._position, self._previous, self._next, self._pin, self._evict]),
            self._details,
        ]

    def _act(self, action: Callable[[], object]) -> None:
        with self._updating:
            action()
            self._refresh()

    def _sort(self, field: str) -> None:
        is_text = field in ("name", "domain", "signature")
        self._is_descending = not self._is_descending if field == self._order else not is_text
        self._order, self._page = field, 0

    def _turn(self, pages: int) -> None:
        self._page += pages

    def _select(self, index: int) -> None:
        self._selected = self._listed[index] if index < len(self._listed) else None

    def _toggle_pin(self) -> None:
        with contextlib.suppress(KeyError):  # It was evicted after the last update.
            self._cache.pin(self._selected or "", self._pin.description == "Pin")

    def _resize(self) -> None:
        if self._capacity.value != self._capacity_shown and self._capacity.value >= 1:
            self._cache.capacity = self._capacity.value

    def _refresh(self) -> None:
        with self._updating:
            if self.comm is None:
                return
            rows = entry_rows(self._cache)
            self._summary.value = views.summary(self._cache)
            self._capacity.value = self._capacity_shown = self._cache.capacity
            self._show_table(rows)
            self._show_details(next((row for row in rows if row["key"] == self._selected), None))

    def _show_table(self, everything: list[dict[str, Any]]) -> None:
        words = self._filter.value.casefold().split()
        rows = [
            row
            for row in everything
            if all(word in "{name} {domain} {signature} {key}".format(**row).casefold() for word in words)
        ]
        rows.sort(key=lambda row: row[self._order], reverse=self._is_descending)
        last = max(0, len(rows) - 1) // _PAGE
        self._page = min(max(self._page, 0), last)
        start = self._page * _PAGE
        shown = rows[start : start + _PAGE]
        self._listed = [row["key"] for row in shown]
        for button, (title, field, _) in zip(self._headers, views.COLUMNS, strict=True):
            button.description = title + ("" if field != self._order else " ▾" if self._is_descending else " ▴")
        for index, box in enumerate(self._rows):
            row = shown[index] if index < len(shown) else None
            name, cells = box.children
            name.description = name.tooltip = "" if row is None else "(pinned) " * row["pinned"] + row["name"]
            cells.value = "" if row is None else views.cells(row)
            box.layout.display = "none" if row is None else "flex"
            (box.add_class if row and row["key"] == self._selected else box.remove_class)("tz-selected")
        empty = "No entry matches the filter." if everything else "The cache is empty."
        self._position.value = f"{start + 1}–{start + len(shown)} of {len(rows)}" if rows else empty
        self._previous.disabled, self._next.disabled = self._page == 0, self._page == last

    def _show_details(self, row: dict[str, Any] | None) -> None:
        self._pin.disabled = self._evict.disabled = row is None
        self._pin.description = "Unpin" if row and row["pinned"] else "Pin"
        self._details.layout.display = "none" if row is None else "flex"
        tab = self._details.selected_index or 0
        wanted = (None if row is None else row["key"], tab)
        if wanted != self._drawn:
            self._drawn = wanted
            for index, panel in enumerate(self._details.children):
                is_shown = row is not None and index == tab
                panel.value = views.content(self._content(row, tab), _TABS[tab]) if row and is_shown else ""

    def _content(self, row: dict[str, Any], tab: int) -> Content:
        ledger = ledger_of(self._cache)
        with ledger.lock:
            found = ledger.locate(row["key"])
        if tab == 0 or found is None:
            return views.facts(row)
        entry = found[1]
        if entry.program is None:
            return Content(
                "StableHLO given as text, or an entry added with put(), has no program.",
                clip(entry.executable.stablehlo, 20_000) * (tab == 1),
            )
        explorer = Explorer(entry.program, entry.executable)
        shown = explorer.code("stablehlo") if tab == 1 else explorer.graph("program")
        # Those captions speak of a report, and there is none here.
        whole = "cache.get(key).stablehlo has the whole text." if tab == 1 else "" if shown.svg else shown.caption
        return dataclasses.replace(shown, caption=whole)

    def close(self) -> None:
        """Stop updating, and remove the widget from the page."""
        # `Widget.__del__` calls this too, even if `__init__` raised.
        if hasattr(self, "_throttle"):
            ledger_of(self._cache).listen(self._throttle.poke, wanted=False)
            self._throttle.cancel()
            with self._updating:
                super().close()
                parts, self._parts = self._parts, []
                for part in parts:
                    for widget in (part, part.layout, getattr(part, "style", None)):
                        if widget is not None:
                            widget.close()
                if parts:
                    self.layout.close()

    def __repr__(self) -> str:
        return cache_views.as_text(self._cache)
