"""Writes the model in transformers' own format, with its tokenizer and label names."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from pipetrain import InputError, Monitor, Rows, RunView, SaverMethods, Snapshot, Span, Summary
from pipetrain.toolkit import Best, atomic_files
from pipetrain_huggingface import hub
from pipetrain_huggingface.model import Transformer
from pipetrain_huggingface.rules import HuggingFaceRule
from pipetrain_huggingface.texts import Texts

Weights = Mapping[str, Mapping[str, Tensor]]


class _Head(NamedTuple):
    """The layer that gives a regression's one number."""

    name: str
    has_bias: bool


def _head_of(model: nn.Module) -> _Head:
    layers = [
        (name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)
    ]
    name, layer = [(name, layer) for name, layer in layers if layer.out_features == 1][-1]
    return _Head(name, layer.bias is not None)


def _why_not_rescalable(head: _Head, texts: Texts, run: RunView) -> str | None:
    """Why the head's weights cannot be rescaled to the target's units, if they cannot."""
    if (outputs := run.task.state_dict().get("outputs")) in ("logits", "logarithms", "log1p"):
        return f"under this loss the model gives {outputs}"
    return "this model's head has no bias" if texts.target_mean and not head.has_bias else None


class PretrainedSaver(SaverMethods):
    """Keeps a folder for `from_pretrained` with the run's weights, or the best by a monitor."""

    def __init__(
        self, run: RunView, folder: str, every: Span, monitor: Monitor | None, name: str
    ) -> None:
        module, texts = run.models.get(name), run.data.preprocess
        if not isinstance(module, Transformer) or not isinstance(texts, Texts):
            raise InputError(f"[models.{name}] must be a huggingface.transformer", option="model")
        if Path(folder).name != folder or folder in ("", ".."):
            raise InputError("give the name of one folder inside the run's", option="folder")
        if monitor is not None and not every.never:
            raise InputError(
                "it keeps the best or the latest, so set only one of monitor and every"
            )
        self._head = _head_of(module.model) if run.data.task == "regression" else None
        self.every = every
        self._run, self._folder, self._name = run, folder, name
        self._model, self._texts = module.model, texts
        self._best = None if monitor is None else Best(monitor, break_ties=True)
        self._require_target_units()

    def _require_target_units(self) -> None:
        head = self._head
        if (
            head
            and HuggingFaceRule.SAVE_IN_TARGET_UNITS.applies()
            and (why := _why_not_rescalable(head, self._texts, self._run))
        ):
            raise InputError(
                f"{why}, so a folder for from_pretrained could not answer in the target's units; "
                "drop the saver huggingface.pretrained, and use pipetrain export"
            )

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]]
    ) -> None:
        self._require_target_units()  # Only the first batch tells what the outputs are.
        if self._best.update(summaries) if self._best else snapshot.reason == "interval":
            self._write(snapshot.weights())

    def save_weights(self, weights: Weights) -> None:
        if self._best is None:
            self._write(weights)

    def _write(self, by_model: Weights) -> None:
        weights = {
            key.removeprefix("model."): weight for key, weight in by_model[self._name].items()
        }
        config, head = copy.deepcopy(self._model.config), self._head
        if head is not None:
            mean, std = self._texts.target_mean, self._texts.target_std
            weights[f"{head.name}.weight"] = weights[f"{head.name}.weight"] * std
            if head.has_bias:
                weights[f"{head.name}.bias"] = weights[f"{head.name}.bias"] * std + mean
            # The scaling that remains, for programs that read these keys.
            config.target_mean, config.target_std = 0.0 if head.has_bias else mean, 1.0
        folder = self._run.folder / self._folder
        folder.mkdir(exist_ok=True)
        with atomic_files(folder) as scratch, hub.quietly():
            self._model.save_pretrained(scratch, state_dict=weights)
            self._texts.tokenizer.save_pretrained(scratch)
            if head is not None:
                config.save_pretrained(scratch)

    def state_dict(self) -> dict[str, float | None]:
        return {} if self._best is None else self._best.state_dict()

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        if self._best is not None:
            # Earlier releases named the score in another way.
            earlier = f"best {self._best.monitor}"
            self._best.load_state_dict(
                {self._best.key: state[earlier]} if earlier in state else state
            )
