/* NCCL and the CUDA runtime, loaded when they are needed. A build without their headers has gpu_absent.c instead. */
#pragma once

#include "sync/sender/settings.h"

/* Release one with free(). The libraries stay loaded: they have threads of their own. */
struct gpu;

/* Loads both libraries and picks the device. Call it on the thread whose current device is the default. */
struct gpu *gpu_open(const struct sender_settings *settings, struct error *error);

/* Loads only the runtime, which is enough for gpu_download(). */
struct gpu *gpu_open_runtime(const struct sender_settings *settings, struct error *error);

/* Copies from device memory. It makes `device` the current one of this thread. */
bool gpu_download(const struct gpu *gpu, int device, void *to, const void *from, size_t bytes, struct error *error);
