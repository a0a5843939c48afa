"""Syncs of Dynamo's workers, whose collectives block until every rank has joined."""

import threading

import pytest
from collective import EXTENSION, SYNC, TENSORS, Trainer, words
from harness import receive, wait_for
from outcomes import weights
from scripted.dynamo import Frontend, PlainWorker, SystemWorker

DIALECTS = pytest.mark.parametrize("dialect", [SystemWorker, PlainWorker])


def pair(lab, fabric, dialect=SystemWorker, **settings):
    workers = [dialect(lab, fabric, tp=2), dialect(lab, fabric)]
    frontend = Frontend(lab, workers)
    return workers, frontend, frontend.daemon(**settings)


def result_of(outcome, worker):
    return next(replica["result"] for replica in outcome["replicas"] if replica["url"] == worker.url)


def state_of(daemon, worker):
    return next(replica["state"] for replica in daemon.status["replicas"] if replica["name"] == worker.url)


@pytest.mark.parametrize(
    "dialects", [[SystemWorker], [PlainWorker], [SystemWorker, PlainWorker]], ids=["system", "vllm", "both"]
)
def test_every_method_reaches_a_mixed_fleet(lab, fabric, dialects):
    sizes = [{"tp": 4}, {"tp": 2, "pp": 2}, {"tp": 2, "dp": 3}, {}]
    workers = [dialects[i % len(dialects)](lab, fabric, **size) for i, size in enumerate(sizes)]
    if PlainWorker in dialects:
        workers += [PlainWorker(lab, fabric, tp=2, dp=2, dp_rank=rank, port=2, moe=True) for rank in range(2)]
    gpus = 19 if PlainWorker in dialects else 15
    daemon = Frontend(lab, workers).daemon()
    trainer = Trainer(daemon, fabric)

    def all_hold(version, held):
        assert [(each.words, each.label, each.paused) for each in workers] == [(held, version, False)] * len(workers)
        assert weights(daemon) == {(version, " ".join(held))}

    assert daemon.sync(1).json["outcome"] == "committed"
    all_hold("1", ["/weights/1"])

    assert [group["world_size"] for group in trainer.plan(2)["groups"]] == [1 + gpus]
    assert trainer.sync(2, world_size=1 + gpus)["outcome"] == "committed"
    all_hold("2", words(2))

    assert trainer.sync(3, extension=EXTENSION)["outcome"] == "committed"
    all_hold("3", words(3))
    assert not any(worker.groups for worker in workers)

    extension = {"init": "nixl_init", "update": "nixl_pull", "counts_sender": False}
    reply = daemon.post(SYNC, {"version": 4, "method": "nixl", "transfer_id": "t4", "extension": extension})
    assert reply.json["outcome"] == "committed", reply.body
    all_hold("4", ["t4"])


@pytest.mark.parametrize(("mode", "pause"), [("drain", "wait"), ("keep", "keep")])
def test_the_calls_that_the_system_port_gets(lab, fabric, mode, pause):
    worker = SystemWorker(lab, fabric, tp=2)
    trainer = Trainer(Frontend(lab, [worker]).daemon(), fabric)
    assert trainer.sync(1, mode=mode, buckets=[TENSORS[:1]])["outcome"] == "committed"
    update, unfinished = (
        "update_weights_from_distributed",
        {"weight_version": "unfinished", "reset_prefix_cache": False},
    )
    opened = unfinished | {"weight_version": "update-open"}
    init_info = {"master_address": "trainer", "master_port": 20000, "rank_offset": 1, "world_size": 3}
    update_info = {"names": ["layers.0.weight"], "dtype_names": ["bfloat16"], "shapes": [[8, 4]]}
    assert worker.mutations == [
        ("pause_generation", {"mode": pause, "clear_cache": True}),
        ("init_weights_update_group", {"engine_rpc": "init_weight_transfer_engine", "init_info": init_info}),
        (update, {"engine_rpc": "start_weight_update"} | opened),
        (update, {"engine_rpc": "update_weights", "update_info": update_info} | opened),
        (update, {"engine_rpc": "finish_weight_update"} | unfinished),
        ("flush_cache", {}),
        (update, {"engine_rpc": "check_health", "reset_prefix_cache": False, "weight_version": "1"}),
        ("resume_generation", {}),
    ]


