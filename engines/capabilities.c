#include "engines/capabilities.h"

#include "engines/engine.h"

#define RELEASE(major, minor, patch) ((major)*1000000U + (minor)*1000U + (patch))
#define ALWAYS 0
#define STILL 0
#define ANY_PATCH 999

/* Kinds with no rows are cut only by a limit, and see an end token before it. */
#define OF_OTHER_KINDS (CAN_SEE_END_AT_LIMIT | CAN_RETURN_COMPLETION_IDS | CAN_OFFSET_BY_TOKENS)

enum if_unknown { ASSUME_NOT, ASSUME_SO };

/* The newest release of each project whose source the rows were checked against. */
static const uint32_t newest[] = {
    [PROJECT_VLLM] = RELEASE(0, 35, ANY_PATCH), [PROJECT_SGLANG] = RELEASE(1, 0, ANY_PATCH)};

/* A project lacks each capability for which it has no row. */
static const struct row {
    enum project project;
    enum capability capability;
    uint32_t since;
    enum if_unknown if_unknown;
    uint32_t until; /* This is the first release that has lost it, or STILL. */
} rows[] = {
    {PROJECT_VLLM, CAN_ABORT, RELEASE(0, 26, 0), ASSUME_NOT, STILL}, /* It also takes dev mode, and can be tried. */
    {PROJECT_VLLM, CAN_SEE_END_WHEN_ABORTED, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_SEE_END_AT_LIMIT, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_RETURN_COMPLETION_IDS, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_SKIP_EXPERT_ROWS, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_PACK_IN_INIT, RELEASE(0, 28, 0), ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_JOIN_BY_UNIQUE_ID, RELEASE(0, 31, 0), ASSUME_NOT, STILL},
    {PROJECT_VLLM, CAN_UPDATE_WITHOUT_KEY, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_FLUSH_WHILE_PAUSED, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_SHARE_LABEL, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_SHOW_PAUSE, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_OFFSET_BY_TOKENS, RELEASE(0, 32, 0), ASSUME_SO, STILL},
    {PROJECT_VLLM, CAN_RELOAD_WITH_LORA, RELEASE(0, 28, 0), ASSUME_SO, STILL},

    {PROJECT_SGLANG, CAN_ABORT, ALWAYS, ASSUME_SO, STILL},
    {PROJECT_SGLANG, CAN_ABORT_ACROSS_PROCESSES, RELEASE(0, 5, 18), ASSUME_NOT, STILL},
    {PROJECT_SGLANG, CAN_SEE_END_AT_LIMIT, RELEASE(0, 5, 18), ASSUME_NOT, STILL},
    {PROJECT_SGLANG, CAN_RETURN_COMPLETION_IDS, RELEASE(0, 5, 17), ASSUME_NOT, STILL},
    {PROJECT_SGLANG, CAN_SKIP_EXPERT_ROWS, RELEASE(0, 5, 12), ASSUME_SO, STILL},
    {PROJECT_SGLANG, CAN_UPDATE_WITHOUT_KEY, ALWAYS, ASSUME_NOT, RELEASE(1, 0, 0)},
    {PROJECT_SGLANG, CAN_FLUSH_WHILE_PAUSED, RELEASE(0, 5, 21), ASSUME_NOT, STILL},
    {PROJECT_SGLANG, CAN_SHARE_LABEL, RELEASE(0, 5, 20), ASSUME_NOT, STILL},
    {PROJECT_SGLANG, CAN_LEAVE_CHANNELS, ALWAYS, ASSUME_NOT, RELEASE(0, 5, 18)},
    {PROJECT_SGLANG, CAN_LEAVE_CUMEM_ON_FABRIC, ALWAYS, ASSUME_NOT, RELEASE(0, 5, 17)},
    {PROJECT_SGLANG, CAN_SHOW_PAUSE, RELEASE(0, 5, 20), ASSUME_NOT, STILL},
};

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
    return number && number <= newest[kind->project];
}

uint32_t capabilities_of(const struct engine_kind *kind, const char *release)
{
    if (kind->project == PROJECT_OTHER)
        return OF_OTHER_KINDS;
    bool known = release_is_known(kind, release);
    uint32_t number = parse_release(release), can = 0;
    for (const struct row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (row->project == kind->project &&
            (known ? number >= row->since && (row->until == STILL || number < row->until)
                   : row->if_unknown == ASSUME_SO))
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

bool capabilities_aborts_may_miss(const struct capabilities *capabilities)
{
    return capabilities->api_processes > 1 && !(capabilities->can & CAN_ABORT_ACROSS_PROCESSES);
}
