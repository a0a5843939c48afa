#include "dispatch/routes.h"

void profile_route(void *arg, struct http_exchange *exchange)
{
    (void)arg;
    http_reply_error(exchange, 501, "not_built", "this route is not built yet");
}

void profile_route_abandon(struct daemon *daemon)
{
    (void)daemon;
}
