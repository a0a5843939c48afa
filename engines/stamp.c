/* Reads stamps and labels. A kind that names no routes of its own for them is sent those that most trainers call. */
#include "engines/stamp.h"

#include "base/json/write.h"

#include <stdio.h>

void stamp_copy(struct str value, char *text, size_t size)
{
    struct buf decoded = {0}, printable = {0};
    if (!json_decode(value, &decoded) && json_type_of(value) == JSON_NUMBER)
        buf_add_str(&decoded, value);
    buf_add_printable(&printable, buf_str(&decoded));
    struct str fitting = str_shorten(buf_str(&printable), size - 1);
    snprintf(text, size, "%.*s", (int)fitting.len, fitting.ptr);
    buf_free(&decoded);
    buf_free(&printable);
}

void stamp_see(struct engine *engine, struct str value)
{
    stamp_copy(value, engine->seen.stamp, STAMP_BYTES);
}

void label_ask(struct engine *engine, struct admin_call *call)
{
    const struct engine_kind *kind = engine->capabilities.kind;
    const struct admin_step *step = kind && kind->label_step ? kind->label_step : STEPS({.target = "/weight_info"});
    step_fill(&(struct step_context){.engine = engine, .step = step}, call);
}

struct str label_in(const struct engine *engine, struct str json)
{
    const struct engine_kind *kind = engine->capabilities.kind;
    return kind && kind->label_in ? kind->label_in(engine, json) : json_get(json, "weight_version");
}

void label_give(struct admin_call *call, const char *label)
{
    buf_add_text(&call->target, "/update_weight_version");
    json_open_object(&call->body, NULL);
    json_put_text(&call->body, "new_version", label);
    json_put_bool(&call->body, "abort_all_requests", false);
    json_close_object(&call->body);
}

void label_read(struct engine *engine, struct str json)
{
    struct str name = json_get(json, "served_model_name");
    stamp_see(engine, label_in(engine, json));
    if (json_type_of(name) == JSON_STRING) {
        engine->present_name.len = 0;
        buf_add_str(&engine->present_name, name);
    }
}

enum step_verdict step_read_label(const struct step_context *context)
{
    label_read(context->engine, context->json);
    return STEP_NEXT;
}

bool label_is_per_process(const struct engine *engine)
{
    return engine->capabilities.api_processes > 1 && engine->capabilities.kind->label_is_per_process;
}

const char *close_update_route(const struct engine *engine)
{
    const struct engine_kind *kind = engine->capabilities.kind;
    return kind && kind->close_update_route ? kind->close_update_route : "/finish_weight_update";
}
