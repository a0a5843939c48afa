"""vLLM's CPU platform names no Ray resource, so this one asks for a GPU, which Ray only counts."""

from vllm.platforms.cpu import CpuPlatform


class CpuUnderRay(CpuPlatform):
    ray_device_key = "GPU"
