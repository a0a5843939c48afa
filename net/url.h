/* URLs, query strings and socket addresses. */
#pragma once

#include "base/buf.h"

#include <sys/socket.h>

struct endpoint {
    char host[256]; /* An IPv6 address has no brackets here. */
    uint16_t port;
};

/* Reads "host:port" or "[::1]:port". Without a port, takes `default_port`, or fails if that is negative. */
bool endpoint_parse(struct str text, int default_port, struct endpoint *endpoint, struct error *error);
void endpoint_format(const struct endpoint *endpoint, struct buf *out);

#define MAX_ADDRESSES 8

struct addresses {
    struct address {
        struct sockaddr_storage storage;
        socklen_t length;
    } items[MAX_ADDRESSES];
    size_t count;
};

/* Looks the host up. Blocks, unless `literal_only`, which fails for every name. IPv4 addresses come first. */
bool endpoint_resolve(const struct endpoint *endpoint, bool literal_only, struct addresses *found, struct error *error);
bool address_is_loopback(const struct address *address);

/* The parts of a URL, still percent-encoded. `path` keeps its slash. */
struct url {
    struct str scheme, userinfo, authority, path, query;
};

/* False if `text` has no scheme; the other parts are filled all the same. */
bool url_split(struct str text, struct url *url);

/* Splits a request's target if it is a whole URL, as a client sends to a proxy. False for a path. */
bool url_split_target(struct str target, struct url *url);

/* Where an HTTP server is, and the path that all its routes begin with. */
struct http_url {
    struct endpoint endpoint;
    struct str prefix, query; /* These are borrowed from the text. */
};

/* A missing scheme means http. */
bool http_url_parse(struct str text, struct http_url *url, struct error *error);

/* Takes the next name=value pair off a query string. Both are still encoded. */
bool query_next(struct str *rest, struct str *name, struct str *value);

/* In a query, '+' is a space. */
void url_decode(struct str text, bool in_query, struct buf *out);
void url_encode(struct str text, struct buf *out);
