"""What slime and miles expect of SGLang's router besides routing: a key for each worker, and /engine_metrics."""

import subprocess

import pytest
from harness import COMPLETIONS, body_for, program, wait_for
from outcomes import served
from own_updates import succeed
from scripted import Sglang


class KeyedSglang(Sglang):
    """It wants its key on every route, and repeats whatever it is sent in its errors."""

    def __init__(self, lab, key):
        self.key = key
        super().__init__(lab, info={"api_key": key})

    def reply_to(self, call):
        given = call.headers.get("authorization")
        if given != f"Bearer {self.key}" or call.path in self.refusals:
            return self.refusals.get(call.path, 401), {"error": f"turned away with {given}"}
        return super().reply_to(call)


def keys_seen(engine):
    return {call.headers.get("authorization") for call in engine.received}


@pytest.mark.parametrize("settings", [{}, {"engine_token": "for-all"}], ids=["alone", "beside a common key"])
def test_a_workers_key_goes_to_it_alone_and_shows_nowhere(lab, settings):
    first, second, plain = KeyedSglang(lab, "secret-1"), KeyedSglang(lab, "secret-2"), Sglang(lab)
    daemon = lab.daemon([], **settings)
    daemon.headers = {"Authorization": "Bearer from-the-client"}
    replies = [
        daemon.post("/workers", {"url": first.url, "api_key": first.key}),
        daemon.post(f"/add_worker?url={second.url}&api_key={second.key}", None),
        daemon.post("/workers", {"url": plain.url, "api_key": None}),
    ]
    daemon.await_states(*["ready"] * 3)
    wait_for(lambda: len(served(daemon)) == 3, "every worker to serve")
    succeed(daemon, "/flush_cache")
    assert daemon.sync(1).status == 200
    replies += [daemon.get("/server_info") for _ in range(3)]

    first.refusals |= {"/flush_cache": 500, COMPLETIONS: 500}
    replies.append(daemon.post("/flush_cache"))
    assert "turned away with Bearer ********" in replies[-1].error
    ask = body_for(COMPLETIONS, top={"model": "m"})
    wait_for(lambda: replies.extend(daemon.post_all(COMPLETIONS, [ask] * 6)) or "status 500: {" in str(daemon.status))
    pages = ["/workers", "/metrics", "/engine_metrics", "/tailgate/v1/status", "/tailgate/v1/traces"]
    replies += [daemon.get(page) for page in pages]
    daemon.process.stop()

    assert (keys_seen(first), keys_seen(second)) == ({"Bearer secret-1"}, {"Bearer secret-2"})
    assert keys_seen(plain) == ({"Bearer for-all"} if settings else {None, "Bearer from-the-client"})
    files = [path.read_bytes() for path in daemon.state_dir.rglob("*") if path.is_file()]
    for text in [daemon.process.log.encode(), *files, *(reply.body for reply in replies)]:
        assert b"secret-" not in text


def test_a_key_is_given_again_after_a_restart_of_the_daemon(lab):
    engine, daemon = KeyedSglang(lab, "secret"), lab.daemon([])
    succeed(daemon, ("/workers", {"url": engine.url, "api_key": "wrong"}))
    wait_for(lambda: "refuses the api_key" in str(daemon.status["replicas"]), "the cause")
    succeed(daemon, registration := ("/workers", {"url": engine.url, "api_key": engine.key}))
    daemon.await_states("ready")
    assert daemon.sync(1).status == 200
    daemon.process.kill()
    daemon = lab.daemon([])
    assert daemon.states == ["dead"] and "register it with its api_key" in str(daemon.status["replicas"])
    succeed(daemon, registration)
    assert served(daemon) == {(engine.url, "1", "/weights/1")}


def test_a_key_that_cannot_go_into_a_header_is_refused_without_being_repeated(lab):
    engine, daemon = Sglang(lab), lab.daemon([])
    for key in ["secret\r\nX-Other: 1", "secret key", "secret\0", "secreté", "secret" * 1000, 7, ["secret"]]:
        reply = daemon.post("/workers", {"url": engine.url, "api_key": key})
        assert reply.status == 400 and "api_key" in reply.error and "secret" not in reply.error
    assert not daemon.states and not engine.received


PAGE = """\
# HELP sglang:num_running_reqs Running requests.
# TYPE sglang:num_running_reqs gauge
sglang:num_running_reqs{{model_name="a:b",tp_rank="0"}} {count}
# A remark.
# HELP sglang:e2e_request_latency_seconds Latency.
# TYPE sglang:e2e_request_latency_seconds histogram
sglang:e2e_request_latency_seconds_bucket{{le="+Inf"}} {count}
sglang:e2e_request_latency_seconds_count {count}
sglang:e2e_request_latency_seconds_sum NaN
<html>not a series</html>
"""


def test_engine_metrics_has_each_workers_series_under_its_address(lab):
    engines = [Sglang(lab, pages={"/metrics": PAGE.format(count=count).encode()}) for count in (3, 4)]
    daemon = lab.daemon([*engines, Sglang(lab)])  # The last was started without metrics.
    first, second = (f'worker_addr="{engine.url}"' for engine in engines)
    reply = daemon.get("/engine_metrics")
    lines = reply.body.decode().splitlines()
    assert reply.headers["Content-Type"].startswith("text/plain") and len(lines) == 12
    assert lines[:4] == [
        *PAGE.splitlines()[:2],
        f'sglang:num_running_reqs{{{first},model_name="a:b",tp_rank="0"}} 3',
        f'sglang:num_running_reqs{{{second},model_name="a:b",tp_rank="0"}} 4',
    ]
    assert f"sglang:e2e_request_latency_seconds_count{{{second}}} 4" in lines
    check = subprocess.run([program("promtool"), "check", "metrics"], input=reply.body, capture_output=True)
    assert check.returncode in (0, 3), check.stderr  # The second is for names that it dislikes, such as with a colon.
    assert lab.daemon([], state_dir=lab.folder / "empty").get("/engine_metrics").body == b""
