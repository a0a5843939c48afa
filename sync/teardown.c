#include "sync/teardown.h"

#include <stdlib.h>

struct leaver {
    struct teardown *teardown;
    struct script script;
};

struct teardown {
    struct sync_order order;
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
        script_stop(&teardown->leavers[i].script);
        teardown->leavers[i].script.engine->borrowers--;
    }
    timer_stop(&teardown->timer);
    sync_order_free(&teardown->order);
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

static void on_left(void *arg, enum script_outcome outcome, const char *problem)
{
    struct leaver *leaver = arg;
    struct teardown *teardown = leaver->teardown;
    struct engine *engine = leaver->script.engine;
    if (outcome == SCRIPT_DONE && str_is(str_from(engine->group.name), teardown->group.name))
        mem_replace(&engine->group.name, NULL);
    if (problem && !teardown->problem)
        teardown->problem = mem_printf("%s: %s", engine->url, problem);
    if (!--teardown->awaited)
        timer_soon(&teardown->timer);
}

struct teardown *teardown_start(struct coordinator *coordinator, const char *name, struct sync_order order,
                                teardown_done_fn *done, void *arg)
{
    const struct fleet *fleet = coordinator->fleet;
    struct teardown *teardown = mem_zalloc(sizeof *teardown);
    *teardown = (struct teardown){.order = order, .group.name = mem_strdup(name), .done = done, .arg = arg};
    teardown->task = (struct sync_task){.order = &teardown->order, .group = &teardown->group};
    teardown->leavers = mem_zalloc(fleet->engine_count * sizeof *teardown->leavers);
    timer_init(&teardown->timer, fleet->base, finish, teardown);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct engine *engine = fleet->engines[i];
        const struct sync_scripts *scripts = engine->facts.kind ? engine->facts.kind->sync : NULL;
        const struct step *const *calls = !scripts ? NULL : order.has_extension ? scripts->extension : scripts->native;
        if (!calls || !str_is(str_from(engine->group.name), name))
            continue;
        struct leaver *leaver = &teardown->leavers[teardown->count++];
        leaver->teardown = teardown;
        engine->group.layout = 0;
        engine->borrowers++;
        script_init(&leaver->script, engine);
        script_run(&leaver->script, calls[COLLECTIVE_LEAVE], &teardown->task, NULL,
                   coordinator->options.phase_timeout_ns, on_left, leaver);
    }
    teardown->awaited = teardown->count;
    if (!teardown->awaited)
        timer_soon(&teardown->timer);
    return teardown;
}
