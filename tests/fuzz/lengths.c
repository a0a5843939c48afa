/* What `tailgate sim` reads: CSV, and trace dumps. */
#include "base/log.h"
#include "sim/offline/load.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {0};
    struct error error = {{0}};
    log_configure(LOG_ERROR, LOG_TEXT);
    bool loaded = input_load(&input, as_file((struct str){(const char *)data, size}), 0, &error);
    assert(loaded ? input.turns.count > 0 : *error.text != '\0');
    for (size_t i = 0; loaded && i < input.turns.count; i++)
        assert(input.turns.items[i].output_tokens <= INPUT_MAX_TOKENS);
    input_free(&input);
    return 0;
}