@pytest.mark.parametrize("mode", ["rolling", "carry"])
def test_the_other_modes(lab, fabric, mode):
    _, _, daemon = pair(lab, fabric)
    assert daemon.sync(1, mode=mode).json["outcome"] == "committed"
    assert weights(daemon) == {("1", "/weights/1")}


@pytest.mark.parametrize(
    ("call", "why"), [({"args": ["$rank_offset"]}, "kwargs, not args"), ({"kwargs": {"weight_version": 1}}, "itself")]
)
def test_arguments_that_the_system_port_cannot_pass_stop_the_sync_before_the_pause(lab, fabric, call, why):
    workers, _, daemon = pair(lab, fabric)
    extension = {"init": {"method": "nixl_init"} | call, "update": "nixl_pull", "counts_sender": False}
    reply = daemon.post(SYNC, {"version": 1, "method": "nixl", "transfer_id": "t", "extension": extension})
    assert reply.json["outcome"] == "aborted" and why in reply.error
    assert not any(worker.mutations for worker in workers)


def test_an_error_in_the_body_of_a_200_fences_the_worker_until_the_next_sync(lab, fabric):
    (bad, good), _, daemon = pair(lab, fabric)
    (path := lab.folder / "1.safetensors").write_bytes(b"weights")  # A path that it sees goes to all workers at once.
    bad.faults["/engine/update_weights_from_disk"] = "error"
    reply = daemon.sync(1, path)
    assert reply.json["outcome"] == "partially_committed" and "out of memory" in reply.error
    assert weights(daemon) == {("1", str(path))}
    assert bad.paused and not bad.ranks_asked and state_of(daemon, bad) == "fenced"
    assert daemon.sync(2).json["outcome"] == "committed"
    assert not bad.paused and bad.words == good.words
    assert not any(body.get("engine_rpc") == "finish_weight_update" for _, body in bad.mutations)


def test_an_update_that_was_left_open_is_closed_by_the_next(lab, fabric):
    workers, _, daemon = pair(lab, fabric)
    trainer = Trainer(daemon, fabric)
    workers[0].faults["update_weights"] = "error"
    assert trainer.sync(1)["outcome"] == "failed_needs_restart" and workers[1].updating
    assert trainer.sync(2)["outcome"] == "committed"
    assert weights(daemon) == {("2", " ".join(words(2)))}


def test_a_pause_whose_resume_failed_is_ended_by_a_probe(lab, fabric):
    (first, second), _, daemon = pair(lab, fabric)
    first.faults["/engine/pause_generation"] = "error"
    second.faults["/engine/resume_generation"] = "error"
    assert daemon.sync(1).json["outcome"] == "aborted"
    daemon.await_states("ready", "ready")
    assert not second.paused and not second.faults


@DIALECTS
def test_a_restarted_worker_waits_for_the_current_weights(lab, fabric, dialect):
    (worker, _), frontend, daemon = pair(lab, fabric, dialect)
    trainer = Trainer(daemon, fabric)
    assert trainer.sync(1, keep_groups=True)["outcome"] == "committed"
    worker.restart()
    assert weights(daemon) == {("1", " ".join(words(1)))}
    frontend.await_lists()
    wait_for(lambda: state_of(daemon, worker) == "fenced")
    assert weights(daemon) == {("1", " ".join(words(1)))} and not worker.ranks_asked
    assert trainer.plan(2)["groups"][0]["kept"] is None
    assert trainer.sync(2)["outcome"] == "committed"
    assert weights(daemon) == {("2", " ".join(words(2)))} and worker.ranks_asked


@DIALECTS
def test_a_new_worker_is_caught_up_from_disk(lab, fabric, dialect):
    _, frontend, daemon = pair(lab, fabric, dialect)
    assert daemon.sync(1).json["outcome"] == "committed"
    frontend.workers.append(late := dialect(lab, fabric))
    daemon.await_states("ready", "ready", "ready")
    assert late.words == ["/weights/1"]


