#include "sync/managed/manifest.h"

#include "base/hash.h"
#include "base/json/json.h"
#include "base/json/write.h"

#include <stdlib.h>

#define MAX_DIMENSIONS 64
#define MAX_BUCKET_BYTES (UINT64_C(1) << 50)
#define PACKED_ALIGNMENT 16

static const struct dtype {
    const char *torch, *safetensors;
    uint32_t bytes;
} dtypes[] = {
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"float8_e8m0fnu", "F8_E8M0", 1},
    {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    {"float4_e2m1fn_x2", NULL, 1}, /* its shape counts pairs, where that of safetensors' F4 does not */
    {"int8", "I8", 1},
    {"int16", "I16", 2},
    {"int32", "I32", 4},
    {"int64", "I64", 8},
    {"uint8", "U8", 1},
    {"uint16", "U16", 2},
    {"uint32", "U32", 4},
    {"uint64", "U64", 8},
    {"bool", "BOOL", 1},
    {"complex64", "C64", 8},
    {"complex128", NULL, 16},
};

struct tensor {
    struct str name, dtype, shape;
};

/* Either form of a bucket, one tensor at a time. */
struct reader {
    bool in_columns;
    struct tensor rest; /* of each column; or, in `name`, of the list */
};

static bool open_reader(struct str tensors, struct reader *reader, struct error *error)
{
    *reader = (struct reader){.in_columns = json_type_of(tensors) == JSON_OBJECT, .rest.name = json_elements(tensors)};
    struct str types = json_get(tensors, "dtypes");
    if (reader->in_columns)
        reader->rest = (struct tensor){json_elements(json_get(tensors, "names")),
                                       json_elements(types.ptr ? types : json_get(tensors, "dtype_names")),
                                       json_elements(json_get(tensors, "shapes"))};
    return (reader->rest.name.ptr && (!reader->in_columns || (reader->rest.dtype.ptr && reader->rest.shape.ptr))) ||
           FAIL(error,
                "it must be a list of {name, dtype, shape}, or an object with the lists names, dtypes and shapes");
}

/* A column that has run out gives an absent value. */
static bool next_tensor(struct reader *reader, struct tensor *tensor)
{
    *tensor = (struct tensor){0};
    bool found = json_next(&reader->rest.name, NULL, &tensor->name);
    if (reader->in_columns) {
        found |= json_next(&reader->rest.dtype, NULL, &tensor->dtype);
        found |= json_next(&reader->rest.shape, NULL, &tensor->shape);
    } else {
        struct str object = tensor->name;
        *tensor = (struct tensor){json_get(object, "name"), json_get(object, "dtype"), json_get(object, "shape")};
    }
    return found;
}

static const struct dtype *find_dtype(struct str value, struct error *error)
{
    struct str name = json_type_of(value) == JSON_STRING ? str_slice(value, 1, value.len - 1) : STR("?");
    str_skip(&name, "torch.");
    struct buf known = {0};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (str_is(name, dtypes[i].torch) || (dtypes[i].safetensors && str_is(name, dtypes[i].safetensors)))
            return &dtypes[i];
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        buf_add_listed(&known, dtypes[i].torch);
    error_set(error, "its dtype %.*s is none of %s", STR_ARG(value.ptr ? value : STR("is missing, and so")),
              buf_text(&known));
    buf_free(&known);
    return NULL;
}

/* Writes the shape in one spelling, and multiplies *bytes by it. */
static bool add_shape(struct str shape, struct buf *out, uint64_t *bytes, struct error *error)
{
    if (json_type_of(shape) != JSON_ARRAY)
        return FAIL(error, "its shape must be a list of whole numbers, and [] for a scalar");
    json_open_array(out, NULL);
    int dimensions = 0;
    for (struct str rest = json_elements(shape), item; json_next(&rest, NULL, &item);) {
        int64_t size;
        if (!json_to_i64(item, &size) || size < 0)
            return FAIL(error, "its shape holds %.*s, which is no size", STR_ARG(item));
        if (++dimensions > MAX_DIMENSIONS || __builtin_mul_overflow(*bytes, (uint64_t)size, bytes) ||
            *bytes > MAX_BUCKET_BYTES)
            return FAIL(error, "its shape %.*s is too large", STR_ARG(shape));
        json_put_int(out, NULL, size);
    }
    json_close_array(out);
    return true;
}

static uint64_t name_key(struct str name)
{
    struct buf text = {0};
    json_decode(name, &text);
    uint64_t key = hash_str(buf_str(&text), 0);
    buf_free(&text);
    return key;
}

