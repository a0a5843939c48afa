#include "engines/topology.h"

#include "engines/dynamo/discovery.h"

#define PINNED_CHANNELS 8

struct nccl_needs engine_nccl_needs(const struct engine *engine)
{
    const struct parallelism *told = &engine->capabilities.parallelism;
    return (struct nccl_needs){
        .cumem = told->uses_cumem || (told->on_fabric && !engine_can(engine, CAN_LEAVE_CUMEM_ON_FABRIC)),
        .channels = told->pins_channels && !engine_can(engine, CAN_LEAVE_CHANNELS) ? PINNED_CHANNELS : 0};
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
    if (!topology.gpus && engine->worker)
        topology.gpus = engine->worker->world_size;
    topology.first_gpu = (given->has_dp_rank ? given->dp_rank : told->first_rank) * (topology.gpus / topology.ranks);
    if (engine->deployment) {
        topology.deployment = engine->deployment;
        topology.lockstep = true;
    }
    return topology;
}
