"""What every side does alike: takes a request, warms up, times, and answers."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
# Does the job, or with True only enough of it to warm up. Gives the seconds that count, and the outputs.
Work = Callable[[bool], tuple[float, Record]]


def answer(function: Callable[[Record], Record]) -> None:
    """Through a file, because libraries print to standard output."""
    file = Path(sys.argv[1])
    file.write_text(json.dumps(function(json.loads(file.read_text()))))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure(work: Work, request: Record, short_warm_up: bool) -> Record:
    """The first call's excess is its time less that of the same call when warm: compilation, mostly."""
    start_up = time.time() - request["started"]
    first, _ = work(short_warm_up)
    warm = work(True)[0] if short_warm_up else None
    timings = [work(False) for _ in range(request["inputs"]["repeats"])]
    seconds = statistics.median(each for each, _ in timings)
    return timings[-1][1] | {
        "seconds": seconds,
        "all_seconds": [each for each, _ in timings],
        "start_up_seconds": start_up,
        "first_call_extra_seconds": max(0, first - (warm or seconds)),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def batches(items: list, size: int) -> list[list]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def through_marker(tokens: list[int], marker: int) -> list[int]:
    return tokens[: tokens.index(marker) + 1] if marker in tokens else tokens
