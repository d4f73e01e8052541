"""The picture of a range test."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from pipetrain.diagnostics.find_lr.range_test import RangeTest
from pipetrain.diagnostics.find_lr.suggestion import Suggestion

_TITLE_WIDTH = 90


def plot(test: RangeTest, suggestion: Suggestion) -> Figure:
    figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    panel, smoothed = figure.subplots(), suggestion.smoothed
    rates = test.rates[: len(smoothed)]
    panel.plot(rates, test.losses[: len(rates)], color="#0072b2", linewidth=0.6, alpha=0.4)
    panel.plot(rates, smoothed, color="#0072b2", label=f"{test.column}, smoothed")
    panel.axvline(test.stated, color="#999999", linestyle=":", label=f"now {test.stated:g}")
    if (rate := suggestion.rate) is not None:
        panel.axvline(rate, color="#d55e00", linestyle="--", label=f"suggested {rate:g}")
        # Or the losses after it has diverged would flatten the fall.
        low, high = smoothed.min(), smoothed[: np.argmin(smoothed) + 1].max()
        panel.set_ylim(low - 0.15 * (high - low), high + 0.5 * (high - low))
    else:
        said = f"No rate can be suggested: {suggestion.reason}."
        panel.set_title(textwrap.fill(said, _TITLE_WIDTH), loc="left", size="medium")
    panel.set(xscale="log", xlabel="learning rate", ylabel=test.column)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    return figure
