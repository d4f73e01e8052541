"""`self.log`: each value becomes a column of the batch's row, and of its pass's summary."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

import pipetrain
from pipetrain import InputError
from pipetrain.toolkit import reading_version

_RESERVED = re.compile(
    r"step|epoch|batch|size|loss|lr|samples|time|grad_norm|accuracy|tokens_per_second|(t|loss|lr)_.*"
)
_LOSS = re.compile(r"((val|valid|validation|test)[_/ -])?loss|loss[_/](val|valid|test)")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


def column_for(name: str) -> str:
    """The records keep some names for themselves, and take few other signs than letters."""
    name = re.sub(r"[^\w./-]", "_", name)
    return f"logged_{name}" if _RESERVED.fullmatch(name) else name


class Logbook:
    """The host averages most columns itself. This keeps the totals of those that it cannot."""

    def __init__(
        self, module: nn.Module, watched: Collection[str], tables: Collection[str]
    ) -> None:
        """Schedulers read those that are `watched`. The pipeline has `tables` for some metrics."""
        self._metrics = {path: it for path, it in module.named_modules() if isinstance(it, Metric)}
        self._watched, self._tables = {it.removesuffix("_epoch") for it in watched}, tables
        self.split = "train"
        self.size: int | None = None
        """Of the batch in hand, and None between batches."""
        self.loss: Tensor | None = None
        """What the batch has logged under the name of a loss."""
        self.latest: dict[str, Any] = {}
        """The watched values, as Lightning's callback_metrics would have them."""
        self._totals: dict[str, dict[str, list[Any]]] = {}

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
        """It has Lightning's signature. The arguments for displays and processes change nothing."""
        column, totals = column_for(name), self._totals.setdefault(self.split, {})
        in_rows = self.size is not None and column not in self._tables
        if isinstance(value, Metric):
            path = next((path for path, each in self._metrics.items() if each is value), None)
            if path is None:
                raise InputError(
                    f'the metric logged as "{name}" must be an attribute of the module'
                )
            totals[name] = ["metric", path, True]
            if in_rows and (of_batch := getattr(value, "_forward_cache", None)) is not None:
                pipetrain.publish(column, of_batch)
            return
        how = _REDUCTIONS.get(getattr(reduce_fx, "__name__", reduce_fx))
        if how is None:
            raise InputError(
                f'"{name}" is logged with reduce_fx={reduce_fx!r}, which is not supported'
            )
        value = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
        if value.numel() != 1:
            raise InputError(
                f'"{name}" is logged with shape {list(value.shape)}, not as one number'
            )
        value = value.reshape(())
        if in_rows:
            pipetrain.publish(column, value, reduce="sum" if how == "sum" else "mean")
        if self.size is not None and _LOSS.fullmatch(name):
            self.loss = value
        by_epoch = self.split != "train" or self.size is None if on_epoch is None else on_epoch
        if name in self._watched and not by_epoch:
            self.latest[name] = value
        if not in_rows or how in ("max", "min") or batch_size is not None or name in self._watched:
            self._add(totals, name, how, value.float(), batch_size or self.size or 1, by_epoch)

    def _add(
        self,
        totals: dict[str, list[Any]],
        name: str,
        how: str,
        value: Tensor,
        weight: int,
        by_epoch: bool,
    ) -> None:
        value = value * weight if how == "mean" else value.clone()
        if (entry := totals.get(name)) is None:
            totals[name] = [how, value, by_epoch, weight]
            return
        join = {"max": torch.maximum, "min": torch.minimum}.get(how, torch.add)
        entry[1], entry[3] = join(entry[1].to(value.device), value), entry[3] + weight

    def close(self, split: str) -> dict[str, float]:
        """The pass's values by column. As in Lightning, the metrics that were logged are reset."""
        found, totals = {}, self._totals.pop(split, {})
        for name, (how, value, by_epoch, *weight) in totals.items():
            if how == "metric":
                value = self._metrics[value].compute()
                if not isinstance(value, Tensor) or value.numel() != 1:
                    raise InputError(f'the metric logged as "{name}" does not compute one number')
            found[column_for(name)] = number = float(value) / (weight[0] if how == "mean" else 1)
            # The host has no such loss from the batches. Runs from before version 3 go without.
            is_loss = split != "train" and self.loss is None and _LOSS.fullmatch(name)
            if is_loss and reading_version() >= 3:
                found["loss"] = number
            if by_epoch and name in self._watched:
                self.latest |= {name: number, f"{name}_epoch": number}
        for how, path, *_ in totals.values():
            if how == "metric":
                self._metrics[path].reset()
        return found

    def state_dict(self) -> dict[str, Any]:
        # torchmetrics leaves its sums out of a module's state dict.
        sums = {path: each.metric_state for path, each in self._metrics.items()}
        updates = {path: each.update_count for path, each in self._metrics.items()}
        return {"totals": self._totals, "latest": self.latest, "sums": sums, "updates": updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals, self.latest = dict(state["totals"]), dict(state["latest"])
        for path, metric in self._metrics.items():
            metric.reset()
            vars(metric).update(state["sums"][path], _update_count=state["updates"][path])
            metric.to(metric.device)
