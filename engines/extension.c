/* Checks the calls that a sync's request gives for a worker extension, and fills in their placeholders. */
#include "engines/extension.h"

#include "base/json/write.h"
#include "base/settings.h"

#define MAX_DEPTH 16

enum placeholder {
    MASTER_ADDRESS,
    MASTER_PORT,
    UNIQUE_ID,
    GROUP_NAME,
    RANK_OFFSET,
    WORLD_SIZE,
    TRANSFER_ID,
    VERSION,
    PATH,
    NAMES,
    DTYPES,
    SHAPES,
};

static const char *placeholder_name(int index)
{
    static const char *const names[SHAPES + 2] = {"$master_address", "$master_port", "$nccl_unique_id_b64",
                                                  "$group_name",     "$rank_offset", "$world_size",
                                                  "$transfer_id",    "$version",     "$path",
                                                  "$names",          "$dtypes",      "$shapes"};
    return names[index];
}

/* The keyword arguments of a call that is given by its name alone, as bits. Those with no value are left out. */
static const unsigned default_arguments[COLLECTIVE_CALLS] = {
    [COLLECTIVE_JOIN] =
        1 << MASTER_ADDRESS | 1 << MASTER_PORT | 1 << UNIQUE_ID | 1 << RANK_OFFSET | 1 << WORLD_SIZE | 1 << TRANSFER_ID,
    [COLLECTIVE_BUCKET] = 1 << TRANSFER_ID | 1 << NAMES | 1 << DTYPES | 1 << SHAPES,
};

const char *extension_call_name(int call)
{
    static const char *const names[] = {"init", "start", "update", "finish", "destroy", NULL};
    return names[call];
}

static struct str contents_of(struct str value)
{
    return json_type_of(value) == JSON_OBJECT ? json_members(value) : json_elements(value);
}

/* NOLINTNEXTLINE(misc-no-recursion): MAX_DEPTH bounds it. */
static bool check_value(struct str value, int depth, struct error *error)
{
    if (depth > MAX_DEPTH)
        return FAIL(error, "its arguments are nested more than %d deep", MAX_DEPTH);
    struct str text = json_unquoted(value), key, member;
    if (str_starts(text, "$") && !str_starts(text, "$$") && choice_find(placeholder_name, text) < 0) {
        struct buf known = {0};
        choice_list(placeholder_name, &known);
        error_set(error, "%.*s is none of %s; write $$ for a plain $", STR_ARG(text), buf_text(&known));
        buf_free(&known);
        return false;
    }
    for (struct str rest = contents_of(value);
         json_next(&rest, json_type_of(value) == JSON_OBJECT ? &key : NULL, &member);)
        if (!check_value(member, depth + 1, error))
            return false;
    return true;
}

bool extension_check(struct str call, struct error *error)
{
    static const char *const fields[] = {"method", "args", "kwargs", NULL};
    if (json_unquoted(call).len)
        return true;
    struct str args = json_get(call, "args"), kwargs = json_get(call, "kwargs");
    if (!json_unquoted(json_get(call, "method")).len || (args.ptr && json_type_of(args) != JSON_ARRAY) ||
        (kwargs.ptr && json_type_of(kwargs) != JSON_OBJECT))
        return FAIL(error, "it must be a method's name, or an object with method, and a list args or an object kwargs");
    return json_check_fields(call, fields, error) && check_value(args, 0, error) && check_value(kwargs, 0, error);
}

/* Returns false if the placeholder has no value, and has then written null. */
static bool put_placeholder(const struct sync_task *task, enum placeholder which, const char *key, struct buf *out)
{
    const struct rendezvous *group = task->group;
    const struct bucket *bucket = task->bucket;
    const char *texts[SHAPES + 1] = {
        [MASTER_ADDRESS] = group->master_address,   [UNIQUE_ID] = group->unique_id,     [GROUP_NAME] = group->name,
        [TRANSFER_ID] = task->request->transfer_id, [VERSION] = task->request->version, [PATH] = task->request->path};
    if (which == RANK_OFFSET || which == WORLD_SIZE) {
        json_put_int(out, key, which == RANK_OFFSET ? task->rank_offset : task->world_size);
    } else if (which == MASTER_PORT && group->master_port) {
        json_put_int(out, key, group->master_port);
    } else if (which >= NAMES && bucket) {
        json_put_raw(out, key,
                     buf_str(which == NAMES    ? &bucket->names
                             : which == DTYPES ? &bucket->dtypes
                                               : &bucket->shapes));
    } else {
        json_put_text(out, key, texts[which]);
        return texts[which] != NULL;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): check_value() has bounded the depth. */
static void put_value(const struct sync_task *task, const char *name, struct str value, struct buf *out)
{
    struct str text = json_unquoted(value), key, member;
    bool object = json_type_of(value) == JSON_OBJECT;
    if (str_starts(text, "$$")) {
        json_put_raw(out, name, STR("\""));
        buf_add_str(out, str_slice(value, 2, value.len));
    } else if (str_starts(text, "$")) {
        put_placeholder(task, (enum placeholder)choice_find(placeholder_name, text), name, out);
    } else if (object || json_type_of(value) == JSON_ARRAY) {
        (object ? json_open_object : json_open_array)(out, name);
        for (struct str rest = contents_of(value); json_next(&rest, object ? &key : NULL, &member);) {
            if (object) {
                json_put_raw(out, NULL, key);
                buf_add_char(out, ':');
            }
            put_value(task, NULL, member, out);
        }
        buf_add_char(out, object ? '}' : ']');
    } else {
        json_put_raw(out, name, value);
    }
}

struct str extension_method(const struct step_context *context)
{
    struct str given = context->task->request->extension[context->step->tag];
    return json_type_of(given) == JSON_STRING ? given : json_get(given, "method");
}

bool extension_has_call(const struct step_context *context)
{
    return extension_method(context).ptr;
}

void extension_put_arguments(const struct step_context *context, struct buf *out)
{
    const struct sync_task *task = context->task;
    int call = context->step->tag;
    struct str given = task->request->extension[call], args = json_get(given, "args"),
               kwargs = json_get(given, "kwargs");
    if (args.ptr)
        put_value(task, "args", args, out);
    if (json_type_of(given) == JSON_OBJECT) {
        put_value(task, "kwargs", kwargs.ptr ? kwargs : STR("{}"), out);
        return;
    }
    json_open_object(out, "kwargs");
    for (int which = 0; placeholder_name(which); which++) {
        size_t before = out->len;
        if (default_arguments[call] >> which & 1 &&
            !put_placeholder(task, (enum placeholder)which, placeholder_name(which) + 1, out))
            out->len = before;
    }
    json_close_object(out);
}
