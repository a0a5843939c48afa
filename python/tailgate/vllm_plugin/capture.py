"""A profile inside one worker, which is where the GPU is. The engine core calls begin() and end() there.

Neither raises: one worker's exception would leave the others' answers in vLLM's queues.
"""

import threading
from typing import Any

Answer = tuple[int, str | None]  # the steps captured, and what went wrong


class Cuda:
    """Nsight Systems records from start to stop under `--capture-range=cudaProfilerApi`."""

    def __init__(self, device: Any) -> None:
        import torch

        if device.type != "cuda":
            raise RuntimeError(f"a profile needs a CUDA device, and this one is {device.type}")
        self.cuda: Any = torch.cuda
        self.device = device

    def switch(self, on: bool) -> None:
        with self.cuda.device(self.device):
            try:
                self.cuda.synchronize()
            finally:
                (self.cuda.profiler.start if on else self.cuda.profiler.stop)()


class Recording:
    """Wraps the model runner's two calls of a step in one NVTX range, until it stops."""

    def __init__(self, worker: Any, steps: range, seconds: float) -> None:
        self.gpu, self.runner, self.steps = Cuda(worker.device), worker.model_runner, steps
        self.execute, self.sample = self.runner.execute_model, self.runner.sample_tokens
        self.own = {name: vars(self.runner).get(name) for name in ("execute_model", "sample_tokens")}
        self.count = 0
        self.range: int | None = None
        self.error: str | None = None
        self.lock = threading.RLock()
        self.gpu.switch(True)
        self.on = True
        self.runner.execute_model, self.runner.sample_tokens = self.on_execute, self.on_sample
        # An idle engine calls no worker, so the worker keeps the deadline itself.
        self.timer = threading.Timer(seconds, self.stop, ["the time ran out"])
        self.timer.daemon = True
        self.timer.start()

    def on_execute(self, output: Any, *args: Any, **kwargs: Any) -> Any:
        if output.total_num_scheduled_tokens and not kwargs.get("dummy_run"):
            self.mark(f"tailgate step {self.steps.start + self.count}")
        return self.execute(output, *args, **kwargs)

    def on_sample(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.sample(*args, **kwargs)
        finally:
            self.mark(None)

    def mark(self, name: str | None) -> None:
        """Ends the open range, and begins the named one."""
        with self.lock:
            try:
                ending, self.range = self.range, None
                if ending is not None:
                    self.gpu.cuda.nvtx.range_end(ending)
                if name and self.on:
                    self.range = self.gpu.cuda.nvtx.range_start(name)
                    self.count += 1
            except Exception as failure:
                self.error = self.error or f"NVTX failed: {failure}"

    def stop(self, error: str | None = None) -> None:
        with self.lock:
            if not self.on:
                return
            self.on, self.error = False, self.error or error
            self.timer.cancel()
            self.mark(None)
            for name, method in self.own.items():
                if method:
                    setattr(self.runner, name, method)
                else:
                    delattr(self.runner, name)
            self.gpu.switch(False)


def begin(worker: Any, steps: range, seconds: float) -> Answer:
    end(worker)
    try:
        worker.tailgate_recording = Recording(worker, steps, seconds)
    except Exception as failure:
        return 0, str(failure)
    return 0, None


def end(worker: Any) -> Answer:
    recording = vars(worker).pop("tailgate_recording", None)
    if not recording:
        return 0, "it was not recording"
    try:
        recording.stop()
    except Exception as failure:
        return recording.count, f"the profiler did not stop: {failure}"
    return recording.count, recording.error
