#include "dispatch/routes/response_search.h"

#include "dispatch/request/stored.h"
#include "engines/worker_key.h"

#include <stdlib.h>

#define LONGEST_ID_BYTES 512

static void stop_asking(struct response_search *search)
{
    http_call_cancel(&search->http);
    if (search->asked)
        engine_unref(search->asked);
    search->asked = NULL;
}

void response_search_cancel(struct response_search *search)
{
    stop_asking(search);
    free(search->id);
    search->id = NULL;
}

static bool ask_next(struct response_search *search);

static void go_on(struct response_search *search, bool found)
{
    if (found)
        response_homes_add(&search->daemon->response_homes, str_from(search->id), search->asked->ranks[0]->replica->id,
                           0);
    stop_asking(search);
    if (!found && ask_next(search))
        return;
    response_search_cancel(search);
    search->done(search);
}

static void on_head(void *arg, const struct http_message *reply)
{
    go_on(arg, reply->status == 200);
}

static void on_failure(void *arg, const struct http_result *result)
{
    struct response_search *search = arg;
    (void)result;
    search->http = NULL;
    go_on(search, false);
}

/* Returns false if no engine is left. */
static bool ask_next(struct response_search *search)
{
    static const struct http_call_handler handler = {.head = on_head, .done = on_failure};
    const struct fleet *fleet = search->daemon->fleet;
    while (!search->asked && search->next < fleet->engine_count) {
        struct engine *engine = fleet->engines[search->next++];
        if (engine_is_there(engine) && !engine->retired && engine_speaks(engine, ROUTE_RESPONSES))
            search->asked = engine_ref(engine);
    }
    if (!search->asked)
        return false;
    struct buf target = {0};
    buf_printf(&target, "%s/%s", route_path(ROUTE_RESPONSES), search->id);
    struct http_request request = {.method = "GET",
                                   .target = buf_str(&target),
                                   .headers = engine_headers(search->asked),
                                   .timeout_ns = fleet->options.probe_timeout_ns,
                                   .retry_stale = true};
    search->http = http_call_start(search->asked->origin, &request, &handler, search);
    buf_free(&target);
    return true;
}

bool response_search_start(struct response_search *search, struct daemon *daemon, struct str id,
                           void (*done)(struct response_search *search))
{
    bool fits_in_a_path = id.len && id.len <= LONGEST_ID_BYTES && str_is_alnum_or(id, "_-");
    if (!fits_in_a_path || daemon->fleet->engine_count == 1 || stored_engine(daemon, id))
        return false;
    *search = (struct response_search){.daemon = daemon, .id = str_dup(id), .done = done};
    if (ask_next(search))
        return true;
    response_search_cancel(search);
    return false;
}
