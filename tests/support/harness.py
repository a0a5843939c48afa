"""Starts the real binary, as daemon and as simulated engines, and talks to it over HTTP."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from ports import free_port

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()
TAILGATE = BUILD / "tailgate"
PATIENCE = 30

VLLM_GENERATE, SGLANG_GENERATE = "/inference/v1/generate", "/generate"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES, SKYRL_GENERATE = "/v1/responses", "/v1/messages", "/skyrl/v1/generate"


def program(name):
    """The path of a program that a test needs. Without it the test is skipped, except in CI, where it fails."""
    found = shutil.which(name)
    if not found and os.environ.get("CI"):
        pytest.fail(f"{name} is not installed")
    return found or pytest.skip(f"NOT TESTED: {name} is not installed")


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def occupy(path, create):
    """Calls `create` on the path. A file that the daemon is writing there is waited out."""

    def attempt():
        with contextlib.suppress(FileExistsError):
            create(path)
            return True

    wait_for(attempt)


def block_with_fifo(path):
    """Whoever opens the path next hangs, as on a stalled disk."""
    occupy(path, os.mkfifo)


def clean_environment(**settings):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TAILGATE_")}
    return kept | {f"TAILGATE_{name.upper()}": str(value) for name, value in settings.items()}


def run(*arguments, **settings):
    """A command that ends by itself."""
    command = [TAILGATE, *map(str, arguments)]
    return subprocess.run(command, env=clean_environment(**settings), capture_output=True, text=True, timeout=PATIENCE)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes
    complete: bool = True

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def frames(self):
        events = [line.removeprefix(b"data: ") for line in self.body.split(b"\n") if line.startswith(b"data:")]
        return [json.loads(event) for event in events if event != b"[DONE]"]


class Server:
    def __init__(self, url):
        self.url = url
        self.address = (urlsplit(url).hostname, urlsplit(url).port)
        self.headers = {}

    def send(self, method, path, body=None, headers=None):
        """Sends a request, and returns the connection to read its reply from."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json"} | self.headers | (headers or {}))
        return connection

    def get(self, path, headers=None):
        return receive(self.send("GET", path, None, headers))

    def post(self, path, body=b"{}", headers=None):
        return receive(self.send("POST", path, body, headers))

    def post_all(self, path, bodies, at_once=32):
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda body: self.post(path, body), bodies))

    def connect(self):
        return socket.create_connection(self.address, timeout=PATIENCE)


def receive(connection):
    try:
        response = connection.getresponse()
        try:
            return Reply(response.status, response.headers, response.read())
        except http.client.IncompleteRead as broken:
            return Reply(response.status, response.headers, broken.partial, complete=False)
    finally:
        connection.close()


class Process:
    def __init__(self, command, log, environment=None, **options):
        self.log_path = log
        with log.open("ab") as errors:
            command = [str(word) for word in command]
            self.popen = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, **options)

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def first_line(self):
        line = self.popen.stdout.readline().decode().strip()
        assert line, f"it did not start: {self.log}"
        return line

    def wait(self):
        status = self.popen.wait(PATIENCE)
        self.popen.stdout.close()
        return status

    def kill(self):
        self.popen.kill()
        self.wait()

    def stop(self):
        """Under the sanitizers, a clean exit also means no leak."""
        if self.popen.returncode is not None:
            return
        self.popen.send_signal(signal.SIGCONT)
        self.popen.terminate()
        try:
            wait_for(lambda: self.popen.poll() is not None or "the stop also waits" in self.log, "its exit")
            self.popen.terminate()  # This ends its wait for a trainer's update that the test has left open.
            assert (status := self.wait()) == 0, f"exit status {status}\n{self.log}"
        finally:
            self.popen.kill()


class SimulatedEngine(Server):
    def __init__(self, url, process):
        super().__init__(url)
        self.process = process

    @property
    def state(self):
        return self.get("/sim/state").json

    def fault(self, faults):
        assert self.post("/sim/faults", faults.encode()).status == 200


