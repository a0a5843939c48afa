"""Reduces a reply, streamed or not, to what its client ends up with."""

import json
import re

LISTS = {"token_ids", "content", "tokens", "token_logprobs", "top_logprobs", "text_offset"}


def add_frame(total, frame):
    """What a client makes of a stream of deltas."""
    for key, value in frame.items():
        if key == "choices":
            for choice in value:
                add_frame(total.setdefault(f"choice {choice['index']}", {}), choice)
        elif isinstance(value, dict):
            total[key] = add_frame(total.get(key) or {}, value)
        elif value is not None and (key in LISTS or key == "text"):
            total[key] = (total.get(key) or value[:0]) + value
        elif value is not None:
            assert key not in ("finish_reason", "prompt_token_ids", "routed_experts") or total.get(key) is None, (
                f"{key} twice"
            )
            assert key not in ("id", "request_id", "created") or total.get(key, value) == value
            total[key] = value
        else:
            total.setdefault(key, None)
    return total


def outcome(reply):
    """The whole reply, streamed or not, but for the id and time that each request gets afresh."""
    assert reply.status == 200 and reply.complete, reply.body
    if not reply.frames:
        whole = reply.json
    elif "index" in reply.frames[0]:
        whole = {frame["index"]: frame for frame in reply.frames}
    elif "meta_info" in reply.frames[0]:
        *earlier, whole = reply.frames
        for frame in earlier:
            assert frame["meta_info"]["finish_reason"] is None and frame["meta_info"]["id"] == whole["meta_info"]["id"]
            # SGLang writes a call's first frame from a list that may have grown since it took the count.
            count = max(frame["meta_info"]["completion_tokens"], len(frame["output_ids"]))
            assert frame["output_ids"] == whole["output_ids"][:count]
            assert whole["text"].startswith(frame["text"]) and "routed_experts" not in frame["meta_info"]
    else:
        whole = {}
        for frame in reply.frames:
            add_frame(whole, frame)
    assert reply.body.count(b"[DONE]") == reply.body.endswith(b"[DONE]\n\n") == bool(reply.frames)
    return json.loads(re.sub(r'"(id|request_id|created)": ("[^"]*"|\d+)', r'"\1": ""', json.dumps(whole)))
