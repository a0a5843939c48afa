/* Works out what an engine can do from its release and from what it has reported. */
#include "engines/capabilities.h"

#include "engines/generation.h"
#include "protocol/whole_reasons.h"

/* A kind with no table of releases is cut only by a limit, and sees an end token before it. */
#define WITHOUT_A_TABLE (CAN_SEE_END_AT_LIMIT | CAN_RETURN_COMPLETION_IDS | CAN_OFFSET_BY_TOKENS)

/* Returns 0 for what is no release. Builds with no tag call themselves 0.0.0 or 0.1.dev. */
static uint32_t parse_release(const char *release)
{
    struct str rest = str_from(release), part;
    uint64_t figures[3] = {0};
    str_skip(&rest, "v");
    for (size_t i = 0; i < COUNT_OF(figures) && str_next(&rest, '.', &part); i++) {
        part.len = strspn(part.ptr, "0123456789");
        if ((!str_to_u64(part, &figures[i]) && i < 2) || figures[i] > ANY_PATCH)
            return 0;
    }
    return figures[0] || figures[1] > 1 ? (uint32_t)RELEASE(figures[0], figures[1], figures[2]) : 0;
}

bool release_is_known(const struct engine_kind *kind, const char *release)
{
    uint32_t number = parse_release(release);
    return kind->releases && number && number <= kind->releases->newest;
}

uint32_t capabilities_of(const struct engine_kind *kind, const char *release)
{
    if (!kind->releases)
        return WITHOUT_A_TABLE;
    bool known = release_is_known(kind, release);
    uint32_t number = parse_release(release), can = 0;
    for (const struct release_row *row = kind->releases->rows; row->capability; row++)
        if (known ? number >= row->since && (row->until == NO_RELEASE || number < row->until)
                  : row->if_unknown == ASSUME_SO)
            can |= row->capability;
    return can;
}

/* A last step that may have ended the sample is drawn again. Under speculation, no reply says where that step began. */
void capabilities_settle(struct capabilities *capabilities)
{
    capabilities->can = (capabilities_of(capabilities->kind, capabilities->release) | capabilities->shown_to) &
                        ~capabilities->shown_not_to;
    if (capabilities->speculates && !(capabilities->can & CAN_SEE_END_AT_LIMIT) && !capabilities->uncuttable)
        capabilities->uncuttable = "under speculation, this release can hide an end token behind a limit";
}

const char *capabilities_why_no_cut_by_abort(const struct capabilities *capabilities)
{
    if (!(capabilities->can & CAN_ABORT))
        return "it has no route for aborts";
    if (capabilities->speculates && !(capabilities->can & CAN_SEE_END_WHEN_ABORTED))
        return "under speculation, an aborted call can hide an end token";
    return NULL;
}

const char *capabilities_why_not_resumed(const struct capabilities *capabilities, enum resumption what)
{
    static const char *const never[RESUMPTIONS] = {[RESUME_CHAT] = WHOLE_CHAT,
                                                   [RESUME_TEXT] = WHOLE_TEXT,
                                                   [RESUME_SEED] = WHOLE_FIELD "seed",
                                                   [RESUME_STOPS] = WHOLE_FIELD "stop"};
    const struct generation_api *api = capabilities->kind->generation;
    if (!api->why_not_resumed)
        return never[what];
    /* Which noise a token meets then depends on where its step began, and a cut moves that. */
    if (what == RESUME_SEED && capabilities->speculates)
        return WHOLE_SEED_SPECULATION;
    return api->why_not_resumed(capabilities, what);
}

bool capabilities_aborts_may_miss(const struct capabilities *capabilities)
{
    return capabilities->api_processes > 1 && !(capabilities->can & CAN_ABORT_ACROSS_PROCESSES);
}
