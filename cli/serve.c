#include "base/log.h"
#include "cli/commands.h"

#include <stdlib.h>

int command_serve(struct config *config)
{
    struct error error;
    log_start_thread();
    bool served = config_find_state_dir(config, &error) && daemon_run(&config->serve, &config->store, &error);
    if (!served)
        log_error("%s", error.text);
    log_stop_thread();
    return served ? EXIT_SUCCESS : EXIT_FAILURE;
}
