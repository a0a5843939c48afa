/* `tailgate serve`: checks that the port is safe to open, and runs the daemon. */
#include "base/log.h"
#include "cli/commands.h"
#include "engines/dynamo/discovery.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static bool is_bulk(struct str path)
{
    return choice_find(scheduled_path, path) >= 0 || str_is(path, "/tailgate/v1/waves");
}

/* A host that cannot be resolved is left for the listener to report. */
static bool check_exposure(const struct config *config, struct error *error)
{
    struct addresses addresses;
    if (config->serve.token || config->allow_no_token ||
        !endpoint_resolve(&config->serve.listen, false, &addresses, error))
        return true;
    for (size_t i = 0; i < addresses.count; i++)
        if (!address_is_loopback(&addresses.items[i]))
            return FAIL(error,
                        "TAILGATE_LISTEN is beyond loopback, where anyone who reaches it could replace the weights: "
                        "set TAILGATE_TOKEN, or on a network that you trust TAILGATE_ALLOW_NO_TOKEN=on");
    return true;
}

static bool follow_parent(struct error *error)
{
    pid_t parent = getppid();
    return (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent) ||
           FAIL(error, "the parent process has already ended");
}

int command_serve(struct config *config)
{
    struct error error;
    if (!check_exposure(config, &error)) {
        log_error("%s", error.text);
        return EXIT_USAGE;
    }
    if (config->serve.fleet.dynamo.url || config->serve.fleet.dynamo.frontend)
        config->serve.fleet.discovery = &dynamo_discovery;
    config->limits.is_bulk = is_bulk;
    log_start_thread();
    bool ready = (!config->exit_with_parent || follow_parent(&error)) && config_find_state_dir(config, &error);
    config->limits.spill_folder = config->store.state_dir;
    limits_set(&config->limits);
    bool served = ready && daemon_run(&config->serve, &config->store, &error);
    if (!served)
        log_error("%s", error.text);
    log_stop_thread();
    return served ? EXIT_SUCCESS : EXIT_FAILURE;
}
