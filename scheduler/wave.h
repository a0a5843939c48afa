/*
 * Waves and groups: which of each a job belongs to, and when a wave is over.
 *
 * A wave is active while it has jobs, then idle for the gap or while its episodes may be in tools, then ended. The last
 * few ended waves are kept, because a later turn of one of their episodes, or their name, makes them active again.
 */
#pragma once

#include "predictors/history.h"
#include "scheduler/conversations.h"
#include "scheduler/episode.h"
#include "scheduler/wave_stats.h"

#define ENDED_WAVES_KEPT 8

struct group {
    struct wave *wave;
    struct link link;
    char *name;
    uint64_t serial;      /* that of its first job */
    uint32_t index;       /* in its wave, in order of arrival, from 0 */
    uint32_t first_turns; /* so many of its jobs were no later turn */
    struct list episodes;
    struct prompt_mark mark; /* the mark of its first prompt, which is the key of its history */
    uint64_t recurring_key;  /* a second key of its history, if its name recurs; otherwise 0 */
    struct evidence evidence;
    struct lengths unsaved; /* lengths that are not yet in the history */
    bool saved_before;

    uint32_t arrived;
    struct list waiting, running; /* jobs */
    struct job *probe;            /* the job that is run first to learn the group's length, until `probed` */
    bool probed;
    uint32_t shortest_tokens, longest_tokens; /* among its finished samples */
    uint32_t longest_exact_tokens;            /* the longest exact length that a caller has given */
    uint32_t unranked_changes;                /* changes to its lengths that its waiting jobs' priorities lack */
    double expected_tokens;                   /* what the loads of its running jobs were last based on */
    uint32_t prompt_tokens;                   /* its first job's prompt */
    _Alignas(8) char policy_state[];
};

enum wave_state { WAVE_ACTIVE, WAVE_IDLE, WAVE_ENDED };

struct wave {
    struct link link; /* in the list of its state */
    enum wave_state state;
    uint64_t serial; /* older waves go first */
    uint64_t epoch;
    char *name;
    bool named, evaluation, has_sessions;
    bool overlaps;                       /* It began while an earlier wave was active. */
    bool streams;                        /* Its groups come as others end, as an asynchronous trainer sends them. */
    uint32_t late_groups;                /* So many came at about the pace at which jobs were ending. */
    uint64_t ended_before;               /* This was `first_turns_ended` when it began. */
    uint32_t largest_group, usual_group; /* These count first turns: here, and in all waves since two overlapped. */
    uint32_t first_turns, open_episodes;
    uint64_t first_turn_ns, idle_since_ns; /* This is when the latest first turn came, and when its last job left. */
    uint32_t revision;                     /* times that it has ended */
    uint32_t live;                         /* jobs */
    uint64_t ends_ns;                      /* when it will end, while it is idle */
    uint64_t first_wait_ends_ns;           /* when its first wait for sessions runs out; 0 until that begins */
    struct map groups_by_key;
    struct list groups;
    struct group *first_unsaved; /* while idle: the lengths of those before it are in the history */
    struct map holders;          /* which replica has the prefix of each of its conversations */
    struct wave_stats stats;
};

struct waves {
    struct history *history;
    uint64_t gap_ns;
    uint32_t max_jobs;
    size_t policy_bytes; /* the size of each group's `policy_state` */
    uint64_t last_serial, first_turns_ended;

    uint64_t epoch;           /* the number of boundaries so far */
    struct wave *current[2];  /* These take new prompts that name no wave: for training, and for evaluation. */
    struct wave *previous[2]; /* These did so before. */
    struct map by_name;
    struct list lists[WAVE_ENDED + 1];
    struct conversations conversations;
    struct episodes episodes;
};

void waves_free(struct waves *waves);

/* Sets the job's episode and group, and so its wave. */
void waves_join(struct waves *waves, struct job *job, const struct job_spec *spec, uint64_t now_ns);
void waves_leave(struct waves *waves, struct job *job, const struct job_result *result, uint64_t now_ns);

/* How many turns the episodes of the group's prompt had in earlier waves; NULL if that is unknown. */
const struct lengths *waves_earlier_turns(const struct waves *waves, const struct group *group);

/* The session's episode will have no further turn. */
void waves_finish_session(struct waves *waves, const char *session);

/* From here on, new prompts begin a new wave. */
void waves_boundary(struct waves *waves);

/* Saves the lengths of idle waves to the history and ends them at the next chance, without waiting for the gap. */
void waves_hurry(struct waves *waves);

/* Ends one wave that has been idle for long enough, if there is one. It stays valid until the next call. */
struct wave *waves_end_one(struct waves *waves, uint64_t now_ns);

/* When waves_end_one() will next have something; 0 for never. */
uint64_t waves_wake_ns(const struct waves *waves);

/* Reads the history again, for a group that has not yet run anything. */
void waves_read_history(const struct waves *waves, struct group *group);
