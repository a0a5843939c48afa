#include "scheduler/speculation.h"

#include "scheduler/replica.h"

#include <math.h>

/* Each memory is in steps, summed over sequences. */
#define RECENT_MEMORY 4096.0
#define USUAL_MEMORY 1048576.0
#define STATED_MEAN_STEPS 256.0 /* A mean that the engine states counts as so many steps. */
#define MOST_STEPS 1e12

static void fade_in(struct acceptance *sum, struct acceptance news, double memory)
{
    double kept = exp(-news.steps / memory);
    *sum = (struct acceptance){kept * sum->tokens + news.tokens, kept * sum->steps + news.steps};
}

/*
 * A step for which no draft was found is not among the drafts, so the token counter gives the steps where there is one.
 * That falls short if a sample ended before the last of its accepted tokens, so the drafts are the least.
 */
static struct acceptance between(const struct replica_sample *last, const struct replica_sample *sample)
{
    const struct speculation_sample *before = &last->speculation, *after = &sample->speculation;
    if (!(after->drafts_total > 0)) {
        bool states_mean = after->tokens_per_step >= 1 && sample->running > 0;
        return states_mean ? (struct acceptance){STATED_MEAN_STEPS * after->tokens_per_step, STATED_MEAN_STEPS}
                           : (struct acceptance){0};
    }
    double accepted = after->accepted_total - before->accepted_total;
    double steps =
        fmax(after->drafts_total - before->drafts_total, sample->generated_total - last->generated_total - accepted);
    return (struct acceptance){steps + accepted, steps};
}

static bool generates_without_drafts(const struct replica_sample *last, const struct replica_sample *sample)
{
    const struct speculation_sample *said = &sample->speculation;
    if (said->drafts_total > 0 || said->tokens_per_step > 0)
        return false;
    return sample->generated_total > last->generated_total || (said->tokens_per_step == 0 && sample->running > 0);
}

void speculation_take_sample(struct speculation *speculation, const struct replica_sample *last,
                             const struct replica_sample *sample)
{
    struct acceptance news = between(last, sample);
    if (news.steps > 0 && news.steps < MOST_STEPS && news.tokens >= news.steps &&
        news.tokens <= MOST_TOKENS_PER_STEP * news.steps) {
        fade_in(&speculation->recent, news, RECENT_MEMORY);
        fade_in(&speculation->usual, news, USUAL_MEMORY);
    } else if (generates_without_drafts(last, sample)) { /* It may have been started again with other flags. */
        *speculation = (struct speculation){0};
    }
}
