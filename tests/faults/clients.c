/* The clients. Each compares the weights that really made its tokens with those that it was told of. */
#include "tests/faults/node.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_CLIENTS 400
#define MAX_TOKENS 16
#define MAX_SPANS 16

struct claim {
    struct span {
        int version;
        uint32_t tokens;
    } spans[MAX_SPANS];
    size_t count;
    bool estimated;
};

static struct client {
    struct http_exchange *exchange;
    size_t syncs_begun;  /* that had closed admission when it was sent */
    struct claim traced; /* a stream's spans are only in its trace record */
    int committed;       /* when it was sent */
    uint32_t wanted, count;
    int weights[MAX_TOKENS];
    bool streamed, during_sync, judged, undisturbed, finished;
} clients[MAX_CLIENTS];
static size_t client_count;

static int number_in(struct str text)
{
    uint64_t number;
    return str_to_u64(text, &number) ? (int)number : -1;
}

static void add_span(struct claim *claim, struct str version, uint32_t tokens, bool estimated)
{
    claim->spans[claim->count++ % MAX_SPANS] = (struct span){number_in(version), tokens};
    claim->estimated |= estimated;
}

void on_record(struct tracer *tracer, uint64_t now_ns, const struct request_record *record) IN_PLACE_OF(tracer_request);
void pass_record(struct tracer *tracer, uint64_t now_ns, const struct request_record *record) ORIGINAL(tracer_request);

void on_record(struct tracer *tracer, uint64_t now_ns, const struct request_record *record)
{
    for (struct client *client = clients; record->span_count && client < clients + client_count; client++)
        if (client->exchange && str_is(front_header(client->exchange, "X-Tailgate-Request"), record->id))
            for (const struct version_span *span = record->spans; span < record->spans + record->span_count; span++)
                add_span(&client->traced, str_from(span->version), span->tokens, span->estimated);
    pass_record(tracer, now_ns, record);
}

static struct claim claim_of(const struct client *client)
{
    struct claim claim = client->traced;
    struct str spans = front_header(client->exchange, "X-Tailgate-Version-Spans");
    for (struct str rest = json_elements(spans), span; json_next(&rest, NULL, &span);) {
        struct str version = json_get(span, "version");
        add_span(&claim, str_slice(version, 1, version.len - 1), json_count_or(json_get(span, "tokens"), 0),
                 json_is_true(json_get(span, "estimated")));
    }
    if (!claim.count)
        add_span(&claim, front_header(client->exchange, "X-Tailgate-Version"), client->count, false);
    return claim;
}

static void read_message(struct client *client, struct str json)
{
    struct str choice = json_first(json_get(json, "choices"));
    struct str ids = choice.ptr ? json_get(choice, "token_ids") : json_get(json, "output_ids");
    for (struct str rest = json_elements(ids), id; json_next(&rest, NULL, &id);) {
        uint32_t token = json_count_or(id, 0);
        if (token % POSITIONS != client->count || client->count == client->wanted)
            violation("client %td got token %u in place %u", client - clients, token, client->count);
        else
            client->weights[client->count++] = (int)(token / POSITIONS);
    }
    client->finished |=
        json_string_is(json_get(choice, "finish_reason"), "length") ||
        json_string_is(json_get(json_get(json_get(json, "meta_info"), "finish_reason"), "type"), "length");
}

/* Where spans are estimates, each token's version must still be among them. */
static void check_tokens(struct client *client)
{
    const struct setup *setup = &world.setup;
    struct claim claim = claim_of(client);
    uint32_t changes = 0;
    for (uint32_t i = 0; i < client->count; i++) {
        bool claimed = false;
        uint32_t begin = 0;
        for (const struct span *span = claim.spans; span < claim.spans + claim.count; begin += span++->tokens)
            claimed |=
                span->version == client->weights[i] && (claim.estimated || (i >= begin && i < begin + span->tokens));
        if (!claimed)
            violation("token %u of client %td is from the weights %d, which is not what it was told: %s", i,
                      client - clients, client->weights[i], buf_text(&client->exchange->headers));
        if (client->weights[i] < client->committed)
            violation("client %td was sent after version %d had committed, and got a token of %d", client - clients,
                      client->committed, client->weights[i]);
        changes += i && client->weights[i] != client->weights[i - 1];
    }
    bool whole = setup->mode == MODE_DRAIN || setup->mode == MODE_ROLLING;
    if (changes && whole && setup->escalation != ESCALATE_CARRY)
        violation("client %td got several versions", client - clients);
    if (setup->max_staleness && changes > setup->max_staleness)
        violation("client %td was carried across %u syncs", client - clients, changes);
    if (changes)
        sightings[whole ? SIGHT_CARRIED_BY_ESCALATION : claim.estimated ? SIGHT_ESTIMATED_SPANS : SIGHT_EXACT_SPANS]++;
}

