"""Files of chats as datasets. A sample is one chat, however the model then packs it."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import Batch, Data, InputError
from pipetrain.toolkit import hash_rows
from pipetrain_lm import text_files
from pipetrain_lm.chat_lines import BadChat, Chat, parse
from pipetrain_lm.chat_template import PLAIN, ChatEncoder, Encoded
from pipetrain_lm.next_token import IGNORED
from pipetrain_lm.preprocess import Tokens
from pipetrain_lm.vocabularies import Pretrained

_MOST_BAD_LINES, _LONGEST_RUN_SHOWN = 20, 400
_MOST_TURNS = 2000


@dataclass
class Chats:
    """A batch's input has `input_ids`, their `lengths`, and the `positions` that predict a target.

    The target has only the trained tokens, so that no scores need be computed for the others.
    """

    tokens: list[np.ndarray] = field(default_factory=list)
    places: list[np.ndarray] = field(default_factory=list)
    """Of each chat's trained tokens."""
    keys: list[int] = field(default_factory=list)
    fields: list[dict[str, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def token_counts(self) -> list[int]:
        return list(map(len, self.places))

    @property
    def sample_keys(self) -> dict[str, np.ndarray]:
        return {"messages": np.array(self.keys, np.uint64)}

    @property
    def sample_fields(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for each in self.fields for name in each)
        return {name: [each.get(name) for each in self.fields] for name in names}

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in itertools.chain(self.tokens, self.places):
            digest.update(len(part).to_bytes(4) + part.tobytes())
        return digest.hexdigest()

    def get_batch(self, indices: Tensor) -> Batch:
        chats = [(self.tokens[at], self.places[at]) for at in indices.tolist()]
        # A lone target would be taken for the class of its sample.
        most = max(2, *(len(places) for _, places in chats))
        lengths = np.array([places[-1] for _, places in chats], np.int64)
        inputs, positions = (
            np.zeros((len(chats), lengths.max()), np.int64),
            np.full((len(chats), most), -1),
        )
        targets = np.full((len(chats), most), IGNORED)
        for row, (tokens, places) in enumerate(chats):
            inputs[row, : places[-1]] = tokens[: places[-1]]
            positions[row, : len(places)], targets[row, : len(places)] = places - 1, tokens[places]
        named = {"input_ids": inputs, "lengths": lengths, "positions": positions}
        given = {name: torch.from_numpy(each) for name, each in named.items()}
        return Batch(given, torch.from_numpy(targets), len(chats))


def load(
    files: Mapping[str, Path],
    source: str,
    template_file: Path | None,
    max_length: int,
    encoding: str,
) -> Data:
    vocabulary, notes = Pretrained(source), []
    tokenizer = vocabulary.tokenizer
    template = None if template_file is None else "".join(text_files.read(template_file, "utf-8"))
    if template is None and not tokenizer.chat_template:
        template = (tokenizer.bos_token if vocabulary.start else "") + PLAIN
        notes.append(
            "The tokenizer has no chat template, so turns are plain lines; see data.template."
        )
    preprocess = Tokens(vocabulary, min(max_length, tokenizer.model_max_length), True, template)
    encoder = ChatEncoder(tokenizer, template)
    splits: dict[str, Any] = {}
    names = {}
    for split, file in files.items():
        splits[split], names[split], note = _read(file, encoding, encoder, preprocess)
        notes.append(note)
    train: Chats = splits["train"]
    shown = _marked(train.tokens[0], train.places[0], vocabulary)
    notes.append(f"The model is trained on what [[ ]] marks, as in {names['train'][0]}:\n{shown}")
    return Data(**splits, sample_names=names, preprocess=preprocess, notes=notes)


def _read(
    file: Path, encoding: str, encoder: ChatEncoder, kept: Tokens
) -> tuple[Chats, list[str], str]:
    """The chats, their names, and a note that counts them. It adds their stop tokens to `kept`."""
    chats, names, bad = Chats(), [], []
    cut: list[int] = []
    lost = empty = 0
    for number, line in enumerate(text_files.read(file, encoding, by_line=True), 1):
        if not line.strip():
            continue
        try:
            chat, encoded = _encoded(line, encoder)
        except BadChat as error:
            bad.append(f"line {number}: {error}")
            if len(bad) == _MOST_BAD_LINES:
                break
            continue
        if not kept.stops:
            kept.first_prompt = chat.messages[max(chat.trained[0] - 1, 0)]["content"]
        kept.stops = sorted({*kept.stops, *encoded.stops})
        places = np.flatnonzero(encoded.is_trained[: kept.context]).astype(np.int32)
        if missing := int(encoded.is_trained[kept.context :].sum()):
            cut.append(number)
            lost, empty = lost + missing, empty + (not len(places))
        if len(places):
            chats.tokens.append(encoded.tokens[: kept.context].copy())
            chats.places.append(places)
            chats.keys.append(int(hash_rows([json.dumps(chat.messages)])[0]))
            chats.fields.append(
                {k: v for k, v in chat.fields.items() if isinstance(v, str | int | float)}
            )
            names.append(f"{file.name}:{number}")
    if bad:
        more = ["and perhaps more"] * (len(bad) == _MOST_BAD_LINES)
        raise InputError("\n  ".join([f"{file} has lines that cannot be trained on:", *bad, *more]))
    truncated = f"None is truncated at {kept.context:,} tokens."
    if cut:
        truncated = (
            f"{len(cut):,} are truncated at {kept.context:,} tokens, from line {cut[0]}: they lose "
            f"{lost:,} of the assistant's tokens, stop tokens among them, and {empty:,} that lose "
            "all are left out. See data.max_length."
        )
    if not names:
        raise InputError(f"{file} has no chat to train on. {truncated if cut else ''}".strip())
    total, trained = sum(map(len, chats.tokens)), sum(chats.token_counts)
    counts = f"{len(names):,} chats of {total:,} tokens, of which {trained:,} are the assistant's"
    return chats, names, f"{file.name}: {counts}. {truncated}"


def _encoded(line: str, encoder: ChatEncoder) -> tuple[Chat, Encoded]:
    chat = parse(line)
    if len(chat.messages) > _MOST_TURNS:  # Each of its turns costs a rendering of them all.
        raise BadChat(f"it has over {_MOST_TURNS:,} messages; split it")
    return chat, encoder.encode(chat)


def _marked(tokens: np.ndarray, places: Sequence[int] | np.ndarray, vocabulary: Pretrained) -> str:
    trained, parts = set(map(int, places)), []
    for is_trained, run in itertools.groupby(range(len(tokens)), trained.__contains__):
        text = vocabulary.decode(tokens[list(run)].tolist())
        if len(text) > _LONGEST_RUN_SHOWN:
            text = f"{text[: _LONGEST_RUN_SHOWN // 2]} … {text[-_LONGEST_RUN_SHOWN // 2 :]}"
        text = "".join(each if each.isprintable() or each == "\n" else " " for each in text)
        parts.append(f"[[{text}]]" if is_trained else text)
    return "".join(parts).rstrip()
