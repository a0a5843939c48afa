"""Forced replay, as a logits processor of the model runner V1, which older releases of vLLM fall back to."""

from typing import Any

import torch
from vllm.v1.sample.logits_processor import LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from .forced_request import FREE, force, read_forcing

# The tokens, the index among them of the request's first output, and its output, which vLLM keeps up to date.
Forcing = tuple[list[int], int, list[int]]


def begin(params: Any, prompt: list[int] | None, output: list[int]) -> Forcing | None:
    tokens, start = read_forcing(params)
    return (tokens, 0 if start is None else len(prompt or ()) - start, output) if tokens else None


class ForcedTokens(LogitsProcessor):  # type: ignore[misc, unused-ignore]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        self.pinned = is_pin_memory
        self.rows: dict[int, Forcing] = {}

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        read_forcing(sampling_params)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self.rows, batch_update, begin)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        if not self.rows:
            return logits
        wanted = [FREE] * len(logits)
        for row, (tokens, first, output) in self.rows.items():
            if 0 <= first + len(output) < len(tokens):
                wanted[row] = tokens[first + len(output)]
        return force(logits, torch.tensor(wanted, pin_memory=self.pinned).to(logits.device, non_blocking=True))
