/* Finds the pool that a call is for. */
#pragma once

#include "dispatch/pools.h"

#define MODEL_HEADER "X-Tailgate-Model"

/* The model in the header, or else in the query, for free(). It is NULL if neither has one. */
char *pool_choice_named(const struct http_message *request);

/* The same for a generation, which may also have `field`, the JSON of its body's model. */
char *pool_choice_asked(const struct http_message *request, struct str field);

/* The pool for a generation that asks for `name`, which may be NULL. The result is NULL if there is none now. */
struct daemon *pool_for_generation(const struct pools *pools, const char *name);

/* Whether an engine that has yet to answer may turn out to serve the model. */
bool pool_may_appear(const struct pools *pools, const char *name);

/* Answers that no pool is called `name`; or, if that is NULL, that the call has to name one. */
void pool_choice_refuse(const struct pools *pools, struct http_exchange *exchange, const char *name);

/* If `reply` is an engine's refusal of the model, adds it to `out` with the known models in its message. */
bool pool_choice_amend_refusal(const struct pools *pools, const char *name, struct str reply, struct buf *out);

enum pool_scope {
    SCOPE_ANY,     /* The call only reads, so some pool is chosen even if it is unclear which is being trained. */
    SCOPE_BY_BODY, /* It goes where a generation with its body would. */
    SCOPE_TRAINED, /* It must reach no other model than the one that is meant. */
};

/* Calls `serve` with the pool, now or once the engines have answered, or else refuses the call. */
void pool_choice_serve(struct pools *pools, struct http_exchange *exchange, enum pool_scope scope,
                       void (*serve)(struct daemon *pool, struct http_exchange *exchange));
