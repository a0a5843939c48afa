"""A Ray cluster that stays on this host. As a program, this runs pytest in verl's environment, with loopback alone."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from releases import install
from servers import environment_of

VERL, VERLS_VLLM = "verl-0.9.1", "vllm-0.24.0"


def ray_environment(release, folder):
    """The environment of a vLLM release, with Ray and verl added."""
    # Even with its usage statistics off, Ray asks the clouds' metadata addresses where it runs, unless this file says.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = environment_of(release, folder)
    paths = [environment["PYTHONPATH"], Path(__file__).parent, *install(VERL)]
    return environment | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes loopback, and not its route to a public DNS server.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_worker_niceness": "0",  # At its default of 15, any other work on the host starves the engines.
    }


def start_ray(**options):
    import ray

    folder = tempfile.TemporaryDirectory(prefix="ray")  # The paths of its sockets have to be short.
    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    ray.init(address="local", include_dashboard=False, _temp_dir=folder.name, **small | options)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    return folder


def platform_for_vllm():
    return "cpu_under_ray.CpuUnderRay"


def main():
    with tempfile.TemporaryDirectory() as name:
        environment = ray_environment(VERLS_VLLM, Path(name))
        # verl looks for a package named vllm, and the build for the CPU has another name.
        (info := Path(name, f"{VERLS_VLLM}.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {VERLS_VLLM[5:]}+cpu\n")
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        # A package under an overlay may declare a plugin that the overlay's release of it lacks.
        pytest = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pytest_timeout"]
        return subprocess.call([*isolated, *pytest, *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    sys.exit(main())
