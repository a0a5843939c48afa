#include "engines/topology.h"

#include "engines/discovery.h"

struct topology engine_topology(const struct engine *engine)
{
    const struct parallelism *told = &engine->facts.parallelism;
    const struct engine_url *given = &engine->given;
    struct topology topology = {.ranks = told->ranks ? told->ranks : engine->facts.ranks,
                                .deployment_ranks = told->deployment_ranks,
                                .deployment = *told->deployment ? told->deployment : NULL,
                                .lockstep = told->lockstep};
    topology.gpus = given->gpus ? given->gpus : told->ranks ? told->ranks * told->gpus_per_rank : told->gpus;
    if (!topology.gpus && engine->worker)
        topology.gpus = engine->worker->world_size;
    topology.first_gpu = (given->has_dp_rank ? given->dp_rank : told->first_rank) * (topology.gpus / topology.ranks);
    if (engine->deployment) {
        topology.deployment = engine->deployment;
        topology.lockstep = true;
    }
    return topology;
}

bool engine_release_at_least(const struct engine *engine, unsigned major, unsigned minor)
{
    struct str rest = str_from(engine->facts.parallelism.release), part;
    uint64_t own_major, own_minor;
    bool known = str_next(&rest, '.', &part) && str_to_u64(part, &own_major) && str_next(&rest, '.', &part) &&
                 str_to_u64(part, &own_minor) && (own_major || own_minor > 1); /* a build with no tag says 0.1.dev */
    return !known || own_major > major || (own_major == major && own_minor >= minor);
}
