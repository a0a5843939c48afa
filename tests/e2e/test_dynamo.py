"""Discovery of Dynamo's workers, and generation through its frontend."""

import pytest
from collective import Fabric
from harness import CHAT, COMPLETIONS, VLLM_GENERATE, body_for, free_port, receive, run, wait_for
from http_stub import STREAM_HEAD, chunk
from scripted import ScriptedEngine
from scripted.dynamo import Frontend, PlainWorker, SystemWorker, completion, frame

PIN = "x-dynamo-worker-instance-id"
WITH_IDS = {"nvext": {"extra_fields": ["completion_token_ids"]}}
DONE = chunk(b"data: [DONE]\n\n") + chunk(b"")


@pytest.fixture
def worker(lab):
    return SystemWorker(lab, Fabric(lab))


@pytest.fixture
def frontend(lab, worker):
    return Frontend(lab, [worker], scripted=True)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"dynamo_url": "http://127.0.0.1:2", "engines": "http://127.0.0.1:1"}, "both set"),
        ({"dynamo_frontend": "http://127.0.0.1:2"}, "needs TAILGATE_DYNAMO_URL"),
        ({"dynamo_url": "http://127.0.0.1:2?kind=vllm"}, "hold for every worker"),
        ({"dynamo_url": "https://127.0.0.1:2"}, "TLS"),
    ],
)
def test_settings_that_stop_start_up(tmp_path, settings, why):
    result = run("serve", listen=0, state_dir=tmp_path, **settings)
    assert result.returncode != 0 and why in result.stderr


def test_the_frontend_gives_the_capacity_unless_the_url_does(lab, frontend):
    frontend.figures |= {"total_kv_blocks": 100, "kv_cache_block_size": 16}
    daemon = frontend.daemon()
    (replica,) = daemon.status["replicas"]
    assert (replica["kind"], replica["slots"], replica["kv_tokens"]) == ("dynamo", 7, 1600)
    assert [(model["id"], model["max_model_len"]) for model in daemon.get("/v1/models").json["data"]] == [("m", 4096)]
    other = frontend.daemon("/v1/rl/workers?slots=3&ranks=2", state_dir=lab.folder / "other")
    assert [replica["slots"] for replica in other.status["replicas"]] == [3, 3]


def test_each_data_parallel_rank_is_pinned_by_its_number_in_the_deployment(lab):
    fabric = Fabric(lab)
    workers = [PlainWorker(lab, fabric, dp=2), PlainWorker(lab, fabric, dp=4, dp_rank=3), SystemWorker(lab, fabric)]
    frontend = Frontend(lab, workers, scripted=True)
    daemon = frontend.daemon(replicas=4, policy="least_in_flight")
    theirs = {"X-Dynamo-Worker-Instance-ID": "1", "X-DP-Rank": "9", "X-Dynamo-Request-Priority": "5"}
    waiting = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, prompt=[i]), theirs) for i in range(4)]
    calls = [frontend.next_call() for _ in waiting]
    expected = {(workers[0].id, "0"), (workers[0].id, "1"), (workers[1].id, "3"), (workers[2].id, None)}
    assert {(int(call.headers[PIN]), call.headers.get("x-dynamo-dp-rank")) for call in calls} == expected
    for call in calls:
        assert "x-dp-rank" not in call.headers and call.headers["x-dynamo-request-priority"] == "5"
        call.reply(completion(int(call.headers[PIN]), "a"))
    assert [receive(each).status for each in waiting] == [200] * 4


def test_the_body_gains_only_the_question_of_who_answered(frontend, worker):
    daemon = frontend.daemon()
    for route, given, sent in [
        (CHAT, None, {"extra_fields": ["worker_id"]}),
        (COMPLETIONS, {}, {"extra_fields": ["worker_id"]}),
        (COMPLETIONS, {"extra_fields": [], "cache_salt": "s"}, {"extra_fields": ["worker_id"], "cache_salt": "s"}),
        (COMPLETIONS, {"extra_fields": ["timing"]}, {"extra_fields": ["timing", "worker_id"]}),
        (COMPLETIONS, {"extra_fields": ["worker_id"]}, {"extra_fields": ["worker_id"]}),
    ]:
        body = body_for(route, top={"nvext": given})
        waiting, call = daemon.send("POST", route, body), frontend.next_call()
        assert call.json == body | {"nvext": sent}
        call.reply(completion(worker.id, "a"))
        assert receive(waiting).status == 200
    assert daemon.post(VLLM_GENERATE, body_for(VLLM_GENERATE)).status == 404


