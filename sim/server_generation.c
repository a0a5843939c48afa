/* The life of a generation in a simulated engine: from its body, through the model, to its reply. */
#include "base/hash.h"
#include "engines/kind.h"
#include "engines/rewrite.h"
#include "sim/server_engine.h"

#include <math.h>
#include <stdlib.h>

#define FRAME_NS (5 * MILLISECOND)
#define BYTES_PER_TOKEN 4

static double model_now(const struct sim_engine *engine)
{
    return ns_to_seconds(clock_now() - engine->started_ns) * engine->options->speed;
}

static void generation_free(struct sim_generation *generation)
{
    for (struct sim_choice *choice = generation->choices; choice < generation->choices + generation->choice_count;
         choice++) {
        model_remove(&generation->rank->model, &choice->sequence);
        buf_free(&choice->tokens);
        buf_free(&choice->text);
        buf_free(&choice->bytes);
        buf_free(&choice->spans);
    }
    list_remove(&generation->engine->generations, &generation->link);
    if (generation->body.streamed)
        list_remove(&generation->engine->streams, &generation->stream_link);
    http_message_free(&generation->message);
    free(generation->choices);
    free(generation->id);
    free(generation);
}

/*
 * A prompt that ends inside a character misleads both engines. vLLM repeats the prompt's text, and SGLang loses the
 * character. At the end, vLLM leaves an unfinished character out and SGLang writes U+FFFD.
 */
static void decode_new_bytes(struct sim_choice *choice, bool vllm)
{
    size_t unfinished = vllm || !choice->finish ? sim_unfinished_bytes(buf_str(&choice->bytes)) : 0;
    struct str whole = str_slice(buf_str(&choice->bytes), 0, choice->bytes.len - unfinished);
    if (choice->starts_inside_character && whole.len) {
        choice->starts_inside_character = false;
        for (uint32_t i = 0; vllm && i < choice->prompt_tokens; i++)
            buf_add_text(&choice->text, " (the prompt)");
        if (!vllm)
            whole = str_slice(whole, MAX(utf8_length(whole), 1), whole.len);
    }
    sim_repair_text(whole, &choice->text);
    buf_drop_front(&choice->bytes, choice->bytes.len - unfinished);
}

static void write_out(struct sim_choice *choice)
{
    const struct sim_generation *generation = choice->generation;
    const struct sim_engine *engine = generation->engine;
    uint32_t made = model_made(&generation->rank->model, &choice->sequence);
    for (uint32_t i = sim_output_count(choice); i < made; i++) {
        bool last = choice->ends_by_itself && i + 1 == choice->sequence.wanted_tokens;
        uint32_t token = last ? SIM_EOS : sim_token(&choice->sample, engine->weights, choice->sample.done + i);
        buf_add(&choice->tokens, &token, sizeof token);
        if (generation->body.route != ROUTE_VLLM_GENERATE)
            sim_token_bytes(token, &choice->bytes);
    }
    decode_new_bytes(choice, engine->options->dialect == SIM_VLLM);
}

static void send_news(struct sim_generation *generation)
{
    bool over = !generation->unfinished, streamed = generation->body.streamed;
    if (!over && (!streamed || generation->stalled))
        return;
    struct buf out = {0};
    for (uint32_t i = 0; i < generation->choice_count; i++)
        if (!generation->choices[i].told_finish)
            write_out(&generation->choices[i]);
    const struct sim_choice *first = &generation->choices[0];
    if (generation->breaks_midway &&
        (over || (first->sent_tokens && 2 * sim_output_count(first) > first->sequence.wanted_tokens))) {
        http_break(generation->exchange);
        over = true;
    } else if (!streamed) {
        sim_write_reply(generation, &out);
        http_reply(generation->exchange, 200, HTTP_JSON, buf_str(&out));
    } else {
        sim_write_frames(generation, &out);
        if (over)
            http_stream_end(generation->exchange, buf_str(&out));
        else if (out.len)
            generation->stalled = !http_stream_write(generation->exchange, buf_str(&out));
    }
    buf_free(&out);
    if (over)
        generation_free(generation);
}

