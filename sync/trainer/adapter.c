/* What a trainer's load and unload of an adapter share: each has the engines' adapters to itself for a while. */
#include "sync/trainer/stages.h"

bool adapter_may_go_to(const struct trainer_state *trainer, const struct engine *engine)
{
    const struct member *member = member_for(&trainer->update, engine);
    bool sound = member ? member->complete && !member->enrolment.error : !engine->weights->fence;
    return sound && engine_is_there(engine) && engine->adapters.supply == SUPPLY_IDLE;
}

/* An engine that is being given an adapter, and keeps the call waiting, is left out of it and is supplied later. */
enum stage_result adapter_claim(struct trainer_call *call)
{
    struct updater *updater = call->trainer->updater;
    struct fleet *fleet = updater->fleet;
    call->waits = updater->catching_up; /* One may have begun while an unload waited. */
    if (call->waits)
        return STAGE_AGAIN;
    if (!fleet->adapters.changing) {
        updater->catch_up_bans++;
        call->deadline_ns = clock_now() + fleet->options.probe_timeout_ns;
        mem_replace(&fleet->adapters.changing, call->request.adapter);
    }
    FOR_EACH_ENGINE (engine, fleet)
        call->waits |=
            engine_is_there(engine) && engine->adapters.supply != SUPPLY_IDLE && clock_now() < call->deadline_ns;
    if (!call->waits)
        return call_journal(call);
    timer_at(&call->timer, call->deadline_ns);
    return STAGE_AGAIN;
}

enum stage_result adapter_release(struct trainer_call *call)
{
    call->trainer->updater->catch_up_bans--;
    return STAGE_NEXT;
}
