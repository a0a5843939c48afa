"""What one model step computes, read from vLLM's SchedulerOutput. It runs on the engine's thread."""

from typing import Any

# Requests, tokens and context: of the prefills, then of the decodes.
Batch = tuple[int, int, int, int, int, int]


def read_batch(output: Any) -> Batch:
    """A request decodes if it has output and computes one token, besides its drafts."""
    scheduled, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
    cached, total = output.scheduled_cached_reqs, output.total_num_scheduled_tokens
    computed, outputs = cached.num_computed_tokens, cached.num_output_tokens

    requests = tokens = context = 0
    for request in output.scheduled_new_reqs:
        requests += 1
        tokens += scheduled[request.req_id]
        context += request.num_computed_tokens
    all_context = context + sum(computed) + total

    # Chunked prefills are few and at the end, so look from there, and only until they are all accounted for.
    index = len(computed)
    surplus = total - tokens - index - (sum(map(len, drafts.values())) if drafts else 0)
    while index and (surplus or not all(outputs[:index])):
        index -= 1
        request_id = cached.req_ids[index]
        extra = scheduled[request_id] - 1 - len(drafts.get(request_id, ()))
        if extra or not outputs[index]:
            surplus -= extra
            requests += 1
            tokens += scheduled[request_id]
            context += computed[index]
    context += tokens
    return requests, tokens, context, len(scheduled) - requests, total - tokens, all_context - context