/* A stream cannot take back its tokens, so it may fail with its engine. Nothing else may, unless so configured. */
static void check_failure(const struct client *client, struct str error)
{
    const struct setup *setup = &world.setup;
    struct str code = json_get(error, "code");
    bool escalated = json_string_is(code, "sync_deadline") && (world.disturbed || setup->slow_tokens) &&
                     (setup->escalation == ESCALATE_ABORT_REQUESTS || setup->mode == MODE_ROLLING);
    bool stranded = world.disturbed && client->streamed && client->count &&
                    (json_string_is(code, "engine_failed") || json_string_is(code, "weights_lost"));
    bool unserved = json_string_is(code, "route_not_served") && world.disturbed;
    sightings[SIGHT_ENDED_BY_ESCALATION] += escalated;
    if (!escalated && !stranded && !unserved)
        violation("client %td was lost after %u of %u tokens: %d %s", client - clients, client->count, client->wanted,
                  client->exchange->status, buf_text(&client->exchange->body));
}

static void on_reply(struct http_exchange *exchange)
{
    struct client *client = exchange->owner;
    if (exchange->state == EXCHANGE_OPEN || exchange->state == EXCHANGE_DAEMON_GONE || client->judged)
        return;
    client->judged = true;
    client->undisturbed = !world.disturbed;
    struct str error = STR_NONE;
    for (struct str rest = buf_str(&exchange->body), line; str_next(&rest, '\n', &line);) {
        str_skip(&line, "data: ");
        struct str json = json_parse(line, NULL);
        read_message(client, json);
        error = json.ptr ? json_get(json, "error") : error;
    }
    note("client %td ends with %d and %u tokens", client - clients, exchange->status, client->count);
    check_tokens(client);
    if (exchange->state != EXCHANGE_ANSWERED || !client->finished || client->count != client->wanted)
        check_failure(client, error);
}

static void leave(void *arg)
{
    front_leave(arg);
}

/* A seed makes a request one that cannot be cut. */
void clients_send(void *unused)
{
    (void)unused;
    if (client_count == MAX_CLIENTS || !world.daemon)
        return;
    const struct sync *sync = world.daemon->syncs.sync;
    bool in_check = sync && (!sync->begun || sync->machine.phase == PHASE_CHECK);
    struct client *client = &clients[client_count++];
    *client = (struct client){
        .committed = world.committed, .syncs_begun = world.sync_count - in_check, .during_sync = sync && !in_check};
    client->wanted = (uint32_t)random_between(1, MAX_TOKENS);
    client->streamed = one_in(4);
    bool native = world.setup.dialects & SGLANG && one_in(2), seeded = one_in(5);
    char body[256];
    snprintf(body, sizeof body,
             native ? "{\"input_ids\":[1,%zu],\"stream\":%s,\"sampling_params\":{\"max_new_tokens\":%u%s}}"
                    : "{\"prompt\":[1,%zu],\"return_token_ids\":true,\"stream\":%s,\"max_tokens\":%u%s}",
             client_count - 1, client->streamed ? "true" : "false", client->wanted,
             !seeded  ? ""
             : native ? ",\"sampling_seed\":1"
                      : ",\"seed\":1");
    client->exchange = front_post(native ? "/generate" : "/v1/completions", body, on_reply, client);
    if (one_in(20))
        later(random_below(300 * MILLISECOND), leave, client->exchange);
}

void clients_send_some(uint64_t within_ns)
{
    for (uint64_t count = random_between(1, 7); count; count--)
        later(random_below(within_ns), clients_send, NULL);
}

/* Once every sync's outcome is known. */
void clients_check_order(void)
{
    const struct setup *setup = &world.setup;
    bool drains = (setup->mode == MODE_DRAIN || setup->mode == MODE_ROLLING) && !setup->slow_tokens;
    for (const struct client *client = clients; client < clients + client_count; client++) {
        if (!client->count)
            continue;
        const struct past_sync *sync = client->during_sync ? &world.syncs[client->syncs_begun - 1] : NULL;
        bool is_later = sync && sync->advanced;
        int due = is_later ? sync->version : client->committed;
        if (client->weights[0] < due)
            violation("client %td came during the sync to %d, and got a token of %d", client - clients, due,
                      client->weights[0]);
        sightings[SIGHT_LATER_ON_NEW] += is_later;
        if (!drains || !client->undisturbed || (setup->require_sync && !due) || (sync && !sync->ended))
            continue;
        if (client->weights[client->count - 1] != due)
            violation("client %td came under version %d, and ended on %d", client - clients, due,
                      client->weights[client->count - 1]);
        sightings[SIGHT_EARLIER_ON_OLD]++;
    }
}

void clients_reset(void)
{
    client_count = 0;
}
