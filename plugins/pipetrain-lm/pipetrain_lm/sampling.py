"""Generates text, a token at a time."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

import torch
from torch import Tensor, nn

from pipetrain import InputError
from pipetrain_lm.causal_model import CausalModel
from pipetrain_lm.chat_records import Chat, InvalidChat
from pipetrain_lm.chat_template import ChatTemplate
from pipetrain_lm.preprocess import Tokens


@dataclass
class Generation:
    """One continuation of a prompt. A `temperature` of 0 always takes the likeliest token."""

    model: nn.Module
    tokens: Tokens
    prompt: str
    max_tokens: int
    temperature: float
    seed: int
    top_k: int | None = None
    system: str | None = None
    stopped: bool = False
    """Whether the text has ended in a stop token, and not at `max_tokens`."""

    def __iter__(self) -> Iterator[str]:
        """Pieces of text, each as soon as it is whole."""
        vocabulary, sequence = self.tokens.vocabulary, self._prompt_tokens()
        scores_after = self._scorer()
        stops = {*self.tokens.stops, *self.tokens.new_stops, vocabulary.end}
        generator = torch.Generator().manual_seed(self.seed)
        # Some tokenizers drop the space before the first token that they are given.
        first = len(sequence) - (not self.tokens.is_chat)
        text = yielded = vocabulary.decode(sequence[first:])
        for _ in range(self.max_tokens):
            with torch.no_grad():
                # A model may have spare outputs, for which there is no token.
                token = self._sample(
                    scores_after(sequence)[: vocabulary.size].float().cpu(), generator
                )
            if token in stops:
                self.stopped = True
                break
            sequence.append(token)
            text = vocabulary.decode(sequence[first:])
            if not text.endswith("\ufffd"):  # The rest of a character's bytes may yet come.
                yield text[len(yielded) :]
                yielded = text
        yield text[len(yielded) :]

    def _prompt_tokens(self) -> list[int]:
        tokens, vocabulary = self.tokens, self.tokens.vocabulary
        if not tokens.is_chat:
            if self.system is not None:
                raise InputError("--system is for a model that was trained on chats")
            return [
                *vocabulary.start,
                *vocabulary.encode(self.prompt or tokens.first_prompt).tolist(),
            ]
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        messages.append({"role": "user", "content": self.prompt})
        date = datetime.fromisoformat(tokens.date) if tokens.date else None
        template = ChatTemplate(tokens.tokenizer, tokens.template, date)
        try:
            if self.system and tokens.date:  # A stored run gets its template as it is.
                template.extend([Chat(messages)])
            text = template.render(messages, add_generation_prompt=True)
        except InvalidChat as error:
            raise InputError(str(error)) from None
        return list(vocabulary.encode(text).tolist())

    def _scorer(self) -> Callable[[list[int]], Tensor]:
        """A function from the tokens so far to the scores of the next."""
        model, device = self.model, next(self.model.parameters()).device
        if not isinstance(model, CausalModel):

            def from_the_last_window(sequence: list[int]) -> Tensor:
                output = model(torch.tensor([sequence[-self.tokens.context :]], device=device))
                scores: Tensor = output if isinstance(output, Tensor) else output["logits"]
                return scores[0, -1]

            return from_the_last_window
        max_positions = getattr(model.model.config, "max_position_embeddings", 2**30)
        cache, cached, dropped = None, 0, 0
        # The cache's argument has two names. A model with neither gets the whole text each time.
        signature = inspect.signature(
            getattr(model.model, "get_base_model", lambda: model.model)().forward
        )
        key = "cache" if "cache" in signature.parameters else "past_key_values"

        def from_the_cache(sequence: list[int]) -> Tensor:
            nonlocal cache, cached, dropped
            if len(sequence) - dropped > max_positions:  # Restart from the latest half.
                cache, dropped = None, len(sequence) - max_positions // 2
            new = torch.tensor([sequence[dropped if cache is None else cached :]], device=device)
            output = model.model(
                input_ids=new, use_cache=True, **({} if cache is None else {key: cache})
            )
            cache, cached = output.get(key), len(sequence)
            return output.logits[0, -1]  # type: ignore[no-any-return]

        return from_the_cache

    def _sample(self, scores: Tensor, generator: torch.Generator) -> int:
        if not scores.max().isfinite():
            raise InputError("the model's scores are not finite; it has diverged")
        if not self.temperature:
            return int(scores.argmax())
        if self.top_k is not None and self.top_k < len(scores):
            scores = scores.where(scores >= scores.topk(self.top_k).values[-1], -torch.inf)
        probabilities = ((scores.double() - scores.max()) / self.temperature).softmax(0)
        return int(probabilities.multinomial(1, generator=generator))
