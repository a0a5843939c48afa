"""redis-server and llama-server, started for one test."""

import contextlib
import os
import signal

import redis
from harness import Server, free_port, program, wait_for
from tiny_model import write_model


class Redis:
    def __init__(self, lab, *options, password=None):
        self.lab, self.options, self.port = lab, options, free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, password=password)
        self.start()

    def start(self):
        command = [program("redis-server"), "--port", self.port, "--bind", "127.0.0.1", "--save", ""]
        self.process = self.lab.spawn([*command, "--dir", self.lab.folder, "--logfile", "/dev/stderr", *self.options])
        wait_for(self.answers, "redis-server")

    def answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Llama(Server):
    """Serves the tiny model as `tiny`: alone, or as a router over a folder."""

    def __init__(self, lab, router=False, seed=1, slots=2, spelling=False):
        super().__init__(f"http://127.0.0.1:{free_port()}")
        self.model = write_model(lab.folder / f"models-{self.address[1]}" / "tiny.gguf", seed, spelling)
        source = ["--models-dir", self.model.parent] if router else ["--model", self.model, "--alias", "tiny"]
        options = ["--threads", 1, "--parallel", slots, "--ctx-size", 1024 * slots, "--metrics", "--offline"]
        command = [program("llama-server"), *source, "--host", "127.0.0.1", "--port", self.address[1], *options]
        environment = os.environ | {"LLAMA_CACHE": str(lab.folder / "cache"), "HF_HOME": str(lab.folder / "cache")}
        self.process = lab.spawn(command, environment, start_new_session=True)
        lab.cleanups.append(self.kill)
        wait_for(self.answers, "llama-server")

    def answers(self):
        with contextlib.suppress(OSError):
            return self.get("/health").status == 200

    def kill(self):
        """With the children that a router starts."""
        if self.process.popen.returncode is None:
            os.killpg(self.process.popen.pid, signal.SIGKILL)
            self.process.wait()
