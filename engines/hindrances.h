/*
 * What an engine's release or flags rule out for weight syncs, each with its remedy. A sync's check and `tailgate
 * doctor` both ask here. Each function goes by the engine's facts, and returns NULL if nothing stands in the way.
 */
#pragma once

struct engine;

struct hindrance {
    const char *what, *fix;
};

/* No sync of any kind can succeed. */
const struct hindrance *hindrance_to_syncs(const struct engine *engine);

/* It cannot take part in an NCCL group of its own kind. */
const struct hindrance *hindrance_to_joining(const struct engine *engine);

/* Requests cannot stay frozen inside it while its weights change, so the mode keep carries them instead. */
const struct hindrance *hindrance_to_keeping(const struct engine *engine);

/* No reload from disk can succeed. */
const struct hindrance *hindrance_to_disk_syncs(const struct engine *engine);

/* A reload from disk may fail or do harm, although nothing is wrong with the checkpoint. */
const struct hindrance *hindrance_to_reloading(const struct engine *engine);

/* The likely reason why it has answered an admin call with this status. */
const struct hindrance *hindrance_behind_status(const struct engine *engine, int status);
