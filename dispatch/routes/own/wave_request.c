#include "dispatch/routes/own/wave_request.h"

#include "base/settings.h"
#include "dispatch/routes/route.h"
#include "trace/transcode.h"

#include <stdlib.h>

#define MAX_SAMPLES (1U << 20)
#define MODELS_NOTED 1024

/* Finds the members called `keys` in one pass, and refuses any other. */
static bool read_members(struct str object, const char *const *keys, struct str *values, struct error *error)
{
    if (json_type_of(object) != JSON_OBJECT)
        return FAIL(error, "it must be an object");
    for (struct str rest = json_members(object), key, value; json_next(&rest, &key, &value);) {
        size_t i = 0;
        while (keys[i] && !json_string_is(key, keys[i]))
            i++;
        if (!keys[i])
            return json_check_fields(object, keys, error);
        values[i] = json_given(value) ? value : STR_NONE;
    }
    return true;
}

static bool read_name(struct str value, const char *field, char **name, struct error *error)
{
    if (!value.ptr)
        return true;
    free(*name);
    *name = json_type_of(value) == JSON_NUMBER ? str_dup(value) : json_string_dup(value);
    return hints_check_name(str_from(*name)) ||
           FAIL(error, "the field %s must be a number, or a string of 1 to 256 bytes", field);
}

static bool read_count(struct str value, const char *field, uint32_t most, uint32_t *count, struct error *error)
{
    if (!value.ptr)
        return true;
    *count = json_count_or(value, 0);
    return (*count >= 1 && *count <= most) ||
           FAIL(error, "the field %s must be a whole number from 1 to %u", field, most);
}

static bool read_route(struct str value, int *route, struct error *error)
{
    char *path = json_string_dup(value);
    *route = value.ptr ? choice_find(route_path, str_from(path)) : *route;
    free(path);
    if (*route >= 0)
        return true;
    struct buf paths = {0};
    choice_list(route_path, &paths);
    error_set(error, "the field route must be one of %s", buf_text(&paths));
    buf_free(&paths);
    return false;
}

static bool read_exact(struct str value, struct wave_item *item, struct error *error)
{
    if (json_type_of(value) != JSON_ARRAY)
        return read_count(value, "exact_tokens", INT32_MAX, &item->hints.exact_tokens, error);
    uint32_t count = 0, tokens;
    for (struct str rest = json_elements(value), entry; json_next(&rest, NULL, &entry); count++)
        if (!read_count(entry, "exact_tokens", INT32_MAX, &tokens, error))
            return false;
    item->hints.exact_list = value;
    return count == item->samples ||
           FAIL(error, "the field exact_tokens has %u entries for %u samples", count, item->samples);
}

static bool read_standing(struct str priority, struct str evaluation, struct hints *hints, struct error *error)
{
    if (priority.ptr && !json_to_i64(priority, &hints->priority))
        return FAIL(error, "the field priority must be a whole number; lower goes first");
    if (evaluation.ptr && json_type_of(evaluation) != JSON_BOOL)
        return FAIL(error, "the field evaluation must be true or false");
    hints->has_priority |= priority.ptr != NULL;
    hints->evaluation = evaluation.ptr ? json_is_true(evaluation) : hints->evaluation;
    return true;
}

static void free_names(struct wave_item *item)
{
    free(item->hints.group);
    free(item->hints.episode);
}

static bool read_body(struct str value, int route, struct wave_item *item, struct error *error)
{
    struct body *body = &item->request.body;
    if (!value.ptr)
        return FAIL(error, "the field body is missing");
    body_start(body, (enum route)route);
    if (!body_finish(body, value, error))
        return FAIL(error, "in its body, %s", error->text);
    if (body->background)
        return FAIL(error, "its body must not ask for a background response");
    if (body->streamed || body->batched || body->n > 1)
        return FAIL(error,
                    "its body must be one prompt, with no stream and no n: the field samples sets the group's size");
    return true;
}

static bool read_item(const struct wave_request *wave, struct str json, size_t index, struct wave_item *item,
                      struct error *error)
{
    static const char *const keys[] = {"body",  "samples", "group",    "predicted_tokens", "exact_tokens",
                                       "route", "episode", "priority", "evaluation",       NULL};
    struct str values[COUNT_OF(keys)] = {0};
    int route = wave->route;
    free_names(item);
    *item = (struct wave_item){.index = (uint32_t)index, .samples = 1};
    item->hints = wave->defaults;
    if (!read_members(json, keys, values, error) ||
        !read_count(values[1], "samples", MAX_SAMPLES, &item->samples, error) ||
        !read_name(values[2], "group", &item->hints.group, error) ||
        !read_count(values[3], "predicted_tokens", INT32_MAX, &item->hints.predicted_tokens, error) ||
        !read_exact(values[4], item, error) || !read_route(values[5], &route, error) ||
        !read_name(values[6], "episode", &item->hints.episode, error) ||
        !read_standing(values[7], values[8], &item->hints, error) || !read_body(values[0], route, item, error))
        return false;
    if (item->hints.episode && item->samples > 1)
        return FAIL(error, "the field episode names one sample, so the field samples must be 1");
    hints_read_body(&item->hints, &item->request.body);
    if (!(wave->served_routes >> route & 1))
        return FAIL(error, "no engine serves %s", route_path(route));
    if (!hints_check(&item->hints, wave->policy, error))
        return FAIL(error, "%s, which here is the field %s", error->text,
                    wave->policy->needs == HINT_EXACT_TOKENS ? "exact_tokens" : "predicted_tokens");
    return true;
}

