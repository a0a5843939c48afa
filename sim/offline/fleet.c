/* Parses the value of --fleet, and checks that the model can run it. */
#include "sim/offline/fleet.h"

#include "base/settings.h"

#define MAX_REPLICAS 4096
#define MAX_STEP_SECONDS 10
#define MAX_TOKEN_SECONDS 0.01

enum constant { STEP, SEQUENCE, CONTEXT, PREFILL, KV_TOKENS, SLOTS, SLOWDOWN, TOKENS_PER_STEP, DRAFT_DEPTH, CONSTANTS };

static const char *constant_name(int index)
{
    static const char *const names[] = {"step_ms", "sequence_us", "context_ns",      "prefill_us",  "kv_tokens",
                                        "slots",   "slowdown",    "tokens_per_step", "draft_depth", NULL};
    return names[index];
}

static bool within(double value, double most)
{
    return value >= 0 && value <= most;
}

bool hardware_is_sound(const struct hardware *hardware)
{
    return hardware->step_seconds > 0 && hardware->step_seconds <= MAX_STEP_SECONDS &&
           within(hardware->sequence_seconds, MAX_STEP_SECONDS) &&
           within(hardware->context_token_seconds, MAX_TOKEN_SECONDS) &&
           within(hardware->prefill_token_seconds, MAX_TOKEN_SECONDS) && hardware->kv_tokens && hardware->slots;
}

static int choose(const char *(*choice)(int index), struct str name, struct error *error)
{
    int index = choice_find(choice, name);
    struct buf names = {0};
    choice_list(choice, &names);
    if (index < 0)
        error_set(error, "\"%.*s\" is none of %s", STR_ARG(name), buf_text(&names));
    buf_free(&names);
    return index;
}

static bool parse_hardware(struct str text, struct hardware *hardware, struct error *error)
{
    struct str rest = text, part;
    str_next(&rest, ':', &part);
    int preset = choose(hardware_preset_name, part, error);
    if (preset < 0)
        return false;
    struct hardware base = hardware_preset(preset);
    double values[CONSTANTS] = {base.step_seconds * 1e3,
                                base.sequence_seconds * 1e6,
                                base.context_token_seconds * 1e9,
                                base.prefill_token_seconds * 1e6,
                                base.kv_tokens,
                                base.slots,
                                1,
                                1,
                                0};
    while (str_next(&rest, ':', &part)) {
        struct str name;
        str_next(&part, '=', &name);
        int constant = choose(constant_name, name, error);
        if (constant < 0)
            return false;
        if (!part.ptr || !str_to_double(part, &values[constant]) || !within(values[constant], INT32_MAX))
            return FAIL(error, "%s needs a number from 0 to %d", constant_name(constant), INT32_MAX);
    }
    double slowdown = values[SLOWDOWN];
    *hardware = (struct hardware){slowdown * values[STEP] / 1e3,
                                  slowdown * values[SEQUENCE] / 1e6,
                                  slowdown * values[CONTEXT] / 1e9,
                                  slowdown * values[PREFILL] / 1e6,
                                  (uint32_t)values[KV_TOKENS],
                                  (uint32_t)values[SLOTS],
                                  {0, 0}};
    if (!drafting_set(&hardware->drafting, values[TOKENS_PER_STEP], values[DRAFT_DEPTH], error))
        return false;
    return hardware_is_sound(hardware) ||
           FAIL(error, "\"%.*s\" needs slots, KV memory, a step above 0 and up to %d s, and up to %g s a token",
                STR_ARG(text), MAX_STEP_SECONDS, MAX_TOKEN_SECONDS);
}

bool fleet_parse(struct str text, hardware_vec *fleet, struct error *error)
{
    for (struct str item; str_next(&text, ',', &item);) {
        struct str rest = item = str_trim(item), head;
        uint64_t count;
        str_next(&rest, 'x', &head);
        if (rest.ptr && str_to_u64(head, &count))
            item = rest;
        else
            count = 1;
        struct hardware hardware;
        if (!parse_hardware(item, &hardware, error))
            return false;
        if (!count || count > MAX_REPLICAS - fleet->count)
            return FAIL(error, "a fleet has from 1 to %d replicas", MAX_REPLICAS);
        while (count--)
            VEC_ADD(fleet, hardware);
    }
    return true;
}