static void finish_choice(struct sim_choice *choice, enum finish finish)
{
    choice->finish = finish;
    if (--choice->generation->unfinished == 0)
        send_news(choice->generation);
}

static void set_timer(struct sim_rank *rank)
{
    const struct sim_engine *engine = rank->engine;
    double seconds = (model_next_event(&rank->model) - model_now(engine)) / engine->options->speed;
    if (rank->model.finished.count || seconds < 1e-6)
        timer_soon(&rank->timer);
    else if (isfinite(seconds))
        timer_after(&rank->timer, (uint64_t)fmin(seconds * SECOND, engine->streams.count ? FRAME_NS : 3600 * SECOND));
}

void sim_rank_tick(void *arg)
{
    struct sim_rank *rank = arg;
    model_advance(&rank->model, model_now(rank->engine));
    for (struct sequence *sequence; (sequence = model_take_finished(&rank->model));) {
        struct sim_choice *choice = CONTAINER_OF(sequence, struct sim_choice, sequence);
        finish_choice(choice, choice->ends_by_itself ? FINISH_STOP : FINISH_LENGTH);
    }
    LIST_FOR_EACH (generation, &rank->engine->streams, struct sim_generation, stream_link)
        if (generation->rank == rank)
            send_news(generation);
    set_timer(rank);
}

void sim_engine_catch_up(struct sim_engine *engine)
{
    for (uint32_t i = 0; i < engine->options->ranks; i++)
        sim_rank_tick(&engine->ranks[i]);
    LIST_FOR_EACH (generation, &engine->generations, struct sim_generation, link)
        for (uint32_t i = 0; i < generation->choice_count; i++)
            if (!generation->choices[i].told_finish)
                write_out(&generation->choices[i]);
}

void sim_engine_changed(struct sim_engine *engine)
{
    LIST_FOR_EACH (generation, &engine->generations, struct sim_generation, link) {
        if (!engine->faults.left[FAULT_DEAD])
            break;
        if (generation->body.streamed)
            http_stream_end(
                generation->exchange,
                STR("data: {\"error\":{\"message\":\"The server had an error.\",\"code\":500}}\n\ndata: [DONE]\n\n"));
        else
            http_reply_error(generation->exchange, 500, "simulated", "The server had an error.");
        generation_free(generation);
    }
    for (uint32_t i = 0; i < engine->options->ranks; i++) {
        engine->ranks[i].model.frozen =
            engine->pause == SIM_FROZEN || engine->asleep || engine->faults.left[FAULT_STALL];
        sim_rank_tick(&engine->ranks[i]);
    }
}

void sim_abort(struct sim_engine *engine, struct str id, bool by_prefix)
{
    for (uint32_t i = 0; i < engine->options->ranks; i++)
        sim_rank_tick(&engine->ranks[i]);
    LIST_FOR_EACH (generation, &engine->generations, struct sim_generation, link) {
        struct str own = str_from(generation->id);
        if (!str_equal(by_prefix ? str_slice(own, 0, MIN(id.len, own.len)) : own, id))
            continue;
        struct sim_rank *rank = generation->rank;
        for (uint32_t i = 0; i < generation->choice_count; i++) {
            struct sim_choice *choice = &generation->choices[i];
            model_remove(&rank->model, &choice->sequence);
            choice->finish = choice->finish ? choice->finish : FINISH_ABORT;
        }
        generation->unfinished = 0;
        send_news(generation);
        set_timer(rank);
    }
}

static void on_gone(void *arg)
{
    struct sim_generation *generation = arg;
    struct sim_rank *rank = generation->rank;
    generation->engine->disconnects++;
    model_advance(&rank->model, model_now(generation->engine));
    generation_free(generation);
    set_timer(rank);
}

static void on_drained(void *arg)
{
    ((struct sim_generation *)arg)->stalled = false;
}

