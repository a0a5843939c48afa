"""A vLLM plugin of the tests. While the file CUDA_STAND_IN exists, a profile's CUDA calls are written to it."""

import os
from pathlib import Path

from fake_cuda import fake_cuda


def register():
    from tailgate.vllm_plugin.capture import Cuda

    path, real = Path(os.environ["CUDA_STAND_IN"]), Cuda.__init__

    def note(call):
        with path.open("a") as file:
            print(call, file=file)

    def choose(self, device):
        if not path.exists():
            return real(self, device)
        self.cuda, self.device = fake_cuda(note), device

    Cuda.__init__ = choose
