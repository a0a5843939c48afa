/* The calls that the sender makes, with the types that the real headers give them. */
#pragma once

#include "sync/sender/gpu.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#define CUDA_CALLS(X)            \
    X(cudaRuntimeGetVersion)     \
    X(cudaDriverGetVersion)      \
    X(cudaGetErrorString)        \
    X(cudaGetDeviceCount)        \
    X(cudaGetDevice)             \
    X(cudaSetDevice)             \
    X(cudaMalloc)                \
    X(cudaFree)                  \
    X(cudaMallocHost)            \
    X(cudaFreeHost)              \
    X(cudaMemcpy)                \
    X(cudaMemcpyAsync)           \
    X(cudaMemsetAsync)           \
    X(cudaStreamCreateWithFlags) \
    X(cudaStreamQuery)           \
    X(cudaStreamDestroy)

#define NCCL_CALLS(X)         \
    X(ncclGetVersion)         \
    X(ncclGetErrorString)     \
    X(ncclGetLastError)       \
    X(ncclGetUniqueId)        \
    X(ncclCommInitRankConfig) \
    X(ncclCommGetAsyncError)  \
    X(ncclAllReduce)          \
    X(ncclBroadcast)          \
    X(ncclCommFinalize)       \
    X(ncclCommDestroy)        \
    X(ncclCommAbort)

#define GPU_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses): it is a declaration */

/* Plain data, so a thread that may outlive its owner takes a copy. */
struct gpu {
    CUDA_CALLS(GPU_MEMBER)
    NCCL_CALLS(GPU_MEMBER)
    int device, nccl_version;
    const char *nccl_path; /* The loader owns it. */
};

/* False, with "cannot `what`" and the runtime's words, unless `result` is success. */
bool gpu_ok(const struct gpu *gpu, cudaError_t result, const char *what, struct error *error);
