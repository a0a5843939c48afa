#include "sync/sender/stager.h"

#include "base/json/write.h"
#include "sync/sender/gpu_calls.h"
#include "sync/sender/packer.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#define PIECE_BYTES (4 * MIB)

struct slot {
    struct staged_bucket bucket;
    char *memory;
    uint64_t capacity;
};

struct piece {
    char *memory; /* pinned */
    cudaStream_t stream;
};

struct stager {
    const struct gpu *gpu;
    struct source *source;
    uint64_t timeout_ns;
    int wake_fd;
    pthread_t thread;
    atomic_bool stopping;

    /* Only the stager's thread changes these. */
    struct packer packer;
    struct slot slots[STAGER_SLOTS], *filling;
    struct piece pieces[2], *piece;
    uint64_t piece_capacity, piece_at, piece_bytes; /* it mirrors the bucket from `piece_at` on */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t staged, released;
    bool ended, failed;
    struct error error;
};

static bool wait_for_copy(struct stager *stager, const struct piece *piece, struct error *error)
{
    uint64_t deadline = monotonic_ns() + stager->timeout_ns;
    cudaError_t result;
    for (unsigned rounds = 0; (result = stager->gpu->cudaStreamQuery(piece->stream)) == cudaErrorNotReady;) {
        if (monotonic_ns() > deadline)
            return FAIL(error, "a copy to the GPU took longer than TAILGATE_PUSH_TIMEOUT");
        thread_back_off(&rounds);
    }
    return gpu_ok(stager->gpu, result, "copy to the GPU", error);
}

static bool start_copy(struct stager *stager, uint64_t at, const void *from, uint64_t bytes, struct error *error)
{
    cudaError_t result = stager->gpu->cudaMemcpyAsync(stager->filling->memory + at, from, bytes, cudaMemcpyDefault,
                                                      stager->piece->stream);
    return gpu_ok(stager->gpu, result, "copy to the GPU", error);
}

/* Sends the piece on its way, and turns to the other. */
static bool flush_piece(struct stager *stager, struct error *error)
{
    if (!stager->piece_bytes)
        return true;
    if (!start_copy(stager, stager->piece_at, stager->piece->memory, stager->piece_bytes, error))
        return false;
    stager->piece_bytes = 0;
    stager->piece = &stager->pieces[stager->piece == stager->pieces];
    return wait_for_copy(stager, stager->piece, error);
}

static bool copy_tensor(struct stager *stager, uint64_t at, struct error *error)
{
    const struct source *source = stager->source;
    uint64_t bytes = source->weight->bytes;
    if (bytes && source->device >= 0)
        return flush_piece(stager, error) && start_copy(stager, at, source->data, bytes, error) &&
               wait_for_copy(stager, stager->piece, error);
    for (uint64_t done = 0; done < bytes;) {
        if (stager->stopping || (at + done - stager->piece_at >= stager->piece_capacity && !flush_piece(stager, error)))
            return false;
        if (!stager->piece_bytes)
            stager->piece_at = at + done;
        uint64_t place = at + done - stager->piece_at, count = MIN(bytes - done, stager->piece_capacity - place);
        if (!source_read(source, done, stager->piece->memory + place, count, error))
            return false;
        stager->piece_bytes = place + count;
        done += count;
    }
    return true;
}

static bool allocate(struct stager *stager, struct slot *slot, uint64_t bytes, struct error *error)
{
    if (slot->memory)
        stager->gpu->cudaFree(slot->memory);
    void *memory = NULL;
    cudaError_t result = stager->gpu->cudaMalloc(&memory, MAX(bytes, PACKER_ALIGNMENT));
    slot->memory = result == cudaSuccess ? memory : NULL;
    slot->capacity = bytes;
    return result == cudaSuccess ||
           FAIL(error, "cannot allocate %.1f MiB on GPU %d: %s. It must hold two buckets, and a larger tensor whole",
                (double)bytes / MIB, stager->gpu->device, stager->gpu->cudaGetErrorString(result));
}

/* Where all the tensors are known, the GPU's memory cannot run out once engines are paused. */
static bool allocate_ahead(struct stager *stager, struct error *error)
{
    struct packer packer = stager->packer;
    uint64_t needed[STAGER_SLOTS] = {0};
    for (size_t i = 0, buckets = 0; i < packer.ahead->count; i++) {
        bool opens;
        packer_place(&packer, &packer.ahead->items[i], &opens);
        buckets += opens;
        uint64_t *most = &needed[(buckets - 1) % STAGER_SLOTS];
        *most = MAX(*most, packer.used);
    }
    return allocate(stager, &stager->slots[0], needed[0], error) &&
           allocate(stager, &stager->slots[1], needed[1], error);
}

static bool prepare(struct stager *stager, struct error *error)
{
    const struct gpu *gpu = stager->gpu;
    if (!gpu_ok(gpu, gpu->cudaSetDevice(gpu->device), "use the GPU", error))
        return false;
    for (struct piece *piece = stager->pieces; piece < stager->pieces + COUNT_OF(stager->pieces); piece++)
        if (!gpu_ok(gpu, gpu->cudaMallocHost((void **)&piece->memory, stager->piece_capacity), "pin memory", error) ||
            !gpu_ok(gpu, gpu->cudaStreamCreateWithFlags(&piece->stream, cudaStreamNonBlocking), "make a stream", error))
            return false;
    return !stager->packer.ahead || allocate_ahead(stager, error);
}

