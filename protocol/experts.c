#include "protocol/experts.h"

#include "base/base64.h"
#include "base/json/json.h"

#define NPY_MAGIC "\x93NUMPY\x01"
#define NPY_PREAMBLE_BYTES 10 /* It holds the magic, the version and the header's length. */
#define NPY_ALIGNMENT 64
#define ENCODED_AT_ONCE (768 * KIB) /* This is a multiple of 3. */

struct piece {
    enum experts_form form;
    struct str rows; /* These lie beyond the end of the rows that are kept, in the same buffer. */
    struct buf before_count, after_count;
    uint64_t row_count; /* Raw rows do not say how many they are. */
};

static bool read_npy(struct piece *piece)
{
    struct str file = piece->rows;
    const unsigned char *length = (const unsigned char *)file.ptr + NPY_PREAMBLE_BYTES - 2;
    size_t data_at = NPY_PREAMBLE_BYTES + (size_t)(length[0] | length[1] << 8);
    if (data_at > file.len)
        return false;
    struct str header = str_slice(file, NPY_PREAMBLE_BYTES, data_at), count;
    static const char shape[] = "'fortran_order': False, 'shape': (";
    const char *found = memmem(header.ptr, header.len, shape, sizeof shape - 1);
    if (!found)
        return false;
    size_t count_at = (size_t)(found - header.ptr) + sizeof shape - 1;
    struct str rest = str_trim(str_slice(header, count_at, header.len));
    if (!str_next(&rest, ',', &count) || !str_to_u64(count, &piece->row_count))
        return false;
    piece->form = EXPERTS_NPY;
    piece->rows = str_slice(file, data_at, file.len);
    buf_add_str(&piece->before_count, str_slice(header, 0, count_at));
    buf_add_char(&piece->after_count, ',');
    buf_add_str(&piece->after_count, rest);
    return true;
}

/* The object's header is all of its members but `data`, each after a comma. */
static bool read_object(struct str object, uint32_t until, struct piece *piece)
{
    struct str count = json_first(json_get(object, "shape")), start = json_get(object, "start");
    piece->form = EXPERTS_OBJECT;
    piece->row_count = json_count_or(count, 0);
    if (!piece->row_count || (json_given(start) && json_count_or(start, 0) + piece->row_count != until))
        return false;
    struct buf *header = &piece->before_count;
    for (struct str rest = json_members(object), key, value; json_next(&rest, &key, &value);) {
        if (json_string_is(key, "data"))
            continue;
        buf_add_char(header, ',');
        buf_add_str(header, key);
        buf_add_char(header, ':');
        if (count.ptr > value.ptr && count.ptr < value.ptr + value.len) {
            buf_add_char(header, '[');
            header = &piece->after_count;
            value = str_slice(value, (size_t)(count.ptr - value.ptr) + count.len, value.len);
        }
        buf_add_str(header, value);
    }
    return true;
}

static bool read_piece(struct str value, uint32_t until, struct buf *kept, struct piece *piece)
{
    size_t start = kept->len;
    struct buf text = {0};
    bool is_object = json_type_of(value) == JSON_OBJECT;
    struct str data = is_object ? json_get(value, "data") : value;
    bool plain = json_type_of(data) == JSON_STRING && !memchr(data.ptr, '\\', data.len);
    bool read = (plain || json_decode(data, &text)) &&
                base64_decode(plain ? str_slice(data, 1, data.len - 1) : buf_str(&text), kept);
    buf_free(&text);
    piece->rows = str_slice(buf_str(kept), start, kept->len);
    kept->len = start;
    if (!read || is_object)
        return read && read_object(value, until, piece);
    return piece->rows.len < NPY_PREAMBLE_BYTES || !str_starts(piece->rows, NPY_MAGIC) || read_npy(piece);
}

void experts_free(struct experts *experts)
{
    buf_free(&experts->rows);
    buf_free(&experts->before_count);
    buf_free(&experts->after_count);
}

bool experts_given(struct str value)
{
    return json_given(value) && !str_is(value, "\"\"");
}

