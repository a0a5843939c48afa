/* Asks Dynamo's discovery, its frontend, and each worker that the daemon would call. None of the calls changes
 * anything. */
#include "cli/doctor/dynamo.h"

#include "engines/dynamo/frontend.h"
#include "engines/dynamo/worker_list.h"

#include <inttypes.h>
#include <stdlib.h>

#define AT_ONCE 128

struct inquiry {
    struct event_base *base;
    const struct fleet_options *options;
    struct buf headers;
    size_t unanswered;
};

struct question {
    struct inquiry *inquiry;
    struct http_origin *origin;
    struct buf answer;
    char *problem; /* unless the answer came, with status 200 */
};

static void on_answer(void *arg, const struct http_result *result)
{
    struct question *question = arg;
    if (result->outcome != HTTP_REPLIED)
        question->problem = mem_strdup(result->problem);
    else if (result->reply->status != 200)
        question->problem = mem_printf("status %d", result->reply->status);
    else
        question->answer = buf_take(&result->reply->body);
    if (--question->inquiry->unanswered == 0)
        event_base_loopbreak(question->inquiry->base);
}

static void ask(struct inquiry *inquiry, struct question *question, const struct http_url *url, const char *target,
                uint64_t timeout_ns)
{
    static const struct http_call_handler handler = {.done = on_answer};
    static const struct str body = {"{}", 2};
    bool posts = str_starts(str_from(target), "/engine/");
    struct http_request request = {.method = posts ? "POST" : "GET",
                                   .target = str_from(target),
                                   .headers = buf_str(&inquiry->headers),
                                   .body = &body,
                                   .body_parts = posts,
                                   .timeout_ns = timeout_ns,
                                   .max_body = DYNAMO_MAX_REPLY_BYTES};
    *question = (struct question){.inquiry = inquiry, .origin = http_origin_new(inquiry->base, url)};
    inquiry->unanswered++;
    http_call_start(question->origin, &request, &handler, question);
}

static void question_free(struct question *question)
{
    if (question->origin)
        http_origin_free(question->origin);
    buf_free(&question->answer);
    free(question->problem);
}

static void review_worker(struct findings *findings, const struct listed_worker *worker, const struct question *asked)
{
    bool system = worker->kind == &kind_dynamo;
    struct str answer = json_parse(buf_str(&asked->answer), NULL);
    char *name = worker->url ? mem_strdup(worker->url) : mem_printf("worker %" PRIu64, worker->id);
    findings->engine = name;
    if (worker->problem)
        findings_add(findings, FINDING_FAIL, NULL, "it cannot be used, and stops every sync: %s", worker->problem);
    else if (asked->problem)
        findings_add(findings, FINDING_FAIL,
                     system ? "check that this host can reach its DYN_SYSTEM_PORT"
                            : "check that this host can reach it, and that vLLM has VLLM_SERVER_DEV_MODE=1",
                     "its admin routes fail: %s", asked->problem);
    else if (system && !json_string_is(json_get(answer, "status"), "ok"))
        findings_add(findings, FINDING_FAIL, "look at its log", "its engine is not healthy: %.*s", STR_ARG(answer));
    else
        findings_add(findings, FINDING_OK, NULL, "a Dynamo worker serving %s, managed through %s", worker->model,
                     system ? "its system port" : "vLLM's own routes");
    findings->engine = NULL;
    free(name);
}

static void check_workers(struct inquiry *inquiry, struct findings *findings, const struct worker_list *list)
{
    findings->engine_count = list->count;
    for (size_t first = 0; first < list->count; first += AT_ONCE) {
        struct question questions[AT_ONCE] = {0};
        const struct listed_worker *workers = list->workers + first;
        size_t count = MIN(AT_ONCE, list->count - first);
        for (size_t i = 0; i < count; i++) {
            struct http_url url;
            struct error checked_already;
            if (!workers[i].problem && http_url_parse(str_from(workers[i].url), &url, &checked_already))
                ask(inquiry, &questions[i], &url,
                    workers[i].kind == &kind_dynamo ? "/engine/liveness_probe" : "/is_paused",
                    inquiry->options->probe_timeout_ns);
        }
        if (inquiry->unanswered)
            event_base_dispatch(inquiry->base);
        for (size_t i = 0; i < count; i++) {
            review_worker(findings, &workers[i], &questions[i]);
            question_free(&questions[i]);
        }
    }
}

static void review_frontend(struct findings *findings, const struct question *metrics, const char *model)
{
    static const char fix[] = "set TAILGATE_DYNAMO_FRONTEND to its URL";
    if (metrics->problem)
        findings_add(findings, FINDING_FAIL, fix, "the frontend's /metrics fails: %s", metrics->problem);
    else if (model && !frontend_model(buf_str(&metrics->answer), model).served)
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
    struct inquiry inquiry = {.base = loop_new(false), .options = options};
    fleet_put_headers(options, &inquiry.headers);
    struct http_url frontend = dynamo_frontend_url(&options->dynamo);
    struct question listing, metrics;
    ask(&inquiry, &listing, &url.http, DYNAMO_LIST_PATH, options->dynamo.timeout_ns);
    ask(&inquiry, &metrics, &frontend, "/metrics", options->probe_timeout_ns);
    event_base_dispatch(inquiry.base);

    struct worker_list list = {0};
    if (listing.problem)
        findings_add(findings, FINDING_FAIL, "start the frontend with DYN_ENABLE_RL=true, and give its DYN_RL_PORT",
                     "discovery fails: %s", listing.problem);
    else if (!worker_list_read(buf_str(&listing.answer), &url, options->allowed_hosts, &list, &error))
        findings_add(findings, FINDING_FAIL, NULL, "discovery fails: %s", error.text);
    else if (!list.count)
        findings_add(findings, FINDING_FAIL, "start vLLM workers with --enable-rl", "discovery lists no workers");
    review_frontend(findings, &metrics, list.model);
    check_workers(&inquiry, findings, &list);

    worker_list_free(&list);
    question_free(&listing);
    question_free(&metrics);
    buf_free(&inquiry.headers);
    event_base_free(inquiry.base);
    return (struct fleet_nccl){.wanted = true};
}
