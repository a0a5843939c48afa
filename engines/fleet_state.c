#include "engines/fleet_state.h"

#include "base/json/write.h"
#include "base/log.h"
#include "engines/dynamo/discovery.h"
#include "engines/weights.h"
#include "net/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define STRAY_PAUSE_SECONDS 30 /* for which a pause that went out before a crash may be under way */
#define START_AFRESH "remove it only if every engine holds the weights that it should"

/* The lock file is empty unless state.json has missed a sync. Giving it a length needs no free space. */
static bool is_outdated(int lock_fd)
{
    return lseek(lock_fd, 0, SEEK_END) > 0;
}

static bool lock_folder(struct fleet *fleet, const char *state_dir, struct error *error)
{
    if (!make_folder(state_dir, error))
        return false;
    char *path = mem_printf("%s/lock", state_dir);
    fleet->lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    bool locked = fleet->lock_fd >= 0 && flock(fleet->lock_fd, LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno == EWOULDBLOCK)
        error_set(error, "another tailgate is using the state folder %s; give each its own TAILGATE_STATE_DIR",
                  state_dir);
    else if (!locked)
        error_set(error, "cannot lock %s: %s; set TAILGATE_STATE_DIR to a local folder", path, strerror(errno));
    free(path);
    return locked;
}

static void recall_added(struct fleet *fleet, struct str saved, bool stopped_cleanly)
{
    char *entry = json_string_dup(json_get(saved, "added_as"));
    struct engine_url url;
    struct error error;
    bool removed = json_is_true(json_get(saved, "removed"));
    if (entry && !fleet_find(fleet, str_from(entry)) && !(removed && stopped_cleanly)) {
        if (engine_url_parse(str_from(entry), &url, &error) && fleet_allows(fleet, url.http.endpoint.host, &error)) {
            struct engine *engine = fleet_add(fleet, str_from(entry));
            engine->source = stopped_cleanly ? ENGINE_RECALLED : ENGINE_ADDED;
            engine->retired = removed;
        } else {
            log_warn("%s, which was added before the restart, is left out: %s", entry, error.text);
        }
    }
    free(entry);
}

/* False if the saved engine is no longer in the fleet. */
static bool restore_engine(struct fleet *fleet, struct str saved, bool stopped_cleanly)
{
    recall_added(fleet, saved, stopped_cleanly);
    discovery_recall(fleet, saved);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        struct weights *weights = fleet->engines[i]->weights;
        if (!json_string_is(json_get(saved, "url"), fleet->engines[i]->url) || weights->version || weights->stamp)
            continue;
        weights->version = json_string_dup(json_get(saved, "version"));
        weights->stamp = json_string_dup(json_get(saved, "stamp"));
        weights->in_doubt = json_is_true(json_get(saved, "in_doubt"));
        weights->left_open = json_is_true(json_get(saved, "left_open"));
        weights->paused_by_us = json_is_true(json_get(saved, "paused_by_us"));
        uint32_t stray_seconds = json_count_or(json_get(saved, "stray_pause_seconds"),
                                               weights->paused_by_us && !stopped_cleanly ? STRAY_PAUSE_SECONDS : 0);
        fleet->engines[i]->weights->stray_pause_ns = stray_seconds ? clock_now() + stray_seconds * SECOND : 0;
        fleet->engines[i]->draining = !stopped_cleanly && json_is_true(json_get(saved, "draining"));
        return true;
    }
    return false;
}

static bool restore(struct fleet *fleet, struct str text, struct error *error)
{
    struct str state = json_parse(text, error);
    if (!state.ptr)
        return FAIL(error, "%s is damaged (%s); " START_AFRESH, fleet->state_path, error->text);
    uint32_t format = json_count_or(json_get(state, "format"), 0);
    if (format != FLEET_STATE_FORMAT)
        return FAIL(error,
                    "%s has format version %u, and this tailgate reads version %d. It was left untouched: use a "
                    "newer tailgate, or another TAILGATE_STATE_DIR",
                    fleet->state_path, format, FLEET_STATE_FORMAT);
    int64_t last_wave = 0;
    json_to_i64(json_get(state, "last_wave"), &last_wave);
    fleet->sched->waves.last_serial = (uint64_t)MAX(last_wave, 0);

    bool same_fleet = false, stopped_cleanly = json_is_true(json_get(state, "stopped_cleanly"));
    for (struct str rest = json_elements(json_get(state, "engines")), engine; json_next(&rest, NULL, &engine);)
        same_fleet |= restore_engine(fleet, engine, stopped_cleanly);
    char *version = json_string_dup(json_get(state, "version"));
    if (version && same_fleet) {
        mem_replace(&fleet->weights->version, version);
        fleet->weights->path = json_string_dup(json_get(state, "path"));
        fleet->weights->managed = true;
        fleet->weights->may_be_new_run = stopped_cleanly;
        int64_t mark = 0;
        json_to_i64(json_get(state, "path_mark"), &mark);
        fleet->weights->path_mark = (uint64_t)mark;
        fleet->weights->version_counted = json_is_true(json_get(state, "version_counted"));
        fleet->weights->path_reused = !str_is(json_get(state, "path_reused"), "false");
        log_info("the fleet is at version %s, by %s", version, fleet->state_path);
    }
    free(version);
    return true;
}

