#include "engines/experts.h"

#include "base/base64.h"
#include "base/json.h"

#define NPY_MAGIC "\x93NUMPY\x01"
#define NPY_PREAMBLE_BYTES 10 /* the magic, the version and the header's length */
#define NPY_ALIGNMENT 64

struct piece {
    struct buf bytes;
    struct str rows;
    struct str before_count, after_count; /* of the .npy header, around the shape's first figure */
    uint64_t row_count;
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
    piece->before_count = str_slice(header, 0, (size_t)(found - header.ptr) + sizeof shape - 1);
    piece->after_count = str_trim(str_slice(header, piece->before_count.len, header.len));
    piece->rows = str_slice(file, data_at, file.len);
    return str_next(&piece->after_count, ',', &count) && str_to_u64(count, &piece->row_count);
}

static bool read_piece(struct str value, struct piece *piece)
{
    struct buf text = {0};
    *piece = (struct piece){0};
    bool read = json_decode(value, &text) && base64_decode(buf_str(&text), &piece->bytes);
    buf_free(&text);
    piece->rows = buf_str(&piece->bytes);
    return read && (piece->rows.len < NPY_PREAMBLE_BYTES || !str_starts(piece->rows, NPY_MAGIC) || read_npy(piece));
}

void experts_free(struct experts *experts)
{
    buf_free(&experts->rows);
}

bool experts_keep(struct experts *experts, struct str value)
{
    struct piece piece;
    bool read = read_piece(value, &piece);
    if (read) {
        buf_add_str(&experts->rows, piece.rows);
        experts->row_count += piece.row_count;
    }
    buf_free(&piece.bytes);
    return read;
}

static void add_npy_header(const struct piece *piece, uint64_t row_count, struct buf *file)
{
    buf_add(file, NPY_MAGIC "\0\0", NPY_PREAMBLE_BYTES);
    buf_add_str(file, piece->before_count);
    buf_add_u64(file, row_count);
    buf_add_char(file, ',');
    buf_add_str(file, piece->after_count);
    while ((file->len + 1) % NPY_ALIGNMENT)
        buf_add_char(file, ' ');
    buf_add_char(file, '\n');
    size_t length = file->len - NPY_PREAMBLE_BYTES;
    file->ptr[NPY_PREAMBLE_BYTES - 2] = (char)length;
    file->ptr[NPY_PREAMBLE_BYTES - 1] = (char)(length >> 8);
}

void experts_join(const struct experts *experts, struct str value, struct buf *out)
{
    struct piece piece;
    if (read_piece(value, &piece)) {
        struct buf whole = {0};
        if (piece.before_count.ptr)
            add_npy_header(&piece, experts->row_count + piece.row_count, &whole);
        buf_add_str(&whole, buf_str(&experts->rows));
        buf_add_str(&whole, piece.rows);
        buf_add_char(out, '"');
        base64_encode(buf_str(&whole), out);
        buf_add_char(out, '"');
        buf_free(&whole);
    } else {
        buf_add_str(out, value);
    }
    buf_free(&piece.bytes);
}
