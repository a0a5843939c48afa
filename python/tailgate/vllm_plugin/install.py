"""Every place where the plugin hooks into vLLM's classes."""

import functools
import os
import re
from typing import Any

from . import log
from .settings import VARIABLES, Refusal, Settings, read_settings

# The hooks read vLLM's internals, so a release is listed only once tests/real/check_plugin.py has passed on it.
SUPPORTED = ("0.32", "0.35")

RAY_COPIES = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
PROCESSOR = f"{__package__}.forced:ForcedTokens"
OLD_RUNNERS_PROCESSOR = f"{__package__}.forced_v1:ForcedTokens"


def check_release(release: str) -> None:
    series = re.match(r"\d+\.\d+", release)
    if not series or series[0] not in SUPPORTED:
        raise Refusal(f"it supports vLLM {', '.join(SUPPORTED)}, and this is vLLM {release}")


def forward_to_ray() -> None:
    """Processes that vLLM forks or spawns inherit the environment. Ray's actors get only the names on a list."""
    names = [name.strip() for name in os.environ.get(RAY_COPIES, "").split(",") if name.strip()]
    os.environ[RAY_COPIES] = ",".join(dict.fromkeys([*names, *VARIABLES]))


class OnAssignment:
    """Watches an engine core as its constructor assigns `step_fn`, by when it has its scheduler and executor.

    The constructor itself cannot be wrapped: in a new process, it is what loads plugins. With no __get__ here, reading
    the attribute finds the instance's own.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __set__(self, core: Any, step: Any) -> None:
        from .watcher import Watcher

        first = "step_fn" not in vars(core)
        vars(core)["step_fn"] = step
        try:
            if first:
                Watcher(core, self.settings).start()
        except Exception:
            log.exception("The tailgate plugin cannot watch this engine, which runs without it")


def add_processor(arguments: Any) -> None:
    """Through the configuration, since vLLM would load a `vllm.logits_processors` entry point even when unwanted."""
    create = arguments.create_engine_config
    if getattr(create, "adds_forced_tokens", False):
        return

    @functools.wraps(create)
    def create_with_processor(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self.logits_processors
        others = list(own or ())
        self.logits_processors = [*others, PROCESSOR]
        try:
            config = create(self, *args, **kwargs)
        finally:
            self.logits_processors = own
        if config.model_config.runner_type == "pooling":
            config.model_config.logits_processors = own
        elif not getattr(config, "use_v2_model_runner", True):
            if config.speculative_config:
                log.error("Forced replay is off: vLLM's V1 model runner has no logits processors under speculation")
            config.model_config.logits_processors = (
                own if config.speculative_config else [*others, OLD_RUNNERS_PROCESSOR]
            )
        return config

    vars(create_with_processor)["adds_forced_tokens"] = True
    arguments.create_engine_config = create_with_processor


def install() -> None:
    settings = read_settings(os.environ)
    import vllm

    check_release(vllm.__version__)
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.core import EngineCore

    forward_to_ray()
    if settings.parts & {"steps", "profile"}:
        EngineCore.step_fn = OnAssignment(settings)
    if "replay" in settings.parts:
        add_processor(EngineArgs)
