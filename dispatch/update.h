/* The engines of a trainer's update. update.c takes them through its calls, and update_settle.c judges them. */
#pragma once

#include "dispatch/admin.h"

struct member {
    struct engine *engine;
    char *error;
    bool was_fenced, was_in_doubt, was_left_open;
    bool complete; /* it has the base weights and every adapter, unless there is an error */
    bool reached;  /* a call may have changed its weights, or its label */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here. */
#define FOR_EACH_MEMBER(item, update)                                  \
    for (struct member *item = (struct member *)(update)->members.ptr; \
         item && (char *)item < (update)->members.ptr + (update)->members.len; item++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NULL if the engine is none. */
struct member *update_member(const struct update *update, const struct engine *engine);

/* Keeps the first cause. */
void member_fail(struct member *member, const char *problem);

/* Whether the engines still have the weights that they were started with, under whatever adapters. */
bool update_has_first_base(const struct daemon *daemon);

/* Writes the state file. The next stage runs once it is on disk, or the disk has been silent for too long. */
enum stage_result update_save(struct admin *admin);
