"""Real processes that join each other on loopback, each with its own cache, as hosts have their own disks."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import fake_bucket
import numpy as np
import pytest
from fake_bucket import BUCKET
from support import read_lines, tiny_flags, write_splits

from jaxdialog import cli, families, likelihood, loading
from jaxdialog.data.corpus import Corpus

# Dropout, and microbatches that do not come out even. The rate is so high that validation soon gets worse.
SETTINGS = {
    "model.layers": 1,
    "model.dropout": 0.1,
    "data.tokenizer": "char",
    "data.vocab_size": 264,  # reached by any number of dialogues, so the decoder is compiled once
    "data.max_context": 16,
    "data.max_reply": 16,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "train.batch_size": 11,
    "train.microbatch_size": 1,
    "train.log_every": 1,
}
STOPS_EARLY = {"train.steps": 40, "train.validate_every": 2, "train.patience": 1, "report.decoders": "topk:3"}


def dialogues(count, reply="It is {}."):
    return [[f"Is it {n:03}?", reply.format(f"{n * n % 97:02}")] for n in range(count)]


class Host:
    def __init__(self, folder, commands, environment):
        folder.mkdir(exist_ok=True)
        self._out, self._err = folder / "out", folder / "err"
        inherited = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        own = {
            "JAXDIALOG_CLUSTER": "none",
            "JAXDIALOG_CACHE": str(folder / "cache"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "JAX_COMPILATION_CACHE_DIR": str(folder.parent / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        with self._out.open("w") as out, self._err.open("w") as err:
            arguments = [sys.executable, __file__, json.dumps(commands)]
            self.process = subprocess.Popen(
                arguments, env=inherited | own | environment, stdout=out, stderr=err, cwd=folder
            )

    out = property(lambda self: self._out.read_text())
    err = property(lambda self: re.sub(r"(?m)^.*(Gloo\] Rank|connected peer ranks).*\n|^\n", "", self._err.read_text()))

    def ends_with(self, status):
        assert self.process.wait(300) == status, self.err
        assert "Traceback" not in self.err, self.err
        return self


@contextlib.contextmanager
def job(folder, commands, environment=None, count=2):
    """Hosts of four devices, each of which runs the commands in turn."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    together = {"JAXDIALOG_COORDINATOR": address, "JAXDIALOG_PROCESSES": "2", "JAX_NUM_CPU_DEVICES": "4"}
    hosts = []
    try:
        for number in range(count):
            own = together | {"JAXDIALOG_PROCESS_ID": str(number)} if count > 1 else {}
            hosts.append(Host(folder / f"host{number}", commands, own | (environment or {})))
        yield hosts
    finally:
        for host in hosts:
            host.process.kill()
            host.process.wait()


def wait_for_steps(leader, count):
    deadline = time.monotonic() + 300
    while leader.err.count("tokens/s") < count:
        assert leader.process.poll() is None and time.monotonic() < deadline, leader.err
        time.sleep(0.01)


def assert_same_lines(lines, expected):
    assert [line["step"] for line in lines] == [line["step"] for line in expected]
    for key in ("loss", "grad_norm", "valid_loss"):
        np.testing.assert_allclose(*([line.get(key, 0) for line in each] for each in (lines, expected)), rtol=1e-3)


def measured(run):
    loaded = loading.load_model(run)
    store = Corpus(loaded.config.data).stores(loaded.tokenizer)["test"]
    result, reply_bytes = likelihood.measure(loaded, families.build_layout(loaded.config).rows(store, "all"))
    return [result.nll, result.tokens, reply_bytes]


def test_two_hosts_of_four_devices_train_validate_stop_early_and_sample_as_one_device_does(tmp_path, succeeds):
    def flags(count, run):
        return [*tiny_flags(tmp_path / f"data{count}", tmp_path / f"{run}{count}", SETTINGS | STOPS_EARLY), "--json"]

    commands = []
    for count in (1, 3, 101):
        write_splits(tmp_path / f"data{count}", dialogues(count), dialogues(count, "No, not {}!"))
        commands += [["train", *flags(count, "two"), "--config.train.fsdp=8"], ["measure", f"{tmp_path}/two{count}"]]
    with job(tmp_path, commands, {"JAXDIALOG_EXPECT": "cpu:8"}) as (leader, other):
        assert leader.ends_with(0).err.count("8 x cpu in 2 processes, mesh replica=1 fsdp=8") == 3
        assert other.ends_with(0).out == other.err == ""
    assert not any(tmp_path.glob("compiled/*train_step*"))  # read back, it would hang now and then

    results = iter(map(json.loads, leader.out.splitlines()))
    for count in (1, 3, 101):
        report, expected = next(results), json.loads(succeeds("train", *flags(count, "one")).out)
        lines = read_lines(tmp_path / f"two{count}/metrics.jsonl")
        assert_same_lines(lines, read_lines(tmp_path / f"one{count}/metrics.jsonl"))
        assert lines[-1]["step"] < 40 and report["examples"] == count and report["step"] == expected["step"]
        assert report["rows"] == expected["rows"]
        tokens = len("No, not 00!") * count
        nll = np.log(expected["ppl"]) * (tokens + count)
        assert next(results) == [pytest.approx(nll, rel=1e-3), tokens + count, tokens]


