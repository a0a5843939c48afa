#include "protocol/unknown_fields.h"

#include "base/hash.h"

#define MOST_FIELDS 256
#define NAME_BYTES 64
#define FEWEST_TELLING_TOKENS 3 /* A list of one or two may have that length by chance. */
#define LONGEST_WORD_BYTES 24
#define LONGEST_ID_BYTES 80
#define MOST_NAMED_MEMBERS 32 /* An object with more is taken for a table of positions. */

struct unknown_field {
    char name[NAME_BYTES];
    uint64_t place, hash; /* These are hashes of the keys that lead to it, and of its value. */
    size_t bytes, elements;
    bool is_string;
};

static bool is_joined(const struct reply *reply, struct str value)
{
    size_t start = (size_t)(value.ptr - reply->text.ptr);
    for (int field = REPLY_ID; field < REPLY_FIELDS; field++)
        if (reply->at[field].end && reply->at[field].start == start)
            return true;
    return false;
}

/* These say how one call's speculation went. */
static bool describes_one_call(struct str name)
{
    return str_starts(name, "spec_");
}

static size_t count_inside(struct str value)
{
    bool is_object = json_type_of(value) == JSON_OBJECT;
    size_t count = 0;
    for (struct str rest = is_object ? json_members(value) : json_elements(value), key, item;
         json_next(&rest, is_object ? &key : NULL, &item);)
        count++;
    return count;
}

static void note(unknown_fields *found, struct str name, uint64_t place, struct str value, size_t elements)
{
    if (found->count >= MOST_FIELDS)
        return;
    struct unknown_field field = {.place = place,
                                  .hash = hash_str(value, 0),
                                  .bytes = value.len,
                                  .elements = elements,
                                  .is_string = json_type_of(value) == JSON_STRING};
    for (size_t i = 0; i < MIN(name.len, NAME_BYTES - 1); i++)
        field.name[i] = (char)(name.ptr[i] >= ' ' && name.ptr[i] <= '~' ? name.ptr[i] : '?');
    VEC_ADD(found, field);
}

static void collect(const struct reply *reply, unknown_fields *found)
{
    struct level {
        struct str rest;
        uint64_t place;
    } stack[JSON_MAX_DEPTH] = {{json_members(reply_get(reply, REPLY_ROOT)), 0}};
    for (size_t depth = 1; depth;) {
        struct str key, value;
        if (!json_next(&stack[depth - 1].rest, &key, &value)) {
            depth--;
            continue;
        }
        struct str name = json_unquoted(key);
        uint64_t place = hash_str(name, stack[depth - 1].place);
        if (json_type_of(value) < JSON_STRING || is_joined(reply, value) || describes_one_call(name))
            continue;
        if (value.ptr == reply_get(reply, REPLY_CHOICES).ptr)
            value = reply_get(reply, REPLY_CHOICE);
        bool holds_known = value.ptr == reply_get(reply, REPLY_META).ptr;
        size_t elements = holds_known ? 0 : count_inside(value);
        if (json_type_of(value) == JSON_OBJECT && elements <= MOST_NAMED_MEMBERS && depth < COUNT_OF(stack))
            stack[depth++] = (struct level){json_members(value), place};
        else if (elements || json_type_of(value) == JSON_STRING)
            note(found, name, place, value, elements);
    }
}

static bool has_an_element_for_each_token(const struct unknown_field *field, struct call_size size)
{
    return size.made_tokens >= FEWEST_TELLING_TOKENS &&
           (field->elements == size.made_tokens || field->elements == size.sequence_tokens ||
            field->elements + 1 == size.sequence_tokens);
}

/* A short string that changes is an id or a name. `now` is NULL if this call has no such field. */
static bool would_be_lost(const struct unknown_field *before, const struct unknown_field *now)
{
    if (now && now->hash == before->hash)
        return false;
    if (!before->is_string)
        return true;
    size_t longest = MAX(before->bytes, now ? now->bytes : 0);
    return longest > (now && now->bytes != before->bytes ? LONGEST_WORD_BYTES : LONGEST_ID_BYTES);
}

char *unknown_fields_find_growing(unknown_fields *seen, const struct reply *reply, struct call_size size)
{
    unknown_fields found = {0};
    collect(reply, &found);
    const struct unknown_field *now = found.items, *growing = NULL;
    for (size_t i = 0; !growing && i < found.count; i++)
        growing = has_an_element_for_each_token(&now[i], size) ? &now[i] : NULL;
    for (size_t i = 0; !growing && i < seen->count; i++) {
        size_t k = 0;
        while (k < found.count && now[k].place != seen->items[i].place)
            k++;
        growing = would_be_lost(&seen->items[i], k < found.count ? &now[k] : NULL) ? &seen->items[i] : NULL;
    }
    char *name = growing ? mem_strdup(growing->name) : NULL;
    VEC_FREE(seen);
    *seen = found;
    return name;
}
