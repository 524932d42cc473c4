"""Line charts side by side, drawn with Pillow to keep matplotlib out of the install."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_WIDTH, _HEIGHT, _LEGEND_ROW = 1200, 1000, 44
_LEFT, _RIGHT, _TOP, _BOTTOM = 170, 70, 110, 140
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


class Panel(NamedTuple):
    x: str
    y: str
    lines: list[list[tuple[float, float]]]  # one for each name in the legend; no value is negative


def plot(panels: Sequence[Panel], names: Sequence[str]) -> Image.Image:
    image = Image.new("RGB", (_WIDTH * len(panels), _HEIGHT + _LEGEND_ROW * (len(names) + 1)), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default(30)
    for number, panel in enumerate(panels):
        _panel(pen, panel, number * _WIDTH + _LEFT)
    for row, (name, colour) in enumerate(zip(names, cycle(_COLOURS))):
        y = _HEIGHT + row * _LEGEND_ROW
        pen.line([(_LEFT, y), (_LEFT + 60, y)], colour, 6)
        pen.text((_LEFT + 80, y), "".join(filter(str.isprintable, name)), "black", anchor="lm")
    return image.reduce(2)  # which smooths the lines


def _ticks(largest: float) -> list[float]:
    """Round values from zero to at least the largest."""
    largest = largest if largest > 1e-9 else 1.0
    unit = 10.0 ** math.floor(math.log10(largest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 6 >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


def _panel(pen: ImageDraw.ImageDraw, panel: Panel, left: int) -> None:
    right, bottom = left + _WIDTH - _LEFT - _RIGHT, _HEIGHT - _BOTTOM
    across, up = (_ticks(max(point[axis] for line in panel.lines for point in line)) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / across[-1], bottom - (bottom - _TOP) * y / up[-1]

    for tick in across:
        pen.line([place(tick, 0), place(tick, up[-1])], "#dddddd", 2)
        pen.text((place(tick, 0)[0], bottom + 16), f"{tick:,.8g}", "black", anchor="mt")
    for tick in up:
        pen.line([place(0, tick), place(across[-1], tick)], "#dddddd", 2)
        pen.text((left - 16, place(0, tick)[1]), f"{tick:,.8g}", "black", anchor="rm")
    pen.text(((left + right) / 2, bottom + 70), panel.x, "black", anchor="mt")
    pen.text(((left + right) / 2, _TOP - 50), panel.y, "black", anchor="mm")
    for line, colour in zip(panel.lines, cycle(_COLOURS)):
        points = [place(*point) for point in line]
        if len(points) > 1:
            pen.line(points, colour, 4)
        for x, y in points:
            pen.ellipse((x - 9, y - 9, x + 9, y + 9), colour)