static bool read_prompt(struct str value, struct sim_choice *choice, struct error *error)
{
    struct str rest = json_elements(value), id;
    if (json_type_of(rest) == JSON_NUMBER) {
        while (json_next(&rest, NULL, &id)) {
            uint32_t token = json_count_or(id, UINT32_MAX);
            if (token == UINT32_MAX)
                return FAIL(error, "the prompt holds %.*s, which is no token id", STR_ARG(id));
            buf_add(&choice->tokens, &token, sizeof token);
        }
    } else {
        for (size_t at = 0; value.len > 2 && at < value.len; at += BYTES_PER_TOKEN) {
            uint32_t token =
                1000 + (uint32_t)(hash_str(str_slice(value, at, MIN(at + BYTES_PER_TOKEN, value.len)), 0) % 1000);
            buf_add(&choice->tokens, &token, sizeof token);
        }
    }
    choice->prompt_tokens = (uint32_t)(choice->tokens.len / sizeof(uint32_t));
    for (uint32_t i = choice->prompt_tokens - MIN(choice->prompt_tokens, 3); i < choice->prompt_tokens; i++)
        sim_token_bytes(((const uint32_t *)choice->tokens.ptr)[i], &choice->bytes);
    buf_drop_front(&choice->bytes, choice->bytes.len - sim_unfinished_bytes(buf_str(&choice->bytes)));
    choice->starts_inside_character = choice->bytes.len > 0;
    return choice->prompt_tokens || FAIL(error, "the prompt is empty");
}

/* The header X-Sim-Tokens dictates the length of a new sample. */
static uint32_t choose_length(struct sim_generation *generation, const struct sim_sample *sample, uint32_t index)
{
    struct sim_engine *engine = generation->engine;
    const struct body *body = &generation->body;
    uint64_t dictated, luck = random_next(&engine->luck);
    int64_t seed;
    if (str_to_u64(http_header(&generation->message, "x-sim-tokens"), &dictated))
        return (uint32_t)MIN(MAX(dictated, 1), SIM_MAX_LENGTH);
    if (body_is_seeded(body) && json_to_i64(body_get(body, BODY_SEED), &seed))
        luck = ((uint64_t)seed + index % body->n) << 8;
    bool greedy = json_number_or(json_get(body_get(body, BODY_PARAMS), "temperature"), 1) == 0;
    return sim_draw_length(sample->key + engine->options->seed, greedy ? NULL : &luck, engine->options->median_tokens);
}

static bool plan_choice(struct sim_generation *generation, uint32_t index, struct str prompt, struct error *error)
{
    const struct body *body = &generation->body;
    struct sim_choice *choice = &generation->choices[index];
    choice->generation = generation;
    if (!read_prompt(prompt, choice, error))
        return false;
    const struct facts facts = {.kind = generation->engine->options->dialect == SIM_VLLM ? &kind_vllm : &kind_sglang};
    uint32_t most = body_token_limit(body, &facts), least = json_count_or(body_get(body, BODY_MIN_TOKENS), 0);
    uint32_t room = SIM_CONTEXT_TOKENS - MIN(choice->prompt_tokens, SIM_CONTEXT_TOKENS);
    if (most == NO_TOKEN_LIMIT || body->route == ROUTE_VLLM_GENERATE) /* there vLLM stops at the context's end */
        most = MIN(most, room);
    if (!most || most > room || least > most)
        return FAIL(error, "max_tokens must be at least 1 and min_tokens, and fit with the prompt in %d tokens",
                    SIM_CONTEXT_TOKENS);
    if (!sim_find_sample((const uint32_t *)choice->tokens.ptr, choice->prompt_tokens, &choice->sample))
        choice->sample.length = choose_length(generation, &choice->sample, index);
    uint32_t natural = MAX(choice->sample.length - MIN(choice->sample.length, choice->sample.done), least + 1);
    choice->ends_by_itself = natural <= most && !json_is_true(json_get(body_get(body, BODY_PARAMS), "ignore_eos"));
    choice->sequence.prompt_tokens = choice->prompt_tokens;
    choice->sequence.wanted_tokens = choice->ends_by_itself ? natural : most;
    return true;
}

