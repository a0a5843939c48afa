/* Inside one simulated engine. */
#pragma once

#include "engines/body.h"
#include "engines/reply.h"
#include "net/http_server.h"
#include "sim/server.h"
#include "sim/text.h"

#define SIM_MODEL "simulated"
#define SIM_CONTEXT_TOKENS 131072

struct sim_rank {
    struct sim_engine *engine;
    struct model model;
    struct timer timer;
    uint64_t calls;
};

struct sim_engine {
    const struct sim_server_options *options;
    struct http_server *server;
    struct sim_rank *ranks;
    uint64_t started_ns, luck;
    struct faults faults;
    struct list generations, streams;

    enum { SIM_RUNNING, SIM_REFUSING, SIM_FROZEN } pause;
    bool asleep;
    bool retracted; /* since the pause, its frozen generations have given up their KV memory */
    char *weights_path, *label;
    uint64_t weights; /* what the tokens depend on */
    uint64_t aborts, disconnects, reloads, flushes;
};

struct sim_choice {
    struct sequence sequence;
    struct sim_generation *generation;
    struct sim_sample sample;
    struct buf tokens; /* uint32_t: the prompt, then the output that has been written out */
    uint32_t prompt_tokens;
    bool ends_by_itself;
    enum finish finish;

    struct buf text, bytes; /* what the client may see, and what waits for the rest of its character */
    bool starts_inside_character;
    uint32_t sent_tokens, text_offset;
    size_t sent_text;
    bool told_prompt, told_finish;
    struct buf spans; /* JSON, of the labels that the engine had before this one */
    uint32_t spans_end;
};

struct sim_generation {
    struct sim_engine *engine;
    struct sim_rank *rank;
    struct link link, stream_link;
    struct http_exchange *exchange;
    struct http_message message;
    struct body body;
    char *id;
    struct sim_choice *choices;
    uint32_t choice_count, unfinished;
    bool stalled, breaks_midway;
};

static inline const uint32_t *sim_output(const struct sim_choice *choice)
{
    return (const uint32_t *)choice->tokens.ptr + choice->prompt_tokens;
}

static inline uint32_t sim_output_count(const struct sim_choice *choice)
{
    return (uint32_t)(choice->tokens.len / sizeof(uint32_t)) - choice->prompt_tokens;
}

/* server_generation.c */
void sim_generate(struct sim_engine *engine, struct http_exchange *exchange, enum route route);

/* The rank's timer. Brings it up to the present, and sends what is due. */
void sim_rank_tick(void *arg); /* a struct sim_rank */

/* Call the first before changing a pause, a sleep or a fault, and the second after. */
void sim_engine_catch_up(struct sim_engine *engine);
void sim_engine_changed(struct sim_engine *engine);

/* Ends the generations whose id is, or with `by_prefix` begins with, `id`. They return what they have. */
void sim_abort(struct sim_engine *engine, struct str id, bool by_prefix);

/* server_replies.c. The frames of what is new, or the whole reply. */
void sim_write_frames(struct sim_generation *generation, struct buf *out);
void sim_write_reply(struct sim_generation *generation, struct buf *out);

/* Call it before the label changes: the output so far keeps the old one. */
void sim_close_spans(struct sim_engine *engine);

/* server_admin.c. False for a route that the dialect lacks. */
bool sim_admin(struct sim_engine *engine, struct http_exchange *exchange);
