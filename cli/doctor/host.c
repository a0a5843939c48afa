/* Checks the state folder, the limits and NCCL, without writing anything. */
#include "net/host.h"
#include "base/json/json.h"
#include "cli/doctor/checks.h"
#include "engines/fleet_state.h"
#include "net/files.h"
#include "sync/sender/tailgate_sender.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define WANTED_DESCRIPTORS 65536
#define WANTED_BACKLOG 4096
#define WANTED_FREE_MIB 1024
#define OTHER_FOLDER "set TAILGATE_STATE_DIR to another local folder"

#define NCCL_RELEASE "%d.%d.%d"
#define NCCL_PARTS(code) (code) / 10000, (code) / 100 % 100, (code) % 100

static void check_contents(struct findings *findings, const char *folder)
{
    char *lock = mem_printf("%s/lock", folder), *path = mem_printf("%s/state.json", folder);
    int fd = open(lock, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0)
        findings_add(findings, FINDING_WARN, "for a second daemon, " OTHER_FOLDER, "%s",
                     errno == EWOULDBLOCK ? "a daemon is using it now" : "its file system has no locks");
    if (fd >= 0)
        close(fd);

    struct buf text = {0};
    struct error error;
    struct stat status;
    bool read = (stat(path, &status) != 0 || S_ISREG(status.st_mode) || FAIL(&error, "%s is not a file", path)) &&
                read_file(path, &text, &error);
    struct str state = json_parse(buf_str(&text), NULL), version = json_get(state, "version");
    uint32_t format = json_count_or(json_get(state, "format"), 0);
    if (!read)
        findings_add(findings, FINDING_FAIL, OTHER_FOLDER, "%s", error.text);
    else if (text.len && (!format || format > FLEET_STATE_FORMAT))
        findings_add(findings, FINDING_FAIL, OTHER_FOLDER, "%s is %s", path,
                     format ? "from a newer tailgate" : "damaged");
    else if (json_given(version))
        findings_add(findings, FINDING_NOTE, "for a new run, " OTHER_FOLDER, "it holds a run that is at version %.*s",
                     STR_ARG(version));
    buf_free(&text);
    free(lock);
    free(path);
}

void doctor_check_state_folder(struct findings *findings, const char *folder)
{
    /* The daemon would create what is missing, so the nearest folder that exists decides. */
    char *copy = mem_strdup(folder), *nearest = copy;
    struct stat status = {0};
    bool exists = true;
    while (stat(nearest, &status) != 0 && errno == ENOENT && strcmp(nearest, ".") != 0) {
        nearest = dirname(nearest);
        exists = false;
    }
    struct statvfs disk;
    if (status.st_mode && !S_ISDIR(status.st_mode)) {
        findings_add(findings, FINDING_FAIL, OTHER_FOLDER, "%s is not a folder", nearest);
    } else if (access(nearest, W_OK | X_OK) != 0) {
        findings_add(findings, FINDING_FAIL, OTHER_FOLDER, "cannot write in %s: %s", nearest, strerror(errno));
    } else {
        findings_add(findings, FINDING_OK, NULL, "the state folder %s can be %s", folder,
                     exists ? "written" : "created");
        if (statvfs(nearest, &disk) == 0 && disk.f_bavail * disk.f_frsize < WANTED_FREE_MIB * MIB)
            findings_add(findings, FINDING_WARN, "free some space, or lower TAILGATE_TRACE_MAX_SIZE",
                         "it has only %llu MiB free", (unsigned long long)(disk.f_bavail * disk.f_frsize / MIB));
        check_contents(findings, folder);
    }
    free(copy);
}

void doctor_check_limits(struct findings *findings)
{
    /* The daemon raises its soft limit to the hard one. A request takes one while it waits, and two while it runs. */
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    unsigned long long descriptors = limit.rlim_max;
    bool enough = descriptors >= WANTED_DESCRIPTORS;
    findings_add(findings, enough ? FINDING_OK : FINDING_WARN,
                 enough ? NULL
                        : "raise the hard limit: `ulimit -Hn 1048576` as root, LimitNOFILE= in systemd, or Docker's "
                          "--ulimit nofile=1048576",
                 "%llu descriptors, which is about %llu requests at once", descriptors, descriptors / 2);

    uint64_t backlog = WANTED_BACKLOG;
    lower_to_file("/proc/sys/net/core/somaxconn", &backlog);
    if (backlog < WANTED_BACKLOG)
        findings_add(findings, FINDING_WARN, "sysctl net.core.somaxconn=65535",
                     "only %llu connections can wait to be accepted, so a wave's burst will be slow to arrive",
                     (unsigned long long)backlog);
}

void doctor_check_nccl(struct findings *findings, const struct sender_settings *sender, struct fleet_nccl fleet)
{
    struct tailgate_gpu_report gpu = {.size = sizeof gpu};
    bool needed = sender->transport != TRANSPORT_CPU_SERIALIZE || sender->nccl_library;
    enum finding_level level = needed ? FINDING_FAIL : FINDING_NOTE;
    bool usable = tailgate_gpu_probe(sender->nccl_library, sender->cuda_library, &gpu) == 0;
    if (gpu.nccl_version)
        findings_add(findings, FINDING_OK, NULL, "NCCL " NCCL_RELEASE " loads", NCCL_PARTS(gpu.nccl_version));
    if (usable)
        findings_add(findings, FINDING_OK, NULL, "CUDA %d.%d, with %d GPU%s", gpu.cuda_runtime_version / 1000,
                     gpu.cuda_runtime_version % 1000 / 10, gpu.gpu_count, gpu.gpu_count == 1 ? "" : "s");
    else
        findings_add(findings, level,
                     gpu.nccl_version && gpu.cuda_runtime_version
                         ? "to broadcast, push from a host with a GPU. The daemon and syncs from disk need none"
                         : "to broadcast, set TAILGATE_NCCL_LIBRARY and TAILGATE_CUDA_LIBRARY. Nothing else needs them",
                     "%s", gpu.problem);

    level = needed ? FINDING_FAIL : FINDING_WARN;
    if (fleet.other)
        findings_add(findings, level, "install the same nvidia-nccl package beside every engine",
                     "the engines have NCCL " NCCL_RELEASE " and " NCCL_RELEASE ", which cannot join one group",
                     NCCL_PARTS(fleet.release), NCCL_PARTS(fleet.other));
    else if (fleet.release && gpu.nccl_version && fleet.release != gpu.nccl_version)
        findings_add(findings, usable || needed ? level : FINDING_NOTE,
                     "set TAILGATE_NCCL_LIBRARY to the libnccl.so.2 of the engines' nvidia-nccl package",
                     "the engines have NCCL " NCCL_RELEASE ", and every rank needs the very same release",
                     NCCL_PARTS(fleet.release));
    else if (fleet.wanted && !fleet.release && usable)
        findings_add(findings, FINDING_NOTE, "compare it with `pip list | grep nccl` beside an engine",
                     "the engines do not show their release of NCCL, which must be the very same");
}
