#include "sim/offline/input.h"

#include "base/hash.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define UNRECORDED_PROMPT_TOKENS 200
#define TIES_AT_LIMIT 3 /* so many samples of the very same, longest length have met a limit */

void input_free(struct input *input)
{
    map_free_with_values(&input->labels);
    buf_free(&input->turns);
    buf_free(&input->fleet);
}

const struct label *input_label(struct input *input, struct str text, uint64_t scope)
{
    uint64_t key = hash_str(text, scope);
    struct label *label = map_get(&input->labels, key);
    if (!label) {
        label = mem_zalloc(sizeof *label + text.len + 1);
        label->order = input->labels.count + 1;
        if (text.len)
            memcpy(label->text, text.ptr, text.len);
        map_put(&input->labels, key, label);
    }
    return label;
}

void input_add(struct input *input, struct turn turn)
{
    if (!turn.prompt_tokens)
        turn.prompt_tokens = UNRECORDED_PROMPT_TOKENS;
    input->predicted |= turn.predicted_tokens > 0;
    if (turn.output_tokens)
        buf_add(&input->turns, &turn, sizeof turn);
    else
        input->skipped++;
}

size_t input_wave_end(const struct input *input, size_t first)
{
    const struct turn *turns = input_turns(input);
    size_t end = first;
    while (end < input_count(input) && turns[end].wave == turns[first].wave)
        end++;
    return end;
}

static int compare_turns(const void *left, const void *right)
{
    const struct turn *a = left, *b = right;
    const uint64_t keys[][2] = {
        {a->wave->order, b->wave->order}, {a->group_order, b->group_order}, {a->group->order, b->group->order},
        {a->sample, b->sample},           {a->number, b->number},           {a->line, b->line}};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i][0] != keys[i][1])
            return keys[i][0] < keys[i][1] ? -1 : 1;
    return 0;
}

static bool put_in_order(struct input *input, struct error *error)
{
    struct turn *turns = input_turns(input);
    struct map firsts = {0};
    for (size_t i = 0; i < input_count(input); i++) {
        const struct turn *first = map_get(&firsts, group_key(&turns[i]));
        if (!first || turns[i].group_order < first->group_order)
            map_put(&firsts, group_key(&turns[i]), &turns[i]);
    }
    for (size_t i = 0; i < input_count(input); i++)
        turns[i].group_order = ((struct turn *)map_get(&firsts, group_key(&turns[i])))->group_order;
    map_free(&firsts);
    qsort(turns, input_count(input), sizeof *turns, compare_turns);
    input->wave_count = 1;
    for (size_t i = 1; i < input_count(input); i++) {
        input->wave_count += turns[i].wave != turns[i - 1].wave;
        if (same_sample(&turns[i], &turns[i - 1]) && turns[i].number == turns[i - 1].number)
            return FAIL(error,
                        "lines %" PRIu64 " and %" PRIu64
                        " are the same sample of group \"%.100s\"; remove one, or tell "
                        "them apart by a `wave` or `turn` column",
                        turns[i - 1].line, turns[i].line, turns[i].group->text);
    }
    return true;
}

static void set_limits(struct input *input, uint32_t max_tokens)
{
    struct turn *turns = input_turns(input);
    uint32_t longest = 0, ties = 0;
    for (size_t i = 0; i < input_count(input); i++) {
        ties = turns[i].output_tokens > longest ? 1 : ties + (turns[i].output_tokens == longest);
        longest = MAX(longest, turns[i].output_tokens);
    }
    for (struct turn *turn = turns; turn < turns + input_count(input); turn++) {
        if (max_tokens)
            turn->max_tokens = max_tokens;
        else if (!turn->max_tokens && ties >= TIES_AT_LIMIT)
            turn->max_tokens = longest;
        if (turn->max_tokens)
            turn->output_tokens = MIN(turn->output_tokens, turn->max_tokens);
    }
}

static bool read_whole(const char *path, struct buf *content, struct error *error)
{
    FILE *file = fopen(path, "rb");
    if (!file)
        return FAIL(error, "%s", strerror(errno));
    for (size_t got; (got = fread(buf_reserve(content, MIB), 1, MIB, file));)
        content->len += got;
    bool read = !ferror(file) || FAIL(error, "%s", strerror(errno));
    fclose(file);
    return read;
}

static bool read_any(struct input *input, const char *path, struct str content, struct error *error)
{
    if (str_starts(content, "\xde") || (content.len && (content.ptr[0] & 0xf0) == 0x80)) /* a msgpack map */
        return input_read_msgpack(input, path, error);
    if (str_starts(content, "PK\x03\x04") || str_starts(content, "\x1f\x8b") || str_starts(content, "PAR1"))
        return FAIL(error, "this is a workbook, an archive or Parquet; save it as plain CSV");
    str_skip(&content, "\xef\xbb\xbf");
    return str_starts(content, "{") ? input_read_jsonl(input, content, error) : input_read_csv(input, content, error);
}

bool input_load(struct input *input, const char *path, uint32_t max_tokens, struct error *error)
{
    struct buf content = {0};
    struct error cause;
    bool loaded = read_whole(path, &content, &cause) && read_any(input, path, buf_str(&content), &cause) &&
                  (input_count(input) || FAIL(&cause, "it holds no request with any output")) &&
                  put_in_order(input, &cause);
    buf_free(&content);
    if (!loaded)
        return FAIL(error, "%s: %s", path, cause.text);
    set_limits(input, max_tokens);
    return true;
}
