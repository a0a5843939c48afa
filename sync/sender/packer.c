#include "sync/sender/packer.h"

#include "base/hash.h"

static uint64_t aligned(uint64_t bytes)
{
    return (bytes + PACKER_ALIGNMENT - 1) / PACKER_ALIGNMENT * PACKER_ALIGNMENT;
}

static uint64_t layer_ahead(const struct packer *packer, struct str layer)
{
    if (!packer->ahead)
        return packer->layer_bytes;
    uint64_t bytes = 0;
    const struct weight *items = packer->ahead->items;
    for (size_t i = packer->placed; i < packer->ahead->count && str_equal(weight_layer(&items[i]), layer); i++)
        bytes += aligned(items[i].bytes);
    return bytes;
}

uint64_t packer_place(struct packer *packer, const struct weight *weight, bool *opens)
{
    struct str layer = weight_layer(weight);
    uint64_t key = hash_str(layer, 0), needed = weight->bytes;
    if (layer.len && key != packer->layer_key) {
        uint64_t whole_layer = layer_ahead(packer, layer);
        needed = MAX(needed, whole_layer);
        packer->layer_bytes = 0;
    }
    packer->layer_key = key;
    packer->layer_bytes += layer.len ? aligned(weight->bytes) : 0;

    *opens = !packer->open || packer->used + needed > packer->limit;
    uint64_t offset = *opens ? 0 : packer->used;
    packer->used = offset + aligned(weight->bytes);
    packer->open = !packer->packed || (weight->bytes && weight->bytes % PACKER_ALIGNMENT == 0);
    packer->placed++;
    return offset;
}

static size_t count_buckets(const struct weights *weights, uint64_t limit, bool packed)
{
    struct packer packer = {.limit = limit, .packed = packed, .ahead = weights};
    size_t count = 0;
    for (size_t i = 0; i < weights->count; i++) {
        bool opens;
        packer_place(&packer, &weights->items[i], &opens);
        count += opens;
    }
    return count;
}

bool packer_packing_pays(const struct weights *weights, uint64_t limit)
{
    return count_buckets(weights, limit, true) <= 2 * count_buckets(weights, limit, false);
}
