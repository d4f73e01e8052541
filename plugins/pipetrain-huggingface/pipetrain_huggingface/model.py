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
        self.model, loading_info = hub.load(
            AutoModelForSequenceClassification,
            texts.source,
            id2label=dict(enumerate(labels)),
            label2id={label: number for number, label in enumerate(labels)},
            problem_type=problem,
            pad_token_id=texts.tokenizer.pad_token_id,
            dtype=torch.float32,
            use_kernels=False,  # On a GPU, True would run compiled code from the Hub.
            ignore_mismatched_sizes=True,  # A head for other classes is replaced.
            output_loading_info=True,
        )
        body = f"{self.model.base_model_prefix}."
        missing = [key for key in loading_info["missing_keys"] if key.startswith(body)]
        missing += [key for key, *_ in loading_info["mismatched_keys"] if key.startswith(body)]
        if missing := [key for key in missing if ".pooler." not in key]:
            raise InputError(f'"{texts.source}" has no fitting weights for {min(missing)}')
        self.train()  # from_pretrained leaves it in evaluation mode.

    def forward(self, **tokens: Tensor) -> Tensor:
        scores: Tensor = self.model(**tokens).logits
        return scores.squeeze(1) if self._regression else scores
