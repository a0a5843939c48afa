/*
 * One run of the simulation: the real daemon, among simulated engines, clients, a trainer and an operator, on a
 * simulated clock. The seed decides everything.
 *
 * Version N names the weights N. A token is `weights * POSITIONS + position`, so it shows what really made it.
 */
#pragma once

#include "dispatch/daemon.h"
#include "sync/managed/driver.h"

#define MAX_NODES 5
#define MAX_SYNCS 64
#define FIRST_PORT 9000
#define BUCKETS 3
#define POSITIONS 100
#define PROMPT_TOKENS 2

/* The daemon's settings. A phase may outlast an idle connection, as it does with the defaults. */
#define POLL_NS SECOND
#define PROBE_TIMEOUT_NS (500 * MILLISECOND)
#define PHASE_TIMEOUT_NS (6 * SECOND)
#define DRAIN_TIMEOUT_NS (3 * SECOND)

/* The linker sends the product's calls of `name` to the function that is declared with this. */
#define IN_PLACE_OF(name) __asm__("__wrap_" #name)
#define ORIGINAL(name) __asm__("__real_" #name)

/* What a token shows instead of a version. */
enum { HALF_LOADED = 90, STALE_CACHE, MIXED_EXPERTS, DUMMY_WEIGHTS, NO_WEIGHTS };

enum dialect { VLLM = 1, SGLANG = 2 };
enum means { BY_DISK, BY_NCCL, BY_EXTENSION, MEANS };

/* What befalls one call to an engine. */
enum call_fault {
    NO_FAULT,
    CALL_FAILURE,
    CALL_BUSY,
    CALL_REFUSAL,    /* It is turned away at the door, as for want of a key. */
    CALL_SWALLOWED,  /* no effect, and no reply */
    CALL_HANG,       /* nor any other, until the engine is restarted */
    CALL_LATE,       /* it takes effect after its deadline */
    CALL_REPLY_LOST, /* it takes effect, and the connection breaks */
    CALL_SILENCE,    /* it takes effect, and no reply comes */
    CALL_RESTART,
    CALL_RESTART_AFTER,
    CALL_FAULTS
};

/* What is fixed for a run. */
struct setup {
    enum sync_mode mode;
    enum means means;
    unsigned dialects;
    enum escalation escalation;
    uint32_t max_staleness;
    bool require_sync, keep_groups, streams_buckets, reports_sent, one_folder, hides_folder, slow_tokens;
};

struct world {
    uint64_t seed, random, now_ns;
    bool verbose, failed, over;
    const char *folder;
    struct setup setup;

    struct daemon *daemon; /* NULL while it is down */
    bool killed;           /* what it still does, as it is taken apart, has no effect */
    uint64_t daemon_due_ns;

    struct buf state_file;
    int published; /* the version in the marker file */
    uint64_t disk_stuck_until_ns, disk_full_until_ns;

    bool calm;          /* no further fault comes */
    uint32_t disturbed; /* faults that have come */
    int committed;      /* the last version that a caller was told of */

    struct past_sync {
        int version;
        uint64_t began_ns;
        bool ended, advanced;
        enum sync_outcome outcome;
    } syncs[MAX_SYNCS]; /* of callers */
    size_t sync_count;
};

extern struct world world;

/* world.c */
uint64_t random_below(uint64_t limit);
uint64_t random_between(uint64_t least, uint64_t most);
bool one_in(uint64_t count);
void note(const char *format, ...) PRINTF_LIKE(1, 2);

/* Ends the run as failed. */
void violation(const char *format, ...) PRINTF_LIKE(1, 2);

/* What the runs as a whole must have seen, or their checks were idle. */
enum sight {
    SIGHT_OUTCOME, /* one for each */
    SIGHT_CATCH_UP = SIGHT_OUTCOME + SYNC_OUTCOMES,
    SIGHT_EXACT_SPANS,
    SIGHT_ESTIMATED_SPANS,
    SIGHT_CARRIED_BY_ESCALATION,
    SIGHT_ENDED_BY_ESCALATION,
    SIGHT_EARLIER_ON_OLD,
    SIGHT_LATER_ON_NEW,
    SIGHT_GROUP_REUSED,
    SIGHT_UNFENCED,
    SIGHT_ABORTED_IN_TRANSFER,
    SIGHTS
};
extern uint64_t sightings[SIGHTS];

/* host.c: the clock, and the daemon's host. */
void later(uint64_t delay_ns, void (*act)(void *arg), void *arg);
void host_step(void);
void host_kill_daemon(void);
void host_check_no_timers(void);
void host_reset(void);

/* front.c: calls to the daemon. They stay in memory until the run ends. */
struct http_exchange {
    struct link link;
    struct http_message request;
    const struct http_handler *handler;
    void *arg;
    bool released; /* the daemon is done with it */

    void (*heard)(struct http_exchange *exchange); /* more of the reply, or its end; may be NULL */
    void *owner;
    enum { EXCHANGE_OPEN, EXCHANGE_ANSWERED, EXCHANGE_BROKEN, EXCHANGE_DAEMON_GONE, EXCHANGE_LEFT } state;
    int status;
    struct buf headers, body;
    bool news_due;
};

struct http_exchange *front_post(const char *path, const char *body, void (*heard)(struct http_exchange *exchange),
                                 void *owner);
struct str front_header(const struct http_exchange *exchange, const char *name);
void front_leave(struct http_exchange *exchange);
void front_sever(void);
size_t front_open_count(void);
void front_reset(void);

/* clients.c */
void clients_send(void *unused);
void clients_send_some(uint64_t within_ns);
void clients_check_order(void);
void clients_reset(void);

/* trainer.c */
void trainer_start(void);
int trainer_checkpoint_at(struct str path);
void trainer_leave(void);
void trainer_repeat(void);
void trainer_give_up(void);
void trainer_stall(void);

/* faults.c. Each cell is one fault, at one step of one mode. */
size_t faults_cell_count(void);
void faults_plan(void);
void faults_on_phase(enum sync_phase phase);
void faults_between_syncs(void);
void faults_operate(const char *action, size_t node);

/* NULL if some run has hit it. */
const char *faults_missed(size_t cell);

/* watch.c: the checks that hold at every moment, and at the end. */
void watch(void);
void watch_the_end(void);
void watch_reset(void);
