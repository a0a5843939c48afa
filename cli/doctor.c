#include "base/log.h"
#include "cli/commands.h"

int command_doctor(struct config *config)
{
    (void)config;
    log_error("doctor is not built yet");
    return EXIT_USAGE;
}
