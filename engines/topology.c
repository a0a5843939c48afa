/* Combines what an engine tells of its GPUs with what its URL says. */
#include "engines/topology.h"

#include "engines/engine.h"

struct nccl_needs engine_nccl_needs(const struct engine *engine)
{
    const struct sync_calls *calls = engine->capabilities.kind ? engine->capabilities.kind->sync : NULL;
    return calls && calls->nccl_needs ? calls->nccl_needs(engine) : (struct nccl_needs){0};
}

struct topology engine_topology(const struct engine *engine)
{
    const struct parallelism *told = &engine->capabilities.parallelism;
    const struct engine_url *given = &engine->given;
    struct topology topology = {.ranks = told->ranks ? told->ranks : engine->capabilities.ranks,
                                .deployment_ranks = told->deployment_ranks,
                                .deployment = *told->deployment ? told->deployment : NULL,
                                .lockstep = told->lockstep};
    topology.gpus = given->gpus ? given->gpus : told->ranks ? told->ranks * told->gpus_per_rank : told->gpus;
    if (!topology.gpus)
        topology.gpus = told->listed_gpus;
    topology.first_gpu = (given->has_dp_rank ? given->dp_rank : told->first_rank) * (topology.gpus / topology.ranks);
    if (engine->deployment) {
        topology.deployment = engine->deployment;
        topology.lockstep = true;
    }
    return topology;
}

bool step_together(const struct topology *one, const struct topology *other)
{
    return one->lockstep && other->lockstep && one->deployment && str_is(str_from(other->deployment), one->deployment);
}
