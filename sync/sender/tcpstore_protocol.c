#include "sync/sender/tcpstore_protocol.h"

#include <stdlib.h>

#define MAGIC 0x3C85F7CE
#define MAX_KEYS 4096

enum opcode {
    VALIDATE,
    SET,
    COMPARE_SET,
    GET,
    ADD,
    CHECK,
    WAIT,
    COUNT_KEYS,
    DELETE_KEY,
    APPEND,
    MULTI_GET,
    MULTI_SET,
    CANCEL_WAIT,
    PING,
    LIST_KEYS = 0x11,
    BARRIER,
};

/* The fields of each request: w is 32 bits, i is 64, b a blob, K a count of blobs and P a count of pairs of them. */
static const char *const layouts[] = {
    [VALIDATE] = "w",   [SET] = "bb",    [COMPARE_SET] = "bbb", [GET] = "b",
    [ADD] = "bi",       [CHECK] = "K",   [WAIT] = "K",          [COUNT_KEYS] = "",
    [DELETE_KEY] = "b", [APPEND] = "bb", [MULTI_GET] = "K",     [MULTI_SET] = "P",
    [CANCEL_WAIT] = "", [PING] = "w",    [LIST_KEYS] = "",      [BARRIER] = "bi",
};

struct tcpstore_entry {
    struct buf key, value;
    bool sealed;
};

/* take(), take_number() and take_blob() leave *rest absent when it is too short. */
static struct str take(struct str *rest, uint64_t count)
{
    if (!rest->ptr || count > rest->len)
        return *rest = STR_NONE;
    struct str taken = str_slice(*rest, 0, count);
    *rest = str_slice(*rest, count, rest->len);
    return taken;
}

static uint64_t take_number(struct str *rest)
{
    uint64_t number = 0;
    struct str bytes = take(rest, sizeof number);
    if (bytes.ptr)
        memcpy(&number, bytes.ptr, sizeof number);
    return number;
}

static struct str take_blob(struct str *rest)
{
    return take(rest, take_number(rest));
}

/* What follows a request's fields; absent if they have not all come. */
static struct str skip_fields(const char *layout, struct str rest)
{
    for (; *layout; layout++) {
        if (*layout == 'w' || *layout == 'i') {
            take(&rest, *layout == 'w' ? 4 : 8);
            continue;
        }
        for (uint64_t count = *layout == 'b' ? 1 : take_number(&rest); count && rest.ptr; count--) {
            take_blob(&rest);
            if (*layout == 'P')
                take_blob(&rest);
        }
    }
    return rest;
}

static void put_number(struct buf *out, uint64_t number)
{
    buf_add(out, &number, sizeof number);
}

static void put_blob(struct buf *out, struct str blob)
{
    put_number(out, blob.len);
    buf_add_str(out, blob);
}

static struct tcpstore_entry *find(const struct tcpstore_table *table, struct str key)
{
    VEC_FOR_EACH (entry, &table->entries)
        if (str_equal(buf_str(&entry->key), key))
            return entry;
    return NULL;
}

/* NULL if the key is sealed, or the table is full. */
static struct tcpstore_entry *write_key(struct tcpstore_table *table, struct str key, struct str value, bool append)
{
    struct tcpstore_entry *entry = find(table, key);
    if ((entry ? entry->sealed : table->entries.count == MAX_KEYS) ||
        table->bytes + key.len + value.len > TCPSTORE_MAX_BYTES)
        return NULL;
    if (!entry) {
        entry = VEC_ADD(&table->entries, (struct tcpstore_entry){0});
        buf_add_str(&entry->key, key);
        table->bytes += key.len;
    }
    if (!append) {
        table->bytes -= entry->value.len;
        buf_free(&entry->value);
    }
    buf_add_str(&entry->value, value);
    table->bytes += value.len;
    return entry;
}

static bool delete_key(struct tcpstore_table *table, struct str key)
{
    struct tcpstore_entry *entry = find(table, key);
    if (!entry || entry->sealed)
        return false;
    table->bytes -= entry->key.len + entry->value.len;
    buf_free(&entry->key);
    buf_free(&entry->value);
    *entry = table->entries.items[--table->entries.count];
    return true;
}

/* A counter is decimal text, and a missing one is 0. */
static int64_t counter(const struct tcpstore_table *table, struct str key)
{
    struct tcpstore_entry *entry = find(table, key);
    return entry ? strtoll(buf_text(&entry->value), NULL, 10) : 0;
}

static bool add(struct tcpstore_table *table, struct str key, uint64_t delta)
{
    struct buf sum = {0};
    buf_add_i64(&sum, (int64_t)((uint64_t)counter(table, key) + delta));
    bool written = write_key(table, key, buf_str(&sum), false);
    buf_free(&sum);
    return written;
}

static bool compare_set(struct tcpstore_table *table, struct str key, struct str fields, struct buf *out)
{
    struct str expected = take_blob(&fields), desired = take_blob(&fields);
    const struct tcpstore_entry *entry = find(table, key);
    if (str_equal(entry ? buf_str(&entry->value) : STR(""), expected) &&
        !(entry = write_key(table, key, desired, false)))
        return false;
    put_blob(out, entry ? buf_str(&entry->value) : expected);
    return true;
}

