"""Starts real servers on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(arguments, working_directory, **environment):
    """Run ``python -m`` with `arguments`, substituting a free port for "{port}"."""
    port = find_free_port()
    command = [sys.executable, "-m", *(argument.format(port=port) for argument in arguments)]
    limits = httpx.Limits(max_keepalive_connections=0)  # So that requests reach every worker.
    with (
        subprocess.Popen(command, cwd=working_directory, env=os.environ | environment) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=300, limits=limits, trust_env=False
        ) as client,
    ):
        try:
            deadline = time.monotonic() + 300
            while True:
                assert server.poll() is None
                assert time.monotonic() < deadline
                with suppress(httpx.TransportError):
                    client.get("/")
                    break
                time.sleep(0.1)
            yield client, server.pid
        finally:
            server.terminate()