@pytest.mark.parametrize("stray", ["decoded elsewhere", "prefilled elsewhere", "unnamed"])
def test_a_reply_that_may_be_another_workers_is_never_passed_on(frontend, worker, stray):
    daemon = frontend.daemon(retries=1)
    reply = completion(worker.id - 1 if stray == "decoded elsewhere" else worker.id, "stale")
    reply["nvext"]["worker_id"]["prefill_worker_id"] = worker.id - 1
    reply["nvext"] = None if stray == "unnamed" else reply["nvext"]
    for second in (completion(worker.id, "fresh"), reply):
        waiting = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
        frontend.next_call().reply(reply)
        frontend.next_call().reply(second)
        got = receive(waiting)
        assert b"stale" not in got.body and got.status == (502 if second is reply else 200)
    assert ("DYN_DISABLE_FRONTEND_NVEXT" if stray == "unnamed" else "another worker") in got.error


@pytest.mark.parametrize("ends", [True, False])
def test_a_stream_that_moves_to_another_worker_goes_on_from_its_last_good_token(frontend, worker, ends):
    waiting = frontend.daemon().send("POST", COMPLETIONS, body_for(COMPLETIONS, [1], 9, stream=True, top=WITH_IDS))
    frames = frame(completion(worker.id, "a", None, [5])) + frame(completion(worker.id - 1, "stale", "stop", [6]))
    frontend.next_call().finish(STREAM_HEAD + chunk(frames) + DONE * ends)
    call = frontend.next_call()
    assert call.json["prompt"] == [1, 5]
    call.finish(STREAM_HEAD + chunk(frame(completion(worker.id, "b", "stop", [7]))) + DONE)
    got = receive(waiting).frames
    assert [(each["choices"][0]["text"], each["nvext"]["completion_token_ids"]) for each in got] == [
        ("a", [5]),
        ("b", [7]),
    ]


def test_a_generation_that_asks_for_its_ids_is_cut_and_joined(frontend, worker):
    daemon = frontend.daemon(cut_every=2)
    waiting = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [1], 9, top=WITH_IDS))
    for prompt, text, finish, ids in [([1], "ab", "length", [5, 6]), ([1, 5, 6], "c", "stop", [7])]:
        call = frontend.next_call()
        assert call.json == body_for(COMPLETIONS, prompt, 2, top={"nvext": call.json["nvext"]})
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        call.reply(completion(worker.id, text, finish, ids) | {"usage": usage})
    usage = {"prompt_tokens": 1, "completion_tokens": 3}
    assert receive(waiting).json == completion(worker.id, "abc", "stop", [5, 6, 7]) | {"usage": usage}

    for top, why in [
        ({}, "nvext.extra_fields lacks completion_token_ids"),
        ({"nvext": WITH_IDS["nvext"] | {"token_data": [1]}}, "field nvext"),
        ({"nvext": {"extra_fields": ["completion_token_ids", "timing"]}}, "field nvext"),
    ]:
        waiting, call = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [1], 9, top=top)), frontend.next_call()
        assert call.json["max_tokens"] == 9
        call.reply(completion(worker.id, "a"))
        assert receive(waiting).status == 200
        assert daemon.traces(kind="request")[-1]["whole_because"] == why


@pytest.mark.parametrize(("status", "message"), [(400, "Invalid request"), (404, "Model not found"), (500, "Internal")])
def test_an_error_that_stands_for_a_worker_that_has_gone_is_not_the_clients(lab, frontend, worker, status, message):
    daemon = frontend.daemon(poll_interval="1h")
    waiting, call = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)), frontend.next_call()
    worker.restart()
    frontend.workers.append(other := SystemWorker(lab, worker.fabric))
    call.reply({"message": message, "code": status}, status)
    call = frontend.next_call()
    assert int(call.headers[PIN]) in (worker.id, other.id)
    call.reply(completion(int(call.headers[PIN]), "a"))
    assert receive(waiting).status == 200


