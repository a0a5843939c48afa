/* Reports what an engine's release and flags rule out, by the rules that the daemon's syncs and cuts go by. */
#include "cli/doctor/checks.h"
#include "engines/hindrances.h"

static void add_hindrance(struct findings *findings, enum finding_level level, const struct hindrance *hindrance)
{
    if (hindrance)
        findings_add(findings, level, hindrance->fix, "%s", hindrance->what);
}

static void review_syncs(struct findings *findings, const struct engine *engine)
{
    add_hindrance(findings, FINDING_WARN, hindrance_to(engine, HINDERS_SYNCS));
    add_hindrance(findings, FINDING_NOTE, hindrance_to(engine, HINDERS_JOINING));
    if (release_is_known(engine->capabilities.kind, engine->capabilities.release))
        add_hindrance(findings, FINDING_NOTE, hindrance_to(engine, HINDERS_KEEPING));
    add_hindrance(findings, FINDING_WARN, hindrance_to(engine, HINDERS_DISK_SYNCS));
    add_hindrance(findings, FINDING_WARN, hindrance_to(engine, HINDERS_SAFE_RELOADS));
    add_hindrance(findings, FINDING_WARN, hindrance_to(engine, HINDERS_RECOVERY));
    struct nccl_needs needs = engine_nccl_needs(engine);
    if (needs.cumem)
        findings_add(findings, FINDING_NOTE, "start a trainer that broadcasts with NCCL_CUMEM_ENABLE=1",
                     "its flags turn on NCCL's cuMem buffers, on which every rank of a group must agree");
    if (needs.channels)
        findings_add(findings, FINDING_NOTE,
                     "start a trainer that broadcasts with that number in NCCL_MIN_NCHANNELS and NCCL_MAX_NCHANNELS",
                     "deterministic inference pins NCCL to %u channels, on which every rank of a group must agree",
                     needs.channels);
}

static void review_cutting(struct findings *findings, const struct capabilities *capabilities,
                           const char *uncuttable_fix)
{
    const char *no_abort = capabilities_why_no_cut_by_abort(capabilities);
    bool told_already = capabilities->admin == ADMIN_MISSING || capabilities->admin == ADMIN_OTHER_KEY;
    if (capabilities->uncuttable)
        findings_add(findings, FINDING_NOTE, uncuttable_fix, "its generations cannot be cut and moved: %s",
                     capabilities->uncuttable);
    else if (no_abort && !told_already)
        findings_add(findings, FINDING_NOTE, "for the mode carry, set TAILGATE_CUT_EVERY",
                     "its generations are cut only at a limit: %s", no_abort);
    else if (!no_abort && capabilities_aborts_may_miss(capabilities))
        findings_add(findings, FINDING_NOTE, "run it with one API process, or a server for each rank",
                     "it has %u API processes, and each aborts only its own requests", capabilities->api_processes);
}

void doctor_check_capabilities(struct findings *findings, const struct engine *engine, const char *uncuttable_fix)
{
    review_syncs(findings, engine);
    review_cutting(findings, &engine->capabilities, uncuttable_fix);
}
