#include "dispatch/request/spans.h"

#include "base/json/write.h"
#include "dispatch/request/call.h"
#include "engines/stamp.h"
#include "engines/weights.h"

/* A call that was lost with its tokens gives no span, and nor do the calls before the sample was last drawn again. */
void spans_of(const struct sample *sample, bool summed, version_spans *spans)
{
    for (size_t i = sample->first_kept_placement; i < sample->placements.count; i++) {
        const struct placement *placement = &sample->placements.items[i];
        if (!placement->output_tokens && !placement->estimated)
            continue;
        size_t k = summed || !spans->count ? 0 : spans->count - 1;
        while (k < spans->count && strcmp(spans->items[k].version, placement->version) != 0)
            k++;
        if (k == spans->count)
            VEC_ADD(spans, (struct version_span){.version = placement->version});
        spans->items[k].tokens += (uint32_t)placement->output_tokens;
        spans->items[k].estimated |= placement->estimated;
    }
}

void spans_describe(const struct sample *samples, size_t count, struct buf *json)
{
    if (count == 1 && samples->placements.count <= 1)
        return;
    version_spans spans = {0};
    VEC_FOR_EACH (span, &samples->request->retired_spans)
        VEC_ADD(&spans, *span);
    for (size_t i = 0; i < count; i++)
        spans_of(&samples[i], true, &spans);
    if (spans.count > 1) {
        buf_add_char(json, '[');
        VEC_FOR_EACH (span, &spans) {
            json_open_object(json, NULL);
            json_put_text(json, "version", span->version);
            json_put_int(json, "tokens", span->tokens);
            json_put_bool(json, "estimated", span->estimated);
            json_close_object(json);
        }
        json_close_array(json);
    }
    VEC_FREE(&spans);
}

void spans_retire(const struct sample *sample)
{
    version_spans *spans = &sample->request->retired_spans;
    size_t owned = spans->count;
    spans_of(sample, true, spans);
    for (; owned < spans->count; owned++)
        spans->items[owned].version = mem_strdup(spans->items[owned].version);
}

const char *spans_last_version(const struct sample *samples, size_t count)
{
    const struct placement *newest = NULL, *last_call = NULL;
    for (const struct sample *sample = samples; sample < samples + count; sample++) {
        const struct placement *placements = sample->placements.items;
        size_t i = sample->placements.count;
        last_call = i ? &placements[i - 1] : last_call;
        while (i > sample->first_kept_placement && !placements[i - 1].output_tokens && !placements[i - 1].estimated)
            i--;
        if (i > sample->first_kept_placement && (!newest || placements[i - 1].sent_ns >= newest->sent_ns))
            newest = &placements[i - 1];
    }
    return newest ? newest->version : last_call ? last_call->version : NULL;
}

/* Fills `stamp` with the version that someone gave the engine. Returns false if the JSON value names none. */
static bool read_label(struct str label, char stamp[STAMP_BYTES])
{
    stamp_copy(label, stamp, STAMP_BYTES);
    return json_type_of(label) == JSON_STRING && *stamp && strcmp(stamp, ENGINE_FIRST_LABEL) != 0;
}

/* The weights were changed around us, and the engine is the first to say so. */
static void note_observed(struct sample *sample)
{
    sample->version_observed = true;
    prober_refresh(sample->call->rank->engine);
}

void spans_read_labels(struct sample *sample, const struct reply *reply)
{
    struct call *call = sample->call;
    struct placement *placement = sample_placement(sample);
    struct str spans = reply_get(reply, REPLY_VERSION_SPANS), label = reply_version(reply);
    if (reply->at[REPLY_VERSION_SPANS].count && sample->job.spec.width == 1) {
        call->engine_spans.len = 0;
        buf_add_str(&call->engine_spans, spans);
        label = json_get(json_first(spans), "version");
    } else if (!reply->at[REPLY_VERSION_SPANS].count && call->rank->engine->capabilities.api_processes > 1) {
        return; /* A bare label is that of one API process, which need not have heard of the last update. */
    }
    char stamp[STAMP_BYTES];
    if (call->thaws || call->rank->engine->weights->updating || !label.ptr ||
        json_string_is(label, placement->version) || !read_label(label, stamp) ||
        strcmp(stamp, placement->version) == 0 || weights_overrule_label(call->rank->engine->weights, stamp))
        return;
    mem_replace((char **)&placement->version, stamp);
    note_observed(sample);
}

