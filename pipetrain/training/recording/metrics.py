"""Runs one split's metrics, each in the cheapest way that its shape allows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods
from pipetrain.build.current_task import CurrentTask
from pipetrain.distributed.strategy import Strategy
from pipetrain.torch_utils import nested
from pipetrain.training.recording.full_size import TargetPair, step_target

Tally = tuple[NDArray[Any], NDArray[np.float64], NDArray[np.float64]]
"""For each sample: its row, its sum and its count."""

_MOST_HELD_VALUES = 2**18


class OutputBuffer:
    """Buffers small outputs, so that one call can serve hundreds of batches.

    That call is `consume(output, target, rows, size)`, for batches of one `size` with a row each.
    """

    def __init__(self, consume: Callable[[Any, Any, Sequence[int], int], None]) -> None:
        self._consume = consume
        self._batches: list[tuple[int, Tensor, Tensor]] = []
        self._values = 0
        self._shapes: tuple[Any, ...] = ()

    def add(self, output: Any, target: Any, size: int, row: int) -> None:
        is_plain = isinstance(output, Tensor) and isinstance(target, Tensor)
        shapes = (output.shape, target.shape) if is_plain else None
        if shapes != self._shapes:
            self.release()
            # Only tensors with the samples along their first axis can be concatenated.
            if shapes is None or any(shape[:1] != (size,) for shape in shapes):
                self._consume(nested.widened(output), target, [row], size)
                return
            self._shapes = shapes
        self._batches.append((row, output, target))
        self._values += output.numel()
        if self._values > _MOST_HELD_VALUES:
            self.release()

    def release(self) -> None:
        if self._batches:
            rows, outputs, targets = zip(*self._batches, strict=True)
            self._batches, self._values = [], 0
            output = outputs[0] if len(rows) == 1 else torch.cat(outputs)
            self._consume(nested.widened(output), torch.cat(targets), rows, len(targets[0]))


class Metrics:
    """One split's metrics, of three kinds.

    A tallied metric gives a sum and a count for each sample, and serves many batches in one call. A
    whole-pass metric has `update` and `compute`. A plain metric is called on each batch.
    """

    def __init__(
        self,
        metrics: Mapping[str, Any],
        raw: Collection[str],
        dropped: Collection[str],
        task: CurrentTask,
        log: Callable[[str], None],
        strategy: Strategy,
        pooled: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        """The task's defaults are added to `metrics`, except the `dropped` ones.

        Metrics in `raw` get the output and target as they are, and the rest as the task gives them.
        `pooled` has whole-pass forms of plain metrics, whose values replace their batches' means.
        """
        self._configured, self._raw, self._dropped = metrics, raw, dropped
        self._pooled, self._device = pooled, device
        self._current_task, self._log, self._strategy = task, log, strategy
        self._ungathered: list[tuple[int, dict[str, Any]]] = []
        self._updated = False
        self._buffer = OutputBuffer(self._tally)
        self._tallies: dict[str, list[tuple[NDArray[Any], Tensor, Tensor]]] = defaultdict(list)
        self._follow_task()

    def _follow_task(self) -> None:
        self._task = self._current_task.task
        taken = {*self._configured, *self._dropped}
        defaults = {
            name: metric
            for name, metric in self._task.default_metrics().items()
            if name not in taken
        }
        self._unchecked_defaults = list(defaults)
        self._classify(defaults | dict(self._configured))

    def _classify(self, metrics: dict[str, Any]) -> None:
        self.by_name = metrics
        methods = {name: members_of(metric, MetricMethods) for name, metric in metrics.items()}
        self._tallied = {name: metrics[name] for name in metrics if methods[name].tally}
        rest = [name for name in metrics if name not in self._tallied]
        self._plain = {name: metrics[name] for name in rest if not methods[name].compute}
        self._whole_pass = {name: metrics[name] for name in rest if name not in self._plain}
        self._denominators = {name: methods[name].denominator for name in self._plain}
        self._whole_pass |= self._pooled
        methods |= {
            name: members_of(pooled, MetricMethods) for name, pooled in self._pooled.items()
        }
        self._methods = methods
        self._condensers = {name: methods[name].condense for name in self._whole_pass}
        # Class counts do not depend on how batches are joined, so these are buffered like tallies.
        self._counted = [
            name
            for name, condense in self._condensers.items()
            if condense and methods[name].takes == "scores" and self._strategy.world_size == 1
        ]
        self._each_batch = [name for name in self._whole_pass if name not in self._counted]
        for metric in self._whole_pass.values():
            _adapt_torchmetrics(metric)

    def observe(
        self, output: Any, target: Any, size: int, row: int
    ) -> Sequence[tuple[str, Any, Any]]:
        """Returns the name, value and weight of each plain metric. The others come later."""
        if output is None:
            return ()
        if self._task is not self._current_task.task:
            self._follow_task()
        if self._unchecked_defaults:
            self._drop_unfit_defaults(output, step_target(target))
        if self._tallied or self._counted:
            self._buffer.add(output, target, size, row)
        if not (self._each_batch or self._plain):
            return ()
        output = nested.widened(output)
        if self._each_batch:
            inputs = {name: self._condensed(name, output, target) for name in self._each_batch}
            if self._strategy.world_size == 1:
                self._update_whole_pass(inputs)
            else:
                self._ungathered.append(
                    (row, {name: list(pairs) for name, pairs in inputs.items()})
                )
        in_parts = isinstance(target, TargetPair)
        return [
            self._plain_value(name, *pair, len(pair[1]) if in_parts else size)
            for name in self._plain
            for pair in self._inputs(name, output, target)
        ]

    def _inputs(self, name: str, output: Any, target: Any) -> Iterable[tuple[Any, Any]]:
        """A metric's (output, target) pairs: one for the batch, or one for each of its parts."""
        if name in self._raw:
            return [(output, step_target(target))]
        if isinstance(target, TargetPair):
            return target.metric_inputs(self._task, self.by_name[name], output)
        return [self._task.metric_inputs(self.by_name[name], output, target)]

    def _plain_value(self, name: str, output: Any, target: Any, size: int) -> tuple[str, Any, Any]:
        metric, denominator = self._plain[name], self._denominators[name]
        weight = size if denominator is None else denominator(target)
        return name, _one_number(name, metric(output, target)), weight

    def _condensed(self, name: str, output: Any, target: Any) -> Iterable[Any]:
        condense, pairs = self._condensers[name], self._inputs(name, output, target)
        return pairs if condense is None else starmap(condense, pairs)

    def _update_whole_pass(self, inputs: Mapping[str, Iterable[Any]]) -> None:
        for name, pairs in inputs.items():
            for pair in pairs:
                self._whole_pass[name].update(*pair)
        self._updated = True

    def _gather_outputs(self) -> None:
        local, self._ungathered = nested.map_tensors(Tensor.cpu, self._ungathered), []
        gathered = [batch for batches in self._strategy.all_gather(local) for batch in batches]
        for _, inputs in sorted(gathered, key=lambda batch: batch[0]):
            self._update_whole_pass(
                nested.move_tensors(lambda tensor: tensor.to(self._device), inputs)
            )

    def _drop_unfit_defaults(self, output: Any, target: Any) -> None:
        """The user did not ask for the task's defaults, so one that fails is no error."""
        for name in filter(self._tallied.__contains__, self._unchecked_defaults):
            try:
                for pair in self._inputs(name, output, target):
                    self._tallied[name].tally(*pair)
            except Exception as error:
                self._classify({key: metric for key, metric in self.by_name.items() if key != name})
                self._log(f"{name} is not recorded, since it does not fit the output: {error}")
        self._unchecked_defaults = []

    def _tally(self, output: Any, target: Any, rows: Sequence[int], size: int) -> None:
        for name in self._counted:
            self._update_whole_pass({name: self._condensed(name, output, target)})
        for name, metric in self._tallied.items():
            for sums, counts in starmap(metric.tally, self._inputs(name, output, target)):
                self._tallies[name].append((np.repeat(rows, len(sums) // len(rows)), sums, counts))

    def from_mean(self, name: str, mean: Any) -> Any:
        """A column's value, where that is a function of a mean, as RMSE is."""
        function = self._methods[name].from_mean if name in self._tallied else None
        return mean if function is None else function(mean)

    def take_tallies(self) -> dict[str, Tally]:
        self._buffer.release()
        if self._whole_pass and self._strategy.world_size > 1:
            self._gather_outputs()
        tallies, self._tallies = self._tallies, defaultdict(list)
        taken = {}
        for name, blocks in tallies.items():
            rows, sums, counts = zip(*blocks, strict=True)
            taken[name] = (np.concatenate(rows), _floats(sums), _floats(counts))
        return taken

    def compute(self) -> tuple[dict[str, float], dict[str, NDArray[Any]]]:
        """The whole-pass metrics' scalars, and their arrays."""
        if not self._updated:
            return {}, {}
        results: dict[str, Tensor] = {}
        for name, metric in self._whole_pass.items():
            result = metric.compute()
            if isinstance(result, tuple | list):
                result = dict(enumerate(result))
            parts = result.items() if isinstance(result, Mapping) else [(None, result)]
            for part, value in parts:
                results[name if part is None else _storable(f"{name}_{part}")] = _as_tensor(value)
        numbers = {name: float(value) for name, value in results.items() if value.numel() == 1}
        return numbers, {
            name: value.numpy() for name, value in results.items() if name not in numbers
        }

    def reset(self) -> None:
        self._updated = False
        for metric in self._whole_pass.values():
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        states = {
            name: state_dict()
            for name, methods in self._methods.items()
            if (state_dict := methods.state_dict) is not None
        }
        return {"updated": self._updated, "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updated = state["updated"]
        if self._task is not self._current_task.task:
            self._follow_task()
        for name, saved in state["states"].items():
            metric = (self.by_name | self._whole_pass)[name]
            metric.load_state_dict(saved)
            if isinstance(metric, nn.Module):
                for module in metric.modules():
                    if isinstance(device := getattr(module, "device", None), torch.device):
                        module.to(device)  # torchmetrics leaves its state where that was saved.


def _adapt_torchmetrics(metric: Any) -> None:
    if hasattr(metric, "persistent"):
        metric.persistent(True)  # Otherwise torchmetrics leaves its sums out of its state.
    # Every process is shown every sample, so there is nothing for torchmetrics to gather.
    if hasattr(metric, "modules"):
        for module in metric.modules():
            if hasattr(module, "distributed_available_fn"):
                module.distributed_available_fn = bool


def _one_number(name: str, value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    if tensor.numel() != 1:
        raise InputError(
            f"metrics.{name}: it must give one number, the mean over the samples, but gave shape "
            f"{list(tensor.shape)}"
        )
    return tensor.reshape(())


def _storable(name: str) -> str:
    """A class may be named after a folder. HDF5 takes only UTF-8, and ends a name at a NUL."""
    return name.encode(errors="backslashreplace").decode().replace("\0", r"\0")


def _as_tensor(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).cpu()


def _floats(blocks: Sequence[Tensor]) -> NDArray[np.float64]:
    return torch.cat(list(blocks)).cpu().double().numpy()
