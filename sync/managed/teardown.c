#include "sync/managed/teardown.h"

#include <stdlib.h>

struct leaver {
    struct teardown *teardown;
    struct call_sequence sequence;
};

struct teardown {
    struct sync_request request;
    struct rendezvous group;
    struct sync_task task;
    struct leaver *leavers;
    size_t count, awaited;
    char *problem;
    struct timer timer;
    teardown_done_fn *done;
    void *arg;
};

void teardown_free(struct teardown *teardown)
{
    for (size_t i = 0; i < teardown->count; i++) {
        sequence_stop(&teardown->leavers[i].sequence);
        engine_unref(teardown->leavers[i].sequence.engine);
    }
    timer_stop(&teardown->timer);
    sync_request_free(&teardown->request);
    free(teardown->group.name);
    free(teardown->problem);
    free(teardown->leavers);
    free(teardown);
}

static void finish(void *arg)
{
    struct teardown *teardown = arg;
    teardown->done(teardown->arg, teardown->count, teardown->problem);
    teardown_free(teardown);
}

static void on_left(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct leaver *leaver = arg;
    struct teardown *teardown = leaver->teardown;
    struct engine *engine = leaver->sequence.engine;
    if (outcome == SEQUENCE_DONE && str_is(str_from(engine->weights->group.name), teardown->group.name))
        weights_on_group(engine, NULL, 0);
    if (problem && !teardown->problem)
        teardown->problem = mem_printf("%s: %s", engine->url, problem);
    if (!--teardown->awaited)
        timer_soon(&teardown->timer);
}

struct teardown *teardown_start(const struct updater *updater, const char *name, struct sync_request request,
                                teardown_done_fn *done, void *arg)
{
    const struct fleet *fleet = updater->fleet;
    struct teardown *teardown = mem_zalloc(sizeof *teardown);
    *teardown = (struct teardown){.request = request, .group.name = mem_strdup(name), .done = done, .arg = arg};
    teardown->task = (struct sync_task){.request = &teardown->request, .group = &teardown->group};
    teardown->leavers = mem_zalloc(fleet->engine_count * sizeof *teardown->leavers);
    timer_init(&teardown->timer, fleet->base, finish, teardown);
    FOR_EACH_ENGINE (engine, fleet) {
        const struct sync_calls *calls = engine->capabilities.kind ? engine->capabilities.kind->sync : NULL;
        const struct admin_step *const *by_call = !calls                  ? NULL
                                                  : request.has_extension ? calls->extension
                                                                          : calls->native;
        if (!by_call || !str_is(str_from(engine->weights->group.name), name))
            continue;
        struct leaver *leaver = &teardown->leavers[teardown->count++];
        leaver->teardown = teardown;
        weights_on_group_broken(engine);
        sequence_init(&leaver->sequence, engine_ref(engine));
        sequence_run(&leaver->sequence, by_call[COLLECTIVE_LEAVE], &teardown->task, NULL,
                     updater->options.phase_timeout_ns, on_left, leaver);
    }
    teardown->awaited = teardown->count;
    if (!teardown->awaited)
        timer_soon(&teardown->timer);
    return teardown;
}
