"""Tells a column whose cells list several labels from one whose classes have long names."""

from collections.abc import Collection


def find_separator(cells: Collection[str]) -> str | None:
    """The separator between labels, if these distinct cells list several labels each."""
    for separator in ("|", ";", ",", " "):
        lists = [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]
        if all(len(labels) < 2 for labels in lists):
            continue
        # "cat", "dog" and "cat dog" have fewer words than cells. "red fox" and "red wolf" do not.
        combines = len({label for labels in lists for label in labels}) < len(cells)
        if separator in "|;" or (combines and any(len(labels) == 1 for labels in lists)):
            return separator
    return None
