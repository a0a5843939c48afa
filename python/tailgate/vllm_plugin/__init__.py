"""tailgate inside vLLM: an exact step trace, a bounded GPU profile and forced replay. See docs/vllm-plugin.md.

vLLM calls register() in each of its processes. Nothing else is imported unless TAILGATE_PLUGIN is set.
"""

import logging
import os

# vLLM prints only its own loggers and their children.
log = logging.getLogger("vllm.tailgate")


def register() -> None:
    """Never raises, since that would stop the engine."""
    if not os.environ.get("TAILGATE_PLUGIN"):
        return
    from .settings import Refusal

    try:
        from .install import install

        install()
    except Refusal as refusal:
        log.error("The tailgate plugin is off, and the engine runs without it: %s", refusal)
    except Exception:
        log.exception("The tailgate plugin is off, and the engine runs without it")
