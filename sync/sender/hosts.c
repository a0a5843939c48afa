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

/* Connecting a datagram socket only consults the routing table. */
static bool route(const char *daemon_url, const char *engine_url, struct address *theirs, struct address *ours,
                  struct error *error)
{
    if (!resolve_url(engine_url, theirs, error) ||
        (address_is_loopback(theirs) && !resolve_url(daemon_url, theirs, error)))
        return false;
    ours->length = sizeof ours->storage;
    int fd = socket(theirs->storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool routed = (fd >= 0 && !connect(fd, (struct sockaddr *)&theirs->storage, theirs->length) &&
                   !getsockname(fd, (struct sockaddr *)&ours->storage, &ours->length)) ||
                  FAIL(error, "cannot find a route to %s: %s", engine_url, strerror(errno));
    if (fd >= 0)
        close(fd);
    return routed;
}

static void spell(const struct address *address, struct endpoint *endpoint)
{
    *endpoint = (struct endpoint){0};
    getnameinfo((const struct sockaddr *)&address->storage, address->length, endpoint->host, sizeof endpoint->host,
                NULL, 0, NI_NUMERICHOST);
}

bool hosts_engine_is_here(const char *daemon_url, const char *engine_url)
{
    struct address theirs, ours;
    struct endpoint there, here;
    struct error ignored;
    if (!route(daemon_url, engine_url, &theirs, &ours, &ignored))
        return false;
    spell(&theirs, &there);
    spell(&ours, &here);
    return address_is_loopback(&theirs) || strcmp(there.host, here.host) == 0;
}

bool hosts_address_towards(const char *daemon_url, const char *engine_url, struct endpoint *ours, bool *loopback,
                           struct error *error)
{
    struct address theirs, address;
    if (!route(daemon_url, engine_url, &theirs, &address, error))
        return false;
    spell(&address, ours);
    *loopback = address_is_loopback(&address);
    return true;
}
