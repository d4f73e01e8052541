"""Writes the model in transformers' own format, with its tokenizer and label names."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipetrain import InputError, Monitor, Rows, RunView, Snapshot, Span, Summary
from pipetrain.toolkit import Best, atomic_files
from pipetrain_huggingface import hub
from pipetrain_huggingface.model import Transformer
from pipetrain_huggingface.texts import Texts


class PretrainedSaver:
    """Keeps a folder for `from_pretrained` with the latest weights, or the best by a monitor."""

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
        self.every = every
        self._run, self._folder, self._name = run, folder, name
        self._model, self._texts = module.model, texts
        self._best = None if monitor is None else Best(monitor)
        self._state_key = f"best {monitor}"

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]]
    ) -> None:
        if self._best is None:
            if snapshot.reason in ("interval", "end"):
                self._write(snapshot)
        elif self._best.update(summaries):
            self._write(snapshot)

    def _write(self, snapshot: Snapshot) -> None:
        # The snapshot has the weights as they are evaluated, such as their moving average.
        weights = snapshot.weights()[self._name]
        weights = {key.removeprefix("model."): each for key, each in weights.items()}
        folder = self._run.folder / self._folder
        folder.mkdir(exist_ok=True)
        with atomic_files(folder) as scratch, hub.quietly():
            self._model.save_pretrained(scratch, state_dict=weights)
            self._texts.tokenizer.save_pretrained(scratch)
            if self._run.data.task == "regression":
                config = copy.deepcopy(self._model.config)
                config.target_mean = self._texts.target_mean
                config.target_std = self._texts.target_std
                config.save_pretrained(scratch)

    def state_dict(self) -> dict[str, float | None]:
        return {self._state_key: None if self._best is None else self._best.value}

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        if self._best is not None:
            self._best.value = state.get(self._state_key)