RESTARTS = [
    *[(SystemWorker, f"/engine/{name}") for name in ("pause_generation", "update_weights_from_disk", "flush_cache")],
    (SystemWorker, "check_health"),
    (SystemWorker, "/engine/resume_generation"),
    *[(PlainWorker, f"/{name}") for name in ("pause", "collective_rpc", "reset_prefix_cache", "resume")],
]


@pytest.mark.parametrize("tries_first", [True, False], ids=["first", "second"])
@pytest.mark.parametrize("discovery_notices", [True, False])
@pytest.mark.parametrize(("dialect", "after"), RESTARTS)
def test_a_restart_in_a_sync_is_never_given_the_new_version(
    lab, fabric, dialect, after, discovery_notices, tries_first
):
    """The first worker of the fleet tries the checkpoint before the second gets it."""
    workers, frontend, daemon = pair(lab, fabric, dialect, catch_up="off")
    assert [replica["name"] for replica in daemon.status["replicas"]] == [each.url for each in workers]
    worker = workers[0 if tries_first else 1]
    worker.listed = {} if discovery_notices else {"instance_id": worker.id}
    worker.faults[after] = "restart"
    outcome = daemon.sync(1).json
    assert not worker.faults and result_of(outcome, worker) != "updated"
    if discovery_notices:
        assert worker.label in (None, "default") and worker.words == ["initial"]
    worker.listed = {}
    frontend.await_lists()
    aborted = discovery_notices and "pause" in after
    trial_refused = tries_first and not aborted and after == "/engine/pause_generation"  # It is no longer paused.
    moved = not aborted and not trial_refused
    assert outcome["outcome"] == ("partially_committed" if moved else "aborted" if aborted else "failed_needs_restart")
    wait_for(lambda: state_of(daemon, worker) == ("fenced" if moved else "ready"))
    assert weights(daemon) == {("1", "/weights/1") if moved else ("0", "initial")}


def test_no_worker_enters_a_rendezvous_that_one_has_left(lab, fabric):
    """It would wait there until Dynamo kills it."""
    workers, frontend, daemon = pair(lab, fabric)

    def leave_once_paused(_):
        if workers[0].paused:
            frontend.workers = workers[1:]

    frontend.on_list = leave_once_paused
    outcome = Trainer(daemon, fabric).sync(1)
    assert outcome["outcome"] == "aborted" and "does not list it" in outcome["error"]["message"]
    assert [name for name, _ in workers[1].mutations] == ["pause_generation", "resume_generation"]


def test_a_worker_that_dies_in_its_init_aborts_the_sync(lab, fabric):
    (worker, other), _, daemon = pair(lab, fabric)
    worker.faults["init_weight_transfer_engine"] = "hang"
    worker.released.set()
    outcome = Trainer(daemon, fabric).sync(1)
    assert outcome["outcome"] == "unknown_transfer_state"
    daemon.await_log("DYN_RL_INIT_WEIGHTS_TIMEOUT_S")
    assert weights(daemon) == {("0", "initial")} and not other.paused


def test_each_phase_asks_discovery_once_however_many_workers_there_are(lab, fabric):
    frontend = Frontend(lab, [SystemWorker(lab, fabric) for _ in range(5)])
    daemon = frontend.daemon(poll_interval="1h")
    seen = []
    frontend.on_list = lambda _: seen.append([len(worker.mutations) for worker in frontend.workers])
    assert daemon.sync(1).json["outcome"] == "committed"
    assert seen == [[done] * 5 for done in (0, 0, 1, 2, 3, 4)]  # the pin; then pause, load, flush, version, resume


def test_a_list_that_keeps_changing_is_not_pinned(lab, fabric):
    (worker, other), frontend, daemon = pair(lab, fabric, dynamo_timeout="1s")
    frontend.on_list = lambda _: worker.restart()
    frontend.await_lists()
    reply = daemon.sync(1)
    assert reply.json["outcome"] == "aborted" and "could not be pinned" in reply.error and not other.mutations


