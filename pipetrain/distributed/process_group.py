"""Joins the job that torchrun started, and exchanges Python values within it."""

import atexit
import os
import pickle
import time
import uuid
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipetrain.distributed import orphans
from pipetrain.torch_utils import cuda

T = TypeVar("T")

LAUNCHER_VARIABLE = "PIPETRAIN_LAUNCHER_PID"
_SMALL_BYTES = 8192
_SECONDS_TO_SAVE = 30  # As long as torch's launcher allows after a signal.
_SECONDS_TO_LET_GO = 0.1
_LONGEST_SET_UP = timedelta(days=7)


def join() -> bool:
    """Returns whether this process is one of several."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
        return False
    _end_with_launcher()
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        attempt = _name_of_this_attempt(store, rank, size)
        # Windows has no NCCL, and there gloo serves the GPUs too.
        has_nccl = dist.is_nccl_available() and cuda.is_usable()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
            store=dist.PrefixStore(f"pipetrain/{attempt}", store),  # type: ignore[attr-defined]
            rank=rank,
            world_size=size,
        )
        # gloo's threads need the GIL to free the last exchange's tensors, and abort the process
        # if Python has begun to shut down by then.
        atexit.register(time.sleep, _SECONDS_TO_LET_GO)
    return True


@cache
def _end_with_launcher() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # `--nproc` names itself, since it may be killed before this process can ask for its parent.
        launcher = int(os.environ.get(LAUNCHER_VARIABLE) or os.getppid())
        orphans.end_with(launcher, _SECONDS_TO_SAVE)


def for_set_up() -> Any:
    """A group whose timeout outlasts a download. The death of a rank still ends the wait."""
    return _gloo_group(dist.group.WORLD, _LONGEST_SET_UP) if _has_gloo() else None


def for_sparse_gradients(device: torch.device) -> Any:
    """NCCL cannot add up sparse tensors. gloo can, on GPUs too. None is the job's own group."""
    return None if device.type == "cpu" else _gloo_group(dist.group.WORLD, None)


@lru_cache(maxsize=2)
def _gloo_group(_job: object, timeout: timedelta | None) -> Any:
    """Made once for each job, by all of its processes together."""
    return dist.new_group(backend="gloo", timeout=timeout)


def all_gather(value: T) -> list[T]:
    local = pickle.dumps(value)
    pickles = _gather_small(local)
    if pickles is None:
        pickles = [b""] * dist.get_world_size()
        dist.all_gather_object(pickles, local)
    return [pickle.loads(pickled) for pickled in pickles]


def broadcast(value: Any, source: int) -> Any:
    values = [value]
    dist.broadcast_object_list(values, source)
    return values[0]


def copy_from_rank0(tensor: Tensor) -> None:
    """Broadcasts as contiguous bytes, since NCCL takes neither every layout nor every dtype."""
    local = tensor.data
    for axis, stride in enumerate(local.stride()):
        if stride == 0:  # An expanded axis cannot be written to, and repeats its first value.
            local = local.narrow(axis, 0, min(local.shape[axis], 1))
    dense = local.resolve_conj().contiguous()
    dist.broadcast(dense.as_strided([dense.numel()], [1]).view(torch.uint8), 0)
    if dense is not local:
        local.copy_(dense)


def _has_gloo() -> bool:
    """False if the caller has made the job's group, for GPUs alone."""
    return "cpu:" in dist.get_backend_config()


def _gather_small(local: bytes) -> list[bytes] | None:
    """One exchange of padded buffers, where torch takes two. None if some value does not fit."""
    if not _has_gloo():
        return None
    padded = (local if len(local) <= _SMALL_BYTES else b"").ljust(_SMALL_BYTES, b"\0")
    slot = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
    slots = [torch.empty_like(slot) for _ in range(dist.get_world_size())]
    dist.all_gather(slots, slot)
    pickles = [received.numpy().tobytes() for received in slots]
    return pickles if all(pickled[0] for pickled in pickles) else None


def _name_of_this_attempt(store: Any, rank: int, size: int) -> str:
    """torchrun keeps its store over restarts, with the addresses of dead processes in it.

    Its restart count differs from machine to machine, so rank 0 hands out a fresh name. Each
    process asks under a fresh name of its own, which no answer from before can match.
    """
    local = uuid.uuid4().hex
    if rank:
        store.set(f"pipetrain/asks/{rank}", local)
        name: str = store.get(f"pipetrain/answer/{local}").decode()
        store.set(f"pipetrain/heard/{name}/{rank}", "yes")
        return name
    for other in range(1, size):
        while not store.check([f"pipetrain/heard/{local}/{other}"]):
            store.set(f"pipetrain/answer/{store.get(f'pipetrain/asks/{other}').decode()}", local)
            time.sleep(0.005)
    return local
