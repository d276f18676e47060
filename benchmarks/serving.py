"""The latency, rate and memory of `maskrl serve`, beside an empty route of the same server.

One client on loopback sends a request at a time, over one connection.
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import psutil

import maskrl
from benchmarks.taxi import taxi_id

REQUEST = json.dumps({"obs": 314, "info": {"action_mask": [1, 1, 0, 0, 0, 0]}}).encode()
TURNS = 5


@contextmanager
def server(folder: str) -> Iterator[tuple[http.client.HTTPConnection, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "maskrl", "serve", folder, "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
                wait_for(connection)
                yield connection, psutil.Process(process.pid)
        finally:
            process.terminate()


def wait_for(connection: http.client.HTTPConnection) -> None:
    for _ in range(600):
        try:
            return connection.connect()
        except ConnectionRefusedError:
            time.sleep(0.2)
    raise TimeoutError("The server has not started.")


def latencies(
    connection: http.client.HTTPConnection, route: str, body: bytes | None, count: int
) -> np.ndarray:
    seconds = np.empty(count)
    for index in range(count):
        started = time.perf_counter()
        connection.request("GET" if body is None else "POST", route, body)
        response = connection.getresponse()
        response.read()
        seconds[index] = time.perf_counter() - started
        assert response.status == 200
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    count = parser.parse_args().requests // TURNS
    with tempfile.TemporaryDirectory() as folder:
        maskrl.PPO(taxi_id(), seed=0, progress=False).learn(1).policy.save(folder)
        with server(folder) as (connection, process):
            for turn in range(1, TURNS + 1):
                empty = latencies(connection, "/health", None, count // 4)
                acting = latencies(connection, "/act", REQUEST, count)
                median, slowest = 1000 * np.percentile(acting, [50, 99])
                print(
                    f"after {turn * count:,}: {1 / acting.mean():,.0f} a second, "
                    f"{empty.mean() / acting.mean():.2f} of the empty route's; "
                    f"median {median:.2f} ms, 99% within {slowest:.2f} ms; "
                    f"{process.memory_info().rss / 1e6:.1f} MB"
                )


if __name__ == "__main__":
    main()
