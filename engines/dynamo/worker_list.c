/* Checks Dynamo's settings, and reads its list of workers. */
#include "engines/dynamo/worker_list.h"

#include "base/hash.h"
#include "engines/allowlist.h"

#include <stdlib.h>

#define PROTOCOL_VERSION 1
#define MAX_WORKERS 4096

bool dynamo_url_parse(const char *text, struct engine_url *url, struct error *error)
{
    if (!engine_url_parse(str_from(text), url, error))
        return false;
    if (url->kind || url->has_dp_rank || url->deployment.ptr)
        return FAIL(error, "its options hold for every worker, so they are slots, ranks, kv_tokens, gpus and model");
    str_skip_end(&url->http.prefix, DYNAMO_LIST_PATH);
    return true;
}

bool dynamo_options_check(const struct dynamo_options *options, const char *engines, struct error *error)
{
    struct engine_url url;
    struct str rest = str_from(engines), entry;
    if (!options->url)
        return !options->frontend || FAIL(error, "TAILGATE_DYNAMO_FRONTEND needs TAILGATE_DYNAMO_URL");
    if (engine_urls_next(&rest, &entry))
        return FAIL(error, "TAILGATE_ENGINES and TAILGATE_DYNAMO_URL are both set: the fleet comes from one of them");
    if (!dynamo_url_parse(options->url, &url, error))
        return FAIL(error, "TAILGATE_DYNAMO_URL: %s", error->text);
    if (options->frontend && !dynamo_url_parse(options->frontend, &url, error))
        return FAIL(error, "TAILGATE_DYNAMO_FRONTEND: %s", error->text);
    return !options->frontend || !url.http.query.ptr ||
           FAIL(error, "TAILGATE_DYNAMO_FRONTEND takes no options: they go on TAILGATE_DYNAMO_URL");
}

struct http_url dynamo_frontend_url(const struct dynamo_options *options)
{
    struct engine_url url;
    dynamo_url_parse(options->frontend ? options->frontend : options->url, &url, ERROR_IGNORED);
    url.http.endpoint.port -= !options->frontend;
    return url.http;
}

static bool is_same_host(const char *a, const char *b)
{
    static const char loopback_names[] = "localhost,127.0.0.1,::1";
    return strcasecmp(a, b) == 0 || (allowlist_has(loopback_names, a) && allowlist_has(loopback_names, b));
}

bool dynamo_origin_check(const char *text, const struct engine_url *discovery, const char *allowed_hosts,
                         struct error *error)
{
    struct url parts;
    struct engine_url url;
    if (!url_split(str_from(text), &parts) || parts.userinfo.ptr || parts.path.len > 1 || strpbrk(text, "?#"))
        return FAIL(error, "it is not a bare origin such as http://host:port"); /* It may hold a password. */
    if (!engine_url_parse(str_from(text), &url, error))
        return false;
    const char *host = url.http.endpoint.host;
    return is_same_host(host, discovery->http.endpoint.host) || allowlist_has(allowed_hosts, host) ||
           FAIL(error, "the host %s is not allowed: add it, or its range, to TAILGATE_ALLOWED_HOSTS", host);
}

/* vLLM's own routes are preferred: they also show a pause, the data-parallel ranks and the load. */
static bool read_worker(struct str json, const struct engine_url *discovery, const char *allowed_hosts,
                        struct listed_worker *worker, struct error *error)
{
    static const char *const needed[] = {"liveness_probe", "get_weight_version", "pause_generation",
                                         "resume_generation", "update_weights_from_distributed"};
    bool plain = json_given(json_get(json, "admin_base_url"));
    const char *field = plain ? "admin_base_url" : "system_url";
    worker->unprobed = json_given(json_get(json, "error"));
    if (worker->unprobed)
        return FAIL(error, "Dynamo lists it with the error %.*s", STR_ARG(json_get(json, "error")));
    if (json_string_is(json_get(json, "component"), "prefill"))
        return FAIL(error, "it is a prefill worker, and disaggregated serving is not supported");
    if (!worker->model)
        return FAIL(error, "it has registered no model");
    char *text = json_string_dup(json_get(json, field));
    if (!text)
        return FAIL(error, "it advertises no admin URL: start it with DYN_SYSTEM_PORT");
    struct engine_url url;
    if (dynamo_origin_check(text, discovery, allowed_hosts, error) && engine_url_parse(str_from(text), &url, error))
        worker->url = engine_url_name(&url);
    free(text);
    if (!worker->url)
        return FAIL(error, "its %s is refused: %s", field, error->text);
    struct str routes = json_get(json, json_get(json, "routes").ptr ? "routes" : "system_routes");
    for (size_t i = 0; !plain && i < COUNT_OF(needed); i++)
        if (!json_array_has(routes, str_from(needed[i])))
            return FAIL(error, "it lacks the route %s, which Dynamo's vLLM workers have", needed[i]);
    worker->kind = plain ? &kind_dynamo_vllm : &kind_dynamo;
    worker->world_size = json_count_or(json_get(json, "world_size"), 0);
    return true;
}

