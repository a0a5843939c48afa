#include "base/log.h"
#include "cli/commands.h"

int command_replay(struct config *config)
{
    (void)config;
    log_error("replay is not built yet");
    return EXIT_USAGE;
}
