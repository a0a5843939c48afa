/* What a client tells the scheduler about a request, in headers and in the fields that engines read too. */
#pragma once

#include "engines/fleet.h"
#include "net/http_message.h"

struct hints {
    char *wave, *group, *episode;
    bool group_recurs; /* The group comes again in later epochs, under the same name. */
    bool is_last_turn, evaluation, has_priority;
    int64_t priority; /* Lower goes first. It overrides the body's own. */
    uint32_t predicted_tokens, exact_tokens;
    uint32_t apparent_limit; /* The scheduler takes this for the limit, where the body's own gives the length away. */
    struct str exact_list;   /* This JSON array, with an entry for each sample, overrides `exact_tokens`. */
};

/* Reads the headers into hints that are all zeros. They must be freed, even on failure. */
bool hints_read(struct hints *hints, const struct http_message *message, struct error *error);
void hints_free(struct hints *hints);

/* Takes the episode's name from the body, unless a header has given one. */
void hints_read_body(struct hints *hints, const struct body *body);

/* The error names the header that the policy needs and the request lacks. */
bool hints_check(const struct hints *hints, const struct policy *policy, struct error *error);

/* Whether this can be the name of a wave, a group or an episode. */
bool hints_check_name(struct str name);

/* The request's priority as the scheduler takes it, where lower goes first. */
int64_t hints_precedence(const struct hints *hints, const struct body *body, const struct fleet *fleet);
