"""What a request asks of forced replay, and the masking that both model runners' processors share."""

from typing import Any

import torch

TOKENS, START = "tailgate_tokens", "tailgate_start"
FREE = -1  # a position at which nothing is forced
MOST = 2**31 - 1


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MOST


def read_forcing(params: Any) -> tuple[list[int], int | None]:
    """The tokens, which may be none, and the position of the first in the whole sequence; None is after the prompt."""
    extra = params.extra_args or {}
    tokens, start = extra.get(TOKENS), extra.get(START)
    if tokens is None and start is None:
        return [], None
    if not isinstance(tokens, list) or not tokens or not all(map(is_count, tokens)):
        raise ValueError(f"{TOKENS} must be a list of token ids, with at least one")
    if start is not None and not is_count(start):
        raise ValueError(f"{START} must be a position, from 0")
    if params.structured_outputs is not None:
        raise ValueError(f"{TOKENS} cannot be used with structured outputs")
    return tokens, start


def force(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Leaves each row only its token. Nothing here waits for the device.

    A row whose token is FREE is left alone. So is one whose token the model lacks, which admission cannot check.
    """
    forced = ((tokens >= 0) & (tokens < logits.shape[1])).unsqueeze(1)
    columns = tokens.unsqueeze(1).long() * forced
    kept = logits.gather(1, columns).masked_fill_(forced, 0.0)
    return logits.masked_fill_(forced, -torch.inf).scatter_(1, columns, kept)
