"""Two torchrun nodes on the loopback interface."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

_SECONDS = 300


def wait_for_rows(run, rows, *processes):
    log, deadline = run / "metrics.jsonl", time.monotonic() + _SECONDS
    while not (log.exists() and log.read_text().count("\n") >= rows):
        assert time.monotonic() < deadline
        assert all(process.poll() is None for process in processes)
        time.sleep(0.01)


def ends(process, seconds=20):
    deadline = time.monotonic() + seconds
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def _end(node):
    with suppress(psutil.NoSuchProcess):
        if node.poll() is None:
            for process in (*psutil.Process(node.pid).children(recursive=True), node):
                process.kill()


def run_on_two_nodes(arguments, run, kill_after):
    """Kills the second node's worker once the log has so many rows. Returns what each node printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--max-restarts=1",
    ]
    command += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--rdzv-id=run",
        "--local-addr=127.0.0.1",
    ]
    variables = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    logs, nodes = [run.with_name(f"node-{number}.log") for number in range(2)], []
    with ExitStack() as stack:
        for log in logs:
            file = stack.enter_context(log.open("wb"))
            nodes.append(
                subprocess.Popen(
                    [*command, "-m", "parelm", *arguments], stdout=file, stderr=file, env=variables
                )
            )
            stack.callback(_end, nodes[-1])
        wait_for_rows(run, kill_after, *nodes)
        (worker,) = psutil.Process(nodes[1].pid).children()
        worker.kill()
        assert [node.wait(_SECONDS) for node in nodes] == [0, 0], logs[0].read_text() + logs[1].read_text()
    return [log.read_text() for log in logs]