class Daemon(Server):
    def __init__(self, process, state_dir, token):
        super().__init__(process.first_line().removeprefix("listening on "))
        self.process, self.state_dir = process, state_dir
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    @property
    def status(self):
        return self.get("/tailgate/v1/status").json

    @property
    def states(self):
        return [replica["state"] for replica in self.status["replicas"]]

    def await_status(self, **expected):
        wait_for(lambda: expected.items() <= self.status.items(), f"the status {expected}")

    def await_log(self, text):
        """A thread of its own writes the log, so a line can come after the reply that it belongs to."""
        wait_for(lambda: text in self.process.log, f"{text!r} in the log")

    def await_states(self, *states):
        wait_for(lambda: self.states == list(states), f"the states {states}")

    def traces(self, **filters):
        reply = self.get(f"/tailgate/v1/traces?{urlencode(filters)}")
        assert reply.status == 200 and reply.complete, reply.body
        return [json.loads(line) for line in reply.body.splitlines()]

    def await_waves(self, count):
        return wait_for(lambda: len(waves := self.traces(kind="wave")) >= count and waves, f"{count} wave records")

    def sync(self, version, path=None, **more):
        request = {"version": version, "method": "disk", "path": str(path or f"/weights/{version}"), "mode": "drain"}
        return self.post("/tailgate/v1/sync", request | more)

    def metric(self, series):
        return float(re.search(rf"^{re.escape(series)} (\S+)$", self.get("/metrics").body.decode(), re.M)[1])


class Lab:
    """Everything that one test starts. It all stops when the test ends."""

    def __init__(self, folder):
        self.folder, self.processes, self.cleanups = folder, [], []

    def spawn(self, command, environment=None, **options):
        process = Process(command, self.folder / f"{len(self.processes)}.log", environment, **options)
        self.processes.append(process)
        return process

    def engines(self, count=1, **flags):
        port = free_port(count) if count <= 8 else 0  # A test that kills its engine needs the port to stay closed.
        flags = {"listen": port, "speed": 5000, "median_tokens": 40, "count": count} | flags
        words = [word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value)]
        process = self.spawn([TAILGATE, "engine", *words], clean_environment())
        return [SimulatedEngine(url, process) for url in process.first_line().split(",")]

    def engine(self, **flags):
        return self.engines(1, **flags)[0]

    def daemon(self, engines, detect=True, popen=None, **settings):
        urls = ",".join(getattr(engine, "url", engine) for engine in engines)
        defaults = {"listen": 0, "engines": urls, "poll_interval": "50ms", "state_dir": self.folder / "state"}
        settings = defaults | settings
        process = self.spawn([TAILGATE, "serve"], clean_environment(**settings), **(popen or {}))
        daemon = Daemon(process, Path(settings["state_dir"]), settings.get("token"))
        if detect:
            wait_for(lambda: "detecting" not in daemon.states, "detection")
        return daemon

    def checkpoint(self, name):
        """A folder that the daemon can see, with a weight file in it."""
        (folder := self.folder / name).mkdir(parents=True)
        (folder / "model.safetensors").write_text(name)
        return folder

    def close(self):
        failures = []
        for stop in [process.stop for process in reversed(self.processes) if process.popen.args[0] == str(TAILGATE)]:
            try:
                stop()
            except (AssertionError, subprocess.TimeoutExpired) as failure:
                failures.append(failure)
        for cleanup in self.cleanups:
            cleanup()
        for process in self.processes:
            process.kill()
            print(f"--- {' '.join(process.popen.args[:2])}\n{process.log[-4000:]}")
        assert not failures, failures[0]


def body_for(route, prompt=(11, 12, 13), max_tokens=2000, **sampling):
    """A request in the route's own dialect. `stream` and `top` go to the top level."""
    top = {"stream": sampling.pop("stream", False)} | sampling.pop("top", {})
    if route in (VLLM_GENERATE, SKYRL_GENERATE):
        return {"token_ids": list(prompt), "sampling_params": {"max_tokens": max_tokens} | sampling} | top
    if route == SGLANG_GENERATE:
        return {"input_ids": list(prompt), "sampling_params": {"max_new_tokens": max_tokens} | sampling} | top
    if route == COMPLETIONS:
        return {"model": "simulated", "prompt": list(prompt), "max_tokens": max_tokens} | sampling | top
    messages = [{"role": "user", "content": f"question {prompt}"}]
    if route == RESPONSES:
        return {"model": "simulated", "input": messages, "max_output_tokens": max_tokens} | sampling | top
    limit = "max_tokens" if route == MESSAGES else "max_completion_tokens"
    return {"model": "simulated", "messages": messages, limit: max_tokens} | sampling | top


def lasting(tokens):
    """The header that tells a simulated engine how long a sample is."""
    return {"X-Sim-Tokens": str(tokens)}
