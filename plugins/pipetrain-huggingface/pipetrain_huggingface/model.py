"""A sequence classifier from transformers, as a module that gives plain scores."""

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from pipetrain import DataInfo, InputError
from pipetrain_huggingface import hub
from pipetrain_huggingface.texts import Texts


class Transformer(nn.Module):
    """A pretrained transformer with a new head, which takes tokens and gives scores."""

    def __init__(self, data: DataInfo) -> None:
        super().__init__()
        texts = data.preprocess
        if not isinstance(texts, Texts):
            raise InputError('this model needs the data of use = "huggingface.text"')
        self._regression = data.task == "regression"
        labels = ["value"] if self._regression else list(data.classes)
        problem = "regression" if self._regression else "single_label_classification"
        if not self._regression and data.output_size == 1:  # As under `bce`: one logit.
            labels, problem = labels[1:], "multi_label_classification"
        self.model, found = hub.load(
            AutoModelForSequenceClassification,
            texts.source,
            id2label=dict(enumerate(labels)),
            label2id={label: number for number, label in enumerate(labels)},
            problem_type=problem,
            pad_token_id=texts.tokenizer.pad_token_id,
            dtype=torch.float32,
            use_kernels=False,  # On a GPU it would download compiled code from the Hub, and run it.
            ignore_mismatched_sizes=True,  # A head for other classes is replaced.
            output_loading_info=True,
        )
        body = f"{self.model.base_model_prefix}."
        lacking = [key for key in found["missing_keys"] if key.startswith(body)]
        lacking += [key for key, *_ in found["mismatched_keys"] if key.startswith(body)]
        if lacking := [key for key in lacking if ".pooler." not in key]:
            raise InputError(f'"{texts.source}" has no fitting weights for {min(lacking)}')
        self.train()  # It comes with dropout off.

    def forward(self, **tokens: Tensor) -> Tensor:
        scores: Tensor = self.model(**tokens).logits
        return scores.squeeze(1) if self._regression else scores
