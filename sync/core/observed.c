#include "sync/core/observed.h"

#include "sync/core/update.h"

static bool has_a_say(const struct engine *engine)
{
    return engine_is_there(engine) && !engine->retired && engine_version(engine);
}

static void record(struct updater *updater, const char *version)
{
    struct update update = {.updater = updater, .previous_version = mem_strdup(updater->agreed_version)};
    struct enrolment *enrolments = mem_zalloc(updater->fleet->engine_count * sizeof *enrolments), *next = enrolments;
    FOR_EACH_ENGINE (engine, updater->fleet) {
        update_enrol(&update, next, engine);
        next++->result = has_a_say(engine) ? MEMBER_UPDATED : MEMBER_ABSENT;
    }
    struct sync_record record = {.version = version, .method = "observed", .mode = "observed", .began_ns = clock_now()};
    update_record(&update, (struct update_report){record, SYNC_COMMITTED, .unasked = true}, true);
    update_free(&update);
    free(enrolments);
}

void observed_check(struct updater *updater)
{
    const char *agreed = NULL;
    bool observed = true;
    FOR_EACH_ENGINE (engine, updater->fleet) {
        const char *version = engine_version(engine);
        if (!has_a_say(engine))
            continue;
        if (str_is(str_from(updater->agreed_version), version) || (agreed && strcmp(agreed, version) != 0))
            return;
        agreed = version;
        observed &= engine->weights->observed;
    }
    if (agreed && observed && updater->agreed_version)
        record(updater, agreed);
    if (agreed)
        mem_replace(&updater->agreed_version, agreed);
}
