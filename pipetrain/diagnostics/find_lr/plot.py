"""Plots a range test's loss against its learning rate."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from pipetrain.diagnostics.find_lr.range_test import RangeTest
from pipetrain.diagnostics.find_lr.suggestion import Suggestion

_TITLE_WIDTH = 90


def plot(test: RangeTest, suggestion: Suggestion) -> Figure:
    figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    axes, smoothed = figure.subplots(), suggestion.smoothed
    rates = test.rates[: len(smoothed)]
    axes.plot(rates, test.losses[: len(rates)], color="#0072b2", linewidth=0.6, alpha=0.4)
    axes.plot(rates, smoothed, color="#0072b2", label=f"{test.column}, smoothed")
    axes.axvline(test.stated, color="#999999", linestyle=":", label=f"now {test.stated:g}")
    if (rate := suggestion.rate) is not None:
        axes.axvline(rate, color="#d55e00", linestyle="--", label=f"suggested {rate:g}")
        # Otherwise the losses after divergence would set the scale.
        low, high = smoothed.min(), smoothed[: np.argmin(smoothed) + 1].max()
        axes.set_ylim(low - 0.15 * (high - low), high + 0.5 * (high - low))
    else:
        title = f"No rate can be suggested: {suggestion.reason}."
        axes.set_title(textwrap.fill(title, _TITLE_WIDTH), loc="left", size="medium")
    axes.set(xscale="log", xlabel="learning rate", ylabel=test.column)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
