"""Averages one update's gradients over the processes, whichever parameters each of them used.

DistributedDataParallel waits for a gradient of every parameter. Its own remedy for unused ones,
`find_unused_parameters`, costs each step a further exchange and fails on reentrant activation
checkpoints. So a parameter that a pass misses is given zeros here, and the list of those that were
used travels with the gradients.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from pipetrain.distributed import process_group
from pipetrain.torch_utils import compat
from pipetrain.torch_utils.modes import sparse_tables

Forward = Callable[[], Tensor]
Backward = Callable[[Tensor], None]


class _ObjectiveModule(nn.Module):
    """To DistributedDataParallel a whole objective is one forward pass, whatever it calls."""

    def __init__(self, modules: nn.Module, used: nn.Parameter) -> None:
        super().__init__()
        self.parts, self.used = modules, used

    def forward(self, forward: Forward) -> Tensor:
        return forward()


class Replica:
    """This rank's DistributedDataParallel for one set of `trained` parameters."""

    def __init__(self, modules: nn.Module, trained: Collection[Tensor]) -> None:
        trainable = [parameter for parameter in modules.parameters() if parameter.requires_grad]
        # The last layers come first, as their gradients will.
        self._parameters = [parameter for parameter in reversed(trainable) if parameter in trained]
        self._sparse = sparse_tables([modules])
        self._used = nn.Parameter(torch.zeros(len(self._parameters), device=trainable[0].device))
        """A dummy parameter, whose gradient has a 1 for each parameter that this process used."""
        self._awaited: set[int] = set()
        self._unused_last_time: set[int] = set()
        self._edges = [get_gradient_edge(parameter) for parameter in self._parameters]
        for index, node in enumerate(edge.node for edge in self._edges):
            node.register_hook(partial(_mark_ready, self._awaited, index))
            if self._parameters[index] in self._sparse:
                node.register_prehook(_cloned)

        others = [parameter for parameter in trainable if parameter not in trained]
        for parameter in others:
            parameter.requires_grad_(False)
        wrapped = _ObjectiveModule(modules, self._used)
        local = _local_buffers(wrapped)
        self._broadcast_by_hand: list[str] = []
        has_sparse = not self._sparse.isdisjoint(self._parameters)
        group = process_group.for_sparse_gradients(self._used.device) if has_sparse else None
        wrap = partial(DistributedDataParallel, process_group=group, gradient_as_bucket_view=True)
        if compat.exclude_from_ddp(wrapped, local):
            self._parallel = wrap(wrapped)
        else:
            self._parallel = wrap(wrapped, broadcast_buffers=False, init_sync=False)
            self._broadcast_by_hand = [
                name for name, _ in wrapped.named_buffers() if name not in local
            ]
        for parameter in others:
            parameter.requires_grad_(True)
        # torch lays out its buckets by the first pass, and the layout decides how sums round.
        # An empty pass gives the same layout after a resume as at the start.
        self.synchronize(partial(torch.zeros, ()), lambda total: None)
        self._unused_last_time.clear()

    def accumulate(self, forward: Forward, backward: Backward) -> None:
        """A pass whose gradients stay in this process until the next `synchronize`."""
        with self._parallel.no_sync():
            backward(self._forward(forward))

    def synchronize(self, forward: Forward, backward: Backward) -> None:
        """An update's last pass. A parameter that no process used is left without a gradient."""
        total = self._forward(forward)
        self._awaited.update(range(len(self._parameters)))
        # Buckets are reduced in order, so an unused parameter would delay all later buckets.
        known_unused = self._still_unused(total)
        unused = self._backward_zeros(known_unused)
        backward(total)
        unused += [
            index
            for index, parameter in enumerate(self._parameters)
            if parameter.grad is None and index not in self._awaited
        ]
        self._unused_last_time = known_unused | self._awaited
        unused += self._backward_zeros(self._awaited)
        for index in self._unused_everywhere(unused):
            self._parameters[index].grad = None

    def _forward(self, forward: Forward) -> Tensor:
        if self._parallel.require_forward_param_sync:
            for name in self._broadcast_by_hand:
                process_group.copy_from_rank0(self._parallel.module.get_buffer(name))
        total: Tensor = self._parallel(forward)
        return total

    def _still_unused(self, total: Tensor) -> set[int]:
        if not self._unused_last_time or (reached := compat.autograd_nodes(total)) is None:
            return set()
        return {index for index in self._unused_last_time if self._edges[index].node not in reached}

    def _backward_zeros(self, indices: Iterable[int]) -> list[int]:
        """Sends zero gradients. Returns the indices that no earlier micro-batch had used either."""
        unused = []
        for index in sorted(indices):
            parameter = self._parameters[index]
            if parameter.grad is None:
                unused.append(index)
            zeros = _sparse_zeros if parameter in self._sparse else torch.zeros_like
            # Through the gradient edge, since the pass itself may have frozen the parameter.
            torch.autograd.backward([self._edges[index]], [zeros(parameter)])
        return unused

    def _unused_everywhere(self, unused_here: list[int]) -> list[int]:
        used = torch.ones_like(self._used)
        if unused_here:
            used[unused_here] = 0
        self._used.grad = None
        # This is the last gradient awaited, so the exchange ends with it.
        torch.autograd.backward(self._used, used)
        if not unused_here:
            return []
        assert self._used.grad is not None
        shares = self._used.grad.tolist()  # A device sync, which most models never reach.
        return [index for index in unused_here if not shares[index]]


def _local_buffers(root: nn.Module) -> list[str]:
    """The buffers not to broadcast. A non-persistent one is a cache, whose size may differ."""
    names = []
    for prefix, module in root.named_modules():
        local = compat.non_persistent_buffers(module) | {
            name
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            # The count's dtype would cost a further exchange.
            if name == "num_batches_tracked" or buffer.layout != torch.strided
        }
        names += [f"{prefix}.{name}" for name in local]
    return names


def _mark_ready(awaited: set[int], index: int, *_gradients: object) -> None:
    awaited.discard(index)


def _cloned(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """torch averages a sparse gradient in place, though other layers' may share its memory."""
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


def _sparse_zeros(table: Tensor) -> Tensor:
    no_rows = table.new_zeros((1, 0), dtype=torch.long)
    return torch.sparse_coo_tensor(no_rows, table.detach()[:0], table.shape, check_invariants=False)
