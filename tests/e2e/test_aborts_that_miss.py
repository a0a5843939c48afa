"""vLLM engines on which an abort may do nothing, and the ranks that each front end takes."""

import itertools
import threading
import time

import pytest
from harness import PATIENCE, VLLM_GENERATE, body_for, receive, wait_for
from scripted import ScriptedEngine, Vllm

DEV_MODE = {"/is_paused": {"is_paused": False}, "/version": {"version": "0.35.0"}}


def ranks(*labels):
    return {"/metrics": b"".join(b'vllm:num_requests_running{engine="%d"} 0\n' % label for label in labels)}


def api_processes(count):
    return {"/server_info": {"vllm_config": {"parallel_config": {"_api_process_count": count}}}}


class SeveralProcesses(Vllm):
    """Connections go to four API processes in turn. Each aborts only its own calls, and says 200 either way."""

    def __init__(self, lab, pages):
        self.turns, self.process_of, self.running, self.lock = itertools.count(), {}, {}, threading.Lock()
        super().__init__(lab, pages={"/server_info": 404} | pages)

    def route(self, call):
        with self.lock:
            if call.socket not in self.process_of:
                self.process_of[call.socket] = next(self.turns) % 4
            process, path = self.process_of[call.socket], call.path
            if path == VLLM_GENERATE:
                self.running[f"generate-tokens-{call.headers['x-request-id']}"] = call
            if path != "/abort_requests":
                return super().route(call)
            for name in call.json["request_ids"] or list(self.running):
                if name in self.running and self.process_of[self.running[name].socket] == process:
                    self.running.pop(name).reply({"choices": [{"finish_reason": "abort", "token_ids": [5, 6]}]})
            return call.reply()


def start(lab, engine, count, headers=None, **settings):
    daemon = lab.daemon([engine], **settings)
    bodies = [body_for(VLLM_GENERATE, [index], 4000) for index in range(count)]
    clients = [daemon.send("POST", VLLM_GENERATE, body, headers and headers(body)) for body in bodies]
    return daemon, clients, [engine.next_call() for _ in bodies]


@pytest.mark.parametrize(
    ("pages", "by_limit"),
    [(api_processes(4), True), ({}, True), (api_processes(1), False)],
    ids=["four", "as many as ranks", "one"],
)
def test_an_engine_with_several_api_processes_is_cut_by_limit(lab, pages, by_limit):
    _, _, [call] = start(lab, SeveralProcesses(lab, ranks(0, 1, 2, 3) | pages), 1)
    assert (call.json["sampling_params"]["max_tokens"] < 4000) == by_limit


@pytest.mark.parametrize("told", [4, 1], ids=["known", "noticed"])
def test_carry_reaches_the_calls_of_every_process(lab, told):
    engine = SeveralProcesses(lab, api_processes(told))
    daemon, clients, _ = start(lab, engine, 8, policy="fcfs")
    assert daemon.sync("1", mode="carry").json["outcome"] == "committed"
    for _ in clients:
        engine.next_call().reply({"choices": [{"finish_reason": "stop", "token_ids": [7]}]})
    assert [receive(client).json["choices"][0]["token_ids"] for client in clients] == [[5, 6, 7]] * 8


def test_an_abort_that_does_not_land_is_noticed(lab):
    engine = ScriptedEngine(lab, "vllm", DEV_MODE | api_processes(1) | ranks(0, 1) | {"/abort_requests": {}})
    daemon, _, [first] = start(lab, engine, 1, cut_after="1ms")
    daemon.await_log("went on with a call that it was told to abort")
    second = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, [9], 4000))
    assert (
        first.json["sampling_params"]["max_tokens"] == 4000 > engine.next_call().json["sampling_params"]["max_tokens"]
    )
    second.close()


def test_an_engine_that_is_slow_to_answer_aborts_is_still_trusted(lab):
    class Backlogged(ScriptedEngine):
        def route(self, call):
            if call.path == "/abort_requests":
                self.released.wait(PATIENCE)
            return super().route(call)

    engine = Backlogged(lab, "vllm", DEV_MODE | api_processes(1) | ranks(0, 1) | {"/abort_requests": {}})
    daemon, clients, _ = start(lab, engine, 1, cut_after="1ms")
    wait_for(lambda: engine.sent("/abort_requests"))
    time.sleep(3.5)  # An engine that answered its aborts would be distrusted by now.
    clients.append(daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, [9], 4000)))
    assert engine.next_call().json["sampling_params"]["max_tokens"] == 4000
    engine.released.set()
    for client in clients:
        client.close()


@pytest.mark.parametrize("own_ids", [False, True], ids=["our ids", "the client's ids"])
def test_an_abort_of_everything_ends_the_calls_of_every_process(lab, own_ids):
    engine = SeveralProcesses(lab, api_processes(4))
    headers = (lambda body: {"X-Request-Id": f"r{body['token_ids'][0]}"}) if own_ids else None
    daemon, clients, _ = start(lab, engine, 8, headers, policy="fcfs")
    assert daemon.post("/abort_requests", {"request_ids": []}).status == 200
    choices = [receive(client).json["choices"][0] for client in clients]
    assert {choice["finish_reason"] for choice in choices} == {"abort"}
    assert own_ids or all(choice["token_ids"] == [5, 6] for choice in choices)


@pytest.mark.parametrize(
    ("release", "route", "by_limit"),
    [("0.24.0", 404, True), ("0.25.1", 404, True), ("0.25.1", {}, False), ("9.0.0", 404, True), ("9.0.0", {}, False)],
)
def test_the_abort_route_is_tried_where_the_release_does_not_promise_it(lab, release, route, by_limit):
    pages = DEV_MODE | api_processes(1) | ranks(0, 1) | {"/version": {"version": release}, "/abort_requests": route}
    engine = ScriptedEngine(lab, "vllm", pages)
    _, _, [call] = start(lab, engine, 1)
    assert (call.json["sampling_params"]["max_tokens"] < 4000) == by_limit
    assert [body["request_ids"] for path, body in engine.posts if "abort" in path] == [["tailgate-probe"]]


def test_an_engine_that_refuses_an_abort_is_cut_by_limit_from_then_on(lab):
    engine = ScriptedEngine(lab, "vllm", DEV_MODE | api_processes(1) | ranks(0, 1) | {"/abort_requests": 403})
    daemon, _, _ = start(lab, engine, 1, cut_after="1ms")
    daemon.await_log("answers an abort with status 403")
    second = daemon.send("POST", VLLM_GENERATE, body_for(VLLM_GENERATE, [9], 4000))
    assert engine.next_call().json["sampling_params"]["max_tokens"] < 4000
    second.close()


@pytest.mark.parametrize(("owner", "sent"), [("vllm", {"0", "1"}), ("vllm-frontend-rs", {"4", "5"})])
def test_each_front_end_gets_the_ranks_that_it_takes(lab, owner, sent):
    _, _, calls = start(lab, ScriptedEngine(lab, owner, ranks(4, 5)), 2, policy="least_in_flight")
    assert {call.headers["x-data-parallel-rank"] for call in calls} == sent
