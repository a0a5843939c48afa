#include "scheduler/auto/episode_rank.h"

#include "scheduler/auto/expected_load.h"

#include <math.h>

#define URGENT_RISK 3    /* An episode is ranked by the turns that it has left with a chance of e to the minus this. */
#define USUAL_EPISODES 1 /* A group is taken to have had so many episodes that ended as usual. */
#define EARLIER_EPISODES 4 /* Its prompt's episodes in earlier waves count as no more than so many. */
#define SIBLINGS_WEIGHED 64

/* How much sooner than usual the group's episodes end: those that have ended, over the risk that all have run. */
static double frailty(const struct sched *s, const struct group *group, uint64_t now_ns)
{
    const struct episodes *episodes = &s->waves.episodes;
    const struct lengths *earlier = waves_earlier_turns(&s->waves, group);
    double ended = earlier ? fmin(lengths_weight(earlier), EARLIER_EPISODES) : 0;
    double risk = earlier ? ended * turns_risk(&episodes->forecast, lengths_mean(earlier)) : 0;
    size_t seen = 0;
    LIST_FOR_EACH (episode, &group->episodes, struct episode, group_link) {
        ended += 1 - episode_open_chance(episodes, episode, now_ns);
        risk += turns_risk(&episodes->forecast, episode->turns);
        if (++seen == SIBLINGS_WEIGHED)
            break;
    }
    return (USUAL_EPISODES + ended) / (USUAL_EPISODES + risk);
}

static const struct auto_group *appraised(const struct sched *s, const struct group *group, uint64_t now_ns)
{
    const struct auto_state *state = auto_of(s);
    struct auto_group *own = auto_group(group);
    if (own->episodes_revision == state->episodes_revision)
        return own;
    const struct turn_forecast *turns = &s->waves.episodes.forecast;
    double tokens = predict_length(&group->evidence, &s->recent, NO_TOKEN_LIMIT).tokens;
    own->episodes_revision = state->episodes_revision;
    own->frailty = frailty(s, group, now_ns);
    own->turn_seconds = turns->tool_seconds + tokens * step_seconds(&state->cost, 1, turns->context_tokens);
    return own;
}

static double seconds_left(const struct sched *s, const struct episode *episode, uint64_t now_ns)
{
    const struct auto_group *group = appraised(s, episode->group, now_ns);
    return group->turn_seconds *
           turns_until_risk(&s->waves.episodes.forecast, episode->turns, URGENT_RISK / group->frailty);
}

struct priority episode_priority(const struct sched *s, const struct episode *episode, uint64_t now_ns)
{
    return (struct priority){auto_tier(episode->group), seconds_left(s, episode, now_ns), 0, "longest to go"};
}

bool episode_outranks(const struct sched *s, const struct episode *a, const struct episode *b, double margin,
                      uint64_t now_ns)
{
    if (a->precedence != b->precedence)
        return a->precedence < b->precedence;
    if (a->group->wave != b->group->wave)
        return a->group->wave->serial < b->group->wave->serial;
    if (auto_tier(a->group) != auto_tier(b->group))
        return auto_tier(a->group) < auto_tier(b->group);
    return seconds_left(s, a, now_ns) > margin * seconds_left(s, b, now_ns);
}
