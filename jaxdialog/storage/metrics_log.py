"""metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from jaxdialog.errors import UserError
from jaxdialog.storage.files import replacing


def _read(file: Path) -> Iterator[dict[str, Any]]:
    """What follows the last line break is a line that was cut short."""
    for number, text in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else [], 1):
        if text.strip():
            try:
                line = json.loads(text)
                yield line | {"step": int(line["step"]), "time": float(line["time"])}
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{file}, line {number}: not a line that training wrote; remove it.") from None


@contextlib.contextmanager
def metrics_log(run: Path, last_kept_step: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that appends a line. Lines past the checkpoint are dropped first: their steps come again."""
    file = run / "metrics.jsonl"
    kept = [line for line in _read(file) if line["step"] <= last_kept_step]
    with replacing(file, "w") as stream:
        stream.writelines(json.dumps(line) + "\n" for line in kept)

    (run / "tensorboard").mkdir(exist_ok=True)
    # The library's SummaryWriter works in a thread, where a full disk would go unreported.
    events = RecordWriter(str((run / "tensorboard" / "events.out.tfevents.jaxdialog").absolute()))
    with contextlib.closing(events), file.open("a") as stream:

        def write_event(line: dict[str, Any]) -> None:
            values = [Summary.Value(tag=key, simple_value=line[key]) for key in line if key not in ("step", "time")]
            event = Event(wall_time=line["time"], step=line["step"], summary=Summary(value=values))
            events.write(event.SerializeToString())

        def write_line(line: dict[str, Any]) -> None:
            line = line | {"time": round(time.time(), 3)}
            print(json.dumps(line), file=stream, flush=True)
            write_event(line)
            events.flush()

        events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for line in kept:
            write_event(line)
        yield write_line