static bool open_bucket(struct stager *stager, uint64_t first_bytes, struct error *error)
{
    struct slot *slot = &stager->slots[stager->staged % STAGER_SLOTS];
    bool grows = !slot->memory || first_bytes > slot->capacity;
    size_t may_be_busy = grows && slot->memory ? 0 : STAGER_SLOTS - 1; /* cudaFree() waits for the whole GPU */
    pthread_mutex_lock(&stager->lock);
    while (!stager->stopping && stager->staged - stager->released > may_be_busy)
        pthread_cond_wait(&stager->changed, &stager->lock);
    pthread_mutex_unlock(&stager->lock);
    if (stager->stopping || (grows && !allocate(stager, slot, MAX(first_bytes, stager->packer.limit), error)))
        return false;
    stager->filling = slot;
    slot->bucket.spans.count = slot->bucket.manifest.len = slot->bucket.bytes = 0;
    json_open_array(&slot->bucket.manifest, NULL);
    return true;
}

static bool seal_bucket(struct stager *stager, bool last, struct error *error)
{
    if (!flush_piece(stager, error) || !wait_for_copy(stager, &stager->pieces[0], error) ||
        !wait_for_copy(stager, &stager->pieces[1], error))
        return false;
    json_close_array(&stager->filling->bucket.manifest);
    stager->filling->bucket.last = last;
    pthread_mutex_lock(&stager->lock);
    stager->staged++;
    stager->ended = last;
    pthread_mutex_unlock(&stager->lock);
    eventfd_write(stager->wake_fd, 1);
    return true;
}

static bool add_tensor(struct stager *stager, const struct weight *weight, struct error *error)
{
    bool opens;
    uint64_t at = packer_place(&stager->packer, weight, &opens);
    if (opens &&
        ((stager->filling && !seal_bucket(stager, false, error)) || !open_bucket(stager, weight->bytes, error)))
        return false;
    struct staged_bucket *bucket = &stager->filling->bucket;
    struct span span = {stager->filling->memory + at, weight->bytes};
    if (stager->packer.packed && bucket->spans.count)
        bucket->spans.items[0].bytes += span.bytes;
    else if (span.bytes) /* NCCL drops an empty broadcast on every rank */
        VEC_ADD(&bucket->spans, span);
    bucket->bytes += weight->bytes;
    return weight_put_manifest(weight, &bucket->manifest, error) && copy_tensor(stager, at, error);
}

static void *stage(void *arg)
{
    struct stager *stager = arg;
    struct source *source = stager->source;
    struct error error = {"staging was stopped"};
    bool good = prepare(stager, &error);
    while (good && (good = !stager->stopping && source_next(source, &error)) && source->weight)
        good = add_tensor(stager, source->weight, &error);
    if (good && stager->filling && seal_bucket(stager, true, &error))
        return NULL;
    pthread_mutex_lock(&stager->lock);
    stager->failed = true;
    stager->error = error;
    pthread_mutex_unlock(&stager->lock);
    eventfd_write(stager->wake_fd, 1);
    return NULL;
}

struct stager *stager_start(const struct gpu *gpu, struct source *source, const struct sender_settings *settings,
                            bool packed, int wake_fd, struct error *error)
{
    struct stager *stager = mem_zalloc(sizeof *stager);
    *stager = (struct stager){.gpu = gpu,
                              .source = source,
                              .timeout_ns = settings->timeout_ns,
                              .wake_fd = wake_fd,
                              .packer = {.limit = settings->bucket_bytes, .packed = packed, .ahead = source->listed},
                              .piece = stager->pieces,
                              .piece_capacity = MIN(settings->bucket_bytes, PIECE_BYTES),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
    if (thread_start(&stager->thread, stage, stager, error))
        return stager;
    free(stager);
    return NULL;
}

bool stager_progress(struct stager *stager, size_t *staged, bool *ended, struct error *error)
{
    pthread_mutex_lock(&stager->lock);
    *staged = stager->staged;
    *ended = stager->ended;
    bool good = !stager->failed;
    if (!good)
        *error = stager->error;
    pthread_mutex_unlock(&stager->lock);
    return good;
}

const struct staged_bucket *stager_bucket(const struct stager *stager, size_t index)
{
    return &stager->slots[index % STAGER_SLOTS].bucket;
}

void stager_release(struct stager *stager, size_t count)
{
    pthread_mutex_lock(&stager->lock);
    stager->released = count;
    pthread_cond_signal(&stager->changed);
    pthread_mutex_unlock(&stager->lock);
}

static void free_on_gpu(struct stager *stager)
{
    const struct gpu *gpu = stager->gpu;
    gpu->cudaSetDevice(gpu->device);
    for (struct piece *piece = stager->pieces; piece < stager->pieces + COUNT_OF(stager->pieces); piece++) {
        struct error ignored;
        if (piece->stream && !wait_for_copy(stager, piece, &ignored))
            return;
        if (piece->stream)
            gpu->cudaStreamDestroy(piece->stream);
        if (piece->memory)
            gpu->cudaFreeHost(piece->memory);
    }
    for (size_t i = 0; i < STAGER_SLOTS; i++)
        if (stager->slots[i].memory)
            gpu->cudaFree(stager->slots[i].memory);
}

void stager_free(struct stager *stager, bool gpu_is_stuck)
{
    if (!stager)
        return;
    stager->stopping = true;
    stager_release(stager, stager->released);
    pthread_join(stager->thread, NULL);
    if (!gpu_is_stuck)
        free_on_gpu(stager);
    for (size_t i = 0; i < STAGER_SLOTS; i++) {
        VEC_FREE(&stager->slots[i].bucket.spans);
        buf_free(&stager->slots[i].bucket.manifest);
    }
    free(stager);
}