@pytest.mark.parametrize(
    ("status", "message", "calls"),
    [(400, "Validation: n", 1), (400, "Invalid request", 3), (404, "?", 1), (500, "?", 1)],
)
def test_other_errors_are(frontend, status, message, calls):
    waiting = frontend.daemon(retries=2).send("POST", COMPLETIONS, body_for(COMPLETIONS))
    for _ in range(calls):
        frontend.next_call().reply({"message": message}, status)
    reply = receive(waiting)
    assert (reply.status, reply.json) == (status, {"message": message})


def test_an_overloaded_frontend_is_asked_again(frontend, worker):
    waiting = frontend.daemon(retries=0).send("POST", COMPLETIONS, body_for(COMPLETIONS))
    frontend.next_call().reply(status=529)
    frontend.next_call().reply(completion(worker.id, "a"))
    assert receive(waiting).status == 200


@pytest.mark.parametrize("trouble", ["does not serve its model", "does not answer"])
def test_a_frontend_that_cannot_be_used_is_named(lab, frontend, trouble):
    frontend.figures = {}
    url = f"http://127.0.0.1:{free_port()}" if "answer" in trouble else frontend.url
    daemon = lab.daemon([], dynamo_url=frontend.url, dynamo_frontend=url, hold_timeout="100ms")
    daemon.await_states("dead")
    reply = daemon.post(COMPLETIONS, body_for(COMPLETIONS))
    assert reply.status == 503 and trouble in reply.error and frontend.generations.empty()


def test_a_request_does_not_wait_for_ever_on_a_silent_frontend(frontend, worker):
    daemon = frontend.daemon(probe_timeout="300ms", engine_timeout="100ms", retries=10)
    waiting, _ = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)), frontend.next_call()
    figures, frontend.figures = frontend.figures, None
    daemon.await_status(queued=1)
    frontend.figures = figures
    frontend.next_call().reply(completion(worker.id, "a"))
    assert receive(waiting).status == 200


def test_doctor_asks_discovery_the_frontend_and_each_allowed_worker(lab, frontend, worker):
    settings = {"dynamo_url": frontend.url, "dynamo_frontend": frontend.url, "state_dir": lab.folder}
    frontend.workers.append(PlainWorker(lab, worker.fabric))
    sound = run("doctor", **settings)
    assert sound.returncode == 0 and "its system port" in sound.stdout and "vLLM's own routes" in sound.stdout

    frontend.workers.append(outsider := SystemWorker(lab, worker.fabric, host="127.0.0.2"))
    frontend.figures, worker.faults["/engine/liveness_probe"] = {}, "error"
    broken = run("doctor", **settings)
    assert broken.returncode == 1 and not outsider.received and not worker.mutations
    assert all(why in broken.stdout for why in ("127.0.0.2 is not allowed", "out of memory", "does not serve m"))
    frontend.on_list = lambda call: call.reply(status=404)
    assert "DYN_ENABLE_RL" in run("doctor", **settings).stdout


def test_a_worker_that_is_unlisted_and_dead_leaves(lab, frontend, worker):
    daemon = frontend.daemon()
    frontend.workers = []
    daemon.await_states("dead")
    wait_for(
        lambda: worker.faults.update({"/engine/liveness_probe": "error"}) or not daemon.states
    )  # each strikes once
    frontend.workers = [worker]
    daemon.await_states("ready")


@pytest.mark.parametrize("dialect", [SystemWorker, PlainWorker])
def test_a_host_off_the_allowlist_gets_no_call_and_no_credentials(lab, frontend, worker, dialect):
    frontend.workers.append(outsider := dialect(lab, worker.fabric, host="127.0.0.2"))
    worker.listed = {"system_url": worker.url.replace("127.0.0.1", "localhost") + "/"}
    daemon = frontend.daemon(replicas=1, engine_token="secret", dynamo_timeout="1s")
    daemon.await_log("the host 127.0.0.2 is not allowed")
    reply = daemon.sync(1)
    assert reply.json["outcome"] == "aborted" and "TAILGATE_ALLOWED_HOSTS" in reply.error
    assert daemon.states == ["ready"] and not outsider.received
    assert {call.headers["authorization"] for call in worker.received} == {"Bearer secret"}

    allowed = frontend.daemon(allowed_hosts="127.0.0.2/32", state_dir=lab.folder / "other")
    assert allowed.sync(1).json["outcome"] == "committed" and outsider.words == ["/weights/1"]


