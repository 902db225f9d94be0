"""Starts real inference servers on loopback, and ends them again."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import httpx

from deployed.gguf_files import llama_program


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, ready, **options):
    """Yields the address, once the route `ready` answers."""
    address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            while not _answers(address + ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(log.read()[-2000:].decode(errors="replace"))
                time.sleep(0.05)
            yield address
        finally:
            process.terminate()
            try:
                process.wait(10)
            finally:
                process.kill()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def llama_server(file, *arguments, threads=1):
    port = free_port()
    command = [llama_program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port]
    options = ["--threads", threads, "--ctx-size", 2048, "--cache-ram", 0, "--offline", *arguments]
    return serving([*command, *options], port, "/health")