static bool get(const struct tcpstore_table *table, struct str key, struct buf *out)
{
    const struct tcpstore_entry *entry = find(table, key);
    if (entry)
        put_blob(out, buf_str(&entry->value));
    return entry && out->len <= 2 * TCPSTORE_MAX_BYTES; /* a client waits for a key before it gets it */
}

static bool has_all(const struct tcpstore_table *table, struct str keys)
{
    for (uint64_t count = take_number(&keys); count; count--)
        if (!find(table, take_blob(&keys)))
            return false;
    return true;
}

static void settle_wait(const struct tcpstore_table *table, struct tcpstore_session *session)
{
    struct str keys = buf_str(&session->awaited);
    if (!keys.len || !has_all(table, keys))
        return;
    take_number(&keys);
    if (session->barrier && counter(table, take_blob(&keys)) < session->barrier)
        return;
    session->awaited.len = 0;
    buf_add_char(&session->out, 0);
}

/* The requests that begin with one key. */
static bool answer_keyed(struct tcpstore_table *table, struct tcpstore_session *session, enum opcode opcode,
                         struct str fields)
{
    struct str key = take_blob(&fields);
    switch (opcode) {
    case SET:
    case APPEND:
        return write_key(table, key, take_blob(&fields), opcode == APPEND);
    case COMPARE_SET:
        return compare_set(table, key, fields, &session->out);
    case ADD:
        if (!add(table, key, take_number(&fields)))
            return false;
        put_number(&session->out, (uint64_t)counter(table, key));
        return true;
    case DELETE_KEY:
        put_number(&session->out, delete_key(table, key));
        return true;
    case BARRIER:
        session->awaited.len = 0;
        put_number(&session->awaited, 1);
        put_blob(&session->awaited, key);
        session->barrier = (int64_t)take_number(&fields);
        return add(table, key, 1);
    default:
        return get(table, key, &session->out);
    }
}

static bool answer(struct tcpstore_table *table, struct tcpstore_session *session, enum opcode opcode,
                   struct str fields)
{
    static const uint32_t magic = MAGIC;
    bool good = true;
    switch (opcode) {
    case VALIDATE:
        return session->validated = str_equal(fields, (struct str){(const char *)&magic, sizeof magic});
    case PING:
        buf_add_str(&session->out, fields);
        return true;
    case CHECK:
        buf_add_char(&session->out, has_all(table, fields) ? 0 : 1);
        return true;
    case WAIT:
        session->awaited.len = 0;
        session->barrier = 0;
        buf_add_str(&session->awaited, fields);
        return true;
    case CANCEL_WAIT:
        session->awaited.len = 0;
        buf_add_char(&session->out, 1);
        return true;
    case COUNT_KEYS:
    case LIST_KEYS:
        put_number(&session->out, table->entries.count);
        for (size_t i = 0; opcode == LIST_KEYS && i < table->entries.count; i++)
            put_blob(&session->out, buf_str(&table->entries.items[i].key));
        return true;
    case MULTI_GET:
    case MULTI_SET:
        for (uint64_t count = take_number(&fields); good && count; count--) {
            struct str key = take_blob(&fields);
            good = opcode == MULTI_GET ? get(table, key, &session->out)
                                       : write_key(table, key, take_blob(&fields), false) != NULL;
        }
        return good;
    default:
        return answer_keyed(table, session, opcode, fields);
    }
}

bool tcpstore_serve(struct tcpstore_table *table, struct tcpstore_session *session)
{
    struct str rest = buf_str(&session->in);
    for (settle_wait(table, session); rest.len; settle_wait(table, session)) {
        unsigned char opcode = (unsigned char)rest.ptr[0];
        if (opcode >= COUNT_OF(layouts) || !layouts[opcode] || (!session->validated && opcode != VALIDATE))
            return false;
        struct str after = skip_fields(layouts[opcode], str_slice(rest, 1, rest.len));
        if (!after.ptr)
            break;
        if (!answer(table, session, opcode, str_slice(rest, 1, rest.len - after.len)) ||
            session->out.len > 2 * TCPSTORE_MAX_BYTES)
            return false;
        rest = after;
    }
    buf_drop_front(&session->in, session->in.len - rest.len);
    return session->in.len <= TCPSTORE_MAX_BYTES;
}

void tcpstore_session_free(struct tcpstore_session *session)
{
    buf_free(&session->in);
    buf_free(&session->out);
    buf_free(&session->awaited);
}

void tcpstore_table_seal(struct tcpstore_table *table, struct str key, struct str value)
{
    struct tcpstore_entry *entry = write_key(table, key, value, false);
    if (entry)
        entry->sealed = true;
}

void tcpstore_table_free(struct tcpstore_table *table)
{
    VEC_FOR_EACH (entry, &table->entries) {
        buf_free(&entry->key);
        buf_free(&entry->value);
    }
    VEC_FREE(&table->entries);
    *table = (struct tcpstore_table){0};
}
