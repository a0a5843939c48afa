"""Forced replay, as a logits processor of vLLM's model runner V2.

A row's token is looked up on the device by its position, which holds under preemption and scheduling ahead.
"""

from typing import Any

import numpy
import torch
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from .forced_request import FREE, force, read_forcing


class ForcedTokens(LogitsProcessor):  # type: ignore[misc, unused-ignore]
    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self.states = req_states
        self.width = vllm_config.model_config.max_model_len + 1
        # Made now, so that vLLM counts it when it sizes the KV memory.
        self.table = torch.full(
            (req_states.max_num_reqs, self.width), FREE, dtype=torch.int32, device=req_states.device
        )
        self.forcing = numpy.zeros(req_states.max_num_reqs, dtype=bool)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        read_forcing(sampling_params)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        tokens, start = read_forcing(sampling_params)
        if self.forcing[req_idx]:
            self.table[req_idx].fill_(FREE)
        self.forcing[req_idx] = bool(tokens)
        if tokens:
            start = int(self.states.prompt_len.np[req_idx]) if start is None else start
            tokens = tokens[: max(self.width - start, 0)]
            place = self.table[req_idx, start : start + len(tokens)]
            place.copy_(torch_utils.async_tensor_h2d(tokens, dtype=torch.int32, device=place.device))
        return bool(self.forcing[req_idx])

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if not self.forcing[ctx.idx_mapping_np].any():
            return logits
        slots, positions = ctx.expanded_idx_mapping.long(), (ctx.pos.long() + 1).clamp_(0, self.width - 1)
        return force(logits, self.table[slots, positions].masked_fill_(slots < 0, FREE))
