"""From who said what to a dialogue: turns, persona and replies."""

import contextlib
import datetime
import functools
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxdialog.data.readers.custom.columns import Malformed
from jaxdialog.data.readers.parts import Dropped
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

Message = tuple[str, str, bool]  # a speaker, who is "" where the format has none, a text, and whether it may be learnt
Row = tuple[str, str, str, tuple[str, ...], list[str]]  # dialogue id, speaker, text, persona, times
_USER = {"user", "human"}
_ASSISTANT = {"assistant", "gpt", "chatgpt", "bot", "model", "ai"}
_SYSTEM = {"system", "developer"}
_TOOLS = {"tool", "function", "function_call", "function_response", "tool_call", "observation", "ipython"}
_ASIDE = _SYSTEM | _TOOLS
_ROLES = _USER | _ASSISTANT | _ASIDE
_MOST_LISTED = 12


@functools.lru_cache(4096)
def _canonical(speaker: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", speaker).casefold().split())


def is_assistant(speaker: str) -> bool:
    return _canonical(speaker) in _ASSISTANT


class Speakers:
    """Applies roles and data.speaker during one pass over a split."""

    def __init__(self, chosen: str, dropped: Dropped) -> None:
        self._name, self.chosen, self.dropped = chosen, _canonical(chosen), dropped
        self._seen: set[str] = set()

    def refuse_chosen(self, what: str) -> None:
        if self.chosen:
            raise Malformed(f"{what} names no speakers, so data.speaker={self._name} cannot apply; remove it.")

    def check_chosen_spoke(self, where: object) -> None:
        if self.chosen and self.chosen not in self._seen:
            names = sorted(self._seen - {""})
            listed = ", ".join(names[:_MOST_LISTED]) + (", …" if len(names) > _MOST_LISTED else "")
            advice = f"choose from {listed}" if names else "it names no speakers, so remove data.speaker"
            raise UserError(f"data.speaker is {self._name}, who never speaks in {where}; {advice}.")

    def dialogue(self, messages: list[Message], persona: tuple[str, ...]) -> Dialogue:
        speakers = [_canonical(speaker) for speaker, _, _ in messages]
        present = set(speakers)
        if (
            self.chosen
            and self.chosen not in self._seen
            and (self.chosen in present or len(self._seen) <= _MOST_LISTED)
        ):
            self._seen |= present
        has_roles = not present.isdisjoint(_ASSISTANT) or present <= _ROLES
        turns: list[str] = []
        owners: list[tuple[str, bool]] = []
        for speaker, (_, text, is_learnt) in zip(speakers, messages, strict=True):
            if not (text := text.strip()):
                self.dropped["empty turns"] += 1
            elif has_roles and speaker in _ASIDE and speaker != self.chosen:
                if speaker in _TOOLS:
                    self.dropped["tool calls and results"] += 1
                elif turns and present.isdisjoint(_ASSISTANT):  # some corpora call the one who replies "system"
                    self.dropped["system messages in place of a reply (data.speaker=system learns them)"] += 1
                else:
                    persona += (text,)
            elif speaker == "system" != self.chosen and (self.chosen or len(present) > 2):
                self.dropped["system notices"] += 1
            elif speaker and owners and (speaker, is_learnt) == owners[-1]:
                turns[-1] += "\n" + text
            else:
                turns.append(text)
                owners.append((speaker, is_learnt))
        if has_roles and not self.chosen:
            self._count_third_speakers([speaker for speaker, _ in owners if speaker not in _ASSISTANT])
        repliers = {self.chosen} if self.chosen else _ASSISTANT if has_roles else present
        is_reply = tuple(is_learnt and speaker in repliers for speaker, is_learnt in owners)
        return Dialogue(tuple(turns), persona, None if repliers is present and all(is_reply) else is_reply)

    def _count_third_speakers(self, others: list[str]) -> None:
        """Such as a person who takes over from a bot. Without a `user`, the first to speak is taken for one."""
        users = _USER.intersection(others) or others[:1]
        if count := sum(speaker not in users for speaker in others):
            self.dropped["turns of a third speaker, kept only as context (data.speaker=NAME learns them)"] += count

    def pair(self, context: tuple[str, ...], response: str, persona: tuple[str, ...]) -> Dialogue | None:
        if len(context) > 1 and not response.strip():  # or the context's last turn would pass for the response
            self.dropped["dialogues without a reply"] += 1
            return None
        return Dialogue((*context, response), persona)


def check_row(dialogue: str, speaker: str | None, text: str) -> None:
    """For a record of one turn. `speaker` is None where there is no such column."""
    if not dialogue or (speaker is not None and not speaker.strip() and text.strip()):
        raise Malformed(f"the {'speaker' if dialogue else 'dialogue id'} is empty. Fill it in, or remove the row.")


def _moment(time: str) -> float:
    """A number, or an ISO date or time of day in seconds. Anything else says nothing of the order, and is 0."""
    with contextlib.suppress(ValueError):
        return float(time)
    for day in ("", "1970-01-01 "):
        with contextlib.suppress(ValueError):
            moment = datetime.datetime.fromisoformat(day + time.strip())
            return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return 0


def _is_newest_first(ids: np.ndarray, moments: np.ndarray) -> bool:
    """Whether time only falls in most of the dialogues in which it changes."""
    known = np.flatnonzero(np.isfinite(moments))
    order = known[np.argsort(ids[known], kind="stable")]
    ids, steps = ids[order], np.diff(moments[order])
    rising, falling = (ids[1:][(ids[1:] == ids[:-1]) & (sign * steps > 0)] for sign in (1, -1))
    return len(np.setdiff1d(falling, rising)) > len(np.unique(rising))


class Threads:
    """Gathers the rows of one file by dialogue, however they are interleaved.

    A first pass finds each dialogue's last row, so that only unfinished dialogues are ever held in memory.
    """

    def __init__(self, rows: Callable[[Dropped], Iterable[Row]], where: object) -> None:
        self._rows, self._where = rows, where
        self._is_last: np.ndarray | None = None

    def dialogues(self, speakers: Speakers) -> Iterator[Dialogue]:
        if self._is_last is None:
            # A date and a time of day in separate columns add up.
            marks = (
                (hash(row[0]), sum(map(_moment, row[4])) if any(row[4]) else np.nan) for row in self._rows(Dropped())
            )
            found = np.fromiter(marks, [("id", np.int64), ("moment", np.float64)])
            ids = found["id"]
            if _is_newest_first(ids, found["moment"]):
                raise UserError(
                    f"{self._where} has most dialogues newest first, by its times or turn numbers, so they would be "
                    'learnt backwards. Sort it oldest first; if the order is right, set --config.data.columns="time=".'
                )
            self._is_last = np.zeros(len(ids), bool)
            self._is_last[::-1][np.unique(ids[::-1], return_index=True)[1]] = True
        unfinished: dict[str, tuple[list[Message], dict[str, None]]] = {}
        rows = zip(self._rows(speakers.dropped), self._is_last.data, strict=False)
        for (dialogue, speaker, text, persona, _), is_last in rows:
            messages, facts = unfinished.get(dialogue) or unfinished.setdefault(dialogue, ([], {}))
            messages.append((speaker, text, True))
            if persona:
                facts.update(dict.fromkeys(persona))  # it may be repeated on every row
            if is_last:
                del unfinished[dialogue]
                yield speakers.dialogue(messages, tuple(facts))
        for messages, facts in unfinished.values():  # only if two ids had one hash
            yield speakers.dialogue(messages, tuple(facts))
