#include "sync/sender/snapshot.h"

#include "net/host.h"
#include "sync/sender/gpu.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

struct taking {
    struct snapshot *snapshot;
    const struct sender_settings *settings;
    struct gpu *gpu;
    struct weights weights;
    uint64_t limit;
};

/* A forked child, such as a data loader, gets none of the memory. */
static bool make_room(struct taking *taking, uint64_t bytes, struct error *error)
{
    struct snapshot *snapshot = taking->snapshot;
    if (bytes > taking->limit)
        return FAIL(error,
                    "a snapshot of the weights takes at least %.1f MiB of host memory, and TAILGATE_SNAPSHOT_LIMIT "
                    "allows %.1f MiB; raise it, or push a checkpoint",
                    (double)bytes / MIB, (double)taking->limit / MIB);
    if (snapshot->memory && bytes <= snapshot->capacity)
        return true;
    bytes = MAX(bytes, 1);
    char *memory = snapshot->memory ? mremap(snapshot->memory, snapshot->capacity, bytes, MREMAP_MAYMOVE)
                                    : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return FAIL(error, "cannot get %.1f MiB for a snapshot of the weights: %s", (double)bytes / MIB,
                    strerror(errno));
    *snapshot = (struct snapshot){memory, bytes};
    madvise(memory, bytes, MADV_DONTFORK);
    madvise(memory, bytes, MADV_HUGEPAGE);
    return true;
}

static bool copy_tensor(struct taking *taking, const struct source *source, struct error *error)
{
    struct weight weight = weight_copy(source->weight);
    weight.offset = taking->weights.bytes;
    weights_add(&taking->weights, weight);
    if (!make_room(taking, taking->weights.bytes, error))
        return false;
    char *to = taking->snapshot->memory + weight.offset;
    if (!weight.bytes || source->device < 0)
        return !weight.bytes || source_read(source, 0, to, weight.bytes, error);
    return (taking->gpu || (taking->gpu = gpu_open_runtime(taking->settings, error))) &&
           gpu_download(taking->gpu, source->device, to, source->data, weight.bytes, error);
}

bool snapshot_take(struct snapshot *snapshot, struct source *source, struct session *session, struct error *error)
{
    struct caller *caller = &session->caller;
    struct taking taking = {snapshot, session->settings, .limit = session->settings->snapshot_limit};
    if (!taking.limit)
        taking.limit = MIN(host_memory_available() / 2 + snapshot->capacity / 2, host_memory_limit() / 2);
    caller_set_phase(caller, "copy");
    bool good = !source->listed || make_room(&taking, source->listed->bytes, error);
    while (good && (good = caller_still_wants(caller, error) && source_next(source, error)) && source->weight) {
        good = copy_tensor(&taking, source, error);
        caller->sent_bytes = taking.weights.bytes;
    }
    free(taking.gpu);
    source_close(source);
    source_open_memory(source, taking.weights, snapshot->memory);
    caller->sent_bytes = 0;
    caller->total_bytes = taking.weights.bytes;
    caller_set_phase(caller, "prepare");
    return good;
}

void snapshot_free(struct snapshot *snapshot)
{
    if (snapshot->memory)
        munmap(snapshot->memory, snapshot->capacity);
    *snapshot = (struct snapshot){0};
}
