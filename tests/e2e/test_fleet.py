"""Detection, health, back-pressure, and engines that fail under a request."""

import signal
from collections import Counter

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, VLLM_GENERATE, body_for, free_port, lasting, receive, wait_for
from http_stub import SAMPLE, STREAM_HEAD, chunk
from scripted import ScriptedEngine

PLAIN = body_for(CHAT)


def outcomes(record):
    return [placement["outcome"] for placement in record["placements"]]


@pytest.mark.parametrize(("dialect", "route"), [("vllm", VLLM_GENERATE), ("sglang", SGLANG_GENERATE), ("sglang", CHAT)])
def test_each_rank_is_a_replica(lab, dialect, route):
    engine = lab.engine(dialect=dialect, ranks=3, slots=2, kv_tokens=50_000, faults="stall")
    daemon = lab.daemon([engine])
    found = [(r["name"], r["url"], r["kind"], r["slots"], r["kv_tokens"]) for r in daemon.status["replicas"]]
    assert found == [(f"{engine.url}#{rank}", engine.url, dialect, 2, 50_000) for rank in range(3)]
    clients = [daemon.send("POST", route, body_for(route, top={"routed_dp_rank": 0})) for _ in range(8)]
    daemon.await_status(in_flight=6, queued=2)
    wait_for(lambda: engine.state["calls"] == [2, 2, 2])
    engine.fault("")
    served = Counter(receive(client).headers["X-Tailgate-Replica"] for client in clients)
    assert [served[f"{engine.url}#{rank}"] for rank in range(3)] == engine.state["calls"]


def test_capacity_of_an_older_vllm_that_fronts_part_of_a_deployment(lab):
    metrics = b"""# HELP vllm:num_requests_running x
vllm:num_requests_running{engine="4",model_name="a\\"},b"} 3.0
vllm:num_requests_running{engine="5",model_name="m"} 7.0
vllm:num_requests_waiting_by_reason{engine="5",reason="x"} 99.0
vllm:cache_config_info{block_size="16",engine="4",kv_cache_size_tokens="None",num_gpu_blocks="1000"} 1.0
"""
    daemon = lab.daemon([ScriptedEngine(lab, "vllm", {"/metrics": metrics})])
    wait_for(lambda: daemon.status["replicas"][0]["running"] is not None)
    found = [(r["kv_tokens"], r["slots"], r["running"], r["waiting"]) for r in daemon.status["replicas"]]
    assert found == [(8000, 256, 3, None), (8000, 256, 7, None)]


def test_detection_can_be_overridden(lab):
    engine = ScriptedEngine(lab, "somebody")
    daemon = lab.daemon([f"{engine.url}?kind=sglang&slots=3&ranks=2&kv_tokens=900"])
    assert [(r["kind"], r["slots"], r["kv_tokens"]) for r in daemon.status["replicas"]] == [("sglang", 3, 900)] * 2


def test_a_route_goes_only_to_engines_that_speak_it_and_blocks_no_other(lab):
    vllm, sglang = lab.engine(slots=1, faults="stall"), lab.engine(dialect="sglang")
    daemon = lab.daemon([vllm, sglang])
    waiting = [daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE)) for _ in range(3)]
    daemon.await_status(queued=2)
    assert daemon.post(SGLANG_GENERATE, body_for(SGLANG_GENERATE)).headers["X-Tailgate-Replica"] == sglang.url
    vllm.fault("")
    assert {receive(client).headers["X-Tailgate-Replica"] for client in waiting} == {vllm.url}


@pytest.mark.parametrize(
    ("dialect", "stop", "start", "state"),
    [
        ("vllm", "/pause?mode=keep", "/resume", "paused"),
        ("vllm", "/pause?mode=wait", "/resume", "paused"),
        ("vllm", "/sleep", "/wake_up", "asleep"),
        ("sglang", "/pause_generation", "/continue_generation", "paused"),
    ],
)
def test_requests_wait_for_a_paused_or_sleeping_engine(lab, dialect, stop, start, state):
    engine = lab.engine(dialect=dialect)
    daemon = lab.daemon([engine])
    engine.post(stop)
    daemon.await_states(state)
    client = daemon.send("POST", CHAT, PLAIN)
    daemon.await_status(queued=1)
    assert state in daemon.status["waiting_for"] and daemon.get("/health").status == 200
    assert engine.state["calls"] == [0]
    engine.post(start)
    assert receive(client).status == 200


