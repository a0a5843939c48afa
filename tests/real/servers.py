"""Real vLLM and SGLang servers on the CPU, bound to loopback, with telemetry and the model hub switched off."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import tomllib
from harness import ROOT, Server, clean_environment, free_port
from releases import RELEASES, install, kind_of

__all__ = ["ADMIN_KEY", "RELEASES", "RealEngine", "environment_of"]

HERE = Path(__file__).parent
ADMIN_KEY = "admin-secret"
STARTING_SECONDS = 900

COMMON_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
VARIABLES = {
    "vllm": {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Being set at all, it lets two ranks share a NUMA node.
        "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "cache"),
    },
    "sglang": {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"},
    "vllm-0.35.0": {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # With no visible device, vLLM takes Triton without asking for a driver.
        "VLLM_RELOAD_MODE": "layerwise",  # It refuses to write in place, since its CPU kernels repack the weights.
    },
    # This release checks its gRPC port without opening it, and the default, 10000 above HTTP's, can be out of range.
    "sglang-0.5.12": {"SGLANG_GRPC_PORT": "1"},
}
ARGUMENTS = {
    "vllm": """vllm.entrypoints.openai.api_server --enforce-eager --disable-uvicorn-access-log
        --max-num-seqs 8 --block-size 32 --kv-cache-memory-bytes 4194304""",
    "sglang": """sglang.launch_server --device cpu --attention-backend torch_native --sampling-backend pytorch
        --grammar-backend none --disable-overlap-schedule --sleep-on-idle --skip-server-warmup --enable-metrics
        --max-running-requests 8 --max-total-tokens 8192""",
    # Earlier releases serve /inference/v1/generate without being asked.
    "vllm-0.32.0": "--enable-scale-out",
    "vllm-0.35.0": "--enable-scale-out",
}


def write_entry_points(folder):
    """What installing the package would declare, and the stand-in for CUDA."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    lines = [f"{name} = {target}" for name, target in (declared | {"cuda": "cuda_stand_in:register"}).items()]
    (info := folder / "tailgate-0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tailgate\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))


def environment_of(release, folder, **settings):
    """The environment of an engine, or of a trainer that imports it. Each setting becomes a TAILGATE_ variable."""
    kind = kind_of(release)
    environment = clean_environment(**settings) | COMMON_VARIABLES | VARIABLES[kind] | VARIABLES.get(release, {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [ROOT / "python", ROOT / "tests" / "support", HERE, folder, *install(release)]
    if kind == "vllm":
        write_entry_points(folder)
        environment["CUDA_STAND_IN"] = str(folder / "cuda.log")
    else:
        paths.append(HERE / "sglang_stand_ins")
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


class RealEngine(Server):
    """An engine that begins to start at once, so that several can start together.

    `flags` override the defaults. Without `fork`, it spawns its processes as it would by itself, which is slower.
    """

    def __init__(self, lab, release, model, flags=(), environment=None, admin_key=True, fork=True):
        super().__init__(f"http://127.0.0.1:{free_port()}")
        self.release, self.kind = release, kind_of(release)
        command = [sys.executable, "-m", *(["launcher"] if fork else []), *ARGUMENTS[self.kind].split()]
        command += ["--model" if self.kind == "vllm" else "--model-path", model, "--served-model-name", "simulated"]
        command += ["--host", "127.0.0.1", "--port", self.address[1], *ARGUMENTS.get(release, "").split()]
        if self.kind == "sglang" and admin_key:
            command += ["--admin-api-key", ADMIN_KEY]
            self.headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        # Engines log to standard output too, and the lab keeps only standard error.
        command = ["sh", "-c", 'exec "$@" >&2', "sh", *command, *flags]
        environment = environment_of(release, lab.folder) | (environment or {})
        self.process = lab.spawn(command, environment, start_new_session=True)
        lab.cleanups.append(self.kill)

    def await_start(self):
        deadline = time.monotonic() + STARTING_SECONDS
        while not self.answers():
            assert self.process.popen.poll() is None and time.monotonic() < deadline, self.process.log[-8000:]
            time.sleep(0.2)
        return self

    def answers(self):
        with contextlib.suppress(OSError):
            return self.get("/health").status == 200

    def metric(self, name):
        """The sum over all labels. `name` lacks the engine's prefix."""
        lines = self.get("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{self.kind}:{name}{{"))

    def kill(self):
        """Kills the server with its schedulers and workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.popen.pid, signal.SIGKILL)
