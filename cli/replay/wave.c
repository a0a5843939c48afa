/* Runs a wave's conversations on the event loop, and checks each reply against what was recorded. */
#include "cli/replay/wave.h"

#include "base/json/json.h"

#include <inttypes.h>
#include <stdlib.h>

#define STARTS_AT_ONCE 64 /* The loop runs after so many, so that they leave while others are written. */

struct run {
    const struct replay_client *client;
    const struct replay_work *work;
    const char *name;
    const struct turn *end;
    bool hinted, failed;
    struct list due; /* The next turn of each of these conversations may be sent. */
    struct timer starter;
    size_t live;
    struct replay_result *result;
    struct error *error;
};

struct conversation {
    struct run *run;
    const struct turn *turn;
    struct link link;
    struct timer tool;
    struct http_call *call;
    id_vec context;
    struct buf body;
};

static void make_due(void *arg)
{
    struct conversation *conversation = arg;
    list_append(&conversation->run->due, &conversation->link);
    timer_soon(&conversation->run->starter);
}

static bool check_status(const struct run *run, const struct http_result *result, struct str reply, struct error *error)
{
    if (result->outcome == HTTP_STARVED)
        return FAIL(error, "%s; each request of a wave needs a connection, so raise `ulimit -n`", result->problem);
    if (result->outcome != HTTP_REPLIED)
        return FAIL(error, "lost the daemon at %s: %s", run->client->url, result->problem);
    if (result->reply->status == 200)
        return true;
    char *message = json_string_dup(json_get(json_get(reply, "error"), "message"));
    struct str text = message ? str_from(message) : buf_str(&result->reply->body);
    error_set(error, "status %d: %.*s", result->reply->status, (int)str_shorten(text, 400).len, text.ptr);
    free(message);
    return false;
}

static bool take_reply(struct conversation *conversation, const struct http_result *result, struct error *error)
{
    const struct run *run = conversation->run;
    struct str reply = result->outcome == HTTP_REPLIED ? json_parse(buf_str(&result->reply->body), NULL) : STR_NONE;
    if (!check_status(run, result, reply, error))
        return false;
    uint32_t made = json_count_or(json_get(json_get(reply, "usage"), "completion_tokens"), UINT32_MAX);
    if (made == UINT32_MAX)
        return FAIL(error, "the reply has no usage.completion_tokens, so its length cannot be checked");
    id_vec *context = &conversation->context;
    size_t before = context->count;
    ids_read(json_get(json_first(json_get(reply, "choices")), "token_ids"), context);
    const id_vec *forced = replay_forced_tokens(run->work, conversation->turn);
    if (forced && (context->count - before != forced->count ||
                   memcmp(context->items + before, forced->items, forced->count * sizeof *forced->items) != 0))
        return FAIL(error,
                    "%.*s did not give the tokens of --tokens; that needs vLLM with TAILGATE_PLUGIN=replay, and ids "
                    "that its model has",
                    STR_ARG(http_header(result->reply, "x-tailgate-replica")));
    run->result->requests++;
    run->result->output_tokens += made;
    run->result->differing += made != replay_length(run->work, conversation->turn);
    return true;
}

static void on_done(void *arg, const struct http_result *result)
{
    struct conversation *conversation = arg;
    struct run *run = conversation->run;
    const struct turn *turn = conversation->turn;
    struct error cause;
    conversation->call = NULL;
    buf_free(&conversation->body);
    if (!take_reply(conversation, result, &cause)) {
        if (!run->failed)
            error_set(run->error, "the request of record %" PRIu64 " failed: %s", turn->line, cause.text);
        run->failed = true;
    } else if (turn + 1 < run->end && same_sample(turn, turn + 1)) {
        conversation->turn++;
        timer_after(&conversation->tool, turn_tool_ns(conversation->turn, run->client->tool_ns));
    } else {
        VEC_FREE(&conversation->context);
        run->live--;
    }
    if (run->failed || !run->live)
        event_base_loopbreak(run->client->base);
}

static void send_turn(struct conversation *conversation)
{
    static const struct http_call_handler handler = {.done = on_done};
    const struct run *run = conversation->run;
    replay_make_prompt(run->work, conversation->turn, &conversation->context);
    replay_write_body(run->work, conversation->turn, &conversation->context, &conversation->body);
    struct buf headers = {0};
    buf_printf(&headers, "Content-Type: application/json\r\nX-Tailgate-Wave: %s\r\n", run->name);
    if (run->client->token)
        buf_printf(&headers, "Authorization: Bearer %s\r\n", run->client->token);
    replay_write_hints(run->work, conversation->turn, run->hinted, &headers);
    struct str body = buf_str(&conversation->body);
    struct http_request request = {.method = "POST",
                                   .target = STR("/v1/completions"),
                                   .headers = buf_str(&headers),
                                   .body = &body,
                                   .body_parts = 1,
                                   .retry_stale = true};
    conversation->call = http_call_start(run->client->origin, &request, &handler, conversation);
    buf_free(&headers);
}

static void start_turns(void *arg)
{
    struct run *run = arg;
    for (int i = 0; i < STARTS_AT_ONCE && run->due.count; i++) {
        struct conversation *conversation = LIST_FIRST_OF(&run->due, struct conversation, link);
        list_remove(&run->due, &conversation->link);
        send_turn(conversation);
    }
    if (run->due.count)
        timer_after(&run->starter, 1);
}

bool replay_wave(const struct replay_client *client, const struct replay_work *work, size_t first, const char *name,
                 struct replay_result *result, struct error *error)
{
    const struct turn *turns = work->input.turns.items + first;
    size_t count = input_wave_end(&work->input, first) - first;
    struct run run = {client,           work,          name, turns + count, replay_may_hint(turns, count),
                      .result = result, .error = error};
    struct conversation *conversations = mem_zalloc(count * sizeof *conversations);
    timer_init(&run.starter, client->base, start_turns, &run);
    for (size_t i = 0; i < count; i++) {
        if (i && same_sample(&turns[i - 1], &turns[i]))
            continue;
        struct conversation *conversation = &conversations[run.live++];
        *conversation = (struct conversation){.run = &run, .turn = &turns[i]};
        timer_init(&conversation->tool, client->base, make_due, conversation);
        make_due(conversation);
    }
    count = run.live;
    uint64_t began_ns = clock_now();
    event_base_dispatch(client->base);
    result->seconds = ns_to_seconds(clock_now() - began_ns);

    timer_stop(&run.starter);
    for (size_t i = 0; i < count; i++) {
        http_call_cancel(&conversations[i].call);
        timer_stop(&conversations[i].tool);
        VEC_FREE(&conversations[i].context);
        buf_free(&conversations[i].body);
    }
    free(conversations);
    return !run.failed;
}
