"""`pipetrain predict`, by `predict_step` and its hooks, as `Trainer.predict` runs them."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pipetrain import Batch, InputError, Predicted, RunView
from pipetrain_lightning.hooks import defines, require_loader_index, takes_index
from pipetrain_lightning.loaders import Source
from pipetrain_lightning.saving import attributes_of
from pipetrain_lightning.trainer import Trainer, module_of

_Sized = Iterator[tuple[Any, int]]
"""Batches, each with its number of samples."""


def predict(
    run: RunView, batches: Iterable[Batch] | None, data_option: Callable[[str], Any]
) -> Iterator[Predicted]:
    source = _set_up(run, data_option("source"))
    trainer, module = source.trainer, source.trainer.lightning_module
    if batches is not None:
        loaders = [_as_predict_step_takes(source, iter(batches))]
    elif source.has("predict"):
        with torch.inference_mode():
            trainer.predict_dataloaders = source.loader("predict")
        loaders = [_with_sizes(trainer, loader) for loader in source.loaders("predict")]
    else:
        name = type(module if source.owner is None else source.owner).__name__
        raise InputError(f"{name} defines no predict_dataloader; add one, or give a file as INPUT")
    if len(loaders) > 1:
        require_loader_index(module, "predict_step")

    with _predicting(trainer):
        module.zero_grad()
        for hook in ("model_eval", "start", "epoch_start"):
            getattr(module, f"on_predict_{hook}")()
    for number, loader in enumerate(loaders):
        of_loader = (number,) if len(loaders) > 1 else ()
        for index, (batch, size) in enumerate(loader):
            with _predicting(trainer):
                given = source.transfer(batch, number)
                module.on_predict_batch_start(given, index, *of_loader)
                output = _predict_step(trainer, given, index, *of_loader)
                module.on_predict_batch_end(output, given, index, *of_loader)
            yield Predicted(output, size, str(number) if of_loader else None)
    with _predicting(trainer):
        module.on_predict_epoch_end()
        module.on_predict_end()
    source.teardown("predict")


def _set_up(run: RunView, owner: Any) -> Source:
    module, source = module_of(run), Source(owner)
    restored = vars(module)["_trainer"]
    source.trainer = trainer = Trainer(run, source)
    if isinstance(restored, Trainer):
        trainer.global_step, trainer.current_epoch = restored.global_step, restored.current_epoch
    # Lightning loads a checkpoint after `setup`, which may make the layers anew.
    builds = defines(module, "setup") or defines(module, "configure_model")
    weights = copy.deepcopy(module.state_dict()) if builds else None
    source.set_up("predict")
    if weights is not None:
        module.load_state_dict(weights, strict=False)
    saved = run.data.preprocess
    if isinstance(saved, Source) and saved.saved:
        # Its attributes are left as setup("predict") has set them.
        source.load_state_dict({**saved.saved, "attributes": {}})
    return source


@contextmanager
def _predicting(trainer: Trainer) -> Iterator[None]:
    with trainer.outside_loop("predict"), torch.inference_mode():
        yield


def _predict_step(trainer: Trainer, batch: Any, index: int, *of_loader: int) -> Any:
    indices = [index] if takes_index(trainer.lightning_module, "predict_step") else []
    return trainer.strategy.predict_step(batch, *indices, *of_loader)


def _with_sizes(trainer: Trainer, loader: Any) -> _Sized:
    if type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None:
        counting = copy.copy(loader)
        counting.collate_fn = partial(_counted, loader.collate_fn)
        yield from counting
    else:
        for batch in loader:
            yield batch, trainer.package.utilities.data.extract_batch_size(batch)


def _counted(collate: Callable[[Any], Any], items: Any) -> tuple[Any, int]:
    return collate(items), len(items)


def _as_predict_step_takes(source: Source, batches: Iterator[Batch]) -> _Sized:
    """An array may stand for a whole batch, or for the input of one that has a target too.

    A form fits if trials of two sizes give an answer for each sample. A target is passed as None,
    so that code which uses it fails.
    """
    first = next(batches)
    forms: list[Callable[[Any], Any]] = [lambda given: given]
    if isinstance(first.input, Tensor):
        forms += [lambda given: [given], lambda given: [given, None]]
    errors: list[Exception] = []
    for form, convert in itertools.product(forms, (lambda tensor: tensor, _in_default_type)):
        try:
            for size in (3, 5):
                _try(
                    source, form(_each(first.input, convert, torch.arange(size) % first.size)), size
                )
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            return (
                (form(_each(batch.input, convert, slice(None))), batch.size)
                for batch in itertools.chain([first], batches)
            )
    raise InputError(
        f"predict_step cannot take this file's rows as a batch ({errors[1]}). For batches with "
        "several parts give a .npz: with names for a dict, and without for a list"
    ) from errors[1]


def _try(source: Source, batch: Any, size: int) -> None:
    """It leaves the module's attributes and the random generator as they were."""
    trainer, module = source.trainer, source.trainer.lightning_module
    before = copy.deepcopy(attributes_of(module))
    try:
        with _predicting(trainer), torch.random.fork_rng(devices=()):
            module.eval()
            output = _predict_step(trainer, source.transfer(batch), 0)
    finally:
        vars(module).update(before)
    if output is not None and not _has_each_sample(output, size):
        raise ValueError("it gives no answer for each row")


def _has_each_sample(output: Any, size: int) -> bool:
    if isinstance(output, list | tuple | Mapping):
        parts = output.values() if isinstance(output, Mapping) else output
        is_list = isinstance(output, list) and len(output) == size
        return is_list or any(_has_each_sample(part, size) for part in parts)
    if hasattr(output, "shape"):
        return bool(output.shape[:1] == (size,))
    return any(_has_each_sample(part, size) for part in getattr(output, "__dict__", {}).values())


def _each(given: Any, convert: Callable[[Tensor], Tensor], rows: Tensor | slice) -> Any:
    if isinstance(given, dict):
        return {name: convert(tensor[rows]) for name, tensor in given.items()}
    return [convert(it[rows]) for it in given] if isinstance(given, list) else convert(given[rows])


def _in_default_type(tensor: Tensor) -> Tensor:
    """NumPy's floats have more digits than most modules' weights."""
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
