#include "dispatch/routes.h"

void steps_route(void *arg, struct http_exchange *exchange)
{
    (void)arg;
    http_reply_error(exchange, 501, "not_built", "this route is not built yet");
}
