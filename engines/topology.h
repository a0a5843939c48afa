/* How an engine's GPUs are arranged, as far as a weight transfer cares. */
#pragma once

#include "base/util.h"

struct engine;

/* This is what the engine tells. Counts are 0 where it does not. */
struct parallelism {
    uint32_t gpus_per_rank; /* This is its tensor-parallel size times its pipeline-parallel size. */
    uint32_t ranks;         /* It has so many data-parallel ranks behind this URL. */
    uint32_t first_rank;    /* This is the index of the first of them in their deployment. */
    uint32_t deployment_ranks;
    uint32_t gpus;        /* This is the total, where only that is known. */
    uint32_t listed_gpus; /* This is the total that discovery gives for it. */
    char deployment[320]; /* This names a deployment that has more URLs than this one, and is otherwise empty. */
    bool lockstep;        /* The deployment's ranks step together, as those of a mixture of experts do. */
    bool lacks_transfer_engine;
    bool stages_share_ranks, replicas_share_ranks; /* Its workers would take the same ranks in a collective. */
    uint32_t hosts;
    bool on_rocm;

    /* Its flags change these settings of NCCL, on which all ranks of a group must agree. */
    bool uses_cumem, pins_channels;
    bool on_fabric; /* It spans several hosts whose GPUs share an NVLink fabric. */
};

/* This is what the engine tells, corrected by the options in its URL. */
struct topology {
    uint32_t gpus;      /* This is 0 if it is not known. */
    uint32_t first_gpu; /* The engine adds this to its rank offset by itself. */
    uint32_t ranks, deployment_ranks;
    const char *deployment; /* This is NULL if it stands alone. */
    bool lockstep;
};

/* What a sender has to set in its environment to share a group with the engine. Zeros are for what it need not. */
struct nccl_needs {
    uint32_t cumem, channels;
};

struct nccl_needs engine_nccl_needs(const struct engine *engine);

struct topology engine_topology(const struct engine *engine);

/* Whether they are ranks of one deployment that step together, so that neither pauses or resumes without the other. */
bool step_together(const struct topology *one, const struct topology *other);
