#include "net/url.h"

#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>

bool endpoint_parse(struct str text, int default_port, struct endpoint *endpoint, struct error *error)
{
    struct str port = text, host = STR_NONE;
    if (str_skip(&port, "[")) {
        str_next(&port, ']', &host);
        if (!port.ptr || (port.len && port.ptr[0] != ':'))
            return FAIL(error, "an IPv6 address is written as [::1]:8000");
        if (!str_skip(&port, ":"))
            port = STR_NONE;
    } else {
        str_next(&port, ':', &host);
        if (port.ptr && memchr(port.ptr, ':', port.len))
            return FAIL(error, "an IPv6 address needs brackets, as in [::1]:8000");
    }
    if (!host.len || host.len >= sizeof endpoint->host || !str_is_alnum_or(host, "-._:%"))
        return FAIL(error, "\"%.*s\" is not a host name or address", STR_ARG(host));
    uint64_t number = (uint64_t)default_port;
    if (!port.ptr && default_port < 0)
        return FAIL(error, "the port is missing");
    if (port.ptr && (!str_to_u64(port, &number) || number > UINT16_MAX))
        return FAIL(error, "the port must be a number from 0 to 65535");
    *endpoint = (struct endpoint){.port = (uint16_t)number};
    memcpy(endpoint->host, host.ptr, host.len);
    return true;
}

void endpoint_format(const struct endpoint *endpoint, struct buf *out)
{
    buf_printf(out, strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u", endpoint->host, endpoint->port);
}

static void collect(const struct addrinfo *list, int family, struct addresses *found)
{
    for (; list && found->count < MAX_ADDRESSES; list = list->ai_next) {
        if (list->ai_family != family)
            continue;
        struct address address = {.length = list->ai_addrlen};
        memcpy(&address.storage, list->ai_addr, list->ai_addrlen);
        bool seen = false;
        for (size_t i = 0; i < found->count; i++)
            seen |= memcmp(&found->items[i].storage, list->ai_addr, list->ai_addrlen) == 0;
        if (!seen)
            found->items[found->count++] = address;
    }
}

bool endpoint_resolve(const struct endpoint *endpoint, bool literal_only, struct addresses *found, struct error *error)
{
    char port[8];
    snprintf(port, sizeof port, "%u", endpoint->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = literal_only ? AI_NUMERICHOST : 0}, *list;
    found->count = 0;
    int failure = getaddrinfo(endpoint->host, port, &hints, &list);
    if (failure)
        return FAIL(error, "cannot resolve %s: %s", endpoint->host, gai_strerror(failure));
    collect(list, AF_INET, found);
    collect(list, AF_INET6, found);
    freeaddrinfo(list);
    return found->count || FAIL(error, "%s has no IP address", endpoint->host);
}

bool address_is_loopback(const struct address *address)
{
    if (address->storage.ss_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)&address->storage)->sin_addr.s_addr) >> 24 == 127;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)&address->storage)->sin6_addr);
}

bool url_split(struct str text, struct url *url)
{
    *url = (struct url){0};
    const char *mark = memmem(text.ptr, text.len, "://", 3);
    if (mark) {
        url->scheme = str_slice(text, 0, (size_t)(mark - text.ptr));
        text = str_slice(text, url->scheme.len + 3, text.len);
    }
    struct str before_query;
    url->query = text;
    str_next(&url->query, '?', &before_query);
    const char *slash = memchr(before_query.ptr, '/', before_query.len);
    url->authority = str_slice(before_query, 0, slash ? (size_t)(slash - before_query.ptr) : before_query.len);
    url->path = str_slice(before_query, url->authority.len, before_query.len);
    const char *at = memrchr(url->authority.ptr, '@', url->authority.len);
    if (at) {
        url->userinfo = str_slice(url->authority, 0, (size_t)(at - url->authority.ptr));
        url->authority = str_slice(url->authority, url->userinfo.len + 1, url->authority.len);
    }
    return mark != NULL;
}

bool url_split_target(struct str target, struct url *url)
{
    return !str_starts(target, "/") && url_split(target, url);
}

bool http_url_parse(struct str text, struct http_url *url, struct error *error)
{
    struct url parts;
    if (url_split(text, &parts) && !str_is_nocase(parts.scheme, "http")) {
        if (str_is_nocase(parts.scheme, "https"))
            return FAIL(error, "tailgate does not speak TLS. Give the server's plain http:// address, or that of a "
                               "local TLS tunnel to it (stunnel, HAProxy)");
        return FAIL(error, "the URL must begin with http://");
    }
    if (parts.userinfo.ptr)
        return FAIL(error, "a user or password in the URL is not supported");
    if (!str_is_alnum_or(parts.path, "/-._~%:"))
        return FAIL(error, "the URL's path holds a character that must be percent-encoded");
    while (parts.path.len && parts.path.ptr[parts.path.len - 1] == '/')
        parts.path.len--;
    url->prefix = parts.path;
    url->query = parts.query;
    return endpoint_parse(parts.authority, 80, &url->endpoint, error);
}

bool query_next(struct str *rest, struct str *name, struct str *value)
{
    do {
        if (!str_next(rest, '&', value))
            return false;
    } while (!value->len);
    str_next(value, '=', name);
    if (!value->ptr)
        *value = STR("");
    return true;
}

void url_decode(struct str text, bool in_query, struct buf *out)
{
    for (size_t i = 0; i < text.len; i++) {
        char c = text.ptr[i];
        if (c == '%' && i + 2 < text.len && hex_value(text.ptr[i + 1]) >= 0 && hex_value(text.ptr[i + 2]) >= 0) {
            c = (char)(hex_value(text.ptr[i + 1]) * 16 + hex_value(text.ptr[i + 2]));
            i += 2;
        } else if (c == '+' && in_query) {
            c = ' ';
        }
        buf_add_char(out, c);
    }
}

void url_encode(struct str text, struct buf *out)
{
    for (size_t i = 0; i < text.len; i++) {
        if (str_is_alnum_or(str_slice(text, i, i + 1), "-._~"))
            buf_add_char(out, text.ptr[i]);
        else
            buf_printf(out, "%%%02X", (unsigned char)text.ptr[i]);
    }
}
