/* Takes each engine through the stages of a survey. The sequences are read-only, so no call changes an engine. */
#include "cli/doctor/survey.h"

#include "engines/roster.h"

void visit_init(struct visit *visit, const struct fleet_options *options)
{
    *visit = (struct visit){.fleet = {.base = loop_new(false), .options = *options}};
    fleet_put_headers(options, &visit->fleet.headers);
}

void visit_free(struct visit *visit)
{
    buf_free(&visit->fleet.headers);
    event_base_free(visit->fleet.base);
}

void visit_run(struct visit *visit)
{
    if (visit->unfinished)
        event_base_dispatch(visit->fleet.base);
}

void visit_finish_one(struct visit *visit)
{
    if (--visit->unfinished == 0)
        event_base_loopbreak(visit->fleet.base);
}

const struct page *survey_page(const struct survey *survey, const char *path)
{
    static const struct page none;
    VEC_FOR_EACH (page, &survey->pages)
        if (strcmp(page->path, path) == 0)
            return page;
    return &none;
}

static bool is_vital(struct str path)
{
    for (int i = 0; engine_kind_name(i); i++)
        if (str_is(path, engine_kind_at(i)->sign_route))
            return true;
    return str_is(path, "/v1/models") || str_is(path, "/health") || str_is(path, "/ready");
}

static uint64_t timeout_of(const struct survey *survey)
{
    return (survey->stage == SURVEY_DESCRIBE ? DESCRIBE_TIMEOUTS : 1) * survey->visit->fleet.options.probe_timeout_ns;
}

/* A check that gets no answer only leaves its question to the engine's flags. */
static void keep_page(void *arg, const struct admin_call *call)
{
    struct survey *survey = arg;
    struct str target = buf_str(&call->target), rest = target, path;
    str_next(&rest, '?', &path);
    survey->sequence.deadline_ns = clock_now() + timeout_of(survey); /* Each call has the whole timeout. */
    if (!call->problem) {
        struct page *page = VEC_ADD(&survey->pages, (struct page){.path = str_dup(path), .status = call->reply.status});
        buf_add_str(&page->body, buf_str(&call->reply.body));
        page->json = page->status == 200 ? json_parse(buf_str(&page->body), NULL) : STR_NONE;
    } else if (survey->stage != SURVEY_CHECK && (!survey->problem || is_vital(path))) {
        free(survey->silent_target);
        survey->silent_target = str_dup(target);
        mem_replace(&survey->problem, call->problem);
        survey->outcome = call->outcome;
        survey->is_unusable = is_vital(path);
    }
}

/* Nobody reads the load that a poll finds, so all ranks share one place for it, which the engine does not own. */
static void adopt_capabilities(struct survey *survey)
{
    struct engine *engine = survey->engine;
    engine->capabilities = engine->found;
    capabilities_settle(&engine->capabilities);
    engine->ranks = mem_zalloc(engine->capabilities.ranks * sizeof(struct rank_state *));
    for (uint32_t i = 0; i < engine->capabilities.ranks; i++)
        engine->ranks[i] = &survey->rank;
}

static void next_stage(void *arg, enum sequence_outcome outcome, const char *problem)
{
    (void)outcome, (void)problem; /* keep_page() has noted what went wrong. */
    static const struct sync_task no_sync;
    struct survey *survey = arg;
    struct capabilities *found = &survey->engine->found;
    found->kind = found->kind ? found->kind : &kind_generic;
    bool can_be_checked = found->kind->releases && !survey->problem; /* The checks of other kinds need a checkpoint. */
    if (survey->is_unusable || survey->stage == (can_be_checked ? SURVEY_CHECK : SURVEY_POLL)) {
        visit_finish_one(survey->visit);
        return;
    }
    survey->stage++;
    if (survey->stage == SURVEY_POLL)
        adopt_capabilities(survey);
    const struct admin_step *steps = survey->stage == SURVEY_DESCRIBE ? found->kind->describe
                                     : survey->stage == SURVEY_POLL   ? found->kind->poll
                                                                      : found->kind->sync->check;
    sequence_run(&survey->sequence, steps, survey->stage == SURVEY_CHECK ? &no_sync : NULL, NULL, timeout_of(survey),
                 next_stage, survey);
}

static void begin(struct survey *survey, struct visit *visit, struct str entry)
{
    struct engine *engine = engine_new(&visit->fleet, entry);
    *survey = (struct survey){.visit = visit, .engine = engine};
    engine->found = (struct capabilities){.kind = engine->given.kind, .ranks = 1};
    visit->unfinished++;
    sequence_init(&survey->sequence, engine);
    survey->sequence.inspect = keep_page;
    sequence_run(&survey->sequence, identify_steps, NULL, NULL, timeout_of(survey), next_stage, survey);
}

struct survey *surveys_run(struct visit *visit, const char *urls, size_t *count)
{
    VEC(struct str) entries = {0};
    for (struct str rest = str_from(urls), entry; engine_urls_next(&rest, &entry);)
        VEC_ADD(&entries, entry);
    *count = entries.count;
    struct survey *surveys = mem_zalloc((*count + 1) * sizeof *surveys);
    for (size_t first = 0; first < *count; first += ENGINES_AT_ONCE) {
        size_t end = MIN(first + ENGINES_AT_ONCE, *count);
        for (size_t i = first; i < end; i++)
            begin(&surveys[i], visit, entries.items[i]);
        visit_run(visit);
        for (size_t i = first; i < end; i++) {
            http_origin_free(surveys[i].engine->origin);
            surveys[i].engine->origin = NULL;
        }
    }
    VEC_FREE(&entries);
    return surveys;
}

void surveys_free(struct survey *surveys, size_t count)
{
    for (struct survey *survey = surveys; survey < surveys + count; survey++) {
        VEC_FOR_EACH (page, &survey->pages) {
            free(page->path);
            buf_free(&page->body);
        }
        VEC_FREE(&survey->pages);
        engine_free(survey->engine);
        free(survey->silent_target);
        free(survey->problem);
    }
    free(surveys);
}