/* The first piece fixes the form, the size of a row and the first position. */
static bool adopt(struct experts *experts, struct piece *piece, struct experts_range range)
{
    uint32_t asked = range.until - MIN(range.asked_from, range.until);
    uint64_t count = piece->form == EXPERTS_RAW ? asked : piece->row_count;
    if (count <= range.surplus || (count != asked && count != range.until) || !piece->rows.len ||
        piece->rows.len % count)
        return false;
    experts->form = piece->form;
    experts->row_bytes = piece->rows.len / count;
    experts->from = experts->until = range.until - (uint32_t)count;
    experts->before_count = buf_take(&piece->before_count);
    experts->after_count = buf_take(&piece->after_count);
    return true;
}

/* An engine that ignores the start which it was given repeats earlier rows, so only the last ones are new. */
static bool add_new_rows(struct experts *experts, const struct piece *piece, struct experts_range range)
{
    size_t count = piece->rows.len / experts->row_bytes, fresh = range.until - MIN(experts->until, range.until);
    bool as_expected = count == fresh || count == range.until || count == range.until - experts->from;
    if (piece->form != experts->form || piece->rows.len % experts->row_bytes || !as_expected || fresh < range.surplus ||
        (piece->form != EXPERTS_RAW && piece->row_count != count))
        return false;
    size_t bytes = (fresh - range.surplus) * experts->row_bytes;
    memmove(experts->rows.ptr + experts->rows.len, piece->rows.ptr + (count - fresh) * experts->row_bytes, bytes);
    experts->rows.len += bytes;
    experts->until = range.until - range.surplus;
    return true;
}

bool experts_keep(struct experts *experts, struct str value, struct experts_range range)
{
    struct piece piece = {0};
    bool kept = read_piece(value, range.until, &experts->rows, &piece) &&
                (experts->until || adopt(experts, &piece, range)) && add_new_rows(experts, &piece, range);
    buf_free(&piece.before_count);
    buf_free(&piece.after_count);
    return kept;
}

static void add_header(const struct experts *experts, struct buf *out)
{
    buf_add_str(out, buf_str(&experts->before_count));
    buf_add_u64(out, experts->until - experts->from);
    buf_add_str(out, buf_str(&experts->after_count));
}

static void add_npy_header(const struct experts *experts, struct buf *file)
{
    buf_add(file, NPY_MAGIC "\0\0", NPY_PREAMBLE_BYTES);
    add_header(experts, file);
    while ((file->len + 1) % NPY_ALIGNMENT)
        buf_add_char(file, ' ');
    buf_add_char(file, '\n');
    size_t length = file->len - NPY_PREAMBLE_BYTES;
    file->ptr[NPY_PREAMBLE_BYTES - 2] = (char)length;
    file->ptr[NPY_PREAMBLE_BYTES - 1] = (char)(length >> 8);
}

/* Goes from the end to the front, so that the rows can shrink as their text grows. */
static void encode_and_free(struct buf *rows, size_t from, struct buf *out)
{
    size_t length = (rows->len - from + 2) / 3 * 4;
    char *text = buf_reserve(out, length);
    while (rows->len > from) {
        size_t before = (rows->len - from - 1) / ENCODED_AT_ONCE * ENCODED_AT_ONCE;
        struct buf place = {text, before / 3 * 4, length};
        base64_encode(str_slice(buf_str(rows), from + before, rows->len), &place);
        rows->cap = rows->len = from + before;
        rows->ptr = mem_resize(rows->ptr, rows->cap);
    }
    out->len += length;
}

void experts_write(struct experts *experts, bool for_the_last_time, struct buf *out)
{
    struct buf file = {0};
    if (experts->form == EXPERTS_NPY)
        add_npy_header(experts, &file);
    struct str rows = buf_str(&experts->rows);
    size_t with_header = MIN((3 - file.len % 3) % 3, rows.len); /* Base64 can be joined after a multiple of 3 bytes. */
    buf_add(&file, rows.ptr, with_header);
    buf_add_text(out, experts->form == EXPERTS_OBJECT ? "{\"data\":\"" : "\"");
    base64_encode(buf_str(&file), out);
    if (for_the_last_time)
        encode_and_free(&experts->rows, with_header, out);
    else
        base64_encode(str_slice(rows, with_header, rows.len), out);
    buf_add_char(out, '"');
    if (experts->form == EXPERTS_OBJECT) {
        add_header(experts, out);
        buf_add_char(out, '}');
    }
    buf_free(&file);
}
