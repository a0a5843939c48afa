/* Finds the engine that has a stored response which tailgate has forgotten, or never saw, by asking each in turn. */
#pragma once

#include "dispatch/state.h"

/* All zeros is one that is not running. */
struct response_search {
    struct daemon *daemon;
    char *id;
    size_t next; /* This is the index of the next engine to ask. */
    struct engine *asked;
    struct http_call *http;
    void (*done)(struct response_search *search);
};

/*
 * Returns false if there is nothing to find out. Otherwise `done` is called from the loop, and stored_engine() then
 * knows the response if any engine has it.
 */
bool response_search_start(struct response_search *search, struct daemon *daemon, struct str id,
                           void (*done)(struct response_search *search));
void response_search_cancel(struct response_search *search);
