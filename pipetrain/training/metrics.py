"""Runs one split's metrics, each in the cheapest way that its shape allows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.training import nested
from pipetrain.training.processes.world import World

Tally = tuple[NDArray[Any], NDArray[np.float64], NDArray[np.float64]]
"""For each sample: its row, its sum and its count."""

_MOST_HELD_VALUES = 2**18


class Metrics:
    def __init__(
        self,
        metrics: Mapping[str, Any],
        optional: Collection[str],
        log: Callable[[str], None],
        world: World,
    ) -> None:
        """Those in `optional` were not asked for, and are left out if they do not fit."""
        self.names = set(metrics)
        self._untried = list(optional)
        self._log = log
        self._world = world
        self._unshared: list[tuple[int, Any, Any]] = []
        self._tallied = {name: each for name, each in metrics.items() if hasattr(each, "tally")}
        rest = {name: each for name, each in metrics.items() if name not in self._tallied}
        self._whole_pass = {name: each for name, each in rest.items() if hasattr(each, "compute")}
        self._plain = {name: each for name, each in rest.items() if name not in self._whole_pass}
        self._updated = False
        self._held: list[tuple[int, Tensor, Tensor]] = []
        self._held_values = 0
        self._held_shapes: tuple[Any, ...] = ()
        self._tallies: dict[str, list[tuple[NDArray[Any], Tensor, Tensor]]] = defaultdict(list)
        for metric in self._whole_pass.values():
            if hasattr(metric, "persistent"):
                metric.persistent(True)  # Otherwise torchmetrics leaves its sums out of its state.
            # Every process is shown every sample, so there is nothing for torchmetrics to gather.
            for part in metric.modules() if hasattr(metric, "modules") else ():
                if hasattr(part, "distributed_available_fn"):
                    part.distributed_available_fn = bool

    def observe(
        self, output: Any, target: Any, size: int, row: int
    ) -> Sequence[tuple[str, Any, Any]]:
        """Gives the name, value and weight of those that are computed batch by batch."""
        if output is None:
            return ()
        if self._untried:
            self._try_optional(output, target)
        if self._tallied:
            self._hold(output, target, size, row)
        if not (self._whole_pass or self._plain):
            return ()
        output = nested.map_tensors(_full_precision, output)
        if self._world.size == 1:
            self._update_whole_pass(output, target)
        elif self._whole_pass:
            self._unshared.append((row, output, target))
        return [
            (
                name,
                _one_number(name, metric(output, target)),
                metric.denominator(target) if hasattr(metric, "denominator") else size,
            )
            for name, metric in self._plain.items()
        ]

    def _update_whole_pass(self, output: Any, target: Any) -> None:
        for metric in self._whole_pass.values():
            metric.update(output, target)
        self._updated = True

    def _share_outputs(self) -> None:
        own, self._unshared = nested.map_tensors(Tensor.cpu, self._unshared), []
        everyone = [batch for batches in self._world.gather(own) for batch in batches]
        device = next((getattr(each, "device", None) for each in self._whole_pass.values()), None)
        for _, *pair in sorted(everyone, key=lambda batch: batch[0]):
            self._update_whole_pass(*nested.map_tensors(lambda tensor: tensor.to(device), pair))

    def _try_optional(self, output: Any, target: Any) -> None:
        for name in self._untried:
            try:
                self._tallied[name].tally(output, target)
            except Exception as error:
                del self._tallied[name]
                self._log(f"{name} is not recorded, since it does not fit the output: {error}")
        self._untried = []

    def _hold(self, output: Any, target: Any, size: int, row: int) -> None:
        """Keep small outputs, so that one call can serve hundreds of batches."""
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            self._tally(output, target, [row], [size])
            return
        shapes = (output.shape, target.shape)
        if shapes != self._held_shapes or self._held_values > _MOST_HELD_VALUES:
            self._tally_held()
            self._held_shapes = shapes
        self._held.append((row, output, target))
        self._held_values += output.numel()

    def _tally_held(self) -> None:
        if self._held:
            rows, outputs, targets = zip(*self._held, strict=True)
            self._held, self._held_values = [], 0
            self._tally(torch.cat(outputs), torch.cat(targets), rows, len(outputs[0]))

    def _tally(self, output: Any, target: Any, rows: Sequence[int], sizes: Any) -> None:
        output = nested.map_tensors(_full_precision, output)
        for name, metric in self._tallied.items():
            sums, counts = metric.tally(output, target)
            self._tallies[name].append((np.repeat(rows, sizes), sums, counts))

    def take_tallies(self) -> dict[str, Tally]:
        self._tally_held()
        if self._whole_pass and self._world.size > 1:
            self._share_outputs()
        tallies, self._tallies = self._tallies, defaultdict(list)
        taken = {}
        for name, blocks in tallies.items():
            rows, sums, counts = zip(*blocks, strict=True)
            taken[name] = (np.concatenate(rows), _floats(sums), _floats(counts))
        return taken

    def compute(self) -> tuple[dict[str, float], dict[str, NDArray[Any]]]:
        """The whole-pass metrics: those that are one number, and those that are arrays."""
        results: dict[str, Tensor] = {}
        for name, metric in self._whole_pass.items() if self._updated else ():
            result = metric.compute()
            if isinstance(result, tuple | list):
                result = dict(enumerate(result))
            parts = result.items() if isinstance(result, Mapping) else [(None, result)]
            for part, value in parts:
                results[name if part is None else f"{name}_{part}"] = torch.as_tensor(value).cpu()
        numbers = {name: float(value) for name, value in results.items() if value.numel() == 1}
        return numbers, {
            name: each.numpy() for name, each in results.items() if name not in numbers
        }

    def reset(self) -> None:
        self._updated = False
        for metric in self._whole_pass.values():
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        every = self._tallied | self._whole_pass | self._plain
        states = {
            name: each.state_dict() for name, each in every.items() if hasattr(each, "state_dict")
        }
        return {"updated": self._updated, "states": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._updated = state["updated"]
        every = self._tallied | self._whole_pass | self._plain
        for name, saved in state["states"].items():
            every[name].load_state_dict(saved)


def _one_number(name: str, value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    if tensor.numel() != 1:
        raise InputError(
            f"metrics.{name}: it must give one number, the mean over the samples, but gave shape "
            f"{list(tensor.shape)}"
        )
    return tensor.reshape(())


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _floats(blocks: Sequence[Tensor]) -> NDArray[np.float64]:
    return torch.cat(list(blocks)).cpu().double().numpy()
