#include "sync/sender/hosts.h"

#include <errno.h>
#include <netdb.h>
#include <unistd.h>

static bool resolve_url(const char *text, struct address *address, struct error *error)
{
    struct http_url url;
    struct addresses found;
    if (!http_url_parse(str_from(text), &url, error) || !endpoint_resolve(&url.endpoint, false, &found, error))
        return false;
    *address = found.items[0];
    return true;
}

static void spell(const struct address *address, struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){0};
    getnameinfo((const struct sockaddr *)&address->storage, address->length, endpoint->host, sizeof endpoint->host,
                NULL, 0, NI_NUMERICHOST);
}

/* Connecting a datagram socket only consults the routing table. */
bool hosts_route(const char *daemon_url, const char *engine_url, struct engine_route *route, struct error *error)
{
    struct address theirs, ours = {.length = sizeof ours.storage};
    if (!resolve_url(engine_url, &theirs, error) ||
        (address_is_loopback(&theirs) && !resolve_url(daemon_url, &theirs, error)))
        return false;
    int fd = socket(theirs.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool routed = (fd >= 0 && !connect(fd, (struct sockaddr *)&theirs.storage, theirs.length) &&
                   !getsockname(fd, (struct sockaddr *)&ours.storage, &ours.length)) ||
                  FAIL(error, "cannot find a route to %s: %s", engine_url, strerror(errno));
    if (fd >= 0)
        close(fd);
    struct endpoint there;
    spell(&theirs, &there);
    spell(&ours, &route->ours);
    route->loopback = address_is_loopback(&ours);
    route->is_here = address_is_loopback(&theirs) || strcmp(there.host, route->ours.host) == 0;
    return routed;
}
