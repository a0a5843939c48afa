/* `tailgate top`: the status route, drawn for people. Everything that it prints of the daemon's is made printable. */
#include "cli/commands.h"
#include "cli/fetch.h"

#include <math.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define FETCH_TIMEOUT_NS (10 * SECOND)
#define BAR_WIDTH 24

static void add_field(struct buf *out, struct str object, const char *key, size_t width)
{
    struct buf text = {0};
    struct str value = json_get(object, key);
    size_t before = out->len;
    if (!json_decode(value, &text))
        buf_add_str(&text, json_given(value) ? value : STR("-"));
    buf_add_printable(out, buf_str(&text));
    buf_printf(out, "%*s", (int)(width - MIN(width, out->len - before)), "");
    buf_free(&text);
}

static double number(struct str object, const char *key)
{
    return json_number_or(json_get(object, key), NAN);
}

static void add_duration(struct buf *out, double seconds)
{
    if (seconds < 60)
        buf_printf(out, "%.1fs", seconds);
    else
        buf_printf(out, "%.0fm%02.0fs", floor(seconds / 60), floor(fmod(seconds, 60)));
}

static void add_wave(struct buf *out, struct str wave)
{
    double requests = number(wave, "requests"), ended = number(wave, "ended"),
           left = number(wave, "estimated_seconds_left");
    buf_add_text(out, "wave ");
    add_field(out, wave, "wave", 0);
    buf_add_text(out, "  [");
    for (int i = 0; i < BAR_WIDTH; i++)
        buf_add_char(out, i + 1 <= BAR_WIDTH * ended / requests ? '#' : '.');
    buf_printf(out, "]  %.0f of %.0f ended in ", ended, requests);
    add_duration(out, number(wave, "seconds"));
    buf_add_text(out, isnan(left) ? ", no estimate yet" : ", about ");
    if (!isnan(left)) {
        add_duration(out, left);
        buf_add_text(out, " left");
    }
    buf_add_char(out, '\n');
}

static void add_figure(struct buf *out, double value, const char *unit)
{
    if (isnan(value))
        buf_printf(out, " %8s", "-");
    else
        buf_printf(out, " %*.0f%s", 8 - (int)strlen(unit), value, unit);
}

static void add_replica(struct buf *out, struct str replica, size_t name_width, bool with_model)
{
    add_field(out, replica, "name", name_width + 2);
    add_field(out, replica, "state", 10);
    add_field(out, replica, "version", 9);
    add_figure(out, number(replica, "in_flight"), "");
    add_figure(out, number(replica, "max_in_flight"), "");
    add_figure(out, number(replica, "waiting"), "");
    add_figure(out, 100 * number(replica, "kv_usage"), "%");
    add_figure(out, number(replica, "steps_per_second"), "");
    if (with_model) {
        buf_add_text(out, "  ");
        add_field(out, replica, "model", 0);
    }
    if (json_given(json_get(replica, "problem"))) {
        buf_add_text(out, "  ");
        add_field(out, replica, "problem", 0);
    }
    buf_add_char(out, '\n');
}

/* Replicas with a problem come first, so that they are seen when not all fit. */
static void add_replicas(struct buf *out, struct str replicas, size_t rows, bool with_model)
{
    size_t name_width = strlen("REPLICA"), count = 0;
    struct str replica;
    for (struct str rest = json_elements(replicas); json_next(&rest, NULL, &replica);)
        name_width = MAX(name_width + 2, json_get(replica, "name").len) - 2;
    buf_printf(out, "\n%-*s  %-10s%-9s %8s %8s %8s %8s %8s%s\n", (int)name_width, "REPLICA", "STATE", "VERSION",
               "RUNNING", "CAP", "WAITING", "KV", "STEPS/S", with_model ? "  MODEL" : "");
    for (int healthy = 0; healthy < 2; healthy++)
        for (struct str rest = json_elements(replicas); json_next(&rest, NULL, &replica);)
            if (json_given(json_get(replica, "problem")) != healthy && count++ < rows)
                add_replica(out, replica, name_width, with_model);
    if (count > rows)
        buf_printf(out, "and %zu more\n", count - rows);
}