/* The running call goes on under other weights, after so many tokens in all. */
static void change_version(struct sample *sample, uint64_t made_tokens, const char *version, bool estimated)
{
    struct placement *last = sample_placement(sample);
    struct placement next = {
        .replica = last->replica, .version = mem_strdup(version), .sent_ns = clock_now(), .estimated = estimated};
    last->outcome = "frozen";
    last->ended_ns = next.sent_ns;
    last->output_tokens = made_tokens; /* It counts the whole call so far, until spans_share_out(). */
    last->estimated = estimated;
    VEC_ADD(&sample->placements, next);
    sample->call->thaws++;
}

/* Each span after the first is a change of weights that went around us. */
static void follow_engines_spans(struct sample *sample, struct str spans)
{
    char stamp[STAMP_BYTES];
    struct str rest = json_elements(spans), span;
    for (json_next(&rest, NULL, &span); json_next(&rest, NULL, &span);) {
        if (!read_label(json_get(span, "version"), stamp) || strcmp(stamp, sample_placement(sample)->version) == 0)
            continue;
        change_version(sample, json_count_or(json_get(span, "start"), 0), stamp, false);
        note_observed(sample);
    }
}

/* The index, among a frozen call's placements, of the one that a span names. The first span may have an older label. */
static uint32_t placement_of_span(const struct placement *first, uint32_t thaws, struct str span)
{
    char stamp[STAMP_BYTES];
    stamp_copy(json_get(span, "version"), stamp, STAMP_BYTES);
    while (thaws && strcmp(first[thaws].version, stamp) != 0)
        thaws--;
    return thaws;
}

/* Replaces our estimates of where the call froze, unless the engine's spans may tell of other changes than ours. */
static void correct_by_engines_spans(struct sample *sample, struct str spans)
{
    uint32_t thaws = sample->call->thaws, next = 0, named = 0;
    struct placement *first = sample_placement(sample) - thaws;
    for (struct str rest = json_elements(spans), span; json_next(&rest, NULL, &span);) {
        uint32_t index = placement_of_span(first, thaws, span);
        if (index < next)
            return;
        next = index + 1;
        named += index > 0;
    }
    if (sample->call->thawed_unlabelled && named < thaws)
        return;
    for (uint32_t i = 0; i <= thaws; i++) {
        first[i].estimated = false;
        first[i].output_tokens = 0;
        for (struct str rest = json_elements(spans), span; json_next(&rest, NULL, &span);)
            if (placement_of_span(first, thaws, span) <= i)
                first[i].output_tokens = json_count_or(json_get(span, "end"), 0);
    }
}

void spans_share_out(struct sample *sample, uint64_t made_tokens)
{
    const struct call *call = sample->call;
    if (call->engine_spans.len && !call->thaws)
        follow_engines_spans(sample, buf_str(&call->engine_spans));
    else if (call->engine_spans.len)
        correct_by_engines_spans(sample, buf_str(&call->engine_spans));
    struct placement *placement = sample_placement(sample);
    bool has_tokens = made_tokens;
    for (uint32_t i = 0; i <= call->thaws; i++, placement--) {
        uint64_t before = i < call->thaws ? MIN(placement[-1].output_tokens, made_tokens) : 0;
        placement->output_tokens = made_tokens - before;
        placement->estimated &= has_tokens;
        made_tokens = before;
    }
}

void spans_freeze(void *arg)
{
    uint64_t now = clock_now();
    LIST_FOR_EACH (call, &((struct daemon *)arg)->calls, struct call, link) {
        const struct job *job = &call->sample->job;
        call->frozen_at_tokens = (uint64_t)MAX(job_progress(job, now) - job->held_tokens, 0) * job->spec.width;
    }
}

void spans_thaw(void *arg, const struct engine *engine, const char *version)
{
    for (uint32_t rank = 0; rank < engine->rank_count; rank++) {
        const struct replica *replica = engine->ranks[rank]->replica;
        for (size_t i = 0; i < replica->shortest.count; i++) {
            struct call *call = CONTAINER_OF(replica_job(replica, i), struct sample, job)->call;
            if (call->status && (!call->streaming || call->last.len)) /* It has made all of its tokens already. */
                continue;
            bool counted = call->sample->request->body.streamed;
            change_version(call->sample, counted ? tally_output_tokens(&call->tally) : call->frozen_at_tokens, version,
                           true);
            call->sample->thawed_weights = ((struct daemon *)arg)->sched->gate.weights + 1;
            call->thawed_unlabelled |= strcmp(engine->seen.stamp, version) != 0;
        }
    }
}
