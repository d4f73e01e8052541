"""`self.log`: each value becomes a column of the batch's row, and of its pass's summary."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchmetrics import Metric

import pipetrain
from pipetrain import InputError
from pipetrain_lightning.hooks import package_of

_RESERVED = re.compile(
    r"step|epoch|batch|size|loss|lr|samples|time|grad_norm|accuracy|tokens_per_second|(t|loss|lr)_.*"
)
_LOSS = re.compile(r"((val|valid|validation|test)[_/ -])?loss|loss[_/](val|valid|test)")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


def column_for(name: str) -> str:
    """The column for a logged name, which avoids reserved names and unsupported characters."""
    name = re.sub(r"[^\w./-]", "_", name)
    return f"logged_{name}" if _RESERVED.fullmatch(name) else name


class LoggedMetrics:
    """Keeps each pass's totals, and the latest values for `trainer.callback_metrics`."""

    def __init__(self, module: nn.Module, tables: Mapping[str, Mapping[str, Any]]) -> None:
        """`tables` are the pipeline's metrics, whose columns the host fills."""
        self._module, self._tables = module, tables
        self._batch_size_of = package_of(module).utilities.data.extract_batch_size
        self.split = "train"
        self.loss: Tensor | None = None
        """What the latest batch has logged under the name of a loss."""
        self.stored_run_totals: Collection[str] | None = None
        """In a run from before version 3, the names to total here. The host averages the rest."""
        self._batch: Any = None
        self._size: int | None = None
        """The size of the current batch, and None between batches."""
        self._weight = 0
        self._suffix = ""
        """Added to each name where the split has several loaders."""
        self._latest: dict[str, Tensor] = {}
        self._totals: dict[str, dict[str, list[Any]]] = {}
        """By split and name: the reduction, the total or a metric's path, on_epoch, the weight."""
        self._forked: set[str] = set()
        """The names that are logged both by step and by epoch."""
        self._evaluation_values: dict[str, Tensor] = {}
        self._is_ending = False
        self._paths: dict[int, str] = {}
        self._to_reset: list[str] = []

    def begin_batch(self, batch: Any, size: int, dataloader_idx: int | None = None) -> None:
        self._batch, self._size, self._weight, self.loss = batch, size, 0, None
        self._suffix = "" if dataloader_idx is None else f"/dataloader_idx_{dataloader_idx}"

    def end_batch(self) -> None:
        self._batch, self._size = None, None

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Has Lightning's signature. The arguments for displays and processes are ignored."""
        in_batch = self._size is not None
        name += self._suffix if in_batch and add_dataloader_idx else ""
        is_training_batch = in_batch and self.split == "train"
        on_step = is_training_batch if on_step is None else on_step
        on_epoch = not is_training_batch if on_epoch is None else on_epoch
        column, totals = column_for(name), self._totals.setdefault(self.split, {})
        in_rows = in_batch and column not in self._tables
        if isinstance(value, Metric):
            totals[name] = ["metric", self._path_of(name, value), on_epoch]
            value = value._forward_cache
            if in_rows and value is not None:
                pipetrain.publish(column, value)
        else:
            reduction, value = _reduction(name, reduce_fx), _as_scalar(name, value)
            if in_rows:
                pipetrain.publish(column, value, reduce="sum" if reduction == "sum" else "mean")
            if in_batch and _LOSS.fullmatch(name):
                self.loss = value
            if self.stored_run_totals is None:
                if on_epoch or not in_rows or reduction in ("max", "min"):
                    weight = batch_size or (
                        self._inferred_batch_size() if reduction == "mean" else 1
                    )
                    _accumulate(totals, name, reduction, value, weight, on_epoch)
            elif (
                not in_rows
                or reduction in ("max", "min")
                or batch_size
                or name in self.stored_run_totals
            ):
                _accumulate(
                    totals, name, reduction, value.float(), batch_size or self._size or 1, on_epoch
                )
        if on_step and on_epoch:
            self._forked.add(name)
        if on_step and self.split == "train" and isinstance(value, Tensor):
            self._latest[name] = value
            if on_epoch:
                self._latest[f"{name}_step"] = value

    def _inferred_batch_size(self) -> int:
        """The size that Lightning infers, which is the length of the batch's first tensor."""
        if not self._weight and self._batch is not None:
            with suppress(Exception):  # A batch with no tensor.
                self._weight = self._batch_size_of(self._batch)
        return 1 if self._size is None else self._weight or self._size

    def _metrics(self) -> dict[str, Metric]:
        return {
            path: layer for path, layer in self._module.named_modules() if isinstance(layer, Metric)
        }

    def _metric_at(self, path: str) -> Metric:
        return cast(Metric, self._module.get_submodule(path))

    def _path_of(self, name: str, metric: Metric) -> str:
        if id(metric) not in self._paths:
            self._paths = {id(known): path for path, known in self._metrics().items()}
        if id(metric) not in self._paths:
            raise InputError(f'the metric logged as "{name}" must be an attribute of the module')
        return self._paths[id(metric)]

    def _values(self, split: str, only_on_epoch: bool = False) -> dict[str, Tensor]:
        values = {}
        for name, (reduction, value, on_epoch, *weight) in self._totals.get(split, {}).items():
            if only_on_epoch and not on_epoch:
                continue
            if reduction == "metric":
                value = self._metric_at(value).compute()
                if not isinstance(value, Tensor) or value.numel() != 1:
                    raise InputError(f'the metric logged as "{name}" does not compute one number')
            elif reduction == "mean":
                value = (
                    value if self.stored_run_totals is None else value.cpu().double()
                ) / weight[0]
            values[name] = value
            if on_epoch:
                self._latest[name] = value
                if name in self._forked or self.stored_run_totals is not None:
                    self._latest[f"{name}_epoch"] = value
        return values

    def callback_metrics(self) -> dict[str, Tensor]:
        if self._is_ending:
            self._values(self.split, only_on_epoch=True)
        return self._latest

    def logged_metrics(self) -> dict[str, Tensor]:
        return {
            key: value for key, value in self.callback_metrics().items() if key not in self._forked
        }

    def discard(self, split: str) -> None:
        self._totals.pop(split, None)

    def before_epoch_end(self, split: str) -> None:
        """Lightning computes an evaluation's values before this hook, and an epoch's on demand."""
        self._is_ending = True
        if split != "train":
            self._evaluation_values = self._values(split)
            self._queue_resets(self._totals.pop(split, {}))

    def close(self, split: str, resets: bool = True, may_go_on: bool = False) -> dict[str, float]:
        """The pass's values by column. An epoch that was cut short `may_go_on` in a longer run."""
        values, self._evaluation_values = self._evaluation_values | self._values(split), {}
        self._is_ending = False
        if not may_go_on:
            self._queue_resets(self._totals.pop(split, {}))
        if resets:
            self.reset_metrics()
        columns = {column_for(name): float(value) for name, value in values.items()}
        for column, table in self._tables.items():
            if table["use"] == "lightning.logged" and table.get("name") in values:
                columns[column] = float(values[table["name"]])
        losses = [float(value) for name, value in values.items() if _LOSS.fullmatch(name)]
        has_loss = losses and split != "train" and self.stored_run_totals is None
        return columns | ({"loss": losses[-1]} if has_loss else {})

    def _queue_resets(self, totals: Mapping[str, list[Any]]) -> None:
        self._to_reset += [path for reduction, path, *_ in totals.values() if reduction == "metric"]

    def reset_metrics(self) -> None:
        """Resets the metrics that the closed pass has logged, as Lightning does."""
        while self._to_reset:
            self._metric_at(self._to_reset.pop()).reset()

    def state_dict(self) -> dict[str, Any]:
        # torchmetrics leaves its sums out of a module's state dict.
        metrics = self._metrics()
        return {
            "totals": self._totals,
            "latest": self._latest,
            "forked": sorted(self._forked),
            "sums": {path: metric.metric_state for path, metric in metrics.items()},
            "updates": {path: metric.update_count for path, metric in metrics.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals, self._latest = dict(state["totals"]), dict(state["latest"])
        self._forked = set(state.get("forked", ()))
        for path, metric in self._metrics().items():
            if path in state["sums"]:
                metric.reset()
                vars(metric).update(state["sums"][path], _update_count=state["updates"][path])
                metric.to(metric.device)


def _reduction(name: str, reduce_fx: Any) -> str:
    reduction = _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
    if reduction is None:
        raise InputError(f'"{name}" is logged with reduce_fx={reduce_fx!r}, which is not supported')
    return reduction


def _as_scalar(name: str, value: Any) -> Tensor:
    if isinstance(value, Mapping | list | tuple | str | None):
        raise InputError(f'"{name}" is logged as a {type(value).__name__}, not as one number')
    number = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
    if number.numel() != 1:
        raise InputError(f'"{name}" is logged with shape {list(number.shape)}, not as one number')
    # A copy, since a parameter or a counter may change in place.
    dtype = torch.promote_types(number.dtype, torch.float32)
    return number.reshape(()).to(dtype, copy=True)


def _accumulate(
    totals: dict[str, list[Any]],
    name: str,
    reduction: str,
    value: Tensor,
    weight: int,
    on_epoch: bool,
) -> None:
    value = value * weight if reduction == "mean" else value
    if (entry := totals.get(name)) is None or entry[0] != reduction:
        totals[name] = [reduction, value, on_epoch, weight]
        return
    combine = {"max": torch.maximum, "min": torch.minimum}.get(reduction, torch.add)
    total = entry[1] if value.is_cpu else entry[1].to(value.device)
    entry[1], entry[3] = combine(total, value), entry[3] + weight
