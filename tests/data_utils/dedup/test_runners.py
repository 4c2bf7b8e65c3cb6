"""Dask, on loopback, and runs that are killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from distributed import Client, WorkerPlugin
from texts import families, prose, read, run

from data_utils.dedup import runners
from data_utils.dedup.rows import inputs
from data_utils.errors import DataError

pytestmark = pytest.mark.slow

ROWS = [" ".join(tokens) for tokens in families(5)] + [f"{prose(row, 3)} {prose('same', 9)}" for row in range(9)]


@pytest.fixture
def expected(monkeypatch):
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 20_000)
    return run(ROWS, threads=1)


def test_workers_give_the_same_rows_and_listen_on_loopback_alone(expected, monkeypatch):
    listening, results = set(), runners.DaskRunner._results

    def watched(*arguments):
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            listening.update(each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")
        return results(*arguments)

    monkeypatch.setattr(runners.DaskRunner, "_results", watched)
    environment = dict(os.environ)
    result = run(None, workers=2)
    assert dict(os.environ) == environment
    assert (result.rows, result.log) == (expected.rows, expected.log)
    assert listening == {"127.0.0.1"}


def test_a_joined_cluster_outlives_a_killed_worker_and_gets_no_text(expected, tmp_path):
    marker, seen = tmp_path / "killed", tmp_path / "seen"

    class KillOnce(WorkerPlugin):
        def setup(self, worker):
            self.worker, self.finished = worker, 0

        def transition(self, key, start, finish, **_):
            import pickle

            if finish == "memory":
                with seen.open("ab") as file:
                    file.write(pickle.dumps([self.worker.state.tasks[key].run_spec, self.worker.data[key]]))
                self.finished += 1
                if self.finished == 3 and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

    with runners.local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        client.register_plugin(KillOnce())
        result = run(None, cluster=cluster.scheduler_address, work_dir=f"file://{tmp_path}/shared")
        with pytest.raises(DataError, match="cannot see memory://"):
            run(None, cluster=cluster.scheduler_address, work_dir="memory://only-here")
    assert marker.exists()
    assert (result.rows, result.log) == (expected.rows, expected.log)
    exchanged = seen.read_bytes()
    assert b"hash_block" in exchanged
    assert not any(row[:20].encode() in exchanged for row in ROWS)


KILLED_RUN = """
import os, sys
from data_utils.dedup import store
from data_utils.dedup.rows import inputs
from training.cli import main

inputs.BLOCK_BYTES, written, write = 20_000, [], store.write_arrays

def write_and_die(url, *arguments):
    write(url, *arguments)
    written.extend([url] * (sys.argv[1] in url))
    if len(written) == 3:
        os.kill(os.getpid(), 9)

store.write_arrays = write_and_die
main(["dedup", "in.jsonl", "--output", "again.jsonl", "--threads", "1"])
"""


@pytest.mark.parametrize("during", ["/signatures/", ".minhash"])
def test_a_killed_run_resumes_from_its_finished_shards(during, expected, caplog):
    assert subprocess.run([sys.executable, "-c", KILLED_RUN, during]).returncode == -signal.SIGKILL
    assert not Path("again.jsonl").exists()
    finished = len(list(Path().glob(".dedup-*/signatures/*")))
    caplog.set_level("INFO", "data_utils")
    assert run(None, output="again.jsonl").log == expected.log
    assert f"Resuming: {finished} of" in caplog.text
    assert read("again.jsonl") == expected.rows
    assert [path.name for path in Path().glob(".*") if not path.name.endswith(".dedup.json")] == []


def test_an_input_that_was_edited_after_a_kill_is_read_again(expected):
    subprocess.run([sys.executable, "-c", KILLED_RUN, ".minhash"])
    times, content = Path("in.jsonl").stat(), Path("in.jsonl").read_text()
    Path("in.jsonl").write_text(content.replace(ROWS[0], ROWS[0][::-1], 1))
    os.utime("in.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run(None, output="again.jsonl").rows == run(None).rows != expected.rows
