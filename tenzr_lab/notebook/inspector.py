"""The cache inspector widget."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from tenzr_lab.analysis.explorer.graph import stage_graph
from tenzr_lab.analysis.part import Part
from tenzr_lab.analysis.stages import listing
from tenzr_lab.cache.cache import Cache, entry_rows, ledger_of
from tenzr_lab.notebook.throttle import Throttle
from tenzr_lab.pipeline import session
from tenzr_lab.pipeline.options import Options
from tenzr_lab.pipeline.session import get_cache
from tenzr_lab.recompiles.findings import RUN_AGAIN
from tenzr_lab.units import clip, count
from tenzr_lab.views import cache, compiles, explorer
from tenzr_lab.views import inspector as inspector_view
from tenzr_lab.views.graph import drawn
from tenzr_lab.views.page import Content, Links

_PAGE = 10  # The rows on one page.
_INTERVAL = 0.25  # The seconds between two updates.
_MAX_NAME_BUTTONS = 300
_STALE = "This cache is gone with its kernel. Run %tenzr cache again to see the new one."
_PAGES = ("Workbench cache", "JAX's functions")
_TABS = ("Reason", "StableHLO", "Graph")


def _pin_mark(row: inspector_view.Row) -> str:
    return "(pinned) " if row["pinned"] else ""


def _matching(rows: Sequence[inspector_view.Row], words: Sequence[str]) -> list[inspector_view.Row]:
    """The rows that match the filter, which sees a name as it is shown, with "(pinned)" in front."""
    return [row for row in rows if inspector_view.matching([{**row, "name": _pin_mark(row) + row["name"]}], words)]


def _evicted_at(capacity: int, rows: Sequence[inspector_view.Row]) -> int:
    """How many entries would be evicted at this capacity."""
    pins = [row["pinned"] for row in rows if row["domain"] == "jit"]
    return max(0, min(len(pins) - capacity, pins.count(False)))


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
        self._name_buttons: dict[str, Any] = {}
        self._may_have_lost_a_click = False
        self._is_asking = False
        self._lower_capacity: int | None = None
        """A capacity that would evict entries, while the user is asked about it."""
        self._drawn: tuple[str | None, int | None] = None, None
        self._capacity_shown = self._cache.capacity
        self._monitor, self._watching = session.current().compiles, contextlib.ExitStack()
        self._throttle = Throttle(self._refresh, _INTERVAL)
        super().__init__(self._build())
        self.add_class("tz-inspector")
        ledger_of(self._cache).listen(self._throttle.poke)
        self._watching.enter_context(self._monitor.subscribed(lambda _: self._throttle.poke()))
        self._refresh()

    def _make(self, kind: Any, *args: Any, css: str = "", **kwargs: Any) -> Any:
        widget = kind(*args, **kwargs)
        self._parts.append(widget.add_class(css) if css else widget)
        return widget

    def _button(self, text: str, action: Callable[[], object], **kwargs: Any) -> Any:
        button = self._make(widgets.Button, description=text, layout={"width": "auto"}, **kwargs)
        button.on_click(lambda _: self._act(action))
        return button

    def _label(self) -> Any:
        return self._make(widgets.HTML, layout={"flex": "1 1 120px"})

    def _build(self) -> list[Any]:
        make = self._make
        self._summary = make(widgets.HTML)
        self._capacity = make(widgets.IntText, self._capacity_shown, description="Capacity", layout={"width": "170px"})
        self._capacity.observe(lambda _: self._act(self._resize), "value")
        clear = self._button("Clear cache…", functools.partial(self._ask, True))
        self._question = self._label()
        # Each question has its own button, so that a late click answers the question that was on the screen.
        self._yes_clear = self._button("Yes, forget all", self._clear, button_style="danger")
        self._yes_lower = self._button("Yes, evict", self._lower, button_style="danger")
        answers = [self._yes_clear, self._yes_lower, self._button("Cancel", functools.partial(self._ask, False))]
        self._asking = make(widgets.HBox, [self._question, *answers], css="tz-controls").add_class("tz-question")
        self._filter = make(
            widgets.Text, placeholder='Filter by name, signature, domain or "pinned"', layout={"width": "auto"}
        )
        self._filter.observe(lambda _: self._act(lambda: self._turn(-self._page)), "value")
        self._headers = [
            self._button(title, functools.partial(self._sort, field)) for field, title in inspector_view.COLUMNS.items()
        ]
        # A fixed set of rows is filled in anew: each widget made is one more model in the page and the kernel.
        self._rows = [(make(widgets.HBox, css="tz-row"), make(widgets.HTML)) for _ in range(_PAGE)]
        self._position = self._label()
        self._previous = self._button("Previous", lambda: self._turn(-1))
        self._next = self._button("Next", lambda: self._turn(1))
        self._selection = self._label()
        # Two buttons, so that a click that has waited for the kernel still does what the button said.
        self._pin = self._button("Pin", functools.partial(self._on_selected, self._cache.pin))
        unpin = functools.partial(self._cache.pin, pinned=False)
        self._unpin = self._button("Unpin", functools.partial(self._on_selected, unpin))
        self._evict = self._button("Evict", functools.partial(self._on_selected, self._cache.evict))
        self._details = make(widgets.Tab, [make(widgets.HTML) for _ in _TABS])
        for index, title in enumerate(_TABS):
            self._details.set_title(index, title)
        self._details.observe(lambda _: self._refresh(), "selected_index")
        self._functions = make(widgets.HTML, css="tz-functions")
        self._function_filter = make(widgets.Text, placeholder="Find a function", layout={"width": "auto"})
        self._function_filter.observe(lambda _: self._refresh(), "value")
        entries = [
            self._summary,
            make(widgets.HBox, [self._capacity, clear], css="tz-controls"),
            self._asking,
            self._filter,
            make(widgets.HBox, self._headers, css="tz-header"),
            *(box for box, _ in self._rows),
            make(widgets.HBox, [self._position, self._previous, self._next], css="tz-controls"),
            make(widgets.HBox, [self._selection, self._pin, self._unpin, self._evict], css="tz-controls"),
            self._details,
        ]
        pages = [make(widgets.VBox, entries), make(widgets.VBox, [self._function_filter, self._functions])]
        self._pages = make(widgets.Tab, pages, css="tz-pages")
        for index, title in enumerate(_PAGES):
            self._pages.set_title(index, title)
        self._pages.observe(lambda _: self._refresh(), "selected_index")
        return [
            make(widgets.HTML, inspector_view.style(), layout={"display": "none"}),
            self._pages,
            make(widgets.Label, _STALE, css="tz-stale", layout={"order": "-1"}),
        ]

    def _act(self, action: Callable[[], object]) -> None:
        with self._updating:
            action()
            self._refresh()

    def _sort(self, field: str) -> None:
        is_text = field in inspector_view.TEXT_COLUMNS
        self._is_descending = not self._is_descending if field == self._order else not is_text
        self._order, self._page = field, 0

    def _turn(self, pages: int) -> None:
        self._page += pages

    def _name_button(self, key: str) -> Any:
        """The button that selects this entry, and never another.

        A click waits while a cell runs, and that cell may move the rows. So a button outlives its place on the page.
        """
        button = self._name_buttons.pop(key, None)
        if button is None:
            button = widgets.Button(layout=self._next.layout, style=self._next.style)
            button.on_click(lambda _: self._act(lambda: self._select(key)))
        self._name_buttons[key] = button
        if len(self._name_buttons) > _MAX_NAME_BUTTONS:
            self._name_buttons.pop(next(iter(self._name_buttons))).close()
            self._may_have_lost_a_click = True
        return button

    def _select(self, key: str) -> None:
        self._selected, self._may_have_lost_a_click = key, False

    def _on_selected(self, action: Callable[[str], object]) -> None:
        if self._may_have_lost_a_click:
            self._selected = None  # The user may have chosen another entry since, so they choose again.
        if self._selected is not None:
            with contextlib.suppress(KeyError):  # It was evicted after the last update.
                action(self._selected)

    def _ask(self, is_asking: bool) -> None:
        self._is_asking, self._lower_capacity = is_asking, None

    def _clear(self) -> None:
        if self._is_asking:
            self._is_asking = False
            self._cache.clear()

    def _resize(self) -> None:
        if (wanted := self._capacity.value) == self._capacity_shown or wanted < 1:
            return
        self._ask(False)
        with ledger_of(self._cache).lock:
            if _evicted_at(wanted, entry_rows(self._cache)):
                self._lower_capacity = wanted
            else:
                self._cache.capacity = wanted

    def _lower(self) -> None:
        if self._lower_capacity is not None:
            self._cache.capacity, self._lower_capacity = self._lower_capacity, None

    def _show_question(self, rows: Sequence[inspector_view.Row]) -> None:
        question = inspector_view.clear_question(rows) if self._is_asking else ""
        if self._lower_capacity is not None:
            evicted = count(_evicted_at(self._lower_capacity, rows), "executable")
            question = f"A capacity of {self._lower_capacity:,} evicts {evicted}, least recently used first. Go on?"
        self._question.value = inspector_view.sentence(question) if question else ""
        self._asking.layout.display = "flex" if question else "none"
        shown = (None, "none") if self._is_asking else ("none", None)
        self._yes_clear.layout.display, self._yes_lower.layout.display = shown

    def _refresh(self) -> None:
        with self._updating:
            if self.comm is None:
                return
            rows = entry_rows(self._cache)
            self._summary.value = inspector_view.summary(self._cache)
            self._capacity_shown = self._lower_capacity or self._cache.capacity
            self._capacity.value = self._capacity_shown
            self._show_question(rows)
            words = self._filter.value.casefold().split()
            listed = _matching(rows, words)
            # An entry that is gone, or that the filter hides, is no longer selected.
            selected = next((row for row in listed if row["key"] == self._selected), None)
            self._selected = None if selected is None else selected["key"]
            self._show_table(listed, rows, words)
            self._show_details(selected, rows)
            self._functions.value = self._jaxs_functions() if self._pages.selected_index == 1 else ""

    def _jaxs_functions(self) -> str:
        totals, words = self._monitor.totals(), self._function_filter.value.casefold().split()
        listed = [t for t in totals if all(word in (t.function or compiles.FOLDED).casefold() for word in words)]
        if not listed:
            return inspector_view.sentence(
                "No function has that name." if totals else f"No compile has been seen. {RUN_AGAIN}"
            )
        return inspector_view.panel(compiles.in_detail(listed, 20 if len(listed) == 1 else 4), _PAGES[1])

    def _show_table(
        self, rows: list[inspector_view.Row], everything: Sequence[inspector_view.Row], words: Sequence[str]
    ) -> None:
        rows.sort(key=lambda row: inspector_view.sort_key(row[self._order]), reverse=self._is_descending)
        last = max(0, len(rows) - 1) // _PAGE
        self._page = min(max(self._page, 0), last)
        start = self._page * _PAGE
        shown = rows[start : start + _PAGE]
        for button, (field, title) in zip(self._headers, inspector_view.COLUMNS.items(), strict=True):
            button.description = title + ("" if field != self._order else " ▾" if self._is_descending else " ▴")
        for index, (box, cells) in enumerate(self._rows):
            row = shown[index] if index < len(shown) else None
            if row is None:
                box.children, cells.value = (), ""
            else:
                name = self._name_button(row["key"])
                name.description = _pin_mark(row) + clip(row["name"], 200)
                cells.value = inspector_view.cells(row, inspector_view.short_signature(row, everything, words))
                box.children = (name, cells)
            box.layout.display = "none" if row is None else "flex"
            (box.add_class if row and row["key"] == self._selected else box.remove_class)("tz-selected")
        empty = "No entry matches the filter." if everything else "The cache is empty."
        self._position.value = f"{start + 1}–{start + len(shown)} of {len(rows)}" if rows else empty
        self._previous.disabled, self._next.disabled = self._page == 0, self._page == last

    def _show_details(self, row: inspector_view.Row | None, everything: Sequence[inspector_view.Row]) -> None:
        self._pin.disabled = self._evict.disabled = row is None
        is_pinned = row is not None and row["pinned"]
        self._pin.layout.display, self._unpin.layout.display = ("none", None) if is_pinned else (None, "none")
        self._selection.value = inspector_view.sentence(
            "Click a name to select its entry."
            if row is None
            else clip(f"Selected: {row['name']} ({inspector_view.short_signature(row, everything, ())})", 300)
        )
        self._details.layout.display = "none" if row is None else "flex"
        tab = self._details.selected_index or 0
        wanted = (None if row is None else row["key"], tab)
        if wanted != self._drawn:
            self._drawn = wanted
            for index, panel in enumerate(self._details.children):
                is_shown = row is not None and index == tab
                panel.value = inspector_view.panel(self._content(row, tab), _TABS[tab]) if row and is_shown else ""

    def _content(self, row: inspector_view.Row, tab: int) -> Content:
        ledger = ledger_of(self._cache)
        with ledger.lock:
            found = ledger.locate(row["key"])
        if tab == 0 or found is None:
            return inspector_view.facts(row)
        entry = found[1]
        if entry.program is None:
            return Content(
                "StableHLO given as text, or an entry added with put(), has no program.",
                clip(entry.executable.stablehlo, 20_000) if tab == 1 else "",
            )
        part = Part(entry.program, Options().choices[0], executable=entry.executable)
        links = Links(listing.source_lines(part))
        if tab == 1:
            shown = explorer.listing(listing.of_stage("stablehlo", part), links)
        else:
            shown = drawn([stage_graph(part, "program")], links)
        # Those captions speak of a report, and there is none here.
        whole = "cache.get(key).stablehlo has the whole text." if tab == 1 else "" if shown.svg else shown.caption
        return dataclasses.replace(shown, caption=whole)

    def close(self) -> None:
        """Stop updating, and remove the widget from the page."""
        # `Widget.__del__` calls this too, even if `__init__` raised.
        if hasattr(self, "_throttle"):
            ledger_of(self._cache).listen(self._throttle.poke, wanted=False)
            self._watching.close()
            self._throttle.cancel()
            with self._updating:
                super().close()
                parts, self._parts = self._parts, []
                while self._name_buttons:
                    self._name_buttons.popitem()[1].close()
                for part in parts:
                    for widget in (part, part.layout, getattr(part, "style", None)):
                        if widget is not None:
                            widget.close()
                if parts:
                    self.layout.close()

    def __repr__(self) -> str:
        return cache.as_text(self._cache)
