/* The other bodies that are read: a trainer's admin call, a whole wave, and Dynamo's list of workers. */
#include "base/settings.h"
#include "dispatch/routes/own/wave_request.h"
#include "engines/dynamo/worker_list.h"
#include "sync/trainer/routes.h"
#include "tests/fuzz/fuzz.h"

static struct http_message message_of(struct str target, struct str body)
{
    struct http_message message = {.method = "POST"};
    buf_add_str(&message.head, target);
    buf_add_char(&message.head, '\0');
    buf_add_str(&message.body, body);
    return message;
}

/* The first line is the request's target, and the rest its body. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str body = {size ? (const char *)data : "", size}, target;
    struct error error;
    if (!str_next(&body, '\n', &target) || !body.ptr || memchr(target.ptr, 0, target.len))
        return 0;
    struct http_message message = message_of(target, body);
    const struct admin_route *route = admin_route_find(http_path(&message));
    struct admin_request request = {0};
    if (route)
        admin_request_read(route, &message, &request, &error);
    admin_request_free(&request);

    struct wave_request *wave = mem_zalloc(sizeof *wave);
    *wave = (struct wave_request){
        .policy = policy_at(choice_find(policy_name, STR("auto"))), .message = message, .served_routes = ~0U};
    wave_request_read(wave);
    assert(!wave->sound || (wave->item_count && wave->samples >= wave->item_count));
    wave_request_free(wave);

    struct engine_url discovery;
    struct worker_list list;
    if (dynamo_url_parse("http://127.0.0.1:8001", &discovery, &error) &&
        worker_list_read(body, &discovery, NULL, &list, &error))
        worker_list_free(&list);
    return 0;
}
