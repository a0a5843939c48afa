/* What the kernel says that this process may use. */
#pragma once

#include <stdint.h>

/* Lowers *most to the number in one of the kernel's files, if it has one. */
void lower_to_file(const char *path, uint64_t *most);

/* The most bytes that the machine, the cgroup and the address space allow in all. */
uint64_t host_memory_limit(void);

/* The bytes that the machine can give now without swapping. */
uint64_t host_memory_available(void);
