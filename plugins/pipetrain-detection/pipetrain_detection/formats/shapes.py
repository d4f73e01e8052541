"""Makes boxes of polygons, ellipses and rotated rectangles."""

import math
from collections.abc import Sequence

from pipetrain_detection.formats.labels import Box, Location
from pipetrain_detection.formats.outlines import Polygons

NO_AREA = "Points, lines and other shapes that enclose nothing are left out"
_ELLIPSE_POINTS = 128


def bounding_box(*parts: Sequence[float]) -> tuple[float, ...]:
    """The corners of the axis-aligned box around points. Each part is x1, y1, x2, y2, ..."""
    xs, ys = ([value for part in parts for value in part[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def polygon(name: str, points: Sequence[float], location: Location) -> Box:
    if len(points) % 2:
        raise ValueError
    return Box(name, bounding_box(points), location, outline=Polygons([points]))


def ellipse(name: str, x: float, y: float, rx: float, ry: float, location: Location) -> Box:
    """From the ellipse's centre and its two radii."""
    points: list[float] = []
    for step in range(_ELLIPSE_POINTS):
        angle = math.tau * step / _ELLIPSE_POINTS
        points += x + rx * math.cos(angle), y + ry * math.sin(angle)
    return polygon(name, points, location)


def rotated(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """The box rotated clockwise, by default about its centre. It must be in pixels."""
    if not degrees % 360:
        return box
    x1, y1, x2, y2 = box.corners
    corners = (x1, y1, x2, y1, x2, y2, x1, y2)
    points = box.outline.parts[0] if isinstance(box.outline, Polygons) else corners
    center = complex(*pivot) if pivot else complex(x1 + x2, y1 + y2) / 2
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    vertices = map(complex, points[::2], points[1::2])
    moved = (center + (vertex - center) * rotation for vertex in vertices)
    points = [value for vertex in moved for value in (vertex.real, vertex.imag)]
    return box._replace(corners=bounding_box(points), outline=Polygons([points]))
