/* Reads the file of --tokens, and matches its lines to the requests of the trace. */
#include "cli/replay/tokens.h"

#include "base/json/json.h"
#include "base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

void recordings_free(struct map *recordings)
{
    size_t cursor = 0;
    for (struct recording *recording; (recording = map_next(recordings, &cursor));) {
        VEC_FREE(&recording->prompt);
        VEC_FREE(&recording->output);
    }
    map_free_with_values(recordings);
}

bool ids_read(struct str array, id_vec *ids)
{
    for (struct str rest = json_elements(array), value; json_next(&rest, NULL, &value);) {
        uint32_t id = json_count_or(value, UINT32_MAX);
        if (id > INT32_MAX)
            return false;
        VEC_ADD(ids, id);
    }
    return json_type_of(array) == JSON_ARRAY;
}

static bool read_list(struct str record, const char *key, id_vec *ids, struct error *error)
{
    struct str list = json_get(record, key);
    return !json_given(list) || (ids_read(list, ids) && ids->count <= INPUT_MAX_TOKENS) ||
           FAIL(error, "%s must be a list of up to %d token ids", key, INPUT_MAX_TOKENS);
}

static bool read_line(struct map *recordings, struct str text, uint64_t line, struct error *error)
{
    if (memchr(text.ptr, 0, text.len))
        return FAIL(error, "this is not UTF-8 text; save it as JSONL in UTF-8");
    struct str record = json_parse(text, error);
    if (!record.ptr)
        return FAIL(error, "%s; each line must be one JSON object", error->text);
    struct str id = json_get(record, "id"), given = json_get(record, "choice");
    uint32_t choice = json_given(given) ? json_count_or(given, UINT32_MAX) : 0;
    if (json_type_of(id) != JSON_STRING)
        return FAIL(error, "each line must be an object whose id is the reply's header X-Tailgate-Request");
    if (choice == UINT32_MAX)
        return FAIL(error, "choice must be a whole number from 0");
    const struct recording *twin = map_get(recordings, trace_request_key(id, choice));
    if (twin)
        return FAIL(error, "line %" PRIu64 " has the same id and choice", twin->line);
    struct recording *recording = mem_zalloc(sizeof *recording);
    recording->line = line;
    map_put(recordings, trace_request_key(id, choice), recording);
    return read_list(record, "prompt_token_ids", &recording->prompt, error) &&
           read_list(record, "token_ids", &recording->output, error) &&
           (json_given(json_get(record, "token_ids")) || recording->prompt.count ||
            FAIL(error, "it has neither token_ids nor prompt_token_ids"));
}

static bool read_lines(struct map *recordings, FILE *file, const char *path, struct error *error)
{
    char *bytes = NULL;
    size_t room = 0;
    bool sound = true;
    ssize_t length;
    for (uint64_t line = 1; sound && (length = getline(&bytes, &room, file)) > 0; line++) {
        struct str text = {bytes, (size_t)length};
        struct error cause;
        str_skip(&text, "\xef\xbb\xbf");
        sound = strspn(text.ptr, " \t\r\n") == text.len || read_line(recordings, text, line, &cause) ||
                FAIL(error, "%s: line %" PRIu64 ": %s", path, line, cause.text);
    }
    free(bytes);
    return sound && (!ferror(file) || FAIL(error, "%s: %s", path, strerror(errno)));
}

bool recordings_load(struct map *recordings, const char *path, const struct input *input, struct error *error)
{
    FILE *file = fopen(path, "rb");
    if (!file)
        return FAIL(error, "%s: %s", path, strerror(errno));
    bool sound = read_lines(recordings, file, path, error);
    fclose(file);
    if (!sound)
        return false;
    size_t used = 0;
    for (size_t i = 0; i < input->turns.count; i++) {
        struct recording *recording = map_get(recordings, input->turns.items[i].request_key);
        used += recording && !recording->used;
        if (recording)
            recording->used = true;
    }
    if (!used)
        return FAIL(error, "%s: no line has the id and choice of a request in the trace", path);
    if (used < recordings->count)
        log_warn("%zu lines of %s belong to no request in the trace", recordings->count - used, path);
    if (used < input->turns.count)
        log_warn("%zu requests have no line in %s, so only their lengths are forced", input->turns.count - used, path);
    return true;
}
