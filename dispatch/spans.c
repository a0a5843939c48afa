#include "dispatch/spans.h"

#include "base/json_write.h"
#include "dispatch/call.h"

static bool is_frozen(const struct placement *placement)
{
    return str_is(str_from(placement->outcome), "frozen");
}

/* A call that was lost with its tokens has none here, and one that was drawn again has forfeited those before it. */
void spans_of(const struct sample *sample, struct buf *spans)
{
    const struct placement *placements = (const struct placement *)sample->placements.ptr;
    size_t first = spans->len / sizeof(struct version_span);
    for (size_t i = sample->first_kept_placement; i < sample->placements.len / sizeof *placements; i++) {
        const struct placement *placement = &placements[i];
        size_t count = spans->len / sizeof(struct version_span);
        struct version_span *last = count > first ? (struct version_span *)spans->ptr + count - 1 : NULL;
        struct version_span span = {placement->version, (uint32_t)placement->output_tokens,
                                    is_frozen(placement) || (i && is_frozen(placement - 1))};
        if (!span.tokens && !span.estimated)
            continue;
        if (last && strcmp(last->version, span.version) == 0) {
            last->tokens += span.tokens;
            last->estimated |= span.estimated;
        } else {
            buf_add(spans, &span, sizeof span);
        }
    }
}

void spans_describe(const struct sample *samples, size_t count, struct buf *json)
{
    if (count == 1 && samples->placements.len <= sizeof(struct placement))
        return;
    struct buf all = {0};
    for (size_t i = 0; i < count; i++)
        spans_of(&samples[i], &all);
    struct version_span *spans = (struct version_span *)all.ptr;
    size_t versions = 0;
    for (size_t i = 0; i < all.len / sizeof *spans; i++) {
        size_t k = 0;
        while (k < versions && strcmp(spans[k].version, spans[i].version) != 0)
            k++;
        if (k == versions) {
            spans[versions++] = spans[i];
        } else {
            spans[k].tokens += spans[i].tokens;
            spans[k].estimated |= spans[i].estimated;
        }
    }
    if (versions > 1) {
        buf_add_char(json, '[');
        for (size_t k = 0; k < versions; k++) {
            json_open_object(json, NULL);
            json_put_text(json, "version", spans[k].version);
            json_put_int(json, "tokens", spans[k].tokens);
            json_put_bool(json, "estimated", spans[k].estimated);
            json_close_object(json);
        }
        json_close_array(json);
    }
    buf_free(&all);
}

static struct call *call_of(const struct replica *replica, size_t index)
{
    const struct job *job = CONTAINER_OF(replica->shortest.nodes[index], struct job, shortest_node);
    return CONTAINER_OF(job, struct sample, job)->call;
}

void spans_freeze(struct daemon *daemon)
{
    uint64_t now = clock_now();
    for (size_t id = 0; id < daemon->sched->replica_count; id++) {
        const struct replica *replica = daemon->sched->replicas[id];
        for (size_t i = 0; i < replica->shortest.count; i++) {
            struct call *call = call_of(replica, i);
            const struct job *job = &call->sample->job;
            call->frozen_at_tokens = (uint64_t)MAX(job_progress(job, now) - job->held_tokens, 0) * job->spec.width;
        }
    }
}

void spans_thaw(const struct engine *engine, const char *version)
{
    for (uint32_t rank = 0; rank < engine->rank_count; rank++) {
        const struct replica *replica = engine->ranks[rank]->replica;
        for (size_t i = 0; i < replica->shortest.count; i++) {
            struct call *call = call_of(replica, i);
            bool counted = call->sample->request->body.streamed;
            sample_change_version(call->sample, counted ? tally_output_tokens(&call->tally) : call->frozen_at_tokens,
                                  version);
        }
    }
}
