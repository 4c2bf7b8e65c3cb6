"""Draws numbers. No text from a run gets in here: titles and legends are the templates' work, which escape them."""

import base64
import io
import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pygal
from markupsafe import Markup
from numpy.typing import NDArray
from PIL import Image

_WIDTH = 330
_HEIGHT = 170
_FONT_SIZE = 13
_MOST_POINTS = 150
_MOST_DOTS = 30
_LARGEST = 1e150  # an axis over larger values would overflow
_STYLE = pygal.style.Style(label_font_size=_FONT_SIZE, major_label_font_size=_FONT_SIZE)
_HEAT_COLOURS = ((217, 95, 14), (246, 247, 249), (37, 99, 201))  # against the order, neither, for it
Point = tuple[float, float]


class Line(NamedTuple):
    label: str
    role: str  # its class in the style sheet
    xs: Sequence[float | None]
    ys: Sequence[float | None]


class Chart:
    """A long line is drawn as the means of neighbouring points."""

    def __init__(self, title: str, lines: Sequence[Line], axis: str = "step") -> None:
        self.title = title
        self.lines = lines
        self.axis = axis
        self.not_finite = 0
        self.is_averaged = False
        drawn: list[tuple[str, list[Point]]] = []
        for line in lines:
            points = np.array([line.xs, line.ys], float).T
            finite = points[np.isfinite(points).all(axis=1)].clip(-_LARGEST, _LARGEST)
            self.not_finite += len(points) - len(finite)
            if len(finite) > _MOST_POINTS:
                self.is_averaged = True
                groups = np.array_split(finite, min(_MOST_POINTS, len(finite) // 2))
                # The extremes stay behind the means, so that one bad step in 100,000 still shows.
                extremes = [each[at] for each in groups for at in sorted([each[:, 1].argmin(), each[:, 1].argmax()])]
                drawn.append((f"{line.role} extremes", [(x, y) for x, y in np.array(extremes).tolist()]))
                finite = np.array([group.mean(axis=0) for group in groups])
            if len(finite):
                drawn.append((line.role, [(x, y) for x, y in finite.tolist()]))
        self.svg = _svg(drawn) if drawn else Markup()


def _svg(drawn: list[tuple[str, list[Point]]]) -> Markup:
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    x_range, x_ticks = _axis(xs, whole=max(xs) > 1 or {*xs} <= {0, 1})
    y_range, y_ticks = _axis(ys, whole=False)
    chart = pygal.XY(
        width=_WIDTH, height=_HEIGHT, margin=6, margin_right=18, spacing=6, style=_STYLE, css=[], js=[],
        show_legend=False, truncate_label=-1, dots_size=2.8,
        xrange=x_range, range=y_range, x_labels=x_ticks, y_labels=y_ticks,
    )  # fmt: skip
    for role, points in drawn:
        chart.add("", points, show_dots=len(points) <= (_MOST_DOTS if role == "held-out" else 1))
    svg = ElementTree.Element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
    _copy_shapes(chart.render_tree(), svg, [role for role, _ in drawn])
    return Markup(ElementTree.tostring(svg, "unicode"))


def _copy_shapes(source: ElementTree.Element, target: ElementTree.Element, roles: list[str]) -> None:
    """All but pygal's script, styles and tooltips, which the page's security policy would refuse."""
    for node in source:
        tag = str(node.tag).rpartition("}")[2]
        classes = node.get("class", "").split()
        if tag in ("g", "path", "text", "circle") and "tooltip-overlay" not in classes:
            copy = ElementTree.SubElement(target, tag, dict(node.attrib))
            copy.text = node.text
            if "series" in classes:
                copy.set("class", f"series {roles[int(classes[1].removeprefix('serie-'))]}")
            _copy_shapes(node, copy, roles)


def _axis(values: Sequence[float], whole: bool) -> tuple[Point, list[dict[str, object]]]:
    """Its range and its ticks. pygal's own ticks fall on steps such as 0.16, and a flat line leaves it no range."""
    low = min(values)
    high = max(values)
    if high - low <= max(1e-6 * abs(high), 1 / _LARGEST):
        if whole or abs(high) < 1 / _LARGEST:
            high = low + max(1, abs(low))
        else:
            low -= abs(low) / 10
            high += abs(high) / 10
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(size for size in (power, 2 * power, 5 * power, 10 * power, 20 * power) if (high - low) / size <= 5)
    step = max(step, 1) if whole else step
    ticks = [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return (low, high), [{"value": tick, "label": _tick_label(tick)} for tick in ticks]


def _tick_label(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.10g}"
    return f"{value:.8g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def heat_map(matrix: NDArray[np.float64], limit: float) -> str:
    """A PNG with a pixel to a cell, as a data URL. Below the diagonal, which only mirrors the rest, it is pale."""
    strength = (matrix / (limit or 1)).clip(-1, 1) * np.where(np.tri(len(matrix)), 0.2, 1)
    return _picture(strength)


def load_map(relative: NDArray[np.float64]) -> str:
    """The same for loads over their mean: blue below it and orange above, full at a factor of four."""
    return _picture(-np.log2(relative.clip(1 / 4, 4)) / 2)


def _picture(strength: NDArray[np.float64]) -> str:
    channels = [np.interp(strength, (-1, 0, 1), ends) for ends in zip(*_HEAT_COLOURS, strict=True)]
    file = io.BytesIO()
    Image.fromarray(np.stack(channels, axis=-1).round().astype(np.uint8)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
