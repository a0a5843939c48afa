/*
 * The end of a trainer's update that engines refused before any took weights. What tailgate and the trainer had done in
 * preparation is taken back: an update that was started is finished empty, and each engine gets its old label again.
 * The fleet's version stays, and only an engine on which the undoing fails is fenced.
 */
#include "engines/prober.h"
#include "engines/weights.h"
#include "sync/trainer/update.h"

static bool undoes(const struct admin *admin)
{
    return admin->settles && update_was_refused(&admin->daemon->trainer.update);
}

static void fail_those_that_refused(struct admin *admin, const char *what)
{
    FOR_EACH_CALL (call, &admin->aside) {
        struct error error;
        if (!call->problem)
            continue;
        error_set(&error, "%s: %s", what, call->problem);
        member_fail(update_member(&admin->daemon->trainer.update, call->engine), error.text);
    }
    fanout_clear(&admin->aside);
}

enum stage_result undo_close(struct admin *admin)
{
    struct update *update = &admin->daemon->trainer.update;
    if (!undoes(admin))
        return STAGE_NEXT;
    update->advances = update->changes_base = update->spans_versions = false;
    fanout_clear(&admin->aside);
    FOR_EACH_MEMBER (member, update) {
        mem_replace(&member->error, NULL);
        if (member->opened)
            update_add_closing(&admin->aside, member->engine);
    }
    admin_call_aside(admin, "POST", STR_NONE);
    return STAGE_STARTED;
}

enum stage_result undo_read_labels(struct admin *admin)
{
    if (!undoes(admin))
        return STAGE_NEXT;
    fail_those_that_refused(admin, "the update that it had started could not be closed");
    FOR_EACH_MEMBER (member, &admin->daemon->trainer.update)
        if (member->labelled && !member->error && *member->engine->weights->last_stamp)
            buf_add_text(&fanout_add(&admin->aside, member->engine)->target, weights_label_route(member->engine));
    admin_call_aside(admin, "GET", STR_NONE);
    return STAGE_STARTED;
}

/* An engine that has lost the update's label may have restarted, and must not be given the old one. */
enum stage_result undo_relabel(struct admin *admin)
{
    const struct update *update = &admin->daemon->trainer.update;
    if (!undoes(admin))
        return STAGE_NEXT;
    struct buf same = {0};
    FOR_EACH_CALL (call, &admin->aside) {
        if (!call->problem && update_shows_own_label(update, call))
            engines_add(&same, call->engine);
        else
            prober_suspect(call->engine);
    }
    fail_those_that_refused(admin, "its version could not be read");
    for (size_t i = 0; i < engines_count(&same); i++)
        update_add_labelling(&admin->aside, engines_at(&same, i), engines_at(&same, i)->weights->last_stamp);
    buf_free(&same);
    admin_call_aside(admin, "POST", STR_NONE);
    return STAGE_STARTED;
}

enum stage_result undo_finish(struct admin *admin)
{
    if (!undoes(admin))
        return STAGE_NEXT;
    fail_those_that_refused(admin, "it could not be given its old version back");
    FOR_EACH_MEMBER (member, &admin->daemon->trainer.update) {
        member->reached = member->error;
        if (!member->error)
            member->engine->weights->left_open = member->was_left_open;
    }
    return STAGE_NEXT;
}
