/*
 * An episode is the turns of one sample of an agent. Between two turns it is idle, while its tool runs.
 *
 * A turn is matched to its episode by the session that its client names, or else by the earlier prompt that its own
 * begins with. An episode belongs to a wave. It is forgotten with that, or once it has been idle for very long.
 */
#pragma once

#include "base/map.h"
#include "predictors/turns.h"
#include "scheduler/job.h"

#define ANSWER_BYTES 23
#define EPISODE_POLICY_BYTES 40

struct episode {
    uint64_t serial; /* This is that of its first turn's job. */
    struct group *group;
    struct link group_link;
    struct job *job;      /* This is its present turn, and NULL while it is idle. */
    uint64_t session_key; /* This is 0 if no session names it. */
    int64_t precedence;   /* This is that of its latest turn. */
    uint32_t turns;       /* So many have ended. */

    /* These describe its last turn that has ended. */
    uint32_t context_tokens;
    struct replica *home;
    uint64_t prefix_key, prompt_bytes, epoch;
    uint64_t idle_since_ns;
    struct link idle_link, peer_link;
    bool finished;    /* It is known to have no further turn. */
    bool written_off; /* It has been idle for so long that it has been counted as ended. */
    uint8_t answer_bytes;
    char answer[ANSWER_BYTES]; /* The end of its output tells it from siblings whose prompts were the same. */

    _Alignas(8) char policy_state[EPISODE_POLICY_BYTES];
};

/* All zeros is an empty one. */
struct episodes {
    struct map by_session;
    struct map by_prefix; /* It finds the list of a group's idle episodes whose last prompts had the same blocks. */
    struct list idle;     /* The one that has been idle for longest is first. */
    struct turn_counts counts;
    struct turn_forecast forecast;
    uint32_t changes;         /* So many turns have begun or ended since the forecast was made. */
    uint64_t revision;        /* This counts the forecasts. */
    bool sessions_are_single; /* A wave has waited for its sessions in vain, and no episode had ever come back. */

    void (*forgotten)(struct episode *episode); /* It may be NULL. */
};

void episodes_free(struct episodes *episodes);

/* The idle episode that a prompt goes on with, or NULL. `continued` is the group whose first prompt it begins with. */
struct episode *episodes_find(struct episodes *episodes, const struct job_spec *spec, const struct group *continued,
                              uint64_t epoch);

/* Makes the job the next turn of `episode`, or the first of a new one if that is NULL. Its group must be set. */
void episodes_begin_turn(struct episodes *episodes, struct episode *episode, struct job *job,
                         const struct job_spec *spec, uint64_t now_ns);
void episodes_end_turn(struct episodes *episodes, struct job *job, const struct job_result *result, uint64_t now_ns);

/* Returns the episode, or NULL if the session has none. */
struct episode *episodes_finish_session(struct episodes *episodes, const char *session);

/* Frees an idle episode. */
void episodes_forget(struct episodes *episodes, struct episode *episode);

/* The chance that the episode has a turn now, or will have one. */
double episode_open_chance(const struct episodes *episodes, const struct episode *episode, uint64_t now_ns);

/* How long an idle episode may yet be in a tool. `named` says whether a session names it. */
uint64_t episodes_patience_ns(const struct episodes *episodes, bool named);

/* Makes the forecast again if enough has changed. That costs a constant amount for each turn. */
void episodes_revise(struct episodes *episodes, uint64_t now_ns);
