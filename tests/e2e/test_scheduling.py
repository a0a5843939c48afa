"""The scheduler's choices as they reach an engine. tests/unit has the policies in detail."""

import json

import pytest
from harness import COMPLETIONS, body_for, lasting, receive, wait_for
from real_servers import Redis

LENGTHS = {"short": 10, "long": 90, "middle": 40}


def run_wave(daemon, engine, headers=lambda name: {}):
    """Queues two samples of each prompt behind a pause, and returns the groups in order of admission."""
    engine.post("/pause?mode=keep")
    daemon.await_states("paused")
    clients = []
    for prompt, (name, length) in enumerate(LENGTHS.items()):
        for _ in range(2):
            hints = lasting(length) | {"X-Tailgate-Group": name} | headers(name)
            clients.append(daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [prompt, 7]), hints))
            daemon.await_status(queued=len(clients))
    engine.post("/resume")
    assert {receive(client).status for client in clients} == {200}
    return [record["group"] for record in daemon.traces(kind="request")[-6:]]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fcfs", "short short long long middle middle"),
        ("history_lfs", "short short long long middle middle"),
        ("lfs", "short long middle long middle short"),
        ("oracle_probe_lfs", "short long middle long middle short"),
        ("predicted_lfs", "middle middle short short long long"),
        ("exact_length_lpt", "long long middle middle short short"),
    ],
)
def test_each_policy_orders_a_single_engine(lab, policy, expected):
    engine, predicted = lab.engine(), {"middle": 300, "short": 200, "long": 100}
    daemon = lab.daemon([engine], policy=policy, max_inflight=1)
    order = run_wave(
        daemon,
        engine,
        lambda name: {"X-Tailgate-Predicted-Tokens": predicted[name], "X-Tailgate-Exact-Tokens": LENGTHS[name]},
    )
    assert order == expected.split()


@pytest.mark.parametrize("store", ["files", "redis"])
def test_history_orders_the_next_wave_even_after_a_restart(lab, store):
    engine = lab.engine()
    settings = {"policy": "history_lfs", "max_inflight": 1} | (
        {"redis_url": Redis(lab).url} if store == "redis" else {}
    )
    daemon = lab.daemon([engine], **settings)
    run_wave(daemon, engine)
    daemon.process.stop()
    daemon = lab.daemon([engine], **settings)
    daemon.await_status(history_prompts=3)
    assert run_wave(daemon, engine) == ["long", "long", "middle", "middle", "short", "short"]
    first = daemon.traces(kind="request")[6]
    assert (first["wave"], first["predicted_tokens"], first["predicted_by"]) == ("2", 90, "history")


@pytest.mark.parametrize(
    ("policy", "header"),
    [
        ("predicted_lfs", "X-Tailgate-Predicted-Tokens"),
        ("oracle_probe_lfs", "X-Tailgate-Exact-Tokens"),
        ("exact_length_lpt", "X-Tailgate-Exact-Tokens"),
    ],
)
def test_a_policy_names_the_hint_that_it_needs(lab, policy, header):
    reply = lab.daemon(lab.engines(1), policy=policy).post(COMPLETIONS, body_for(COMPLETIONS))
    assert reply.status == 400 and header in reply.error


@pytest.mark.parametrize(
    ("settings", "spread"),
    [
        ({"policy": "least_in_flight"}, [5, 5]),
        ({}, [3, 3]),
        ({"max_inflight": 2}, [2, 2]),
        ({"max_inflight_total": 2}, [1, 1]),
    ],
)
def test_caps(lab, settings, spread):
    engines = lab.engines(2, slots=3, faults="stall")
    daemon = lab.daemon(engines, **{"policy": "fcfs"} | settings)
    clients = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)) for _ in range(10)]
    daemon.await_status(in_flight=sum(spread), queued=10 - sum(spread))
    wait_for(lambda: [engine.state["generations"] for engine in engines] == spread)
    for engine in engines:
        engine.fault("")
    assert {receive(client).status for client in clients} == {200}
    daemon.await_status(in_flight=0, queued=0)


def test_a_later_turn_rejoins_its_wave_which_is_still_one_record(lab):
    daemon = lab.daemon(lab.engines(1), wave_gap="10ms")
    first = daemon.post(COMPLETIONS, body_for(COMPLETIONS, [5, 6], return_token_ids=True), lasting(20))
    daemon.await_waves(1)
    daemon.post(COMPLETIONS, body_for(COMPLETIONS, [8, 9]), lasting(20))
    daemon.await_waves(2)
    conversation = [5, 6, *first.json["choices"][0]["token_ids"], 77]
    daemon.post(COMPLETIONS, json_without_spaces(body_for(COMPLETIONS, conversation)), lasting(20))
    wait_for(lambda: any(wave["revision"] == 2 for wave in daemon.traces(kind="wave")))
    one, other, two = daemon.traces(kind="request")
    assert (two["wave"], two["group"], two["later_turn"]) == (one["wave"], one["group"], True) and other["wave"] != one[
        "wave"
    ]
    assert sorted((wave["wave"], wave["requests"]) for wave in daemon.traces(kind="wave")) == [("1", 2), ("2", 1)]


def json_without_spaces(body):
    return json.dumps(body, separators=(",", ":")).encode()
