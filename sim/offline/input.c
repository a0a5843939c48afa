/* Gathers the requests of an input, and the labels of their waves and groups. */
#include "sim/offline/input.h"

#define UNRECORDED_PROMPT_TOKENS 200

void input_free(struct input *input)
{
    map_free_with_values(&input->labels);
    map_free_with_values(&input->recorded_waves);
    VEC_FREE(&input->turns);
    VEC_FREE(&input->fleet);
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

bool input_add(struct input *input, struct turn turn)
{
    if (turn.evaluation) {
        input->evaluations++;
        return false;
    }
    if (!turn.prompt_tokens)
        turn.prompt_tokens = UNRECORDED_PROMPT_TOKENS;
    input->predicted |= turn.predicted_tokens > 0;
    if (turn.output_tokens)
        VEC_ADD(&input->turns, turn);
    else
        input->skipped++;
    return turn.output_tokens > 0;
}

size_t input_wave_end(const struct input *input, size_t first)
{
    const struct turn *turns = input->turns.items;
    size_t end = first;
    while (end < input->turns.count && turns[end].wave == turns[first].wave)
        end++;
    return end;
}

size_t input_group_end(const struct input *input, size_t first)
{
    const struct turn *turns = input->turns.items;
    size_t end = first;
    while (end < input->turns.count && group_key(&turns[end]) == group_key(&turns[first]))
        end++;
    return end;
}