def test_a_run_in_a_bucket_survives_a_sigterm_and_a_dead_host_and_ends_on_one_device(tmp_path, succeeds):
    data = write_splits(tmp_path / "data", dialogues(101), dialogues(3))
    settings = SETTINGS | {"train.steps": 1000, "train.validate_every": 1000}

    def train(changes):
        return ["train", *tiny_flags(f"gs://{BUCKET}/data", f"gs://{BUCKET}/run", settings | changes)]

    def saved():
        return [
            int(name.split("/")[2])
            for name in bucket.names("run/checkpoints/")
            if name.count("/") == 3 and "commit" in name
        ]

    with fake_bucket.serving() as bucket:
        for file in data.iterdir():
            bucket.put(f"data/{file.name}", file.read_bytes())
        environment = bucket.environment(tmp_path) | {"JAXDIALOG_CACHE": f"gs://{BUCKET}/cache"}

        with job(tmp_path, [train({"train.fsdp": 8})], environment) as (leader, other):
            wait_for_steps(leader, 2)
            other.process.terminate()
            last_lines = {host.ends_with(143).err.splitlines()[-1] for host in (leader, other)}
        first = max(saved())
        assert 2 <= first < 200 and last_lines == {f"Saved step {first}. Run the same command to go on."}
        # The leader alone read the dialogues, and the other host took its tokens from the bucket.
        assert {path.name for path in (tmp_path / "host1/cache/jaxdialog").glob("*")} == {"tokens", "rows"}
        assert any(name.startswith("cache/tokens/") for name in bucket.reads)

        with job(tmp_path, [train({"train.fsdp": 8, "train.save_every": 4})], environment) as (leader, other):
            wait_for_steps(leader, 9)
            other.process.kill()
            assert leader.process.wait(300) in (134, -signal.SIGABRT), leader.err
        second = max(saved())
        assert second > first

        bucket.put("run/checkpoints/900/progress/metadata", b"{}")  # a save that was cut short
        bucket.reads.clear()
        last = {"train.steps": second + 12}
        commands = [train(last), ["evaluate", f"--model=gs://{BUCKET}/run", "--decoder=none", "--json"]]
        (tmp_path / "new").mkdir()
        with job(tmp_path / "new", commands, environment, count=1) as (alone,):
            assert f"Resuming from step {second}." in alone.ends_with(0).err
        assert not any(name.startswith("data/") for name in bucket.reads)
        assert {name.split("/")[2] for name in bucket.names("run/checkpoints/")} == {str(second + 12)}
        assert bucket.names("run/tensorboard/")
        for name in bucket.names("run/"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(bucket.objects[name][0])

    expected = json.loads(succeeds("train", *tiny_flags(data, tmp_path / "unbroken", settings | last), "--json").out)
    assert_same_lines(*(read_lines(tmp_path / run / "metrics.jsonl") for run in ("run", "unbroken")))
    copied = succeeds("evaluate", f"--model={tmp_path}/run", f"--config.data.path={data}", "--decoder=none", "--json")
    for text in (copied.out, alone.out.splitlines()[-1]):
        assert json.loads(text)["ppl"] == pytest.approx(expected["ppl"], rel=1e-3)


@pytest.mark.parametrize(
    ("data", "run", "advice"),
    [
        ("{}/data", "run", "run is not the same folder on every host"),
        ("{}/nowhere", "{}/run", "There is no file or folder"),  # which the leader alone finds out
    ],
)
def test_a_mistake_ends_every_host_with_one_line(tmp_path, data, run, advice):
    write_splits(tmp_path / "data", dialogues(3))
    with job(tmp_path, [["train", *tiny_flags(data.format(tmp_path), run.format(tmp_path))]]) as hosts:
        for host in hosts:
            (line,) = host.ends_with(1).err.splitlines()
            assert advice in line


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        if command[0] == "measure":
            print(json.dumps(measured(command[1])), flush=True)
        elif status := cli.main(command):
            sys.exit(status)