def test_a_worker_that_cannot_be_used_is_named_and_not_called(lab, frontend, worker):
    frontend.workers = []
    daemon = frontend.daemon()
    daemon.await_log("lists no workers")
    address = worker.url.removeprefix("http://")
    bad_urls = [
        f"{worker.url}/v1",
        f"{worker.url}?kind=llama",
        f"{worker.url}#a",
        f"http://u:hunter2@{address}",
        address,
    ]
    for listed, why in [
        *[({"system_url": url}, "its system_url is refused: it is not a bare origin") for url in bad_urls],
        ({"admin_base_url": f"https://{address}"}, "its admin_base_url is refused: tailgate does not speak TLS"),
        ({"system_url": f"{worker.url}\r\nX: y"}, "its system_url is refused"),
        ({"system_url": None}, "it advertises no admin URL"),
        ({"routes": ["liveness_probe"]}, "it lacks the route get_weight_version"),
        ({"component": "prefill"}, "it is a prefill worker"),
        ({"model": None}, "it has registered no model"),
    ]:
        frontend.workers = []
        frontend.await_lists()
        worker.restart()
        worker.listed, frontend.workers = listed, [worker]
        daemon.await_log(f"the worker {worker.id} cannot be used: {why}")
    twin = SystemWorker(lab, worker.fabric)
    twin.listed = {"system_url": worker.url}
    frontend.on_list = lambda call: call.reply({"workers": [twin.entry(), twin.entry() | {"instance_id": 1}]})
    daemon.await_log("another worker advertises")
    assert not daemon.states and not worker.received and "hunter2" not in daemon.process.log


def test_a_list_that_cannot_be_read_changes_nothing(lab, frontend, worker):
    daemon = frontend.daemon(dynamo_timeout="1s")
    elsewhere, entry = ScriptedEngine(lab), worker.entry()
    moved = f"Location: {elsewhere.url}/v1/rl/workers\r\n".encode()
    for answer, why in [
        (lambda call: call.reply(status=307, headers=moved), "a redirect, which is not followed"),
        (lambda call: call.reply(status=404), "DYN_ENABLE_RL"),
        (lambda call: call.reply(b"<html>"), "no list of workers"),
        (lambda call: call.reply({"protocol_version": 2, "workers": []}), "protocol 2"),
        (lambda call: call.reply({"workers": [entry | {"instance_id": 2**64}]}), "no 64-bit whole number"),
        (lambda call: call.reply({"workers": [entry, entry]}), f"lists the worker {worker.id} twice"),
        (lambda call: call.reply({"workers": [entry, entry | {"instance_id": 1, "model": "judge"}]}), "?model=NAME"),
        (lambda call: call.reply(b" " * (17 << 20) + b'{"workers":[]}'), "exceeds the limit"),
        (lambda call: True, "no reply in time"),
    ]:
        frontend.on_list = answer
        daemon.await_log(why)
        assert daemon.states == ["ready"]
    assert not elsewhere.received


def test_a_workers_redirect_is_not_followed(lab, frontend, worker):
    elsewhere, mover = ScriptedEngine(lab), ScriptedEngine(lab)
    mover.reply_to = lambda call: call.reply(status=308, headers=f"Location: {elsewhere.url}/\r\n".encode())
    worker.listed = {"system_url": mover.url}
    assert frontend.daemon().states == ["dead"] and not elsewhere.received


def test_the_url_picks_one_of_several_models(lab, frontend, worker):
    frontend.workers.append(judge := SystemWorker(lab, worker.fabric))
    judge.listed = {"model": "judge"}
    daemon = frontend.daemon("?model=m", replicas=1)
    assert daemon.sync(1).json["outcome"] == "committed" and not judge.received
