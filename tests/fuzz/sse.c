/* Server-sent events: a search that goes on from where the last one stopped finds the same frames. */
#include "protocol/sse.h"
#include "protocol/merge.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str rest;
    size_t piece = take_choice(data, size, &rest) + 1;
    struct merger merger = {0};
    struct buf out = {0};
    for (size_t length; (length = sse_frame_length(rest, 0)); rest = str_slice(rest, length, rest.len)) {
        size_t searched = 0, found = 0;
        for (; !found; searched += piece)
            found = sse_frame_length(str_slice(rest, 0, MIN(searched + piece, rest.len)), searched);
        assert(found == length && sse_data(str_slice(rest, 0, length)).len < length);
        merge_frame(&merger, 1, 2, str_slice(rest, 0, length), &out);
    }
    merge_end(&merger, &out);
    merger_free(&merger);
    buf_free(&out);
    return 0;
}