static void add_model(struct buf *out, struct str model)
{
    static const char *const fields[][2] = {{"model ", "model"},
                                            {"   version ", "version"},
                                            {"   admission ", "admission"},
                                            {"   queued ", "queued"},
                                            {"   in flight ", "in_flight"}};
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        buf_add_text(out, fields[i][0]);
        add_field(out, model, fields[i][1], 0);
    }
    buf_add_text(out, json_is_true(json_get(model, "trained")) ? "   (trained)\n" : "\n");
}

static bool has_several_models(struct str status)
{
    size_t count = 0;
    for (struct str rest = json_elements(json_get(status, "models")), model; json_next(&rest, NULL, &model);)
        count++;
    return count > 1;
}

static void draw(struct buf *out, struct str status, struct winsize size)
{
    bool several = has_several_models(status);
    for (struct str rest = json_elements(json_get(status, "models")), model; several && json_next(&rest, NULL, &model);)
        add_model(out, model);
    if (several) {
        buf_add_text(out, "\nfor ");
        add_field(out, status, "model", 0);
        buf_add_text(out, ":   ");
    }
    static const char *const headline[][2] = {{"policy ", "policy"},          {"   version ", "version"},
                                              {"   admission ", "admission"}, {"   queued ", "queued"},
                                              {"   in flight ", "in_flight"}, {"\n\nnow: ", "waiting_for"}};
    for (size_t i = 0; i < COUNT_OF(headline); i++) {
        buf_add_text(out, headline[i][0]);
        add_field(out, status, headline[i][1], 0);
    }
    buf_add_char(out, '\n');
    struct str traces = json_get(status, "traces"), wave;
    if (json_given(json_get(traces, "problem"))) {
        buf_add_text(out, "traces: ");
        add_field(out, traces, "problem", 0);
        buf_printf(out, " (%.0f dropped)\n", number(traces, "dropped"));
    }
    for (struct str rest = json_elements(json_get(status, "waves")); json_next(&rest, NULL, &wave);)
        add_wave(out, wave);

    size_t used = 4; /* The table's heading and last line take these. */
    for (struct str rest = buf_str(out), line; size.ws_col && str_next(&rest, '\n', &line);)
        used += 1 + line.len / size.ws_col;
    add_replicas(out, json_get(status, "replicas"), size.ws_row ? size.ws_row - MIN(used, size.ws_row - 1U) : SIZE_MAX,
                 several);
}

static bool show(const struct config *config, bool terminal, struct error *error)
{
    struct buf body = {0}, view = {0};
    struct winsize size = {0};
    if (terminal) {
        ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
        buf_add_text(&view, "\033[H\033[J");
    }
    struct str status = STR_NONE;
    if (fetch(config, STR("/tailgate/v1/status"), FETCH_TIMEOUT_NS, fetch_gather, &body, error) == FETCH_OK)
        status = json_parse(buf_str(&body), error);
    if (status.ptr)
        draw(&view, status, size);
    else if (terminal)
        buf_add_printable(&view, str_from(error->text));
    fputs(buf_text(&view), stdout);
    fflush(stdout);
    buf_free(&body);
    buf_free(&view);
    return status.ptr != NULL;
}

int command_top(struct config *config)
{
    struct error error;
    while (isatty(STDOUT_FILENO)) { /* Only a signal ends this, so it outlasts a daemon that restarts. */
        show(config, true, &error);
        nanosleep(&(struct timespec){(time_t)(config->refresh_ns / SECOND), (long)(config->refresh_ns % SECOND)}, NULL);
    }
    return exit_status(show(config, false, &error), &error);
}
