"""Times `jaxdialog serve` on loopback: the same greedy requests from one client, and then from 16 at once.

    python tools/benchmark_server.py --model=runs/dailydialog-small

Other flags, such as --dtype, go to the server. The requests are contexts from the demo corpus.
"""

import argparse
import functools
import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONTEXTS = Path(__file__).parents[1] / "configs/demo_corpus/test.jsonl"
CLIENTS = 16
JAXDIALOG = [sys.executable, "-c", "from jaxdialog.cli import main; raise SystemExit(main())"]


def bodies(count: int) -> list[str]:
    records = map(json.loads, CONTEXTS.read_text(encoding="utf-8").splitlines())
    openings = dict.fromkeys(record[0] for record in records if isinstance(record, list))
    return [
        json.dumps({"messages": [{"role": "user", "content": opening}], "decoder": "greedy"})
        for opening in itertools.islice(itertools.cycle(openings), count)
    ]


def reply(port: int, body: str) -> tuple[str, int]:
    """A bare client, because it shares the machine with the server."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    answer = json.load(connection.getresponse())
    connection.close()
    if "error" in answer:
        sys.exit(answer["error"]["message"])
    return answer["choices"][0]["message"]["content"], answer["usage"]["completion_tokens"]


def timed(port: int, requests: list[str], clients: int) -> tuple[float, list[tuple[str, int]]]:
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(functools.partial(reply, port), requests))
        return len(requests) / (time.perf_counter() - start), replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", type=int, default=256, help="in each measurement (default: 256)")
    flags, server_flags = parser.parse_known_args()
    requests = bodies(flags.requests)

    command = [*JAXDIALOG, "serve", f"--model={flags.model}", *server_flags]
    command += ["--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"JAXDIALOG_API_KEY": ""}
    ) as run:
        try:
            if not (address := re.search(r"http://127.0.0.1:(\d+)", run.stdout.readline())):
                sys.exit("The server did not start.")
            port = int(address[1])
            for clients in (CLIENTS, 1):  # compiles whatever these requests need
                timed(port, requests, clients)
            (alone, expected), (together, actual) = (timed(port, requests, clients) for clients in (1, CLIENTS))
        finally:
            run.terminate()

    same = sum(one == other for one, other in zip(expected, actual, strict=True))
    print(f"{len(requests)} requests, {sum(tokens for _, tokens in expected) / len(requests):.1f} tokens a reply")
    print(f"1 client:   {alone:.1f} replies/s\n{CLIENTS} clients: {together:.1f} replies/s, {together / alone:.2f}x")
    print(f"{same} of {len(requests)} replies are the same both ways")
    if same < len(requests):
        sys.exit("Some replies differ. In bfloat16, rounding can break a near tie; try --dtype=float32.")


if __name__ == "__main__":
    main()
