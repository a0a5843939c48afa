#include "dispatch/routes/own/engine_metrics.h"

#include "base/hash.h"
#include "base/json/write.h"
#include "engines/fanout.h"
#include "protocol/prometheus.h"

#include <stdlib.h>

#define SCRAPE_TIMEOUT_NS (2 * SECOND) /* prime-rl gives up after 5 s */
#define MAX_PAGE_BYTES (32 * MIB)

struct scrape {
    struct http_exchange *exchange;
    struct fanout fanout;
    struct buf text;
    bool by_worker; /* It is for /engine_metrics. */
};

/* The format wants a family's series together, and its comments once. */
struct family {
    struct link link;
    const struct admin_call *first;
    struct buf comments, series;
};

struct families {
    struct map by_name;
    struct list in_order;
};

static struct family *family_of(struct families *families, struct str name, const struct admin_call *call)
{
    struct family *family = map_get(&families->by_name, hash_str(name, 0));
    if (!family) {
        family = mem_zalloc(sizeof *family);
        family->first = call;
        map_put(&families->by_name, hash_str(name, 0), family);
        list_append(&families->in_order, &family->link);
    }
    return family;
}

/* The label is the replica's number in this daemon. A series that names no rank goes under the engine's first. */
static void add_series(const struct engine *engine, const struct series *series, struct buf *out)
{
    struct str own = series_label(series, "engine"), labels = series->labels;
    uint64_t rank = engine->capabilities.first_rank_label;
    if ((own.ptr && !str_to_u64(own, &rank)) || rank - engine->capabilities.first_rank_label >= engine->rank_count)
        return;
    uint32_t id = engine->ranks[rank - engine->capabilities.first_rank_label]->replica->id;
    buf_add_str(out, series->name);
    buf_add_char(out, '{');
    if (own.ptr) {
        size_t at = (size_t)(own.ptr - labels.ptr);
        buf_add_str(out, str_slice(labels, 0, at));
        buf_add_u64(out, id);
        buf_add_str(out, str_slice(labels, at + own.len, labels.len));
    } else {
        buf_printf(out, "engine=\"%u\"%s", id, labels.len ? "," : "");
        buf_add_str(out, labels);
    }
    buf_add_text(out, "} ");
    buf_add_str(out, series->value);
    buf_add_char(out, '\n');
}

/* A label's value escapes a URL as JSON does. A series that names its worker already is left as it is. */
static void add_worker_series(const struct engine *engine, const struct series *series, struct buf *out)
{
    buf_add_str(out, series->name);
    buf_add_char(out, '{');
    if (!series_label(series, "worker_addr").ptr) {
        buf_add_text(out, "worker_addr=");
        json_quote(out, str_from(engine->url));
        buf_add_text(out, series->labels.len ? "," : "");
    }
    buf_add_str(out, series->labels);
    buf_add_text(out, "} ");
    buf_add_str(out, series->value);
    buf_add_char(out, '\n');
}

static bool forwards_metrics(const struct engine *engine)
{
    return engine->capabilities.kind && engine->capabilities.kind->forwarded_metrics;
}

/* One bad line would make a scraper drop the whole page. */
static bool is_sound(const struct series *series)
{
    char *value = str_dup(series->value), *end;
    (void)strtod(value, &end);
    bool is_number = end > value && !*end;
    free(value);
    return is_number && series->name.len && str_is_alnum_or(series->name, "_:");
}

static void add_engine(struct families *families, const struct admin_call *call, bool by_worker)
{
    const char *prefix = by_worker ? "" : call->engine->capabilities.kind->forwarded_metrics;
    struct str declared = STR_NONE;
    struct series series;
    for (struct str rest = buf_str(&call->reply.body), line; str_next(&rest, '\n', &line);) {
        struct str words = line;
        if ((str_skip(&words, "# HELP ") || str_skip(&words, "# TYPE ")) && str_starts(words, prefix)) {
            str_next(&words, ' ', &declared);
            struct family *family = family_of(families, declared, call);
            if (family->first == call) {
                buf_add_str(&family->comments, line);
                buf_add_char(&family->comments, '\n');
            }
        } else if (!str_starts(line, "#") && prometheus_next(&line, prefix, &series) && is_sound(&series)) {
            bool belongs = declared.len && series.name.len >= declared.len &&
                           str_equal(str_slice(series.name, 0, declared.len), declared);
            (by_worker ? add_worker_series : add_series)(
                call->engine, &series, &family_of(families, belongs ? declared : series.name, call)->series);
        }
    }
}

static void scrape_free(void *arg)
{
    struct scrape *scrape = arg;
    fanout_clear(&scrape->fanout);
    buf_free(&scrape->text);
    free(scrape);
}

static void on_scraped(void *arg)
{
    struct scrape *scrape = arg;
    struct families families = {0};
    FOR_EACH_CALL (call, &scrape->fanout)
        if (!call->problem && (scrape->by_worker || forwards_metrics(call->engine)))
            add_engine(&families, call, scrape->by_worker);
    LIST_FOR_EACH (family, &families.in_order, struct family, link) {
        buf_add_str(&scrape->text, buf_str(&family->comments));
        buf_add_str(&scrape->text, buf_str(&family->series));
        buf_free(&family->comments);
        buf_free(&family->series);
        free(family);
    }
    map_free(&families.by_name);
    http_reply(scrape->exchange, 200, STR("Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"),
               buf_str(&scrape->text));
    scrape_free(scrape);
}

static void scrape_start(struct daemon *daemon, struct http_exchange *exchange, struct buf own, bool by_worker)
{
    static const struct http_handler handler = {.gone = scrape_free};
    struct scrape *scrape = mem_zalloc(sizeof *scrape);
    *scrape = (struct scrape){.exchange = exchange, .text = own, .by_worker = by_worker};
    fanout_init(&scrape->fanout, daemon->base, on_scraped, scrape);
    bool wanted = !str_is(query_get(http_request_of(exchange), "engines"), "false");
    FOR_EACH_ENGINE (engine, daemon->fleet)
        if (engine_is_there(engine) && (by_worker ? !engine->retired : wanted && forwards_metrics(engine)))
            fanout_add(&scrape->fanout, engine);
    http_accept(exchange, &handler, scrape);
    fanout_start(&scrape->fanout, &(struct fanout_request){.method = "GET",
                                                           .target = STR("/metrics"),
                                                           .timeout_ns = SCRAPE_TIMEOUT_NS,
                                                           .max_reply_bytes = MAX_PAGE_BYTES,
                                                           .repeatable = true});
}

void engine_metrics_reply(struct daemon *daemon, struct http_exchange *exchange, struct buf own)
{
    scrape_start(daemon, exchange, own, false);
}

void engine_metrics_route(struct daemon *daemon, struct http_exchange *exchange)
{
    scrape_start(daemon, exchange, (struct buf){0}, true);
}
