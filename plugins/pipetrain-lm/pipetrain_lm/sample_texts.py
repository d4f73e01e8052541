"""The reporter that generates sample texts during training."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torch import nn

from pipetrain import ReporterMethods, Rows, RunView, Span
from pipetrain.toolkit import atomic_write
from pipetrain_lm.preprocess import tokens_of
from pipetrain_lm.sampling import Generation

_NAME = re.compile(r"samples-(\d{8,})\.txt")


class SampleTexts(ReporterMethods):
    """Writes a file at each interval and at the end, always with the same random draws."""

    def __init__(
        self,
        run: RunView,
        model: nn.Module,
        prompts: Sequence[str] | None,
        max_tokens: int,
        temperature: float,
        every: Span,
    ) -> None:
        self.every: Span = every
        self._run, self._model, self._tokens = run, model, tokens_of(run.data)
        self._prompts = prompts or [self._tokens.first_prompt]
        self._max_tokens, self._temperature, self._intervals = max_tokens, temperature, 0
        for prompt in self._prompts:
            self._tokens.vocabulary.encode(prompt)  # An unknown character is refused before step 1.

    def start(self, step: int) -> None:
        self._intervals = int(self._run.passed(self.every))
        for file in self._path().parent.glob("*.txt"):
            if (match := _NAME.fullmatch(file.name)) and int(match[1]) > step:
                with suppress(FileNotFoundError, PermissionError):  # Windows keeps open files.
                    file.unlink()

    def report(self, split: str, rows: Rows) -> None:
        # Rows also come early, before a summary or a checkpoint.
        intervals = int(self._run.passed(self.every))
        if split == "train" and intervals > self._intervals:
            self._intervals = intervals
            self._write()

    def end(self, status: str) -> None:
        if status == "finished" and not self._path().exists():
            self._write()

    def _path(self) -> Path:
        return self._run.folder / "texts" / f"samples-{self._run.step:08d}.txt"

    def _write(self) -> None:
        text = "\n\n-----\n".join(map(self._sample, self._prompts))
        self._path().parent.mkdir(exist_ok=True)
        with atomic_write(self._path()) as file:
            file.write(f"{text}\n".encode())

    def _sample(self, prompt: str) -> str:
        tokens = self._tokens
        generation = Generation(
            self._model, tokens, prompt, self._max_tokens, self._temperature, self._run.seed
        )
        text = "".join(generation)
        if not tokens.is_chat:
            return prompt + text
        return f"User: {prompt}\nAssistant: {text}" + ("" if generation.stopped else " [cut off]")
