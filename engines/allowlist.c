/* Parses lists of host names and address ranges, and matches a host against one. */
#include "engines/allowlist.h"

#include "engines/engine_url.h"

#include <arpa/inet.h>
#include <stdio.h>

/* An IPv4 address is held as the IPv6 one that maps it. */
struct range {
    unsigned char bytes[16];
    unsigned bits;
};

static bool range_parse(struct str text, struct range *range)
{
    struct str address = text;
    char plain[INET6_ADDRSTRLEN];
    str_next(&text, '/', &address);
    if (address.len > 2 && address.ptr[0] == '[' && address.ptr[address.len - 1] == ']')
        address = str_slice(address, 1, address.len - 1);
    if (address.len >= sizeof plain)
        return false;
    snprintf(plain, sizeof plain, "%.*s", (int)address.len, address.ptr);
    *range = (struct range){.bytes = {[10] = 0xff, [11] = 0xff}};
    bool v4 = inet_pton(AF_INET, plain, range->bytes + 12) == 1;
    uint64_t most = v4 ? 32 : 128, bits = most;
    if ((!v4 && inet_pton(AF_INET6, plain, range->bytes) != 1) || (text.ptr && !str_to_u64(text, &bits)) || bits > most)
        return false;
    range->bits = (unsigned)(128 - most + bits);
    return true;
}

static bool range_holds(const struct range *range, const struct range *address)
{
    for (unsigned bit = 0; bit < range->bits; bit++)
        if ((range->bytes[bit / 8] ^ address->bytes[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

/* The last label is no number, since the resolver would read such a name as an address. */
static bool is_name(struct str name)
{
    struct str label = name;
    for (struct str rest = name; str_next(&rest, '.', &label);)
        if (!str_is_alnum_or(label, "-_"))
            return false;
    uint64_t number;
    return label.len && !str_to_u64(label, &number) && !str_starts_nocase(label, "0x");
}

bool allowlist_check(const char *list, struct error *error)
{
    struct range range;
    for (struct str rest = str_from(list), entry; engine_urls_next(&rest, &entry);) {
        struct str name = entry;
        str_skip(&name, "*.");
        if (!range_parse(entry, &range) && !is_name(name))
            return FAIL(error, "%.*s is no host name, *.suffix, address or range such as 10.0.0.0/8", STR_ARG(entry));
    }
    return true;
}

bool allowlist_has(const char *list, const char *host)
{
    struct range address, range;
    struct str name = str_from(host);
    bool is_address = !strchr(host, '/') && range_parse(name, &address);
    for (struct str rest = str_from(list), entry; engine_urls_next(&rest, &entry);) {
        bool wild = str_skip(&entry, "*");
        struct str compared = wild && name.len > entry.len ? str_slice(name, name.len - entry.len, name.len) : name;
        if (is_address
                ? range_parse(entry, &range) && range_holds(&range, &address)
                : is_name(name) && compared.len == entry.len && strncasecmp(compared.ptr, entry.ptr, entry.len) == 0)
            return true;
    }
    return false;
}

bool host_is_loopback(const char *host)
{
    return allowlist_has("localhost,127.0.0.0/8,::1", host);
}
