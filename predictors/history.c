/* A map of prompts to their lengths, with a list by age that bounds it. */
#include "predictors/history.h"

#include <stdlib.h>

static void notify(const struct history *history, const struct history_entry *entry, bool forgotten)
{
    if (history->changed)
        history->changed(history->arg, entry, forgotten);
}

void history_free(struct history *history)
{
    history->by_age = (struct list){0};
    map_free_with_values(&history->by_prompt);
}

const struct lengths *history_find(const struct history *history, uint64_t prompt_hash)
{
    const struct history *keeper = history->host ? history->host : history;
    const struct history_entry *entry = map_get(&keeper->by_prompt, prompt_hash ^ history->salt);
    return entry ? &entry->lengths : NULL;
}

static struct history_entry *insert(struct history *history, uint64_t prompt_hash)
{
    struct history_entry *entry = mem_zalloc(sizeof *entry);
    entry->prompt_hash = prompt_hash;
    map_put(&history->by_prompt, prompt_hash, entry);
    return entry;
}

static void forget_oldest(struct history *history)
{
    struct history_entry *oldest = LIST_FIRST_OF(&history->by_age, struct history_entry, link);
    list_remove(&history->by_age, &oldest->link);
    map_remove(&history->by_prompt, oldest->prompt_hash);
    notify(history, oldest, true);
    free(oldest);
}

void history_add(struct history *history, uint64_t prompt_hash, const struct lengths *samples, bool again)
{
    prompt_hash ^= history->salt;
    history = history->host ? history->host : history;
    if (!history->capacity || lengths_weight(samples) == 0)
        return;
    struct history_entry *entry = map_get(&history->by_prompt, prompt_hash);
    if (entry)
        list_remove(&history->by_age, &entry->link);
    else
        entry = insert(history, prompt_hash);
    list_append(&history->by_age, &entry->link);
    entry->stamp = ++history->stamp;
    /* A visit that was only cut short has not shown that the old lengths are out of date. */
    if (!again && (samples->exact_weight > 0 || lengths_mean(samples) >= lengths_mean(&entry->lengths)))
        lengths_scale(&entry->lengths, history->decay);
    lengths_merge(&entry->lengths, samples);
    notify(history, entry, false);
    if (history->by_age.count > history->capacity)
        forget_oldest(history);
}

static int newest_first(const void *a, const void *b)
{
    uint64_t left = ((const struct history_entry *)a)->stamp, right = ((const struct history_entry *)b)->stamp;
    return (left < right) - (left > right);
}

void history_restore(struct history *history, struct history_entry *stored, size_t count)
{
    if (!count)
        return;
    qsort(stored, count, sizeof *stored, newest_first);
    history->stamp = MAX(history->stamp, stored[0].stamp);
    LIST_FOR_EACH (entry, &history->by_age, struct history_entry, link) {
        entry->stamp = ++history->stamp;
        notify(history, entry, false);
    }
    for (size_t i = 0; i < count; i++) {
        if (map_get(&history->by_prompt, stored[i].prompt_hash))
            continue;
        if (history->by_age.count == history->capacity) {
            notify(history, &stored[i], true);
            continue;
        }
        struct history_entry *entry = insert(history, stored[i].prompt_hash);
        *entry = stored[i];
        list_prepend(&history->by_age, &entry->link);
    }
}
