"""The Sharding view: a picture of each array over the devices, the collectives, and the per-device program."""

import colorsys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tenzr_lab import units
from tenzr_lab.analysis.stages.sharding import Collective, Partitioning, Spread
from tenzr_lab.program.ir import type_text
from tenzr_lab.views import explorer, page, render
from tenzr_lab.views.page import Content, Links, Section, Table

_MAX_ARRAYS, _MAX_COLLECTIVES, _MAX_TILES = 12, 30, 64
_PER_ROW, _WIDTH, _HEIGHT = 4, 160, 96


def content(result: Partitioning, links: Links) -> Content:
    spreads, found = result.spreads, result.collectives
    inputs, outputs = ([s for s in spreads if s.is_input is side] for side in (True, False))
    shown = [*inputs[: _MAX_ARRAYS - min(len(outputs), _MAX_ARRAYS // 2)], *outputs][:_MAX_ARRAYS]
    caption = "Bytes are one device's result, for one run of the op." if found else "No collective is needed."
    if len(spreads) > len(shown) or len(found) > _MAX_COLLECTIVES:
        caption += f" There are {len(spreads):,} arrays in all, and report.collectives has every collective."
    if any(spread.compiled for spread in shown):
        caption += " One compiled program puts every array on all of its devices, so some are not where yours are."
    tables = [_arrays(shown), *([_collectives(found[:_MAX_COLLECTIVES], links)] if found else [])]

    def with_pictures() -> Content:
        program = Section("The program of each device", explorer.listing(result.per_device, links))
        tiles = "Each tile has the ids of the devices that hold it. "
        return Content(tiles + caption, tables=tables, svg=_picture(shown), sections=[program])

    return Content(caption, tables=tables, with_pictures=with_pictures)


def _arrays(spreads: Sequence[Spread]) -> Table:
    def holders(spread: Spread) -> str:
        return units.clip(" | ".join(",".join(map(str, ids)) for ids in spread.tiles.values()), 40)

    def row(spread: Spread) -> tuple[str, ...]:
        return (
            units.clip(spread.value.name, 40),
            "in" if spread.is_input else "out",
            type_text(spread.value.aval),
            spread.spec,
            f"[{','.join(map(str, spread.shard_shape))}]",
            holders(spread),
            "the same" if spread.compiled is None else f"{spread.compiled.spec} on {holders(spread.compiled)}",
        )

    columns = 7 if any(spread.compiled for spread in spreads) else 6
    header = ("array", "", "whole", "sharding", "per device", "devices", "when compiled")
    return Table(header[:columns], [row(spread)[:columns] for spread in spreads], columns)


def _collectives(found: Sequence[Collective], links: Links) -> Table:
    rows = [
        (
            item.kind,
            units.clip(item.type, 50),
            "the partitioner" if item.inserted else "you",
            "unknown" if item.source is None else f"{page.label(item.source)}: {units.clip(item.source.text, 50)}",
            units.size(item.bytes),
        )
        for item in found
    ]
    tints = [links.all([item.source]) for item in found]
    return Table(("collective", "result", "added by", "source", "bytes"), rows, 4, tints)


def _picture(spreads: Sequence[Spread]) -> str:
    step_x, step_y = _WIDTH + 24, _HEIGHT + 34
    panels = [
        {
            "x": 8 + index % _PER_ROW * step_x,
            "y": 22 + index // _PER_ROW * step_y,
            "title": f"{units.clip(spread.value.name, 12)}: {units.clip(type_text(spread.value.aval), 14)}",
            "tiles": _tiles(spread),
        }
        for index, spread in enumerate(spreads)
    ]
    size = {"width": min(len(spreads), _PER_ROW) * step_x, "height": -(-len(spreads) // _PER_ROW) * step_y}
    return render.template("sharding.svg").render(panels=panels, **size)


def _tiles(spread: Spread) -> list[dict[str, Any]]:
    """The rectangles of an array's picture. If it has more than two axes, the first two that are split are drawn."""
    shape = spread.value.shape
    axes = sorted(sorted(range(len(shape)), key=lambda axis: spread.shard_shape[axis] == shape[axis])[:2])
    flat: dict[tuple[tuple[float, float], ...], list[int]] = defaultdict(list)
    for tile, ids in spread.tiles.items():
        spans = [
            (tile[axis].start / (shape[axis] or 1), len(tile[axis]) / shape[axis] if shape[axis] else 1)
            for axis in axes
        ]
        flat[(*[(0.0, 1.0)] * (2 - len(spans)), *spans)] += ids
    return [
        {
            "x": left * _WIDTH,
            "y": top * _HEIGHT,
            "width": wide * _WIDTH,
            "height": high * _HEIGHT,
            "fill": "#d9d9d9" if len(flat) == 1 else _colour(min(ids)),
            "label": _label(ids, wide * _WIDTH, high * _HEIGHT),
        }
        for ((top, high), (left, wide)), ids in list(flat.items())[:_MAX_TILES]
    ]


def _label(ids: Sequence[int], width: float, height: float) -> str:
    fits = min(width, height) >= 10
    return units.clip(",".join(map(str, sorted(ids))), int(width / 7)) if fits else ""


def _colour(device: int) -> str:
    """A pale colour. Each device's hue is a golden section further round, so that neighbours differ."""
    return "#" + "".join(
        f"{round(255 * part):02x}" for part in colorsys.hls_to_rgb((0.58 + device * 0.382) % 1, 0.82, 0.7)
    )