static bool choose_rank(struct sim_generation *generation, struct error *error)
{
    struct sim_engine *engine = generation->engine;
    bool header_counts = generation->body.route != ROUTE_SGLANG_GENERATE;
    struct str asked = header_counts ? http_header(&generation->message, "x-data-parallel-rank") : STR_NONE;
    if (!asked.ptr && engine->options->dialect == SIM_SGLANG)
        asked = body_get(&generation->body, BODY_RANK);
    uint64_t rank = 0;
    str_to_u64(asked, &rank);
    generation->rank = &engine->ranks[rank < engine->options->ranks ? rank : 0];
    return rank < engine->options->ranks || FAIL(error, "the data-parallel rank is out of range");
}

static void choose_id(struct sim_generation *generation)
{
    static const char *const forms[][2] = {{"generate-tokens-", ""}, {"", ""}, {"cmpl-", "-0"}, {"chatcmpl-", ""}};
    const struct body *body = &generation->body;
    bool vllm = generation->engine->options->dialect == SIM_VLLM;
    struct str header = vllm ? http_header(&generation->message, "x-request-id") : STR_NONE;
    char *given = header.ptr ? str_dup(header) : json_string_dup(body_get(body, vllm ? BODY_REQUEST_ID : BODY_RID));
    char *name = given ? given : mem_printf("%016llx", (unsigned long long)random_next(&generation->engine->luck));
    generation->id = mem_printf("%s%s%s", vllm ? forms[body->route][0] : "", name, vllm ? forms[body->route][1] : "");
    free(name);
}

static bool plan(struct sim_generation *generation, struct error *error)
{
    const struct body *body = &generation->body;
    if (!choose_rank(generation, error))
        return false;
    choose_id(generation);
    generation->choice_count = generation->unfinished = body->prompts * body->n;
    generation->choices = mem_zalloc(generation->choice_count * sizeof *generation->choices);
    struct str prompt = body_get(body, body_prompt_field(body)), batch = json_elements(prompt);
    for (uint32_t i = 0; i < generation->choice_count; i++) {
        if (body->batched && i % body->n == 0)
            json_next(&batch, NULL, &prompt);
        if (!plan_choice(generation, i, prompt, error))
            return false;
    }
    return true;
}

static bool refuses(struct sim_engine *engine, struct http_exchange *exchange)
{
    if (fault_strikes(&engine->faults, FAULT_DROP))
        http_break(exchange);
    else if (engine->pause == SIM_REFUSING || fault_strikes(&engine->faults, FAULT_BUSY))
        http_reply_error(exchange, 503, "simulated", "The engine is paused, or its queue is full.");
    else if (fault_strikes(&engine->faults, FAULT_RATE_LIMIT))
        http_reply_error(exchange, 429, "simulated", "Too many requests.");
    else if (engine->faults.left[FAULT_DEAD] || fault_strikes(&engine->faults, FAULT_ERROR))
        http_reply_error(exchange, 500, "simulated", "The server had an error.");
    else
        return false;
    return true;
}

void sim_generate(struct sim_engine *engine, struct http_exchange *exchange, enum route route)
{
    static const struct http_handler handler = {.gone = on_gone, .drained = on_drained};
    if (refuses(engine, exchange))
        return;
    struct sim_generation *generation = mem_zalloc(sizeof *generation);
    *generation =
        (struct sim_generation){engine, engine->ranks, .exchange = exchange, .message = http_take_request(exchange)};
    body_start(&generation->body, route);
    struct error error;
    bool planned =
        body_finish(&generation->body, buf_str(&generation->message.body), &error) && plan(generation, &error);
    list_append(&engine->generations, &generation->link);
    if (generation->body.streamed)
        list_append(&engine->streams, &generation->stream_link);
    if (!planned) {
        http_reply_error(exchange, 400, "simulated", "%s", error.text);
        generation_free(generation);
        return;
    }
    struct sim_rank *rank = generation->rank;
    rank->calls++;
    generation->breaks_midway = fault_strikes(&engine->faults, FAULT_DROP_MIDWAY);
    http_accept(exchange, &handler, generation);
    if (generation->body.streamed)
        http_stream_begin(exchange, 200, STR("Content-Type: text/event-stream; charset=utf-8\r\n"));
    model_advance(&rank->model, model_now(engine));
    for (uint32_t i = 0; i < generation->choice_count; i++)
        model_add(&rank->model, &generation->choices[i].sequence);
    set_timer(rank);
}
