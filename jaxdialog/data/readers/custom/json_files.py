"""JSON and JSON lines: lists of turns, messages, pairs, or a record a turn."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxdialog.data.readers.custom.columns import Columns, Malformed, plain, with_input
from jaxdialog.data.readers.custom.speakers import Message, Row, Speakers, Threads, check_row, is_assistant
from jaxdialog.data.readers.parts import SPLIT_NAMES, Dropped
from jaxdialog.data.text_files import TextFile, blocks, is_unicode, json_lines, not_json
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

MAX_DOCUMENT = 100_000_000  # characters; parsed, they take several times as many bytes
_WRAPPERS = ("data", "dialogues", "dialogs")  # as in {"data": [...]}
_TOOL_KEYS = ("tool_calls", "function_call")
_NO_WEIGHT = re.compile(r"0(\.0*)?|False")  # OpenAI's mark on a message that is only context
_parse = json.JSONDecoder(parse_int=str, parse_float=str).decode  # a number is text, exactly as written


def open_lines(file: TextFile, encoding: str, columns: Columns) -> "Records":
    return Records(lambda: json_lines(file, encoding, _parse), f"{file}, line", columns)


def open_json(file: TextFile, encoding: str, columns: Columns) -> dict[str, "Records"]:
    """One document, or JSON lines under another name. By split, where "" is the split that the file's name says."""
    if _is_json_lines(file, encoding):
        return {"": open_lines(file, encoding, columns)}

    def items(key: str) -> Iterable[tuple[int, Any]]:
        return enumerate(_sections(file, encoding)[key], 1)

    found = {}
    for key in _sections(file, encoding):
        split = SPLIT_NAMES.get(plain(key), "")
        if split in found:
            raise UserError(f'{file} has two lists for the {split} split, one of them "{key}"; join them.')
        found[split] = Records(functools.partial(items, key), f"{file}, {key} item".replace(",  ", ", "), columns)
    return found


def _text(file: TextFile, encoding: str) -> Iterator[str]:
    length = 0
    for _, block in blocks(file, encoding, MAX_DOCUMENT):
        if (length := length + len(block)) > MAX_DOCUMENT:
            raise UserError(
                f"{file} is past the limit of {MAX_DOCUMENT:,} characters for one JSON document. "
                "Write it as JSON lines, a dialogue a line; those may be of any size."
            )
        yield block


def _is_json_lines(file: TextFile, encoding: str) -> bool:
    """Whether the first line is a whole value, and more follows."""
    start = ""
    for block in _text(file, encoding):
        start = (start + block).lstrip()
        first, _, rest = start.partition("\n")
        if rest.strip():
            try:
                _parse(first)
            except (ValueError, RecursionError):
                return False
            return True
    return not start