static void free_items(struct wave_request *wave)
{
    for (size_t i = 0; i < wave->decoded && i < wave->slots; i++)
        free_names(&wave->items[i]);
    free(wave->items);
    wave->samples = wave->decoded = 0;
}

static void note_model(struct wave_request *wave, const struct body *body)
{
    struct str model = body_get(body, BODY_MODEL);
    if (json_type_of(model) != JSON_STRING)
        return;
    VEC_FOR_EACH (known, &wave->models)
        if (str_equal(*known, model))
            return;
    if (wave->models.count < MODELS_NOTED)
        VEC_ADD(&wave->models, model);
}

/* Checks every item, and keeps those that have a slot. */
static bool read_items(struct wave_request *wave, struct str rest, size_t slots, bool *has_ids, struct error *error)
{
    struct wave_item spare = {0};
    struct str json;
    bool sound = true;
    wave->slots = slots;
    wave->items = mem_zalloc(slots * sizeof *wave->items);
    for (size_t i = 0; sound && json_next(&rest, NULL, &json); i++) {
        struct wave_item *item = i < slots ? &wave->items[wave->decoded++] : &spare;
        wave->later = i < slots ? rest : wave->later;
        sound = read_item(wave, json, i, item, error) && ((wave->samples += item->samples) <= MAX_SAMPLES ||
                                                          FAIL(error, "a wave holds at most %u samples", MAX_SAMPLES));
        if (!sound)
            error_set(error, "requests[%zu]: %s", i, error->text);
        else
            note_model(wave, &item->request.body);
        *has_ids |= item->request.body.at[BODY_RID].end || item->request.body.at[BODY_REQUEST_ID].end;
    }
    free_names(&spare);
    return sound;
}

static bool read_wave(struct wave_request *wave, struct error *error)
{
    static const char *const keys[] = {"requests", "wave", "route", "priority", "evaluation", NULL};
    struct str values[COUNT_OF(keys)] = {0}, root = json_parse(buf_str(&wave->message.body), error);
    if (!root.ptr)
        return false;
    if (!read_members(root, keys, values, error))
        return FAIL(error, "the body: %s", error->text);
    struct hints headers = {0};
    bool named = hints_read(&headers, &wave->message, error);
    wave->name = headers.wave;
    headers.wave = NULL;
    wave->defaults = (struct hints){
        .evaluation = headers.evaluation, .has_priority = headers.has_priority, .priority = headers.priority};
    hints_free(&headers);
    wave->route = -1;
    if (!named || !read_name(values[1], "wave", &wave->name, error) ||
        !read_standing(values[3], values[4], &wave->defaults, error) ||
        (values[2].ptr && !read_route(values[2], &wave->route, error)))
        return false;

    size_t count = 0;
    struct str json;
    for (struct str rest = json_elements(values[0]); json_next(&rest, NULL, &json);)
        count++;
    if (!count || count > MAX_SAMPLES)
        return FAIL(error, "the field requests must be an array of 1 to %u items", MAX_SAMPLES);
    wave->item_count = count;
    bool has_ids = false;
    if (!read_items(wave, json_elements(values[0]), MIN(count, wave->most_slots), &has_ids, error))
        return false;
    if (!has_ids || wave->slots == count)
        return true;
    free_items(wave);
    return read_items(wave, json_elements(values[0]), count, &has_ids, error);
}

void wave_request_read(void *arg)
{
    struct wave_request *wave = arg;
    wave->msgpack = route_is_msgpack(&wave->message);
    struct buf packed = wave->msgpack ? buf_take(&wave->message.body) : (struct buf){0};
    bool decoded = !wave->msgpack || msgpack_to_json(buf_str(&packed), &wave->message.body, &wave->error);
    buf_free(&packed);
    wave->sound = decoded && read_wave(wave, &wave->error);
}

void wave_request_free(void *arg)
{
    struct wave_request *wave = arg;
    free_items(wave);
    http_message_free(&wave->message);
    VEC_FREE(&wave->models);
    free(wave->name);
    free(wave);
}

bool wave_request_reuse_slot(struct wave_request *wave, struct wave_item *slot)
{
    struct str json;
    return json_next(&wave->later, NULL, &json) && read_item(wave, json, wave->decoded++, slot, ERROR_IGNORED);
}
