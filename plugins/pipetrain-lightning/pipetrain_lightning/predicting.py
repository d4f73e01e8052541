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
from pipetrain_lightning.hooks import overrides_hook, require_dataloader_idx, takes_batch_idx
from pipetrain_lightning.loaders import Source
from pipetrain_lightning.saving import attributes_of
from pipetrain_lightning.trainer import Trainer
from pipetrain_lightning.trainer_attributes import module_of

_SizedBatches = Iterator[tuple[Any, int]]
"""Batches, each with its number of samples."""


def predict(
    run: RunView, batches: Iterable[Batch] | None, data_option: Callable[[str], Any]
) -> Iterator[Predicted]:
    source = _set_up(run, data_option("source"))
    trainer, module = source.trainer, source.trainer.lightning_module
    if batches is not None:
        loaders = [_in_accepted_form(source, iter(batches))]
    elif source.has("predict"):
        with torch.inference_mode():
            trainer.predict_dataloaders = source.loader("predict")
        loaders = [_with_sizes(trainer, loader) for loader in source.loaders("predict")]
    else:
        name = type(module if source.owner is None else source.owner).__name__
        raise InputError(f"{name} defines no predict_dataloader; add one, or give a file as INPUT")
    if len(loaders) > 1:
        require_dataloader_idx(module, "predict_step")

    with _predicting(trainer):
        module.zero_grad()
        for hook in ("model_eval", "start", "epoch_start"):
            getattr(module, f"on_predict_{hook}")()
    for dataloader_idx, loader in enumerate(loaders):
        loader_args = (dataloader_idx,) if len(loaders) > 1 else ()
        for index, (batch, size) in enumerate(loader):
            with _predicting(trainer):
                given = source.transfer(batch, dataloader_idx)
                module.on_predict_batch_start(given, index, *loader_args)
                output = _predict_step(trainer, given, index, *loader_args)
                module.on_predict_batch_end(output, given, index, *loader_args)
            yield Predicted(output, size, str(dataloader_idx) if loader_args else None)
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
    may_add_layers = overrides_hook(module, "setup") or overrides_hook(module, "configure_model")
    weights = copy.deepcopy(module.state_dict()) if may_add_layers else None
    source.set_up("predict")
    if weights is not None:
        module.load_state_dict(weights, strict=False)
    saved = run.data.preprocess
    if isinstance(saved, Source) and saved.saved:
        # The data module's attributes stay as setup("predict") has set them.
        source.load_state_dict({**saved.saved, "attributes": {}})
    return source


@contextmanager
def _predicting(trainer: Trainer) -> Iterator[None]:
    with trainer.outside_loop("predict"), torch.inference_mode():
        yield


def _predict_step(trainer: Trainer, batch: Any, index: int, *loader_args: int) -> Any:
    indices = [index] if takes_batch_idx(trainer.lightning_module, "predict_step") else []
    return trainer.strategy.predict_step(batch, *indices, *loader_args)


def _with_sizes(trainer: Trainer, loader: Any) -> _SizedBatches:
    if type(loader).__iter__ is DataLoader.__iter__ and loader.batch_sampler is not None:
        counting = copy.copy(loader)
        counting.collate_fn = partial(_collate_with_size, loader.collate_fn)
        yield from counting
    else:
        for batch in loader:
            yield batch, trainer.package.utilities.data.extract_batch_size(batch)


def _collate_with_size(collate: Callable[[Any], Any], items: Any) -> tuple[Any, int]:
    return collate(items), len(items)


def _in_accepted_form(source: Source, batches: Iterator[Batch]) -> _SizedBatches:
    """A file's batches, in the first form that `predict_step` accepts.

    An array may be the whole batch, or the input of a batch that has a target too. A form fits if
    trial batches of two sizes get an answer for each sample. The target is passed as None, so that
    code which uses it fails.
    """
    first = next(batches)
    forms: list[Callable[[Any], Any]] = [lambda given: given]
    if isinstance(first.input, Tensor):
        forms += [lambda given: [given], lambda given: [given, None]]
    errors: list[Exception] = []
    for form, convert in itertools.product(forms, (lambda tensor: tensor, _to_default_dtype)):
        try:
            for size in (3, 5):
                rows = torch.arange(size) % first.size
                _try_predict_step(source, form(_select_rows(first.input, convert, rows)), size)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            return (
                (form(_select_rows(batch.input, convert, slice(None))), batch.size)
                for batch in itertools.chain([first], batches)
            )
    raise InputError(
        f"predict_step cannot take this file's rows as a batch ({errors[1]}). For batches with "
        "several parts give a .npz: with names for a dict, and without for a list"
    ) from errors[1]


def _try_predict_step(source: Source, batch: Any, size: int) -> None:
    """Raises if the batch does not suit. The module's attributes and the generator are restored."""
    trainer, module = source.trainer, source.trainer.lightning_module
    before = copy.deepcopy(attributes_of(module))
    try:
        with _predicting(trainer), torch.random.fork_rng(devices=()):
            module.eval()
            output = _predict_step(trainer, source.transfer(batch), 0)
    finally:
        vars(module).update(before)
    if output is not None and not _has_one_per_sample(output, size):
        raise ValueError("it gives no answer for each row")


def _has_one_per_sample(output: Any, size: int) -> bool:
    if isinstance(output, list | tuple | Mapping):
        parts = output.values() if isinstance(output, Mapping) else output
        is_list = isinstance(output, list) and len(output) == size
        return is_list or any(_has_one_per_sample(part, size) for part in parts)
    if hasattr(output, "shape"):
        return bool(output.shape[:1] == (size,))
    return any(_has_one_per_sample(part, size) for part in getattr(output, "__dict__", {}).values())


def _select_rows(given: Any, convert: Callable[[Tensor], Tensor], rows: Tensor | slice) -> Any:
    if isinstance(given, dict):
        return {name: convert(tensor[rows]) for name, tensor in given.items()}
    return (
        [convert(tensor[rows]) for tensor in given]
        if isinstance(given, list)
        else convert(given[rows])
    )


def _to_default_dtype(tensor: Tensor) -> Tensor:
    """NumPy's floats are float64, and most modules' weights are not."""
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
