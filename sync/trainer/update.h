/* The engines of a trainer's update. update.c takes them through its calls, and update_settle.c judges them. */
#pragma once

#include "sync/trainer/admin.h"

struct member {
    struct engine *engine;
    char *error;
    bool was_fenced, was_in_doubt, was_left_open;
    bool complete; /* it has the base weights and every adapter, unless there is an error */
    bool reached;  /* a call may have changed its weights, or its label */
    bool labelled; /* It may show the update's label. */
    bool opened;   /* It has started the update, and not finished it. */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here. */
#define FOR_EACH_MEMBER(item, update)                                  \
    for (struct member *item = (struct member *)(update)->members.ptr; \
         item && (char *)item < (update)->members.ptr + (update)->members.len; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NULL if the engine is none. */
struct member *update_member(const struct update *update, const struct engine *engine);

/* Adds to `fanout` a call that ends the engine's open update, or one that labels it. */
void update_add_closing(struct fanout *fanout, struct engine *engine);
void update_add_labelling(struct fanout *fanout, struct engine *engine, const char *label);

/* Whether engines have refused the update, and none has taken any of it. */
static inline bool update_was_refused(const struct update *update)
{
    return update->refusal && !update->acted;
}

/* Takes the engine's stamp from its answer to the route that shows labels, and says whether that is this update's. */
bool update_shows_own_label(const struct update *update, const struct admin_call *call);

/* Keeps the first cause. */
void member_fail(struct member *member, const char *problem);

/* Whether the engines still have the weights that they were started with, under whatever adapters. */
bool update_has_first_base(const struct daemon *daemon);

/* Writes the state file. The next stage runs once it is on disk, or the disk has been silent for too long. */
enum stage_result update_save(struct admin *admin);