static bool add_tensor(struct manifest *manifest, struct bucket *bucket, const struct tensor *tensor, uint64_t *bytes,
                       struct error *error)
{
    if (json_type_of(tensor->name) != JSON_STRING || tensor->name.len == 2)
        return FAIL(error, "its name must be a string that is not empty");
    const struct dtype *dtype = find_dtype(tensor->dtype, error);
    if (!dtype)
        return false;
    *bytes = dtype->bytes;
    json_key(&bucket->shapes, NULL);
    size_t start = bucket->shapes.len;
    if (!add_shape(tensor->shape, &bucket->shapes, bytes, error))
        return false;
    if (map_get(&manifest->shapes, name_key(tensor->name)))
        return FAIL(error, "it is listed twice");
    uint64_t *shape = mem_zalloc(sizeof *shape);
    *shape = hash_str(str_slice(buf_str(&bucket->shapes), start, bucket->shapes.len), 0);
    map_put(&manifest->shapes, name_key(tensor->name), shape);
    json_put_raw(&bucket->names, NULL, tensor->name);
    json_put_text(&bucket->dtypes, NULL, dtype->torch);
    bucket->bytes += *bytes;
    return bucket->bytes <= MAX_BUCKET_BYTES || FAIL(error, "the bucket is too large");
}

/* The engines' releases pad and split a packed buffer in different ways. They agree only on one that needs neither. */
static bool fill(struct manifest *manifest, const struct sync_request *request, struct str tensors,
                 struct bucket *bucket, struct error *error)
{
    struct reader reader;
    struct tensor tensor;
    if (!open_reader(tensors, &reader, error))
        return false;
    uint64_t bytes = PACKED_ALIGNMENT;
    size_t count = 0;
    for (; next_tensor(&reader, &tensor); count++) {
        bool added = (!request->packed || (bytes && bytes % PACKED_ALIGNMENT == 0) ||
                      FAIL(error,
                           "it follows one of %llu bytes; in a packed bucket only the last may be empty, or no "
                           "multiple of %d bytes",
                           (unsigned long long)bytes, PACKED_ALIGNMENT)) &&
                     add_tensor(manifest, bucket, &tensor, &bytes, error);
        if (!added)
            return FAIL(error, "tensor %zu%s%.*s: %s", count, tensor.name.ptr ? ", " : "", STR_ARG(tensor.name),
                        error->text);
    }
    if (request->packed && bucket->bytes > request->buffer_bytes)
        return FAIL(error, "it has %llu bytes, and buffer_bytes is %llu", (unsigned long long)bucket->bytes,
                    (unsigned long long)request->buffer_bytes);
    return count || FAIL(error, "it has no tensors"); /* vLLM would take that for the last bucket again */
}

bool manifest_add_bucket(struct manifest *manifest, struct sync_request *request, struct str tensors,
                         struct error *error)
{
    struct bucket bucket = {0};
    struct buf *columns[] = {&bucket.names, &bucket.dtypes, &bucket.shapes};
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        json_open_array(columns[i], NULL);
    bool filled = fill(manifest, request, tensors, &bucket, error);
    for (size_t i = 0; i < COUNT_OF(columns); i++)
        json_close_array(columns[i]);
    if (filled) {
        VEC_ADD(&request->buckets, bucket);
        return true;
    }
    for (struct str rest = json_elements(buf_str(&bucket.names)), name; json_next(&rest, NULL, &name);) {
        free(map_get(&manifest->shapes, name_key(name)));
        map_remove(&manifest->shapes, name_key(name));
    }
    bucket_free(&bucket);
    return FAIL(error, "bucket %zu: %s", request->buckets.count, error->text);
}

bool manifest_agrees(const struct manifest *earlier, const struct bucket *bucket, struct error *error)
{
    struct str names = json_elements(buf_str(&bucket->names)), shapes = json_elements(buf_str(&bucket->shapes));
    for (struct str name, shape; json_next(&names, NULL, &name) && json_next(&shapes, NULL, &shape);) {
        const uint64_t *known = map_get(&earlier->shapes, name_key(name));
        if (known && *known != hash_str(shape, 0))
            return FAIL(
                error,
                "the tensor %.*s has the shape %.*s, and had another in the last sync; send tensors whole, not sharded",
                STR_ARG(name), STR_ARG(shape));
    }
    return true;
}

#define UNPACKED \
    "[\"bfloat16\",\"float16\",\"float32\",\"float64\",\"int8\",\"uint8\",\"int32\",\"int64\",\"float8_e4m3fn\""

struct str manifest_unpacked_dtypes(bool on_rocm)
{
    return on_rocm ? STR(UNPACKED ",\"float8_e4m3fnuz\"]") : STR(UNPACKED "]");
}

bool manifest_fits_unpacked(const struct bucket *bucket, bool on_rocm, struct error *error)
{
    struct str names = json_elements(buf_str(&bucket->names)), types = json_elements(buf_str(&bucket->dtypes));
    struct str taken = manifest_unpacked_dtypes(on_rocm);
    for (struct str name, dtype; json_next(&names, NULL, &name) && json_next(&types, NULL, &dtype);)
        if (!memmem(taken.ptr, taken.len, dtype.ptr, dtype.len))
            return FAIL(error,
                        "vLLM takes the dtype %.*s, of the tensor %.*s, only in a packed bucket: set the field packed, "
                        "or TAILGATE_BUCKET_PACKING=on",
                        STR_ARG(dtype), STR_ARG(name));
    return true;
}

void manifest_free(struct manifest *manifest)
{
    map_free_with_values(&manifest->shapes);
    *manifest = (struct manifest){0};
}

void bucket_free(struct bucket *bucket)
{
    buf_free(&bucket->names);
    buf_free(&bucket->dtypes);
    buf_free(&bucket->shapes);
}
