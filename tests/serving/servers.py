"""A real server on loopback, and a client of it."""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial

import pytest
import uvicorn

import maskrl
from maskrl.serving.app import make_app
from maskrl.serving.reloading import ServedPlayer
from maskrl.spec.spaces import plain


def send(port, route, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        text = body if isinstance(body, str | None) else json.dumps(plain(body))
        connection.request("GET" if body is None else "POST", route, text, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def serving(player, folder, token=None):
    """Yield a function that sends a request, and the `ServedPlayer`."""
    player.save(folder)
    served = ServedPlayer(folder, partial(maskrl.load, folder))
    server = uvicorn.Server(uvicorn.Config(make_app(served, token, 20_000), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Otherwise each answer on a connection that is kept open waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield partial(send, listener.getsockname()[1]), served
        finally:
            server.should_exit = True
            thread.join()


def ask_a_server(arguments, route, request):
    """Run `maskrl` with these arguments on a free port, and send it one request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "maskrl", *arguments, "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    return send(port, f"/{route}", request)
                except ConnectionRefusedError:
                    time.sleep(0.1)
            pytest.fail("The server did not start.")
        finally:
            server.terminate()
