/* One call of a trainer to an engine's admin route. It passes through the stages that admin_route.c lists. */
#pragma once

#include "dispatch/daemon.h"
#include "engines/fanout.h"

struct admin {
    struct link link;
    struct daemon *daemon;
    struct http_exchange *exchange; /* NULL once its caller has left, which changes nothing else */
    struct http_message message;
    struct admin_request order;

    size_t stage;
    uint64_t arrived_ns;
    struct timer timer;
    struct fanout relay; /* the call itself */
    struct fanout aside; /* one of our own */
    struct call_sequence *measures;
    size_t measure_count, measures_awaited;
    uint32_t retries;
    bool journaling, settles;

    int status; /* not 0 if the answer is tailgate's own */
    struct buf answer;
};

enum stage_result {
    STAGE_NEXT,
    STAGE_AGAIN,   /* after a moment */
    STAGE_STARTED, /* the next stage runs when a fan-out is done, or on admin_continue() */
};

/* `arg` is the call. */
void admin_continue(void *arg);

/* The call goes to no engine. */
enum stage_result admin_refuse(struct admin *admin, int status, const char *code, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* Starts `aside`, whose legs have been added. */
void admin_call_aside(struct admin *admin, const char *method, struct str target);

/* For a buffer of struct engine *. */
static inline size_t engines_count(const struct buf *engines)
{
    return engines->len / sizeof(struct engine *);
}

static inline struct engine *engines_at(const struct buf *engines, size_t index)
{
    return ((struct engine **)engines->ptr)[index];
}

static inline void engines_add(struct buf *engines, struct engine *engine)
{
    buf_add(engines, &engine, sizeof(struct engine *));
}

bool engines_have(const struct buf *engines, const struct engine *engine);

/* admin_group.c. The second answers for the world size, or gives a join its legs. */
enum stage_result group_measure(struct admin *admin);
enum stage_result group_lay_out(struct admin *admin);

/* hold.c. */
enum stage_result hold_begin(struct admin *admin);
enum stage_result hold_drain(struct admin *admin);
enum stage_result hold_note(struct admin *admin);
enum stage_result hold_release(struct admin *admin);
void hold_warn(void *arg); /* of the daemon */
void hold_free(struct hold *hold);

/* update.c, in the order in which they run. */
enum stage_result update_journal(struct admin *admin);
enum stage_result update_choose(struct admin *admin);
enum stage_result update_close_old(struct admin *admin);
enum stage_result update_label_first(struct admin *admin);
enum stage_result update_note_labels(struct admin *admin);
enum stage_result update_note(struct admin *admin);
enum stage_result update_label_last(struct admin *admin);

/* These end the update if `admin->settles`. The first four, in update_undo.c, act only on one that was refused. */
enum stage_result undo_close(struct admin *admin);
enum stage_result undo_read_labels(struct admin *admin);
enum stage_result undo_relabel(struct admin *admin);
enum stage_result undo_finish(struct admin *admin);
enum stage_result update_verify(struct admin *admin);
enum stage_result update_settle(struct admin *admin);

/* The update that is open, if there is one, lacks a part that tailgate could not pass on. */
void update_spoil(struct update *update);

/* Whether the engine must stay paused. */
bool update_withholds_resume(const struct trainer_state *trainer, const struct engine *engine);
void update_free(struct update *update);
