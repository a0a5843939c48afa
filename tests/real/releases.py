"""The engines' releases that run for real, and where each is installed.

tests/real/run makes one environment, which holds BASE. Every other release has an overlay: a folder with the packages
of its requirements-RELEASE.txt, which comes before the environment's own on PYTHONPATH.
"""

import fcntl
import subprocess
import sys
import sysconfig
from pathlib import Path

BASE = "vllm-0.32.0"
RELEASES = [BASE, "vllm-0.35.0", "vllm-0.25.1", "vllm-0.24.0", "sglang-1.0.1", "sglang-0.5.12", "sglang-0.5.10.post1"]
QUICK_RELEASES = [BASE, "sglang-1.0.1"]
OVERLAYS = Path(sys.prefix, "overlays")


def kind_of(release):
    return release.partition("-")[0]


def borrow_cpu_kernels(overlay):
    for library in list((overlay / "vllm").rglob("*.so")):
        library.unlink()
    for library in Path(sysconfig.get_path("platlib"), "vllm").resolve().glob("_C*.so"):
        (overlay / "vllm" / library.name).symlink_to(library)


def install(release):
    """Returns the folders that the release needs on PYTHONPATH, having installed them if their pins have changed."""
    if release == BASE:
        return []
    pins, overlay = Path(__file__).with_name(f"requirements-{release}.txt"), OVERLAYS / release
    overlay.mkdir(parents=True, exist_ok=True)
    with (overlay / "requirements.txt").open("a+") as installed:
        fcntl.flock(installed, fcntl.LOCK_EX)
        installed.seek(0)
        if installed.read() != pins.read_text():
            print(f"dev: installing tests/real/{pins.name} into {overlay}", flush=True)
            uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
            subprocess.run([*uv, "--target", overlay, "-r", pins], check=True)
            if release == "vllm-0.35.0":
                borrow_cpu_kernels(overlay)
            installed.truncate(0)
            installed.write(pins.read_text())
    return [overlay]
