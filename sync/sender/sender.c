#include "sync/sender/sender.h"

#include "sync/sender/transport.h"

#include <stdlib.h>
#include <unistd.h>

struct tailgate_sender {
    struct sender_settings settings;
    char **environment, **flags; /* copies, which the settings point into */
    bool badly_set;
    struct broadcaster broadcaster;
    struct session session; /* the last push's session */
    bool did_its_part;
};

static char **copy_list(const char *const *list, const char *prefix)
{
    VEC(char *) copy = {0};
    for (; list && *list; list++)
        if (str_starts(str_from(*list), prefix))
            VEC_ADD(&copy, mem_strdup(*list));
    VEC_ADD(&copy, NULL);
    return copy.items;
}

static void free_list(char **list)
{
    for (char **item = list; item && *item; item++)
        free(*item);
    free(list);
}

struct tailgate_sender *sender_new(const struct sender_settings *settings)
{
    struct tailgate_sender *sender = mem_zalloc(sizeof *sender);
    sender->settings = *settings;
    return sender;
}

struct tailgate_sender *tailgate_sender_new(const char *const *flags)
{
    struct tailgate_sender *sender = sender_new(&(struct sender_settings){0});
    sender->environment = copy_list((const char *const *)environ, "TAILGATE_");
    sender->flags = copy_list(flags, "");
    struct error error;
    sender->badly_set = !sender_settings_load(&sender->settings, sender->environment, sender->flags, &error);
    if (sender->badly_set)
        session_fail(&sender->session, &error);
    return sender;
}

void tailgate_sender_free(struct tailgate_sender *sender)
{
    if (!sender)
        return;
    broadcast_close(&sender->broadcaster, &sender->settings);
    buf_free(&sender->session.reply);
    free_list(sender->environment);
    free_list(sender->flags);
    free(sender);
}

/* A caller that was built against a later header is served, unless it uses what this release lacks. */
static bool adopt_push(const struct tailgate_push *given, struct tailgate_push *push, struct error *error)
{
    if (!given || given->size < offsetof(struct tailgate_push, arg) + sizeof given->arg)
        return FAIL(error, "the size of a struct tailgate_push must be set to its sizeof");
    memcpy(push, given, MIN(given->size, sizeof *push));
    for (size_t at = sizeof *push; at < given->size; at++)
        if (((const char *)given)[at])
            return FAIL(error, "the push uses an option that tailgate " TAILGATE_RELEASE " does not have");
    if (!push->version || !*push->version)
        return FAIL(error, "a push needs a version");
    return !push->path != !push->next || FAIL(error, "a push needs either a path or tensors, and not both");
}

/* Runs on the caller's thread, whose current device is the default. */
static bool check_transport(struct tailgate_sender *sender, struct error *error)
{
    const struct sender_settings *settings = &sender->settings;
    if (settings->transport == TRANSPORT_BROADCAST && settings->colocated)
        return FAIL(error,
                    "NCCL cannot reach an engine that shares a GPU with the sender, and TAILGATE_COLOCATED is %.300s; "
                    "TAILGATE_UPDATE_TRANSPORT=auto sends files to those",
                    settings->colocated);
    if (!transport_needs_gpu(settings) || sender->broadcaster.gpu ||
        (sender->broadcaster.gpu = gpu_open(settings, error)))
        return true;
    return FAIL(error, "cannot broadcast: %s. TAILGATE_UPDATE_TRANSPORT=cpu_serialize needs no GPU", error->text);
}

static void work(void *arg)
{
    struct tailgate_sender *sender = arg;
    sender->did_its_part = transport_push(&sender->session, &sender->broadcaster);
}

/* Our own cause comes first, where there is one: the daemon's then only repeats it. */
static void explain_outcome(struct session *session)
{
    struct str reply = buf_str(&session->reply);
    char *outcome = json_string_dup(json_get(reply, "outcome"));
    char *message = json_string_dup(json_get(json_get(reply, "error"), "message"));
    const char *cause = *session->error.text ? session->error.text : message ? message : "the push was cancelled";
    if (outcome)
        error_set(&session->error, "the sync ended as %s: %s", outcome, cause);
    else
        error_set(&session->error, "%s. The sync may go on: `tailgate top` shows how it ends", cause);
    free(outcome);
    free(message);
}

int tailgate_sender_push(struct tailgate_sender *sender, const struct tailgate_push *push)
{
    if (sender->badly_set)
        return PUSH_REFUSED;
    struct session *session = &sender->session;
    struct tailgate_push adopted = {0};
    struct error error;
    buf_free(&session->reply);
    *session = (struct session){.settings = &sender->settings, .push = &adopted};
    if (!adopt_push(push, &adopted, &error) || !check_transport(sender, &error) ||
        !caller_serve(&session->caller, &adopted, work, sender, &error))
        session_fail(session, &error);
    session->push = session->caller.push = NULL;
    buf_text(&session->reply);
    if (!session->began)
        return PUSH_REFUSED;
    if (sender->did_its_part && session_ended_as(session, "committed")) {
        *session->error.text = '\0';
        return PUSH_COMMITTED;
    }
    explain_outcome(session);
    return PUSH_FAILED;
}

const char *tailgate_sender_error(const struct tailgate_sender *sender)
{
    return *sender->session.error.text ? sender->session.error.text : NULL;
}

const char *tailgate_sender_reply(const struct tailgate_sender *sender)
{
    return sender->session.reply.len ? sender->session.reply.ptr : NULL;
}
