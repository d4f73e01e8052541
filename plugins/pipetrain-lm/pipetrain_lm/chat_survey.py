"""What `pipetrain init` learns from files of chats, without a tokenizer."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipetrain import InputError
from pipetrain.toolkit import list_data, starter_split
from pipetrain_lm import chat_files
from pipetrain_lm.chat_records import Chat, ChatFormat, InvalidChat, NoAnswer, as_columns

_SUFFIXES = (*chat_files.JSON_SUFFIXES, *chat_files.PARQUET_SUFFIXES, *chat_files.CSV_SUFFIXES)
_JSON_LINES = (".jsonl", ".ndjson")
# The hub names its files as in train-00000-of-00002.parquet.
_SPLIT_FILE = re.compile(r"(train|val|valid|validation|dev|test)(-\d+-of-\d+(-\w+)?)?")
_OPTION_BY_SPLIT = {"train": "path", "test": "test"}
# A chat is nonsense without the picture that it discusses, so `init` never ignores these keys.
_MEDIA = re.compile(r"image|video|audio|file", re.IGNORECASE)
_RECORDS_TRIED = 20
_DEFAULT_LENGTH, _MODEL_MAX_LENGTH = 2048, 8192
_TOKENS_PER_CHAT = 60


class Survey(NamedTuple):
    """Keys for `[data]` and for `[split]`."""

    data: dict[str, Any]
    split: dict[str, Any]


def survey(path: Path, options: Mapping[str, Any]) -> Survey | None:
    """None unless `path` is a file of chats, or a folder of such files named for their splits."""
    files = _in_folder(path) if path.is_dir() else {"path": [path]}
    form = ChatFormat(
        options.get("keys", {}),
        options.get("roles", {}),
        options.get("ignore", ()),
        multiline=options.get("multiline"),
    )
    encoding = options.get("encoding", "utf-8")
    if "path" not in files or not _holds_chats(files["path"][0], encoding, form):
        return None
    data: dict[str, Any] = {
        option: paths[0] if len(paths) == 1 else paths for option, paths in files.items()
    }
    fields: dict[str, list[dict[str, Any]]] = {option: [] for option in files}
    unread: dict[str, None] = {}
    faults: set[type[InvalidChat]] = set()
    longest = 0
    for option, paths in files.items():
        for record in (
            record for file in paths for record in chat_files.records(file, encoding, form)
        ):
            try:
                chat = record.parse(form)
            except InvalidChat as error:  # The run names the records that cannot be read.
                faults.add(type(error))
                continue
            fields[option].append(chat.fields)
            unread |= dict.fromkeys(chat.unread)
            longest = max(longest, _token_bound(chat))
    if not fields["path"]:
        _refuse(files["path"][0], encoding, form)
    columns = {option: as_columns(rows) for option, rows in fields.items()}
    split = starter_split(columns.pop("path"), None, list(columns.values()))
    comments = []
    if ignored := [key for key in unread if key not in split.values() and not _MEDIA.search(key)]:
        data["ignore"] = [*form.ignore, *ignored]
        comments.append(
            "The text under the keys in `ignore` is not trained on. If the model needs some, name "
            'it in `keys` instead, as in keys.prompt = ["passage", "question"].'
        )
    if faults == {NoAnswer} and not {"chosen", "rejected"} & unread.keys():
        data["skip_faulty"] = True
        comments.append("Some chats have no turn of the assistant. The run names them.")
    if longest > _DEFAULT_LENGTH:
        data["max_length"] = _MODEL_MAX_LENGTH
    if longest > _MODEL_MAX_LENGTH:
        data["truncate"] = True
        comments.append("A chat that is longer than the model takes is cut, and the run counts it.")
    data = ({"#": "\n".join(comments)} if comments else {}) | data
    data |= {key: value for key, value in options.items() if key != "ignore"}
    return Survey(data, ({} if "valid" in data else {"valid": 0.1}) | split)


def _refuse(file: Path, encoding: str, form: ChatFormat) -> None:
    for record in chat_files.records(file, encoding, form):
        try:
            record.parse(form)
        except InvalidChat as error:
            option = "keys.NAME" if "keys." in str(error) else None
            raise InputError(f"{file}, {record.place}: {error}", option=option) from None
    raise InputError(f"{file} has no chat")


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    """The hub keeps the files in a folder named data, beside a README."""
    files: dict[str, list[Path]] = {}
    for file in list_data(folder / "data" if (folder / "data").is_dir() else folder):
        if file.suffix.lower() in _SUFFIXES and (named := _SPLIT_FILE.fullmatch(file.stem.lower())):
            files.setdefault(_OPTION_BY_SPLIT.get(named[1], "valid"), []).append(file)
    # The same chats in two formats would be trained on twice.
    suffix = next((file.suffix for file in files.get("path", ())), None)
    same_format = {
        option: [path for path in paths if path.suffix == suffix] for option, paths in files.items()
    }
    order = ("path", "valid", "test")
    return {option: same_format[option] or files[option] for option in order if option in files}


def _holds_chats(file: Path, encoding: str, form: ChatFormat) -> bool:
    if file.suffix.lower() not in _SUFFIXES:
        return False
    with suppress(InputError):
        for record in itertools.islice(chat_files.records(file, encoding, form), _RECORDS_TRIED):
            with suppress(InvalidChat):
                # A table of numbers may have columns named input and output.
                if any(map(str.isalpha, record.parse(form).messages[0]["content"])):
                    return True
    return file.suffix.lower() in _JSON_LINES or bool(form.keys)


def _token_bound(chat: Chat) -> int:
    """An upper bound: no token is shorter than a byte, and the keys stand in for the template."""
    size = len(repr(chat.messages + chat.tools).encode())
    return size + _TOKENS_PER_CHAT
