/*
 * What an engine's release or flags rule out for weight syncs, each with its remedy. A sync's check and `tailgate
 * doctor` both ask here. Each function goes by the engine's capabilities, and returns NULL if nothing stands in the
 * way.
 */
#pragma once

struct engine;

struct hindrance {
    const char *what, *fix;
};

enum hindered {
    HINDERS_SYNCS,        /* No sync of any kind can succeed. */
    HINDERS_JOINING,      /* It cannot take part in an NCCL group of its own kind. */
    HINDERS_KEEPING,      /* Requests cannot stay frozen inside it, so the mode keep carries them instead. */
    HINDERS_DISK_SYNCS,   /* No reload from disk can succeed. */
    HINDERS_SAFE_RELOADS, /* A reload from disk may fail or do harm, although nothing is wrong with the checkpoint. */
    HINDERS_RECOVERY,     /* After an outage it cannot show that it still holds the fleet's weights. */
};

const struct hindrance *hindrance_to(const struct engine *engine, enum hindered what);

/* The likely reason why it has answered an admin call with this status. */
const struct hindrance *hindrance_behind_status(const struct engine *engine, int status);
