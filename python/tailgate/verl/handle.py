"""What verl's client is given in place of a server's actor. It runs in the agent worker, so tokens skip the router."""

import base64
import functools
import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from .._http import encode
from ..errors import TailgateError
from . import wire
from .bridge import GENERATE, Description, State, log, next_state, steps_of


def episode_name(conversation: object) -> str:
    """verl's own ids are kept, so that they can be found in the traces. Any other text may not fit in a header."""
    name = str(conversation)
    if name.isascii() and name.replace("-", "").isalnum() and len(name) <= 128:
        return name
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()


@functools.lru_cache(maxsize=64)
def _warn_once(cause: str) -> None:
    log.warning("A generation goes to verl's own server, and not through tailgate: %s", cause)


def _token_output(**fields: Any) -> Any:
    from verl.workers.rollout.replica import TokenOutput

    return TokenOutput(**fields)


def _aborted(state: State) -> Any:
    return _token_output(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": state["global_steps"]})


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(encode(value)) == value)
    except (TypeError, ValueError):
        return False


def _decode_experts(text: str) -> Any:
    import numpy

    return numpy.load(io.BytesIO(base64.b64decode(text)))


def _read_output(reply: wire.Message, state: State) -> Any:
    body = reply.json()
    choice, own = body["choices"][0], body.get("verl", {})
    tokens, finish = choice["token_ids"], choice["finish_reason"]
    if not tokens and not own:  # It was aborted in the queue.
        return _aborted(state)
    label, kept = reply.headers["x-tailgate-version"], len(tokens)
    # An output has one `global_steps`. A sample that outlasted an update in the queue ends where verl would have
    # aborted it, and verl's client goes on from there. What is dropped does not depend on what was drawn.
    if spans := json.loads(reply.headers.get("x-tailgate-version-spans", "[]")):
        label, kept, finish = spans[0]["version"], spans[0]["tokens"], "abort"
    extra_fields = own.get("extra_fields", {}) | {"global_steps": steps_of(label)}
    if details := (body.get("usage") or {}).get("prompt_tokens_details"):
        extra_fields["num_cached_tokens"] = details["cached_tokens"]
    logprobs, experts = choice.get("logprobs"), choice.get("routed_experts")
    rows = _decode_experts(experts) if experts else None
    return _token_output(
        token_ids=tokens[:kept],
        log_probs=[entry["logprob"] for entry in logprobs["content"][:kept]] if logprobs else None,
        routed_experts=None if rows is None else rows[: len(rows) - len(tokens) + kept],
        stop_reason={"stop": "completed", "length": "completed", "abort": "aborted"}.get(finish, finish),
        num_preempted=own.get("num_preempted"),
        extra_fields=extra_fields,
    )


@dataclass(frozen=True)
class Handle:
    """`server` is the actor that takes what tailgate does not. `state` is its gate's, as the router last saw it."""

    url: str
    headers: Mapping[str, str] = field(repr=False)
    server: Any
    description: Description
    state: State

    @property
    def generate(self) -> SimpleNamespace:
        return SimpleNamespace(remote=self._generate)

    async def _generate(self, **arguments: Any) -> Any:
        if body := self._body(**arguments):
            try:
                return await self._generate_through_tailgate(body)
            except TailgateError as error:  # If the request is at fault, verl then raises its own error.
                _warn_once(str(error))
        return await self.server.generate.remote(**arguments)

    async def _generate_through_tailgate(self, body: dict[str, Any]) -> Any:
        """The router picks a server whose gate is not open only if no gate is, and then verl's own rules apply."""
        state = self.state
        if state["gate"] != "open":
            state = await next_state(self.description.url, None)
        while state["gate"] == "closed":
            state = await next_state(self.description.url, state)
        if state["gate"] == "rejecting":
            return _aborted(state)
        return _read_output(await wire.call(self.url + GENERATE, body, self.headers), state)

    def _body(
        self, request_id: str, prompt_ids: Any, sampling_params: Mapping[str, Any], priority: int = 0, **media: Any
    ) -> dict[str, Any] | None:
        """None if the request is one for verl's own server."""
        params, server = dict(sampling_params), self.description
        is_plain = isinstance(prompt_ids, list) and bool(prompt_ids) and not isinstance(prompt_ids[0], list)
        has_media = any(not (value is None or (isinstance(value, list) and not value)) for value in media.values())
        if has_media or not is_plain or params.get("n", 1) != 1 or params.get("prompt_logprobs") is not None:
            return None
        room = server.max_model_len - len(prompt_ids)
        budget = min(server.response_length, server.prompt_length + server.response_length - len(prompt_ids))
        limit = params.pop("max_tokens" if "max_tokens" in params else "max_new_tokens", budget)
        if room < 1 or not _survives_json(params):
            return None
        params |= {"max_tokens": max(1, min(limit, room)), "logprobs": 0 if params.get("logprobs") else None}
        # verl may number its samples in `priority`. vLLM ignores that by default, and the daemon would not.
        urgency = {"priority": priority} if server.has_priorities else {}
        return {"token_ids": prompt_ids, "sampling_params": params} | urgency
