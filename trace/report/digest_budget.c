#include "base/hash.h"
#include "trace/report/digest.h"

#include <stdlib.h>

/* Over all waves. They bound the page as well as the memory. */
#define SAMPLED_BUDGET 30000
#define POINT_BUDGET 80000
#define LANE_BUDGET 8192

#define BUCKETS_PER_WAVE 400
#define FAVOUR 16 /* times the detail of other waves */

/* The reader is most likely to open the newest wave, the finished one before it, or the slowest. */
static bool is_favoured(const struct digest *digest, const struct digest_wave *wave)
{
    return wave == digest->slowest || wave->ordinal + 2 > digest->waves_seen;
}

static double weigh(const struct digest *digest, const struct digest_wave *wave, size_t amount)
{
    return (double)amount / (is_favoured(digest, wave) ? FAVOUR : 1);
}

/* Halves the waves that have the most of something. */
static void relieve(struct digest *digest, size_t (*amount)(const struct digest_wave *wave),
                    void (*halve)(struct digest *digest, struct digest_wave *wave))
{
    double most = 0;
    LIST_FOR_EACH (wave, &digest->waves, struct digest_wave, link)
        most = fmax(most, weigh(digest, wave, amount(wave)));
    LIST_FOR_EACH (wave, &digest->waves, struct digest_wave, link)
        if (weigh(digest, wave, amount(wave)) > most / 2)
            halve(digest, wave);
}

/* By a hash and not by a stride, which would fall in step with groups or replicas. */
static bool in_sample(const struct digest_wave *wave, const struct digest_request *request)
{
    uint64_t state = request->index + (wave->ordinal << 32);
    return wave->halvings < 64 && random_next(&state) <= UINT64_MAX >> wave->halvings;
}

static size_t sample_count(const struct digest_wave *wave)
{
    return wave->sample.len / sizeof(struct digest_request);
}

static void halve_sample(struct digest *digest, struct digest_wave *wave)
{
    size_t count = sample_count(wave);
    struct buf old = buf_take(&wave->sample);
    const struct digest_request *requests = (const struct digest_request *)old.ptr;
    wave->halvings++;
    for (size_t i = 0; i < count; i++)
        if (in_sample(wave, &requests[i]))
            buf_add(&wave->sample, &requests[i], sizeof *requests);
    digest->sampled -= count - sample_count(wave);
    buf_free(&old);
}

void digest_keep_request(struct digest *digest, struct digest_wave *wave, const struct digest_request *request)
{
    wave->last[request->index % STRAGGLERS_KEPT] = *request;
    struct digest_request *shortest = wave->longest;
    for (size_t i = 1; i < STRAGGLERS_KEPT; i++)
        if (wave->longest[i].output_tokens < shortest->output_tokens || isnan(wave->longest[i].output_tokens))
            shortest = &wave->longest[i];
    if (request->index < STRAGGLERS_KEPT)
        wave->longest[request->index] = *request;
    else if (request->output_tokens > fmax(shortest->output_tokens, 0))
        *shortest = *request;

    if (!in_sample(wave, request))
        return;
    buf_add(&wave->sample, request, sizeof *request);
    if (++digest->sampled > SAMPLED_BUDGET)
        relieve(digest, sample_count, halve_sample);
}

static void drop_lanes(struct digest *digest, struct digest_wave *wave)
{
    size_t cursor = 0;
    for (struct digest_lane *lane; (lane = map_next(&wave->lanes, &cursor));) {
        buf_free(&lane->points);
        free(lane);
    }
    digest->lanes -= wave->lanes.count;
    digest->points -= wave->points;
    map_free(&wave->lanes);
    wave->lanes = (struct map){0};
    wave->points = 0;
    wave->lanes_dropped = true;
}

void digest_drop_detail(struct digest *digest, struct digest_wave *wave)
{
    drop_lanes(digest, wave);
    digest->sampled -= sample_count(wave);
    buf_free(&wave->sample);
}

struct digest_lane *digest_lane(struct digest *digest, struct digest_wave *wave, uint32_t replica)
{
    struct digest_lane *lane = map_get(&wave->lanes, replica);
    if (lane || wave->lanes_dropped)
        return lane;
    LIST_FOR_EACH (old, &digest->waves, struct digest_wave, link) {
        if (digest->lanes < LANE_BUDGET)
            break;
        if (old != wave && old->lanes.count && !is_favoured(digest, old))
            drop_lanes(digest, old);
    }
    lane = mem_zalloc(sizeof *lane);
    *lane = (struct digest_lane){.replica = replica, .last_ended = NAN};
    map_put(&wave->lanes, replica, lane);
    digest->lanes++;
    return lane;
}

/*
 * A bucket keeps its last point, but an estimate does not replace a measurement unless it is the end of the batch.
 * Returns how many points the lane gained.
 */
static size_t append_point(const struct digest_wave *wave, struct buf *points, struct digest_point point)
{
    struct digest_point *last = points->len ? (struct digest_point *)(points->ptr + points->len) - 1 : NULL;
    if (!last || floor(point.time / wave->bucket_seconds) > floor(last->time / wave->bucket_seconds)) {
        buf_add(points, &point, sizeof point);
        return 1;
    }
    point.steps += last->steps;
    point.seconds += last->seconds;
    point.prefill_tokens += last->prefill_tokens;
    if (point.running_measured || !last->running_measured || point.running == 0 || last->running == 0)
        *last = point;
    return 0;
}

static void halve_points(struct digest *digest, struct digest_wave *wave)
{
    wave->bucket_seconds *= 2;
    digest->points -= wave->points;
    wave->points = 0;
    size_t cursor = 0;
    for (struct digest_lane *lane; (lane = map_next(&wave->lanes, &cursor));) {
        struct buf old = buf_take(&lane->points);
        for (size_t i = 0; i < old.len / sizeof(struct digest_point); i++)
            wave->points += append_point(wave, &lane->points, ((const struct digest_point *)old.ptr)[i]);
        buf_free(&old);
    }
    digest->points += wave->points;
}

/* Each lane keeps one point, however wide the buckets are. */
static size_t spare_points(const struct digest_wave *wave)
{
    return wave->points - MIN(wave->points, wave->lanes.count);
}

void digest_keep_point(struct digest *digest, struct digest_wave *wave, uint32_t replica, struct digest_point point)
{
    struct digest_lane *lane = digest_lane(digest, wave, replica);
    if (!lane)
        return;
    size_t gained = append_point(wave, &lane->points, point);
    wave->points += gained;
    digest->points += gained;
    while (point.time - wave->first_step > BUCKETS_PER_WAVE * wave->bucket_seconds)
        halve_points(digest, wave);
    if (digest->points > POINT_BUDGET)
        relieve(digest, spare_points, halve_points);
}