def test_an_engine_may_start_after_the_daemon(lab):
    port = free_port()
    daemon = lab.daemon([f"http://127.0.0.1:{port}"])
    client = daemon.send("POST", CHAT, PLAIN)
    daemon.await_status(queued=1)
    assert daemon.states == ["dead"] and daemon.get("/v1/models").status == 503
    lab.engine(listen=port)
    assert receive(client).status == 200


def test_with_no_usable_replica_requests_fail_in_the_end_and_say_why(lab):
    url = f"http://127.0.0.1:{free_port()}"
    reply = lab.daemon([url], hold_timeout="100ms").post(CHAT, PLAIN)
    assert reply.status == 503 and all(
        part in reply.error for part in (url, "dead", "refused", "TAILGATE_HOLD_TIMEOUT")
    )


def test_a_4xx_is_the_requests_fault(lab):
    daemon = lab.daemon(lab.engines(1))
    replies = daemon.post_all(CHAT, [body_for(CHAT, max_tokens=10**6)] * 20)
    assert {(reply.status, reply.json["error"]["code"]) for reply in replies} == {(400, "simulated")}
    assert daemon.states == ["ready"]
    assert {(r["status"], len(r["placements"])) for r in daemon.traces(kind="request")} == {(400, 1)}


@pytest.mark.parametrize("fault", ["busy", "rate_limit"])
def test_429_and_503_are_back_pressure(lab, fault):
    daemon = lab.daemon([lab.engine(faults=f"{fault}:5")], retries=0)
    assert daemon.post(CHAT, PLAIN).status == 200
    [record] = daemon.traces(kind="request")
    assert (outcomes(record), record["redraws"]) == (["refused"] * 5 + ["stop"], 0)


def test_a_replica_that_pushes_back_is_busy_for_as_long_as_it_asks(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine])
    client = daemon.send("POST", CHAT, PLAIN)
    engine.next_call().reply(status=503, headers=b"Retry-After: 20\r\n")
    daemon.await_states("busy")
    client.close()


def test_a_replica_that_only_ever_refuses_does_not_hang_a_request(lab):
    reply = lab.daemon([lab.engine(faults="busy")], hold_timeout="200ms").post(CHAT, PLAIN)
    assert (reply.status, reply.json["error"]["code"]) == (503, "simulated")


def test_a_500_from_a_healthy_engine_is_passed_on(lab):
    engine = lab.engine(faults="error:1")
    assert lab.daemon([engine]).post(CHAT, PLAIN).status == 500
    assert engine.state["calls"] == [0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("how", ["killed", "answers 500", "falls silent"])
def test_a_request_outlives_its_engine(lab, how, stream):
    doomed, other = lab.engine(faults="stall"), lab.engine()
    other.post("/pause?mode=keep")
    daemon = lab.daemon([doomed, other], probe_timeout="500ms", engine_timeout="750ms")
    client = daemon.send("POST", CHAT, body_for(CHAT, stream=stream))
    wait_for(lambda: doomed.state["generations"] == 1)
    other.post("/resume")
    if how == "killed":
        doomed.process.kill()
    elif how == "answers 500":
        doomed.fault("stall,dead")
    else:
        doomed.process.popen.send_signal(signal.SIGSTOP)
    reply = receive(client)
    assert (reply.status, reply.complete, reply.headers["X-Tailgate-Replica"]) == (200, True, other.url)
    [record] = daemon.traces(kind="request")
    assert record["redraws"] == 1 and record["placements"][0]["replica"] == doomed.url
    daemon.await_states("dead", "ready")


def test_placing_again_is_bounded(lab):
    daemon = lab.daemon([lab.engine(faults="drop")], retries=2)
    reply = daemon.post(CHAT, PLAIN)
    assert reply.status == 502 and "TAILGATE_RETRIES" in reply.error
    [record] = daemon.traces(kind="request")
    assert [outcome for outcome in outcomes(record) if outcome != "stale_connection"] == ["lost", "lost", "error"]


def test_a_pooled_connection_that_has_just_closed_is_no_failure(lab):
    engine = ScriptedEngine(lab, "vllm")
    daemon = lab.daemon([engine], retries=0, poll_interval="1h")
    client = daemon.send("POST", CHAT, PLAIN)
    engine.next_call().reply(SAMPLE)
    receive(client)
    client = daemon.send("POST", CHAT, PLAIN)
    engine.next_call().finish(close=True)
    engine.next_call().reply(SAMPLE)
    assert receive(client).status == 200


@pytest.mark.parametrize(
    "partial",
    [b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"cho', b'HTTP/1.0 200 OK\r\n\r\n{"cho', b"garbage\r\n\r\n"],
)
def test_half_a_reply_never_reaches_the_client(lab, partial):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine]).send("POST", CHAT, PLAIN)
    engine.next_call().finish(partial, close=True)
    engine.next_call().reply(SAMPLE)
    assert receive(client).json == SAMPLE


