"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

Points = Sequence[tuple[float, float]]
MOST_POINTS = 240
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 180, 52, 16, 10, 24


def thinned(points: Points) -> Points:
    """Means of neighbouring points, so that a chart's size does not grow with the run."""
    size = math.ceil(len(points) / MOST_POINTS)
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    rough = max((high - low) / 4, least_step)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


def chart(title: str, series: Mapping[str, Points], steps: int) -> str:
    """A figure, or nothing if there are no points."""
    lines = {name: thinned(points) for name, points in series.items() if points}
    if not lines:
        return ""
    values = [y for points in lines.values() for _, y in points]
    margin = max(0.06 * (max(values) - min(values)), 0.002 * abs(max(values))) or 1
    low, high = min(values) - margin, max(values) + margin

    def across(x: float) -> float:
        return round(_LEFT + x / steps * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        return round(_TOP + (high - y) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [
        f'<path class="rule" d="M{_LEFT} {down(y)}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{down(y) + 4}" text-anchor="end">{y:.4g}</text>'
        for y in _ticks(low, high)
    ]
    parts += [
        f'<text x="{across(x)}" y="{_HEIGHT - 6}" text-anchor="middle">{x:,.0f}</text>'
        for x in _ticks(0, steps, 1)
    ]
    for index, points in enumerate(lines.values()):
        parts.append(
            f'<polyline class="s{index}" points="{" ".join(f"{across(x)},{down(y)}" for x, y in points)}"/>'
        )
        if len(points) <= 15:
            parts += [
                f'<circle class="s{index}" cx="{across(x)}" cy="{down(y)}" r="2.5"/>' for x, y in points
            ]
    legend = "".join(
        f' <span class="s{index}">{escape(name)}</span>' for index, name in enumerate(lines) if len(lines) > 1
    )
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)} by step">'
        f"{''.join(parts)}</svg></figure>"
    )
