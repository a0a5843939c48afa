"""What a user sees when `auto` holds turns back: the status, the limits on a hold, and clients that give up."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from harness import VLLM_GENERATE, lasting, receive, wait_for

AGENTS, TURNS, RESULT_TOKENS = 48, 10, 600


def crowded(lab, **settings):
    engine = lab.engine(speed=10, kv_tokens=40000)
    return lab.daemon([engine], poll_interval="50ms", **settings)


@contextmanager
def agents(daemon, patience=None):
    """Plays episodes until the block ends. With `patience`, an agent gives up on a turn after so many seconds."""
    stop, episodes = threading.Event(), count(1)

    def play_episode():
        context = [next(episodes)] * 1000
        for turn in range(TURNS):
            body = {"token_ids": context, "sampling_params": {"max_tokens": 1000}}
            connection = daemon.send("POST", VLLM_GENERATE, body, lasting(40 + 10 * turn))
            if patience:
                connection.sock.settimeout(patience)
            reply = receive(connection)
            assert reply.status == 200, reply.body
            context = context + reply.json["choices"][0]["token_ids"] + [7] * RESULT_TOKENS
            if stop.wait(0.01):
                return

    def play():
        while not stop.is_set():
            try:
                play_episode()
            except TimeoutError:
                assert patience

    with ThreadPoolExecutor(AGENTS) as pool:
        players = [pool.submit(play) for _ in range(AGENTS)]
        try:
            yield
        finally:
            stop.set()
        for player in players:
            player.result()


def await_withheld(daemon):
    return wait_for(lambda: (status := daemon.status)["episodes"]["withheld"] and status["in_flight"] and status)


def test_the_status_says_what_is_held_and_why(lab):
    daemon = crowded(lab)
    assert daemon.status["episodes"]["withheld_because"] is None
    with agents(daemon):
        status = await_withheld(daemon)
    episodes = status["episodes"]
    assert episodes["withheld"] <= status["queued"] and episodes["hold_limit_seconds"] == 240
    assert 0 <= episodes["longest_withheld_seconds"] < 240 and episodes["return_share"] > 0.5
    assert "open episodes fill the KV caches" in episodes["withheld_because"]
    assert f"{episodes['withheld']} turns are held back because open episodes fill" in status["waiting_for"]
    daemon.await_status(queued=0, in_flight=0)


def test_a_sync_lets_withheld_turns_run_and_none_fails(lab):
    daemon = crowded(lab)
    with agents(daemon):
        await_withheld(daemon)
        sync = daemon.post("/tailgate/v1/sync", {"version": "1", "method": "disk", "path": "/weights/1"})
        assert sync.json["outcome"] == "committed"
        await_withheld(daemon)


def test_a_hold_ends_at_its_limit(lab):
    daemon = crowded(lab, episode_hold="100ms")
    with agents(daemon):
        wait_for(lambda: daemon.status["episodes"]["holds_that_met_the_limit"])


def test_a_hold_is_at_most_half_of_the_queue_timeout(lab):
    daemon = crowded(lab, queue_timeout="60s")
    with agents(daemon):
        assert await_withheld(daemon)["episodes"]["hold_limit_seconds"] == 30


def test_clients_that_time_out_while_held_are_named_and_shorten_the_hold(lab):
    daemon = crowded(lab)
    with agents(daemon, patience=1.5):
        daemon.await_log("tailgate had held that turn back")
        wait_for(lambda: daemon.status["episodes"]["hold_limit_seconds"] < 1.5, "a shorter hold")
