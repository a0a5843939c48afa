#include "sync/sender/safetensors.h"

#include "base/json/json.h"
#include "base/json/write.h"

#include <inttypes.h>
#include <stdlib.h>

bool safetensors_header_length(struct str start, uint64_t file_bytes, uint64_t *length, struct error *error)
{
    if (start.len < SAFETENSORS_PREFIX_BYTES || file_bytes < SAFETENSORS_PREFIX_BYTES)
        return FAIL(error, "it is truncated: it has only %" PRIu64 " bytes", file_bytes);
    *length = 0;
    for (int i = SAFETENSORS_PREFIX_BYTES - 1; i >= 0; i--)
        *length = *length << 8 | (unsigned char)start.ptr[i];
    if (*length > SAFETENSORS_MAX_HEADER_BYTES)
        return FAIL(error, "it is not a safetensors file%s",
                    str_starts(start, "version ") ? ", but looks like a Git LFS pointer: run git lfs pull"
                    : str_starts(start, "PK")     ? ", but a zip archive such as torch.save writes"
                    : str_starts(start, "GGUF")   ? ", but GGUF, which a sync from disk takes"
                                                  : "");
    return *length <= file_bytes - SAFETENSORS_PREFIX_BYTES ||
           FAIL(error, "it is truncated: its header alone takes %" PRIu64 " bytes, and it has %" PRIu64, *length,
                file_bytes);
}

/* The numbers of an array, for free(). NULL unless all are whole and not negative. */
static int64_t *read_numbers(struct str array, size_t *count)
{
    if (json_type_of(array) != JSON_ARRAY)
        return NULL;
    int64_t *numbers = mem_zalloc((array.len / 2) * sizeof *numbers);
    uint64_t number;
    *count = 0;
    for (struct str rest = json_elements(array), item; json_next(&rest, NULL, &item);) {
        if (!str_to_u64(item, &number) || number > INT64_MAX) {
            free(numbers);
            return NULL;
        }
        numbers[(*count)++] = (int64_t)number;
    }
    return mem_resize(numbers, *count * sizeof *numbers);
}

static bool read_entry(struct str key, struct str entry, struct weight *weight, struct error *error)
{
    if (!(weight->name = json_string_dup(key)) || !utf8_valid(str_from(weight->name)))
        return FAIL(error, "the tensor name %.*s is not text", STR_ARG(key));
    struct str dtype = json_get(entry, "dtype");
    char *code = json_string_dup(dtype);
    weight->type = element_type_by_code(str_from(code));
    free(code);
    if (!weight->type)
        return FAIL(error, "the tensor %.200s has no known dtype: %.*s", weight->name, STR_ARG(dtype));
    if (!(weight->shape = read_numbers(json_get(entry, "shape"), &weight->dimensions)))
        return FAIL(error, "the shape of the tensor %.200s is not a list of whole numbers", weight->name);
    size_t count = 0;
    int64_t *offsets = read_numbers(json_get(entry, "data_offsets"), &count);
    int64_t span = offsets && count == 2 ? offsets[1] - offsets[0] : -1;
    weight->offset = span < 0 ? 0 : (uint64_t)offsets[0];
    free(offsets);
    if (span < 0)
        return FAIL(error, "the data_offsets of the tensor %.200s are not a start and an end", weight->name);
    return weight_measure(weight, error) &&
           (weight->bytes == (uint64_t)span ||
            FAIL(error, "the tensor %.200s has %" PRId64 " bytes, but its dtype and shape need %" PRIu64, weight->name,
                 span, weight->bytes));
}

static int by_offset(const void *left, const void *right)
{
    const struct weight *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Also makes each offset count from the start of the file. */
static bool check_cover(struct weight *items, size_t count, uint64_t data_at, uint64_t file_bytes, struct error *error)
{
    qsort(items, count, sizeof *items, by_offset);
    uint64_t end = data_at;
    for (struct weight *weight = items; weight < items + count; weight++) {
        weight->offset += data_at;
        if (weight->offset != end)
            return FAIL(error, "the tensor %.200s %s", weight->name,
                        weight->offset < end ? "overlaps the one before it" : "comes after a gap");
        end += weight->bytes;
        if (end > file_bytes)
            return FAIL(error, "it is truncated: the tensor %.200s ends at byte %" PRIu64 ", and the file at %" PRIu64,
                        weight->name, end, file_bytes);
    }
    return end == file_bytes || FAIL(error, "it has %" PRIu64 " bytes after its last tensor", file_bytes - end);
}

bool safetensors_parse_header(struct str header, uint64_t file_bytes, struct weights *list, struct error *error)
{
    struct str object = json_parse(header, error);
    if (!object.ptr)
        return FAIL(error, "its header is %s", error->text);
    if (json_type_of(object) != JSON_OBJECT)
        return FAIL(error, "its header is not a JSON object");
    size_t first = list->count;
    for (struct str rest = json_members(object), key, entry; json_next(&rest, &key, &entry);) {
        struct weight weight = {0};
        if (json_string_is(key, "__metadata__"))
            continue;
        if (!read_entry(key, entry, &weight, error)) {
            weight_free(&weight);
            return false;
        }
        weights_add(list, weight);
    }
    uint64_t data_at = SAFETENSORS_PREFIX_BYTES + header.len;
    if (list->count == first)
        return data_at == file_bytes || FAIL(error, "it has data, but its header lists no tensor");
    return check_cover(list->items + first, list->count - first, data_at, file_bytes, error);
}

static bool stays_inside(const char *path)
{
    for (struct str rest = str_from(path), part; str_next(&rest, '/', &part);)
        if (!part.len || str_is(part, ".."))
            return false;
    return true;
}

bool safetensors_parse_index(struct str text, safetensors_entry_fn *entry, void *arg, struct error *error)
{
    if (str_starts(text, "\xef\xbb\xbf") || str_starts(text, "\xff\xfe") || str_starts(text, "\xfe\xff"))
        return FAIL(error, "it begins with a byte order mark, which engines refuse too: save it as plain UTF-8");
    struct str object = json_parse(text, error), map = json_get(object, "weight_map");
    if (!object.ptr)
        return false;
    if (!json_members(map).len)
        return FAIL(error, "it has no weight_map that names a tensor");
    bool good = true;
    for (struct str rest = json_members(map), key, value; good && json_next(&rest, &key, &value);) {
        char *tensor = json_string_dup(key), *file = json_string_dup(value);
        good = tensor && file && stays_inside(file)
                   ? entry(arg, tensor, file, error)
                   : FAIL(error, "it puts %.*s in %.*s, which is no file of its folder", STR_ARG(key), STR_ARG(value));
        free(tensor);
        free(file);
    }
    return good;
}

void safetensors_put_entry(const struct weight *weight, uint64_t at, struct buf *header)
{
    json_open_object(header, weight->name);
    json_put_text(header, "dtype", weight->type->code);
    json_open_array(header, "shape");
    for (size_t i = 0; i < weight->dimensions; i++)
        json_put_int(header, NULL, weight->shape[i]);
    json_close_array(header);
    buf_printf(header, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", at, at + weight->bytes);
}
