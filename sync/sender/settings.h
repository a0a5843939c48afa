/* What a sender is told. settings.inc defines each setting once, for the command and the library alike. */
#pragma once

#include "base/settings.h"

enum transport { TRANSPORT_CPU_SERIALIZE, TRANSPORT_AUTO, TRANSPORT_BROADCAST };
enum packing { PACKING_AUTO, PACKING_ON, PACKING_OFF };

enum rolling_groups { GROUPS_AUTO, GROUPS_PER_ROUND, GROUPS_PER_ENGINE };
enum snapshots { SNAPSHOTS_IF_NEEDED, SNAPSHOTS_ALWAYS };

struct sender_settings {
    const char *url, *token, *model;
    int transport, packing, rolling_groups, snapshots;
    const char *colocated, *spool_dir, *shared_paths, *address;
    const char *nccl_library, *cuda_library;
    int device; /* -1 for the caller's current one */
    uint64_t bucket_bytes, timeout_ns;
    uint64_t snapshot_limit; /* 0 for half of the memory that the machine and the cgroup offer */
    bool owns_process;       /* The process is `tailgate push`, so the sender may set NCCL's variables. */
};

extern const struct setting_type setting_device, setting_colocated;

const char *transport_name(int transport);
const char *packing_name(int packing);
const char *rolling_groups_name(int groups);
const char *snapshots_name(int snapshots);

/* Fills the settings from the defaults, the environment and `flags`. The settings borrow the text of both. */
bool sender_settings_load(struct sender_settings *settings, char **environment, char **flags, struct error *error);

/* Whether `engine_url` is among those that `colocated` declares. */
bool colocated_has(const char *colocated, struct str engine_url);
