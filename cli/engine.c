/* `tailgate engine`: runs simulated engines. */
#include "cli/commands.h"
#include "sim/engine/server.h"

int command_engine(struct config *config)
{
    struct error error;
    log_info("these engines are simulated: they run no model");
    return exit_status(sim_serve(&config->engine, &error), &error);
}