def _sections(file: TextFile, encoding: str) -> dict[str, list]:
    """A document's lists of records, by their key in it."""
    try:
        document = _parse("".join(_text(file, encoding)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file}, line {getattr(error, 'lineno', 1)}: {not_json(error)}. Mend it there.") from None
    if not isinstance(document, dict):
        is_records = isinstance(document, list) and not (document and isinstance(document[0], str))
        return {"": document if is_records else [document]}
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    splits = [key for key in document if plain(key) in SPLIT_NAMES]
    if splits and (odd := [key for key in document if (key in lists) != (key in splits)]):
        raise UserError(f'{file}: "{odd[0]}" is no split. Give a list of dialogues for train, valid and test alone.')
    return lists if splits or (len(lists) == 1 and plain(*lists) in _WRAPPERS) else {"": [document]}


class Records:
    """Numbered JSON values, each a dialogue or, throughout, each a turn."""

    def __init__(self, values: Callable[[], Iterable[tuple[int, Any]]], place: str, columns: Columns) -> None:
        self._values, self._place, self._columns = values, place, columns
        self._roles: dict[tuple[str, ...], dict[str, str]] = {}  # by a record's keys
        self._message_roles = functools.lru_cache(1024)(columns.of_message)
        self._times = functools.lru_cache(1024)(columns.times)
        self._threads = Threads(self._turns, place.rpartition(", ")[0])

    def read(self, speakers: Speakers) -> Iterator[Dialogue]:
        for place, (number, value) in enumerate(self._values()):
            try:
                roles = self._roles_of(value) if isinstance(value, dict) else {}
                if "dialogue" in roles:
                    if not place:
                        break
                    raise Malformed("a single turn among whole dialogues. Put them in separate files.")
                if dialogue := self._dialogue(value, roles, speakers):
                    yield dialogue
            except Malformed as error:
                raise UserError(f"{self._place} {number}: {error}") from None
        else:
            return
        yield from self._threads.dialogues(speakers)

    def _roles_of(self, record: dict) -> dict[str, str]:
        keys = tuple(record)
        if (roles := self._roles.get(keys)) is None:
            roles = self._columns.of_record(keys, [key for key in keys if isinstance(record[key], list)])
            if roles is None:
                raise Malformed(
                    f"found no list of turns, context and response, or dialogue, speaker and text among the keys "
                    f'{", ".join(keys[:12]) or "(none)"}. {self._columns.advice()} or "turns=Log".'
                )
            self._columns.report_unread(keys, roles, self._place.rpartition(", ")[0])
            self._roles[keys] = roles
        return roles

    def _dialogue(self, value: Any, roles: dict[str, str], speakers: Speakers) -> Dialogue | None:
        persona = _texts(value[roles["persona"]], "the persona") if "persona" in roles else ()
        response = value[roles["response"]] if "response" in roles else None
        if "context" not in roles and not response:
            return self._listed(value[roles["turns"]] if roles else value, persona, speakers)
        context = _context(value, roles) if "context" in roles else value[roles["turns"]]
        if _is_messages(context):
            messages = self._messages(context, speakers.dropped)
            last = self._response(response, speakers.dropped)
            if "turns" in roles and messages and last:
                if messages[-1][1] == last[-1][1]:  # the list already ends with it
                    last = []
                elif is_assistant(messages[-1][0]):
                    raise Malformed(
                        f"{roles['turns']} ends with a reply, and {roles['response']} is another. "
                        'Remove one, or read only the list with --config.data.columns="response=".'
                    )
            return speakers.dialogue(messages + last, persona)
        if speakers.chosen:
            speakers.refuse_chosen("a pair of context and response")
        texts = _texts(context, "the context")
        if isinstance(response, dict):
            response = "".join(text for _, text, _ in self._response(response, speakers.dropped))
        if "turns" in roles and texts[-1:] == (response,):
            return Dialogue(texts, persona)
        return speakers.pair(texts, _single(response, "the response"), persona)

    def _response(self, response: Any, dropped: Dropped) -> list[Message]:
        """A text, a message or a list of messages."""
        items = response if isinstance(response, list) else [response]
        if not all(isinstance(item, dict) for item in items):
            return [("assistant", _single(response, "the response"), True)]
        return [
            (speaker or "assistant", text, is_learnt) for speaker, text, is_learnt in self._messages(items, dropped)
        ]

    def _listed(self, turns: Any, persona: tuple[str, ...], speakers: Speakers) -> Dialogue:
        if not isinstance(turns, list):
            raise Malformed(f'a dialogue must be a list of turns, such as ["Hi!", "Hello."], not {_shown(turns)}.')
        if _is_messages(turns):
            return speakers.dialogue(self._messages(turns, speakers.dropped), persona)
        if speakers.chosen and turns:
            speakers.refuse_chosen("a list of texts")
        return Dialogue(_texts(turns, "the dialogue"), persona)

    def _messages(self, items: list, dropped: Dropped) -> list[Message]:
        messages = []
        for place, item in enumerate(items, 1):
            if not isinstance(item, dict):
                raise Malformed(f"message {place} is {_shown(item)}. Make it an object, like the first.")
            roles = self._message_roles(tuple(item))
            content = item[roles["text"]] if "text" in roles else None
            if len(item) > len(roles) and (any(map(item.get, _TOOL_KEYS)) or item.get("type") in _TOOL_KEYS):
                dropped["tool calls and results"] += 1
                if not content:
                    continue
            elif "text" not in roles or ("speaker" not in roles and self._lacks_speaker(item)):
                raise Malformed(
                    f"message {place} needs a speaker and a text, but has the keys {', '.join(item) or '(none)'}. "
                    'Name them, as in --config.data.columns="speaker=Who,text=Body"; speaker= says there is none.'
                )
            speaker = _single(item[roles["speaker"]], "a speaker") if "speaker" in roles else ""
            if (text := _content(content, dropped)) is not None:
                messages.append((speaker, text, not _NO_WEIGHT.fullmatch(str(item.get("weight")))))
        return messages

    def _lacks_speaker(self, message: dict) -> bool:
        return len(message) > 1 and self._columns.named.get("speaker") != ""

    def _turns(self, dropped: Dropped) -> Iterator[Row]:
        for number, value in self._values():
            try:
                if not isinstance(value, dict) or "dialogue" not in (roles := self._roles_of(value)):
                    raise Malformed("a whole dialogue among single turns. Put them in separate files.")
                key = _single(value[roles["dialogue"]], "the dialogue id").strip()
                speaker = _single(value[roles["speaker"]], "the speaker") if "speaker" in roles else None
                persona = _texts(value[roles["persona"]], "the persona") if "persona" in roles else ()
                if (text := _content(value[roles["text"]], dropped)) is not None:
                    check_row(key, speaker, text)
                    yield (
                        key,
                        speaker or "",
                        text,
                        persona,
                        [str(value[name] or "") for name in self._times(tuple(value))],
                    )
            except Malformed as error:
                raise UserError(f"{self._place} {number}: {error}") from None


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _context(record: dict, roles: dict[str, str]) -> Any:
    """With Alpaca's input joined to it, and after ChatGLM's history of pairs or of messages."""
    context = record[roles["context"]]
    if "input" in roles:
        context = with_input(_single(context, "the instruction"), _single(record[roles["input"]], "the input"))
    if "history" not in roles or not (history := record[roles["history"]]):
        return context
    if _is_messages(history):
        return [*history, *(context if _is_messages(context) else [{"role": "user", "content": context}])]
    entries = history if isinstance(history, list) else [history]
    return [*(text for entry in entries for text in _texts(entry, "the history")), *_texts(context, "the context")]


def _content(content: Any, dropped: Dropped) -> str | None:
    """A message's text. It may come in parts, and is None if no part is text."""
    if not isinstance(content, list):
        return _single(content, "a message's text")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    texts = [_single(part, "a message's text") for part in parts if part is not None]
    if len(texts) < len(parts):
        dropped["parts of messages that are not text"] += len(parts) - len(texts)
    return "\n".join(texts) if texts or not parts else None


def _single(value: Any, what: str) -> str:
    """Null is an empty cell."""
    if isinstance(value, str):
        if value.isascii() or is_unicode(value):
            return value
        raise Malformed(f"{what} has half of a surrogate pair; mend or remove that character.")
    if value is None:
        return ""
    raise Malformed(f"{what} must be text, not {_shown(value)}; put it in quotes.")


def _texts(value: Any, what: str) -> tuple[str, ...]:
    """One text, or a list of them."""
    if not isinstance(value, list):
        return (_single(value, what),)
    try:
        _single("".join(value), what)
    except TypeError:
        place, item = next(entry for entry in enumerate(value, 1) if not isinstance(entry[1], str))
        advice = "if the file is one document, set --config.data.format=json" if isinstance(item, list) else "mend it"
        raise Malformed(f"item {place} of {what} must be text, not {_shown(item)}; {advice}.") from None
    return tuple(value)


def _shown(value: Any) -> str:
    return json.dumps(value)[:40]
