/* `tailgate engine`: runs simulated engines. */
#include "base/log.h"
#include "cli/commands.h"
#include "sim/engine/server.h"

#include <stdlib.h>

int command_engine(struct config *config)
{
    struct error error;
    log_info("these engines are simulated: they run no model");
    if (sim_serve(&config->engine, &error))
        return EXIT_SUCCESS;
    log_error("%s", error.text);
    return EXIT_FAILURE;
}
