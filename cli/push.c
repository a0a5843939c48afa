#include "base/log.h"
#include "cli/commands.h"

int command_push(struct config *config)
{
    (void)config;
    log_error("push is not built yet");
    return EXIT_USAGE;
}
