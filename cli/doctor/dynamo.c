/* Asks Dynamo's discovery, its frontend, and each worker that the daemon would call. */
#include "cli/doctor/checks.h"
#include "cli/doctor/survey.h"
#include "engines/dynamo/frontend.h"
#include "engines/dynamo/worker_list.h"

#include <inttypes.h>
#include <stdlib.h>

/* Here any status but 200 is a problem. */
static void on_answer(void *arg, struct admin_call *call)
{
    if (!call->problem && call->reply.status != 200)
        call->problem = mem_printf("status %d", call->reply.status);
    visit_finish_one(arg);
}

static void ask(struct visit *visit, struct admin_call *call, const struct http_url *url, const char *target,
                uint64_t timeout_ns)
{
    if (str_starts(str_from(target), "/engine/"))
        buf_add_text(&call->body, "{}");
    visit->unfinished++;
    admin_call_start(call, &(struct call_options){.fleet = &visit->fleet,
                                                  .origin = http_origin_new(visit->fleet.base, url),
                                                  .target = str_from(target),
                                                  .timeout_ns = timeout_ns,
                                                  .max_reply_bytes = DYNAMO_MAX_REPLY_BYTES,
                                                  .done = on_answer,
                                                  .arg = visit});
}

static void question_free(struct admin_call *call)
{
    http_origin_free(call->options.origin);
    admin_call_clear(call);
}

static void review_worker(struct findings *findings, const struct listed_worker *worker, const struct admin_call *asked)
{
    bool system = worker->kind == &kind_dynamo;
    struct str answer = json_parse(buf_str(&asked->reply.body), NULL);
    char *name = worker->url ? mem_strdup(worker->url) : mem_printf("worker %" PRIu64, worker->id);
    findings->engine = name;
    if (worker->problem)
        findings_add(findings, FINDING_FAIL, NULL, "it cannot be used, and stops every sync: %s", worker->problem);
    else if (asked->problem)
        findings_add(findings, FINDING_FAIL,
                     system ? "check that this host can reach its DYN_SYSTEM_PORT"
                            : "check that this host can reach it, and that vLLM has VLLM_SERVER_DEV_MODE=1",
                     "its admin routes fail: %s", asked->problem);
    else if (system && worker->kind->reports_failure(answer))
        findings_add(findings, FINDING_FAIL, "look at its log", "its engine is not healthy: %.*s", STR_ARG(answer));
    else
        findings_add(findings, FINDING_OK, NULL, "a Dynamo worker serving %s, managed through %s", worker->model,
                     system ? "its system port" : "vLLM's own routes");
    findings->engine = NULL;
    free(name);
}

static void check_workers(struct visit *visit, struct findings *findings, const struct worker_list *list)
{
    findings->engine_count = list->workers.count;
    for (size_t first = 0; first < list->workers.count; first += ENGINES_AT_ONCE) {
        struct admin_call questions[ENGINES_AT_ONCE] = {0};
        const struct listed_worker *workers = list->workers.items + first;
        size_t count = MIN(ENGINES_AT_ONCE, list->workers.count - first);
        for (size_t i = 0; i < count; i++) {
            struct http_url url;
            if (!workers[i].problem && http_url_parse(str_from(workers[i].url), &url, ERROR_IGNORED))
                ask(visit, &questions[i], &url,
                    workers[i].kind == &kind_dynamo ? "/engine/liveness_probe" : "/is_paused",
                    visit->fleet.options.probe_timeout_ns);
        }
        visit_run(visit);
        for (size_t i = 0; i < count; i++) {
            review_worker(findings, &workers[i], &questions[i]);
            question_free(&questions[i]);
        }
    }
}

static void review_frontend(struct findings *findings, const struct admin_call *metrics, const char *model)
{
    static const char fix[] = "set TAILGATE_DYNAMO_FRONTEND to its URL";
    if (metrics->problem)
        findings_add(findings, FINDING_FAIL, fix, "the frontend's /metrics fails: %s", metrics->problem);
    else if (model && !frontend_model(buf_str(&metrics->reply.body), model).served)
        findings_add(findings, FINDING_FAIL, fix, "the frontend does not serve %s", model);
}

struct fleet_nccl doctor_check_dynamo(struct findings *findings, const struct fleet_options *options)
{
    struct error error;
    struct engine_url url;
    if (!dynamo_options_check(&options->dynamo, options->urls, &error) ||
        !dynamo_url_parse(options->dynamo.url, &url, &error)) {
        findings_add(findings, FINDING_FAIL, NULL, "%s", error.text);
        return (struct fleet_nccl){0};
    }
    struct visit visit;
    visit_init(&visit, options);
    struct http_url frontend = dynamo_frontend_url(&options->dynamo);
    struct admin_call listing = {0}, metrics = {0};
    ask(&visit, &listing, &url.http, DYNAMO_LIST_PATH, options->dynamo.timeout_ns);
    ask(&visit, &metrics, &frontend, "/metrics", options->probe_timeout_ns);
    visit_run(&visit);

    struct worker_list list = {0};
    if (listing.problem)
        findings_add(findings, FINDING_FAIL, "start the frontend with DYN_ENABLE_RL=true, and give its DYN_RL_PORT",
                     "discovery fails: %s", listing.problem);
    else if (!worker_list_read(buf_str(&listing.reply.body), &url, options->allowed_hosts, &list, &error))
        findings_add(findings, FINDING_FAIL, NULL, "discovery fails: %s", error.text);
    else if (!list.workers.count)
        findings_add(findings, FINDING_FAIL, "start vLLM workers with --enable-rl", "discovery lists no workers");
    review_frontend(findings, &metrics, list.model);
    check_workers(&visit, findings, &list);

    worker_list_free(&list);
    question_free(&listing);
    question_free(&metrics);
    visit_free(&visit);
    return (struct fleet_nccl){.wanted = true};
}
