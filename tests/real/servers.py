"""Real vLLM servers on the CPU, with the plugin. tests/real/run makes their environment."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import tomllib
from harness import ROOT, Server, clean_environment, free_port

RELEASES = ["0.35.0", "0.32.0"]
STARTING_SECONDS = 900


def write_entry_points(folder):
    """What installing the package would declare, and the stand-in for CUDA."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
    lines = [f"{name} = {target}" for name, target in (declared | {"cuda": "cuda_stand_in:register"}).items()]
    (info := folder / "tailgate-0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tailgate\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *lines]))


def environment_of(release, folder, **settings):
    write_entry_points(folder)
    paths = [ROOT / "python", ROOT / "tests" / "e2e", Path(__file__).parent, folder]
    environment = clean_environment(**settings) | {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # being set at all, it lets two ranks share a NUMA node
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "cache"),
        "CUDA_STAND_IN": str(folder / "cuda.log"),
    }
    if release != "0.32.0":
        # With no visible device, vLLM takes Triton without asking for a driver.
        paths.append(Path(sys.prefix, f"vllm-{release}"))
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return environment | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


class Vllm(Server):
    def __init__(self, lab, release, model, flags, **settings):
        super().__init__(f"http://127.0.0.1:{free_port()}")
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--enforce-eager"]
        command += ["--served-model-name", "simulated", "--host", "127.0.0.1", "--port", self.address[1]]
        command += ["--max-num-seqs", 8, "--block-size", 32, "--kv-cache-memory-bytes", 2**22]
        # vLLM logs to standard output.
        command = [
            "sh",
            "-c",
            'exec "$@" >&2',
            "sh",
            *command,
            "--disable-uvicorn-access-log",
            "--enable-scale-out",
            *flags,
        ]
        self.process = lab.spawn(command, environment_of(release, lab.folder, **settings), start_new_session=True)
        lab.cleanups.append(self.kill)

    def await_start(self):
        deadline = time.monotonic() + STARTING_SECONDS
        while not self.answers():
            assert self.process.popen.poll() is None and time.monotonic() < deadline, self.process.log[-8000:]
            time.sleep(0.2)

    def answers(self):
        with contextlib.suppress(OSError):
            return self.get("/health").status == 200

    def metric(self, name):
        lines = self.get("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def kill(self):
        """With its engine cores and workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.popen.pid, signal.SIGKILL)
