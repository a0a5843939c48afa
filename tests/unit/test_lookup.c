/* The pool for name lookups, with a stand-in for getaddrinfo(), so that no name server is asked. */
#include "net/lookup.h"
#include "tests/unit/test.h"

#include <netdb.h>
#include <netinet/in.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>

static sem_t slow_begun, slow_may_end, never;
static atomic_int queries;
static struct event_base *base;

/* Names that begin with "slow" wait to be let go, "unknown" fails, and all others are 127.0.0.1. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved. */
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **list)
{
    (void)service, (void)hints;
    static _Thread_local struct sockaddr_in address;
    static _Thread_local struct addrinfo entry;
    queries++;
    if (str_starts(str_from(name), "slow")) {
        sem_post(&slow_begun);
        sem_wait(strcmp(name, "slow-for-ever") == 0 ? &never : &slow_may_end);
    }
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    entry = (struct addrinfo){.ai_family = AF_INET, .ai_addr = (void *)&address, .ai_addrlen = sizeof address};
    *list = &entry;
    return strcmp(name, "unknown") == 0 ? EAI_NONAME : 0;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved. */
void freeaddrinfo(struct addrinfo *list)
{
    (void)list;
}

struct asker {
    struct lookup *lookup;
    int answers, port;
    struct error error;
};

static void on_done(void *arg, const struct addresses *found, const struct error *error)
{
    struct asker *asker = arg;
    assert_null(asker->lookup);
    asker->answers++;
    asker->port = found->count ? ntohs(((const struct sockaddr_in *)&found->items[0].storage)->sin_port) : 0;
    asker->error = *error;
}

static void ask(struct asker *asker, const char *name, int port)
{
    struct endpoint endpoint = {.port = (uint16_t)port};
    snprintf(endpoint.host, sizeof endpoint.host, "%s", name);
    *asker = (struct asker){0};
    lookup_start(&asker->lookup, base, &endpoint, on_done, asker);
}

static void await(const struct asker *asker)
{
    while (asker->lookup)
        event_base_loop(base, EVLOOP_ONCE);
}

TEST(a_slow_name_takes_one_thread_and_holds_up_no_other)
{
    static struct asker slow[100], quick, unknown;
    queries = 0;
    for (int i = 0; i < 100; i++)
        ask(&slow[i], "slow", 1000 + i);
    sem_wait(&slow_begun);
    ask(&quick, "quick", 80);
    ask(&unknown, "unknown", 80);
    await(&quick);
    await(&unknown);
    assert_int_equal(quick.port, 80);
    assert_string_equal(quick.error.text, "");
    assert_contains(unknown.error.text, "cannot resolve unknown");
    lookup_cancel(&slow[0].lookup);
    sem_post(&slow_may_end);
    for (int i = 1; i < 100; i++) {
        await(&slow[i]);
        assert_int_equal(slow[i].port, 1000 + i);
    }
    assert_int_equal(slow[0].answers, 0);
    assert_int_equal(queries, 3);
}

TEST(names_beyond_the_pool_wait_and_are_skipped_if_cancelled)
{
    static struct asker slow[8], skipped, last;
    queries = 0;
    for (int i = 0; i < 8; i++) {
        char name[] = {'s', 'l', 'o', 'w', (char)('0' + i), 0};
        ask(&slow[i], name, 80);
        sem_wait(&slow_begun);
    }
    ask(&skipped, "skipped", 80);
    ask(&last, "last", 80);
    lookup_cancel(&skipped.lookup);
    for (int i = 0; i < 8; i++)
        lookup_cancel(&slow[i].lookup);
    for (int i = 0; i < 8; i++)
        sem_post(&slow_may_end);
    await(&last);
    assert_int_equal(queries, 9);
}

TEST(a_lack_of_descriptors_is_an_error_like_any_other)
{
    struct rlimit limit;
    struct asker asker;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    ask(&asker, "quick", 80);
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_int_equal(asker.answers, 0);
    await(&asker);
    assert_contains(asker.error.text, "cannot resolve quick");
}

/* The query is never let go, so this program would hang if anything waited for it. */
TEST(the_process_exits_while_a_query_hangs)
{
    struct asker asker;
    ask(&asker, "slow-for-ever", 80);
    sem_wait(&slow_begun);
    lookup_cancel(&asker.lookup);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_slow_name_takes_one_thread_and_holds_up_no_other),
                                       cmocka_unit_test(a_lack_of_descriptors_is_an_error_like_any_other),
                                       cmocka_unit_test(names_beyond_the_pool_wait_and_are_skipped_if_cancelled),
                                       cmocka_unit_test(the_process_exits_while_a_query_hangs)};
    sem_init(&slow_begun, 0, 0);
    sem_init(&slow_may_end, 0, 0);
    sem_init(&never, 0, 0);
    base = loop_new(false);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    event_base_free(base);
    return failures;
}
