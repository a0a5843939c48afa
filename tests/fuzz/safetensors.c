/* A safetensors file, and the same bytes as an index. Every tensor that is accepted lies inside the file. */
#include "sync/sender/safetensors.h"
#include "tests/fuzz/fuzz.h"

static bool on_entry(void *arg, const char *tensor, const char *file, struct error *error)
{
    (void)arg, (void)error;
    assert(tensor && *file != '/' && !str_starts(str_from(file), "../") && !strstr(file, "/../"));
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str file = {(const char *)data, size};
    struct weights list = {0};
    struct error error;
    uint64_t length;
    if (safetensors_header_length(file, size, &length, &error) &&
        safetensors_parse_header(str_slice(file, SAFETENSORS_PREFIX_BYTES, SAFETENSORS_PREFIX_BYTES + length), size,
                                 &list, &error)) {
        for (size_t i = 0; i < list.count; i++)
            assert(list.items[i].offset <= size && list.items[i].bytes <= size - list.items[i].offset);
        weights_sort_by_layer(&list);
    }
    weights_free(&list);
    safetensors_parse_index(file, on_entry, NULL, &error);
    return 0;
}
