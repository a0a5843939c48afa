#include "sync/sender/gpu_calls.h"
#include "sync/sender/tailgate_sender.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

struct library {
    const char *title, *setting;
    const char *path;           /* the user's choice, or NULL */
    const char *usual_names[3]; /* These are tried if there is no path. */
    void *handle;
    struct error *error;
};

/* One that the process already has comes first: it is the trainer's own. */
static bool open_library(struct library *library)
{
    library->handle = library->path ? dlopen(library->path, RTLD_NOW) : NULL;
    for (int only_loaded = 1; only_loaded >= 0 && !library->path; only_loaded--)
        for (const char *const *name = library->usual_names; *name && !library->handle; name++)
            library->handle = dlopen(*name, RTLD_NOW | (only_loaded ? RTLD_NOLOAD : 0));
    return library->handle ||
           FAIL(library->error, "cannot load %s: %s; %s says where it is", library->title, dlerror(), library->setting);
}

static void *find_symbol(const struct library *library, const char *name)
{
    void *address = dlsym(library->handle, name);
    if (!address)
        error_set(library->error, "%s has no %s, so it is too old or is not %s; %s says where that is",
                  library->path ? library->path : library->usual_names[0], name, library->title, library->setting);
    return address;
}

#define AND_RESOLVE(name) &&(gpu->name = find_symbol(&library, #name)) != NULL

static bool load_cuda(struct gpu *gpu, const char *path, struct error *error)
{
    struct library library = {
        "the CUDA runtime", "TAILGATE_CUDA_LIBRARY", path, {"libcudart.so.13", "libcudart.so.12"}, NULL, error};
    return open_library(&library) CUDA_CALLS(AND_RESOLVE);
}

static bool load_nccl(struct gpu *gpu, const char *path, struct error *error)
{
    struct library library = {"NCCL", "TAILGATE_NCCL_LIBRARY", path, {"libnccl.so.2"}, NULL, error};
    if (!(open_library(&library) NCCL_CALLS(AND_RESOLVE)))
        return false;
    Dl_info found;
    gpu->nccl_path = dladdr((void *)gpu->ncclGetVersion, &found) ? found.dli_fname : library.usual_names[0];
    gpu->ncclGetVersion(&gpu->nccl_version);
    return true;
}

static bool count_gpus(const struct gpu *gpu, int *count, struct error *error)
{
    int driver = 0;
    *count = 0;
    cudaError_t result = gpu->cudaGetDeviceCount(count);
    if (result == cudaSuccess && *count > 0)
        return true;
    *count = 0;
    gpu->cudaDriverGetVersion(&driver);
    if (!driver)
        return FAIL(error, "there is no GPU: this host has no NVIDIA driver");
    return FAIL(error, "there is no usable GPU: %s (the driver is for CUDA %d.%d)",
                gpu->cudaGetErrorString(result == cudaSuccess ? cudaErrorNoDevice : result), driver / 1000,
                driver % 1000 / 10);
}

bool gpu_ok(const struct gpu *gpu, cudaError_t result, const char *what, struct error *error)
{
    return result == cudaSuccess || FAIL(error, "cannot %s: %s", what, gpu->cudaGetErrorString(result));
}

static bool pick_device(struct gpu *gpu, int wanted, struct error *error)
{
    int count;
    if (!count_gpus(gpu, &count, error))
        return false;
    gpu->device = wanted;
    if (wanted < 0)
        return gpu_ok(gpu, gpu->cudaGetDevice(&gpu->device), "learn the current CUDA device", error);
    return wanted < count || FAIL(error, "TAILGATE_CUDA_DEVICE is %d, but the last GPU is %d", wanted, count - 1);
}

struct gpu *gpu_open_runtime(const struct sender_settings *settings, struct error *error)
{
    struct gpu *gpu = mem_zalloc(sizeof *gpu);
    if (load_cuda(gpu, settings->cuda_library, error))
        return gpu;
    free(gpu);
    return NULL;
}

struct gpu *gpu_open(const struct sender_settings *settings, struct error *error)
{
    struct gpu *gpu = gpu_open_runtime(settings, error);
    if (gpu && pick_device(gpu, settings->device, error) && load_nccl(gpu, settings->nccl_library, error))
        return gpu;
    free(gpu);
    return NULL;
}

bool gpu_download(const struct gpu *gpu, int device, void *to, const void *from, size_t bytes, struct error *error)
{
    return gpu_ok(gpu, gpu->cudaSetDevice(device), "use the tensor's GPU", error) &&
           gpu_ok(gpu, gpu->cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost), "copy from the GPU", error);
}

int tailgate_gpu_probe(const char *nccl_library, const char *cuda_library, struct tailgate_gpu_report *report)
{
    struct gpu gpu = {0};
    struct error cuda_error = {""}, nccl_error = {""};
    struct tailgate_gpu_report found = {.size = report->size};
    if (load_cuda(&gpu, cuda_library, &cuda_error)) {
        gpu.cudaRuntimeGetVersion(&found.cuda_runtime_version);
        gpu.cudaDriverGetVersion(&found.cuda_driver_version);
        count_gpus(&gpu, &found.gpu_count, &cuda_error);
    }
    load_nccl(&gpu, nccl_library, &nccl_error);
    found.nccl_version = gpu.nccl_version;
    snprintf(found.problem, sizeof found.problem, "%.500s%s%.500s", cuda_error.text,
             *cuda_error.text && *nccl_error.text ? "; " : "", nccl_error.text);
    memcpy(report, &found, MIN(report->size, sizeof found));
    return *found.problem != '\0';
}
