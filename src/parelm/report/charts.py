"""Small charts as inline SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT = 460, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 24, 16, 44
_LABEL_HEIGHT = 13
COLORS = ("#3b6fd4", "#d9730d", "#1f9d6b", "#b2458f", "#7a62d0", "#c23b3b", "#0f93a8", "#8a7a1f")

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    write: Callable[[float], str] = "{:g}".format
    logarithmic: bool = False


class _Scale:
    def __init__(self, axis: Axis, values: Sequence[float], start: float, end: float) -> None:
        self._axis, self._start, self._end = axis, start, end
        low, high = self._measure(min(values)), self._measure(max(values))
        margin = 0.08 * (high - low) or 0.05 * abs(low) or 1.0
        self._low, self._high = low - margin, high + margin

    def _measure(self, value: float) -> float:
        return math.log10(value) if self._axis.logarithmic else value

    def __call__(self, value: float) -> float:
        share = (self._measure(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        """Round values: 1, 2 or 5 times a power of ten."""
        low, high = (10**bound if self._axis.logarithmic else bound for bound in (self._low, self._high))
        if self._axis.logarithmic and high / low > 5:
            powers = range(math.floor(self._low), math.ceil(self._high))
            digits = (1, 2, 5) if high / low < 200 else (1,)
            return [
                tick for power in powers for digit in digits if low <= (tick := digit * 10.0**power) <= high
            ]
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(digit * unit for digit in (1, 2, 5, 10) if (high - low) / (digit * unit) <= 6)
        return [
            round(index * step, 12) for index in range(math.ceil(low / step), math.floor(high / step) + 1)
        ]


class Chart:
    def __init__(self, across: Axis, up: Axis, points: Sequence[Point]) -> None:
        self._title = f"{up.title} against {across.title}"
        self._x = _Scale(across, [x for x, _ in points], _LEFT, WIDTH - _RIGHT)
        self._y = _Scale(up, [y for _, y in points], HEIGHT - _BOTTOM, _TOP)
        self._labels: list[Point] = []
        self._parts = [
            _text((_LEFT + WIDTH - _RIGHT) / 2, HEIGHT - 6, across.title, "middle"),
            f'<g transform="rotate(-90)">{_text((_BOTTOM - _TOP - HEIGHT) / 2, 12, up.title, "middle")}</g>',
        ]
        for tick in self._x.ticks():
            self._parts.append(f'<path class="rule" d="M{self._x(tick)} {_TOP}V{HEIGHT - _BOTTOM}"/>')
            self._parts.append(_text(self._x(tick), HEIGHT - _BOTTOM + 15, across.write(tick), "middle"))
        for tick in self._y.ticks():
            self._parts.append(f'<path class="rule" d="M{_LEFT} {self._y(tick)}H{WIDTH - _RIGHT}"/>')
            self._parts.append(_text(_LEFT - 6, self._y(tick) + 4, up.write(tick), "end"))

    def line(self, points: Sequence[Point], color: str) -> None:
        path = " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)
        self._parts.append(
            f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.5" opacity=".7"/>'
        )

    def dot(self, point: Point, color: str, label: str = "") -> None:
        x, y = self._x(point[0]), self._y(point[1])
        self._parts.append(f'<circle cx="{x}" cy="{y}" r="{5 if label else 3}" fill="{color}"/>')
        if not label:
            return
        # Toward the middle, until it is clear of others.
        away = _LABEL_HEIGHT if y < HEIGHT / 2 else -_LABEL_HEIGHT
        y += away
        while any(
            abs(y - other_y) < _LABEL_HEIGHT and abs(x - other_x) < 90 for other_x, other_y in self._labels
        ):
            y += away
        self._labels.append((x, y))
        self._parts.append(_text(x, y + 4, label, "start" if x < WIDTH / 2 else "end", color))

    def svg(self) -> str:
        opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(self._title)}">'
        return "".join([opening, *self._parts, "</svg>"])


def _text(x: float, y: float, content: str, anchor: str, color: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(content)}</text>'