static void refuse_shared_urls(struct worker_list *list)
{
    VEC_FOR_EACH (a, &list->workers) {
        for (struct listed_worker *b = list->workers.items; a->url && b < a; b++) {
            if (!b->url || strcmp(a->url, b->url) != 0)
                continue;
            free(a->problem);
            a->problem = mem_printf("another worker advertises %s too", a->url);
            mem_replace(&b->problem, a->problem);
        }
    }
}

static bool read_workers(struct str workers, const struct engine_url *discovery, const char *allowed_hosts,
                         struct str wanted, struct worker_list *list, struct error *error)
{
    for (struct str rest = json_elements(workers), json; json_next(&rest, NULL, &json);) {
        struct listed_worker worker = {0};
        if (!str_to_u64(json_get(json, "instance_id"), &worker.id))
            return FAIL(error, "a worker's instance_id is no 64-bit whole number");
        VEC_FOR_EACH (other, &list->workers)
            if (other->id == worker.id)
                return FAIL(error, "it lists the worker %llu twice", (unsigned long long)worker.id);
        if (list->workers.count == MAX_WORKERS)
            return FAIL(error, "it lists more than %d workers", MAX_WORKERS);
        worker.model = json_string_dup(json_get(json, "model"));
        if (worker.model && wanted.len && !str_is(wanted, worker.model)) {
            free(worker.model);
            continue;
        }
        struct error problem;
        if (!read_worker(json, discovery, allowed_hosts, &worker, &problem))
            worker.problem = mem_strdup(problem.text);
        VEC_ADD(&list->workers, worker);
        if (list->model && worker.model && strcmp(list->model, worker.model) != 0)
            return FAIL(error, "its workers serve both %s and %s: add ?model=NAME to TAILGATE_DYNAMO_URL", list->model,
                        worker.model);
        list->model = list->model ? list->model : worker.model;
    }
    return true;
}

bool worker_list_read(struct str body, const struct engine_url *discovery, const char *allowed_hosts,
                      struct worker_list *list, struct error *error)
{
    *list = (struct worker_list){0};
    struct str json = json_parse(body, NULL), protocol = json_get(json, "protocol_version"),
               workers = json_get(json, "workers");
    if (protocol.ptr && json_count_or(protocol, 0) != PROTOCOL_VERSION)
        return FAIL(error, "it speaks protocol %.*s, and tailgate speaks %d", STR_ARG(protocol), PROTOCOL_VERSION);
    if (json_type_of(workers) != JSON_ARRAY)
        return FAIL(error, "its answer is no list of workers");
    struct buf wanted = {0};
    url_decode(discovery->model, true, &wanted);
    bool read = read_workers(workers, discovery, allowed_hosts, buf_str(&wanted), list, error);
    buf_free(&wanted);
    if (!read) {
        worker_list_free(list);
        return false;
    }
    refuse_shared_urls(list);
    VEC_FOR_EACH (worker, &list->workers) {
        uint64_t identity[] = {worker->id, worker->world_size, worker->kind == &kind_dynamo, worker->problem != NULL};
        list->digest +=
            hash_str(str_from(worker->url), hash_str((struct str){(const char *)identity, sizeof identity}, 0));
    }
    return true;
}

void worker_list_free(struct worker_list *list)
{
    VEC_FOR_EACH (worker, &list->workers) {
        free(worker->problem);
        free(worker->url);
        free(worker->model);
    }
    VEC_FREE(&list->workers);
    *list = (struct worker_list){0};
}
