"""Line and bar charts as SVG that stands alone: each has its own title, legend and colours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from markupsafe import Markup

COLOURS = 8
_LEFT, _RIGHT, _BOTTOM = 62, 24, 52
_LETTER_WIDTH = 7.2
_LONGEST_NAME = 44


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    log: bool = False

    def share(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.log else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


def linear_axis(label: str, most: float, unit: str = "") -> Axis:
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if most / (power * factor) <= 7)
    values = [step * index for index in range(math.ceil(most / step - 1e-9) + 1)]
    return Axis(label, 0, values[-1], [(value, _short(value) + unit) for value in values])


def log_axis(label: str, least: float, most: float) -> Axis:
    least = max(least, 1e-4)
    most = max(most, least * 2)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    values = [f * 10.0**power for power in powers for f in ((1, 3) if most / least > 50 else (1, 2, 5))]
    low, high = max(v for v in values if v <= least * 1.001), min(v for v in values if v >= most / 1.001)
    return Axis(label, low, high, [(v, _short(v)) for v in values if low <= v <= high], log=True)


def _short(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e3 else f"{value:g}"


@cache
def style() -> Markup:
    return Markup((files("loadgen.report") / "assets/plot.css").read_text())


@dataclass
class Chart:
    """All text goes through `Markup.format`, which escapes it. A colour of None is grey."""

    title: str
    kind: str
    x: Axis
    y: Axis
    legend: Sequence[tuple[str, int | None]]
    width: int = 540
    plot_height: int = 230
    _parts: list[Markup] = field(default_factory=list)
    _top: float = 0

    def __post_init__(self) -> None:
        x, y = 20.0, 74
        for name, colour in self.legend:
            name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
            if x > 20 and x + 18 + len(name) * _LETTER_WIDTH > self.width:
                x, y = 20, y + 20
            self._add('<circle class="dot {}" cx="{:.0f}" cy="{}" r="5"/>', _class(colour), x + 5, y - 4)
            self._add('<text x="{:.0f}" y="{}">{}</text>', x + 16, y, name)
            x += 34 + len(name) * _LETTER_WIDTH
        self._top = y + 22
        self._draw_axes()

    def line(self, points: Sequence[tuple[float, float]], colour: int | None) -> None:
        path = " ".join("{:.1f},{:.1f}".format(*self._at(*point)) for point in points)
        self._add('<polyline class="line {}" points="{}"/>', _class(colour), path)

    def dot(self, x: float, y: float, colour: int, tip: str) -> None:
        shape = '<circle class="dot {}" cx="{:.1f}" cy="{:.1f}" r="3.2"><title>{}</title></circle>'
        self._add(shape, _class(colour), *self._at(x, y), tip)

    def diamond(self, x: float, y: float, colour: int, tip: str) -> None:
        shape = '<path class="mark {}" d="M{:.1f} {:.1f}m0-8l8 8-8 8-8-8z"><title>{}</title></path>'
        self._add(shape, _class(colour), *self._at(x, y), tip)

    def knee(self, x: float, y: float, colour: int, label: str, row: int) -> None:
        (left, top), name = self._at(x, y), _class(colour)
        bottom = self._top + self.plot_height
        self._add('<path class="drop {}" d="M{:.1f} {:.1f}V{}"/>', name, left, top, bottom)
        self._add('<circle class="ring {}" cx="{:.1f}" cy="{:.1f}" r="6"/>', name, left, top)
        text = '<text class="note end {}" x="{:.1f}" y="{}">{}</text>'
        self._add(text, name, left - 6, bottom - 8 - 16 * row, label)

    def upright(self, x: float, label: str) -> None:
        left = self._at(x, self.y.low)[0]
        self._add('<path class="line grey" d="M{:.1f} {}v{}"/>', left, self._top, self.plot_height)
        text = '<text class="soft end" x="{:.1f}" y="{}">{}</text>'
        self._add(text, left - 6, self._top + self.plot_height - 8, label)

    def bar(self, start: float, end: float, height: float, colour: int, tip: str) -> None:
        (left, top), (right, bottom) = self._at(start, height), self._at(end, 0)
        shape = '<path class="dot {}" d="M{:.1f} {:.1f}h{:.1f}V{:.1f}H{:.1f}z"><title>{}</title></path>'
        self._add(shape, _class(colour), left, top, (right - left) * 0.9, bottom, left, tip)

    def svg(self, *, alone: bool = False) -> Markup:
        """On a page, the page carries `style()` once for all its charts."""
        height = self._top + self.plot_height + _BOTTOM
        return Markup(
            '<svg xmlns="http://www.w3.org/2000/svg" class="plot" viewBox="0 0 {width} {height}" role="img" '
            'aria-label="{title} ({kind})">{style}\n'
            '<rect class="card" x=".5" y=".5" width="{inner_width}" height="{inner_height}" rx="10"/>\n'
            '<text class="title" x="20" y="30">{title}</text><text class="soft" x="20" y="49">{kind}</text>\n'
            "{parts}\n</svg>\n"
        ).format(
            width=self.width,
            height=height,
            inner_width=self.width - 1,
            inner_height=height - 1,
            title=self.title,
            kind=self.kind,
            style=Markup("<style>{}</style>").format(style()) if alone else "",
            parts=Markup("\n").join(self._parts),
        )

    def _at(self, x: float, y: float) -> tuple[float, float]:
        across = self.x.share(x) * (self.width - _LEFT - _RIGHT)
        return _LEFT + across, self._top + (1 - self.y.share(y)) * self.plot_height

    def _add(self, template: str, *values: object) -> None:
        self._parts.append(Markup(template).format(*values))

    def _draw_axes(self) -> None:
        bottom, right = self._top + self.plot_height, self.width - _RIGHT
        for value, label in self.y.ticks:
            y = self._at(self.x.low, value)[1]
            self._add('<path class="grid" d="M{} {:.1f}H{}"/>', _LEFT, y, right)
            self._add('<text class="soft end" x="{}" y="{:.1f}">{}</text>', _LEFT - 8, y + 4, label)
        for value, label in self.x.ticks:
            x = self._at(value, self.y.low)[0]
            self._add('<text class="soft middle" x="{:.1f}" y="{}">{}</text>', x, bottom + 18, label)
        text = '<text class="soft middle" transform="translate({:.0f} {:.0f}) rotate({})">{}</text>'
        self._add(text, (_LEFT + right) / 2, bottom + 38, 0, self.x.label)
        self._add(text, 19, self._top + self.plot_height / 2, -90, self.y.label)


def _class(colour: int | None) -> str:
    return "grey" if colour is None else f"c{colour % COLOURS}"
