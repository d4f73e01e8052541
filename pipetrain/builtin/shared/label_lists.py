"""Tells a column whose cells list several labels from one whose classes have long names."""

from collections.abc import Collection


def find_separator(cells: Collection[str]) -> str | None:
    """The text between the labels of these different cells, if they hold several."""
    for separator in ("|", ";", ",", " "):
        lists = [[it.strip() for it in cell.split(separator) if it.strip()] for cell in cells]
        if all(len(each) < 2 for each in lists):
            continue
        # "cat", "dog" and "cat dog" are made of fewer labels. "red fox" and "red wolf" are not.
        combines = len({label for each in lists for label in each}) < len(cells)
        if separator in "|;" or (combines and any(len(each) == 1 for each in lists)):
            return separator
    return None