bool fleet_state_open(struct fleet *fleet, const char *state_dir, struct error *error)
{
    fleet->state_path = mem_printf("%s/state.json", state_dir);
    struct buf text = {0};
    bool opened = lock_folder(fleet, state_dir, error) && read_file(fleet->state_path, &text, error) &&
                  (!text.len || restore(fleet, buf_str(&text), error));
    buf_free(&text);
    if (opened && is_outdated(fleet->lock_fd))
        weights_lose(fleet);
    for (size_t i = 0; opened && i < fleet->engine_count; i++)
        weights_judge(fleet->engines[i]);
    return opened;
}

struct save {
    struct fleet *fleet;
    struct buf text;
    bool for_sync, knows_version, saved;
    struct error error;
};

/* Doubt outlasts removal, since the engine may be added again, or be configured. */
static void describe_engine(const struct engine *engine, struct buf *out)
{
    json_open_object(out, NULL);
    json_put_text(out, "url", engine->url);
    discovery_save(engine, out);
    if ((engine->source == ENGINE_ADDED || engine->source == ENGINE_RECALLED) &&
        (!engine->retired || engine->weights->in_doubt)) {
        json_put_text(out, "added_as", engine->entry);
        json_put_bool(out, "removed", engine->retired);
    }
    json_put_bool(out, "draining", engine->draining);
    json_put_text(out, "version", engine->weights->version);
    json_put_text(out, "stamp", engine->weights->stamp);
    json_put_bool(out, "in_doubt", engine->weights->in_doubt);
    json_put_bool(out, "left_open", engine->weights->left_open);
    json_put_bool(out, "paused_by_us", engine->weights->paused_by_us);
    uint64_t now = clock_now();
    if (engine->weights->stray_pause_ns && !engine->fleet->stopped_cleanly)
        json_put_int(out, "stray_pause_seconds",
                     (int64_t)((MAX(engine->weights->stray_pause_ns, now) - now) / SECOND) + 1);
    json_close_object(out);
}

static void describe(const struct fleet *fleet, struct buf *out)
{
    json_open_object(out, NULL);
    json_put_int(out, "format", FLEET_STATE_FORMAT);
    json_put_text(out, "version", fleet->weights->managed ? fleet->weights->version : NULL);
    json_put_text(out, "path", fleet->weights->path);
    json_put_int(out, "path_mark", (int64_t)fleet->weights->path_mark);
    json_put_bool(out, "path_reused", fleet->weights->path_reused);
    json_put_bool(out, "version_counted", fleet->weights->version_counted);
    json_put_int(out, "last_wave", (int64_t)fleet->sched->waves.last_serial);
    json_put_bool(out, "stopped_cleanly", fleet->stopped_cleanly);
    json_open_array(out, "engines");
    for (size_t i = 0; i < fleet->engine_count; i++)
        describe_engine(fleet->engines[i], out);
    struct engine *const *departed = (struct engine *const *)fleet->departed.ptr;
    for (size_t i = 0; i < fleet->departed.len / sizeof(struct engine *); i++)
        if (departed[i]->weights->in_doubt && departed[i]->source != ENGINE_DISCOVERED)
            describe_engine(departed[i], out);
    buf_add_text(out, "]}\n");
}

static void write_state(void *arg)
{
    struct save *save = arg;
    int lock_fd = save->fleet->lock_fd;
    save->saved = replace_file(save->fleet->state_path, buf_str(&save->text), &save->error);
    bool tells = save->saved ? save->knows_version : save->for_sync;
    if (tells && is_outdated(lock_fd) == save->saved && ftruncate(lock_fd, !save->saved) == 0)
        fsync(lock_fd);
}

static void on_written(void *arg)
{
    struct save *save = arg;
    struct fleet *fleet = save->fleet;
    struct fleet_saving *saving = &fleet->saving;
    if (!save->saved && !saving->problem)
        log_error("%s; after a restart, engines may be fenced until the next sync", save->error.text);
    mem_replace(&saving->problem, save->saved ? NULL : save->error.text);
    saving->queued_for_sync -= save->for_sync;
    if (--saving->queued == 0 && saving->again)
        fleet_save(fleet);
    void (*done)(void *) = save->for_sync && !saving->queued_for_sync ? saving->done : NULL;
    buf_free(&save->text);
    free(save);
    if (done) {
        saving->done = NULL;
        done(saving->arg);
    }
}

static void queue_save(struct fleet *fleet, bool for_sync)
{
    struct save *save = mem_zalloc(sizeof *save);
    *save = (struct save){.fleet = fleet, .for_sync = for_sync};
    save->knows_version = !weights_are_lost(fleet);
    describe(fleet, &save->text);
    fleet->saving.again = false;
    fleet->saving.queued++;
    fleet->saving.queued_for_sync += for_sync;
    worker_run(fleet->disk, write_state, on_written, save);
}

void fleet_save(struct fleet *fleet)
{
    if (fleet->saving.queued)
        fleet->saving.again = true;
    else
        queue_save(fleet, false);
}

void fleet_journal(struct fleet *fleet, void (*done)(void *arg), void *arg)
{
    fleet->saving.done = done;
    fleet->saving.arg = arg;
    if (done)
        queue_save(fleet, true);
}

void fleet_state_close(struct fleet *fleet)
{
    fleet->stopped_cleanly = true;
    fleet_save(fleet);
}
