"""What is kept with the run so that `predict` treats new rows as training did."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

import pipetrain
from pipetrain import Batch, NewSamples, PreprocessMethods
from pipetrain.toolkit import check_target_scale
from pipetrain_huggingface import hub
from pipetrain_huggingface.rules import HuggingFaceRule

_PREDICT_BATCH_SIZE = 32


@dataclass
class Texts(PreprocessMethods):
    """Reads and tokenises text columns, and standardises a regression's target."""

    source: str = ""
    columns: list[str] = field(default_factory=list)
    max_length: int = 0
    name_column: str | None = None
    encoding: str = "utf-8"
    multiline: bool | None = None
    target_mean: float = 0.0
    target_std: float = 1.0
    standardizes = True  # Not a field, so not in the state: the loss decides it.

    @cached_property
    def tokenizer(self) -> Any:
        config = hub.load(AutoConfig, self.source)
        tokenizer = hub.load(AutoTokenizer, self.source)
        if tokenizer.pad_token is None:  # As in language models.
            tokenizer.pad_token = tokenizer.eos_token
        positions = getattr(config, "max_position_embeddings", 0)
        limits = [self.max_length, tokenizer.model_max_length, positions]
        tokenizer.model_max_length = min(limit for limit in limits if limit > 0)
        return tokenizer

    @property
    def kinds(self) -> dict[str, Any]:
        return dict.fromkeys(filter(None, [*self.columns, self.name_column]), "text")

    def cells(self, table: pd.DataFrame) -> list[list[str]]:
        return [table[name].fillna("").tolist() for name in self.columns]

    def encode(self, cells: Sequence[list[str]]) -> dict[str, Tensor]:
        """Padded to the longest text of this batch."""
        return dict(self.tokenizer(*cells, padding=True, truncation=True, return_tensors="pt"))

    def fit(self, batches: Iterable[Batch]) -> None:
        targets = []
        for batch in batches:
            if not (self.standardizes and batch.target.is_floating_point()):
                return
            targets.append(batch.target)
        std, mean = torch.std_mean(torch.cat(targets), correction=0)
        self.target_mean, self.target_std = float(mean), float(std) or 1.0

    def inherit(self, state: Mapping[str, Any]) -> None:
        """A warm start keeps the target's scale. The rest of the state is this pipeline's own."""
        if self.standardizes and (
            _is_standardized(state) or not HuggingFaceRule.INHERIT_STANDARDIZED_SCALE.applies()
        ):
            self.target_mean, self.target_std = state["target_mean"], state["target_std"]

    def __call__(self, batch: Batch) -> Batch:
        if batch.target is None or not batch.target.is_floating_point():
            return batch
        return batch._replace(target=(batch.target - self.target_mean) / self.target_std)

    def restore(self, output: Tensor) -> Tensor:
        return output * self.target_std + self.target_mean

    def read(self, path: Path, multiline: bool | None = None) -> Iterator[NewSamples]:
        """The rows of a new table, as tokens."""
        multiline = self.multiline if multiline is None else multiline
        table = pipetrain.read_table(
            path, self.kinds, encoding=self.encoding, multiline=multiline, by_row=True
        )
        for note in table.attrs["notes"]:
            logging.getLogger(__name__).warning(note)
        problems = list(map(table.attrs["problems"].get, table.index))
        if self.name_column is None:
            names = [str(number + 1) for number in range(len(table))]
        else:
            names = table[self.name_column].fillna("").tolist()
        for start in range(0, len(table), _PREDICT_BATCH_SIZE):
            rows = slice(start, start + _PREDICT_BATCH_SIZE)
            yield NewSamples(names[rows], self.encode(self.cells(table.iloc[rows])), problems[rows])

    def recipe(self) -> dict[str, Any]:
        step = {
            "step": "tokenize",
            "tokenizer": self.source,
            "columns": self.columns,
            "max_length": self.tokenizer.model_max_length,
            "how": "tokenizer(*columns, padding=True, truncation=True, max_length=max_length), "
            "with the end-of-text token for padding if it has no other.",
        }
        how = "A regression's answer in the target's units is output * std + mean."
        output = {"mean": self.target_mean, "std": self.target_std, "how": how}
        return {"kind": "text", "steps": [step], "output": output}

    def state_dict(self) -> dict[str, Any]:
        state = asdict(self)
        if self.multiline is None:  # A stored run's state has no such key.
            del state["multiline"]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_target_scale(_is_standardized(state), self.standardizes)
        # The data factory's `source` wins, since the model's folder may have moved.
        vars(self).update({**state, "source": self.source or state["source"]})


def _is_standardized(state: Mapping[str, Any]) -> bool:
    return (state["target_mean"], state["target_std"]) != (0, 1)
