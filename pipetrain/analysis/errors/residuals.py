"""A regression's residuals, which are the targets minus the predictions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipetrain.analysis.errors.sample_table import SampleTable

_PERCENTILES = (5, 25, 50, 75, 95)
_BINS = 5


def by_output(table: SampleTable) -> list[dict[str, Any]]:
    """`bins` cut the samples into fifths by their predictions, which shows a bias at either end."""
    if table.kind != "numbers":
        return []
    size = len(table.rows)
    columns = (
        table.rows[name].reshape(size, -1).T.astype(float) for name in ("target", "prediction")
    )
    outputs = []
    with np.errstate(all="ignore"):  # A diverged model's are not finite.
        for output, (target, prediction) in enumerate(zip(*columns, strict=True)):
            residuals = target - prediction
            spread = np.percentile(residuals, _PERCENTILES).tolist()
            bins = [
                {"low": prediction[part[0]], "high": prediction[part[-1]]}
                | _statistics(residuals[part])
                for part in np.array_split(prediction.argsort(kind="stable"), min(_BINS, size))
            ]
            percentiles = dict(zip(map(str, _PERCENTILES), spread, strict=True))
            details = {"percentiles": percentiles, "bins": bins}
            outputs.append({"output": output, **_statistics(residuals), **details})
    return outputs


def _statistics(residuals: NDArray[np.float64]) -> dict[str, float]:
    return {
        "count": len(residuals),
        "mean": float(residuals.mean()),
        "mae": float(np.abs(residuals).mean()),
        "rmse": float(np.sqrt(np.square(residuals).mean())),
    }