def test_a_stream_that_cannot_be_resumed_breaks_visibly(lab):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine]).send("POST", CHAT, body_for(CHAT, stream=True))
    engine.next_call().finish(STREAM_HEAD + chunk(b'data: {"a":1}\n\ndata: {"ha'), close=True)
    reply = receive(client)
    assert not reply.complete and engine.generations.empty()
    assert reply.frames[0] == {"a": 1} and "middle of the stream" in reply.frames[1]["error"]["message"]


def test_silence_alone_does_not_end_a_running_request(lab):
    engine = lab.engine(faults="stall")
    daemon = lab.daemon([engine], probe_timeout="500ms")
    client = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS), lasting(7))
    wait_for(lambda: engine.state["generations"] == 1)
    engine.fault("stall,hang")
    daemon.await_states("busy")
    daemon.await_states("dead")
    engine.fault("")
    assert receive(client).json["usage"]["completion_tokens"] == 7
    assert outcomes(daemon.traces(kind="request")[0]) == ["stop"]
    daemon.await_states("ready")


def test_an_engine_whose_core_is_busy_is_not_dead(lab):
    engine = ScriptedEngine(lab, "vllm", {"/is_paused": {}})
    daemon = lab.daemon([engine], probe_timeout="500ms")
    client, call = daemon.send("POST", CHAT, PLAIN), engine.next_call()
    engine.pages["/is_paused"] = None
    wait_for(lambda: len(engine.unanswered) > 5)
    call.reply(SAMPLE)
    assert receive(client).status == 200 and daemon.states == ["ready"]


@pytest.mark.parametrize(
    ("message", "status", "redraws"),
    [
        ("The request queue is full.", 200, 0),
        ("Retracted under decode memory pressure", 200, 1),
        ("Request running timeout reached.", 503, 0),
    ],
)
def test_not_every_503_of_sglang_is_back_pressure(lab, message, status, redraws):
    engine = ScriptedEngine(lab, "sglang")
    daemon = lab.daemon([engine])
    client = daemon.send("POST", CHAT, PLAIN)
    engine.next_call().reply({"message": message}, 503)
    if status == 200:
        engine.next_call().reply(SAMPLE)
    assert (receive(client).status, daemon.traces(kind="request")[0]["redraws"]) == (status, redraws)


def test_sglang_that_stays_not_ready_is_asked_for_its_health(lab):
    engine = ScriptedEngine(lab, "sglang", {"/ready": 503, "/health": None})
    daemon = lab.daemon([engine], probe_timeout="100ms")
    client = daemon.send("POST", CHAT, PLAIN)
    assert wait_for(lambda: engine.unanswered)[0].target == "/health"
    client.close()


def test_a_stream_that_loses_only_its_end_mark_is_whole(lab):
    engine = ScriptedEngine(lab, "vllm")
    client = lab.daemon([engine]).send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, stream=True))
    frame = b'data: {"choices":[{"finish_reason":"stop","token_ids":[2]}]}\n\n'
    engine.next_call().finish(STREAM_HEAD + chunk(frame), close=True)
    reply = receive(client)
    assert reply.complete and reply.body == frame + b"data: [DONE]\n\n"
