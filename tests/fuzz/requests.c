/* A sync's order, as JSON or msgpack. The calls that it makes for a worker extension are JSON too. */
#include "base/json/write.h"
#include "engines/extension.h"
#include "sync/managed/request.h"
#include "tests/fuzz/fuzz.h"
#include "trace/transcode.h"

static void render(const struct sync_request *order)
{
    struct sync_task task = {.request = order, .group = &(struct rendezvous){0}, .bucket = order->buckets.items};
    for (int call = 0; call < COLLECTIVE_CALLS; call++) {
        struct buf json = {0};
        json_open_object(&json, NULL);
        extension_put_arguments(&(struct step_context){.step = STEPS({.tag = call}), .task = &task}, &json);
        json_close_object(&json);
        assert(json_parse(buf_str(&json), NULL).ptr);
        buf_free(&json);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str bytes = {(const char *)data, size};
    struct buf text = {0};
    struct error error;
    if (!msgpack_to_json(bytes, &text, &error)) {
        text.len = 0;
        buf_add_str(&text, bytes);
    }
    struct sync_request order;
    struct manifest manifest = {0};
    if (sync_request_parse(text, false, &order, &manifest, &error)) {
        assert(sync_requests_match(&order, &order));
        render(&order);
    }
    sync_request_free(&order);
    manifest_free(&manifest);
    return 0;
}