@pytest.mark.parametrize("trouble", ["outage", "error", "empty", "unknown worker"])
def test_trouble_with_discovery_neither_empties_the_fleet_nor_lets_a_sync_through(lab, fabric, trouble):
    workers, frontend, daemon = pair(lab, fabric, dynamo_timeout="20s")
    assert daemon.sync(1).json["outcome"] == "committed"
    failed = {"error": "probe timed out", "system_url": None, "routes": []}
    if trouble == "outage":
        frontend.on_list = lambda call: call.reply({"error": "discovery_failed"}, 500)
    elif trouble == "error":
        workers[0].listed = failed
    elif trouble == "empty":
        frontend.workers = []
    else:
        frontend.workers.append(SystemWorker(lab, fabric))
        frontend.workers[-1].listed = failed
    frontend.await_lists()
    before = [len(worker.mutations) for worker in workers]
    waiting = daemon.send("POST", SYNC, {"version": 2, "path": "/weights/2"})
    wait_for(lambda: daemon.status["sync"])
    frontend.await_lists(4)
    assert daemon.states == ["dead" if trouble == "empty" else "ready"] * 2
    assert trouble == "empty" or weights(daemon) == {("1", "/weights/1")}
    assert [len(worker.mutations) for worker in workers] == before

    frontend.on_list, frontend.workers, workers[0].listed = lambda _: None, workers, {}
    assert receive(waiting).json["outcome"] == "committed"
    assert weights(daemon) == {("2", "/weights/2")}


def test_a_worker_in_error_is_named_and_can_be_removed(lab, fabric):
    (worker, _), frontend, daemon = pair(lab, fabric, dynamo_timeout="1s")
    worker.listed = {"error": "probe timed out", "system_url": None}
    reply = daemon.sync(1)
    assert reply.json["outcome"] == "aborted" and str(worker.id) in reply.error and "probe timed out" in reply.error
    assert daemon.post("/tailgate/v1/replicas", {"action": "remove", "url": worker.url}).status == 200
    assert daemon.sync(1).json["outcome"] == "committed"
    worker.listed = {}
    frontend.await_lists()
    daemon.await_states("ready")
    worker.restart()
    daemon.await_states("ready", "ready")


@pytest.mark.parametrize("passes", [True, False])
def test_an_outage_after_the_transfer_is_waited_out_or_fails_the_sync(lab, fabric, passes):
    workers, frontend, daemon = pair(lab, fabric, dynamo_timeout="20s" if passes else "1s")
    failures = threading.Semaphore(3 if passes else 10**6)
    frontend.on_list = lambda call: (
        workers[0].words != ["initial"] and failures.acquire(False) and call.reply(status=503)
    )
    assert daemon.sync(1).json["outcome"] == ("committed" if passes else "failed_needs_restart")
    assert [worker.label for worker in workers] == ["1" if passes else "unfinished"] * 2
    assert daemon.states == ["ready" if passes else "fenced"] * 2


@DIALECTS
def test_after_a_crash_the_version_and_the_doubt_are_known(lab, fabric, dialect):
    (bad, good), frontend, daemon = pair(lab, fabric, dialect, catch_up="off")
    frontend.workers.append(restarted := dialect(lab, fabric))
    daemon.await_states("ready", "ready", "ready")
    bad.faults["/engine/flush_cache" if dialect is SystemWorker else "/reset_prefix_cache"] = "fail"
    assert daemon.sync(1).json["outcome"] == "partially_committed"
    daemon.process.kill()
    restarted.restart()
    daemon = frontend.daemon(catch_up="off")
    wait_for(lambda: [state_of(daemon, each) for each in (bad, good, restarted)] == ["fenced", "ready", "fenced"])
    assert weights(daemon) == {("1", "/weights/1")} and not bad.ranks_asked + restarted.ranks_asked


@pytest.mark.parametrize("route", ["pause_generation", "update_weights_from_disk"])
def test_a_refusal_at_the_system_port_fences_nothing(lab, fabric, route):
    workers, _, daemon = pair(lab, fabric)
    for worker in workers:
        worker.faults[f"/engine/{route}"] = "forbidden"
    assert daemon.sync(1).json["outcome"] == "aborted"
    daemon.await_states("ready", "ready")
    assert not any(worker.paused for worker in workers)
