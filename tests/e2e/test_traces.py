"""Records, the two stores, and the ways of reading them."""

import csv
import io
import json
import os
import pty
import resource
import shutil
import signal
import socket
import subprocess
import time

import msgpack
import pytest
from dumps import SAMPLE_V1, page_data, read_records
from harness import (
    CHAT,
    COMPLETIONS,
    ROOT,
    TAILGATE,
    body_for,
    clean_environment,
    free_port,
    lasting,
    program,
    receive,
    run,
    wait_for,
)
from real_servers import Redis

pytestmark = pytest.mark.threads

PLAIN = body_for(COMPLETIONS)
HOSTILE = "=cmd|\"<script>alert(1)</script>'\\"


def generate(daemon, count):
    assert {reply.status for reply in daemon.post_all(COMPLETIONS, [PLAIN] * count, 8)} == {200}


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_request_record_tells_its_story_and_no_text(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine], trace_decisions=1)
    body = {"messages": [{"role": "user", "content": "a secret question"}], "max_tokens": 30}
    hints = {"X-Tailgate-Wave": "step 3", "X-Tailgate-Group": "g", "X-Tailgate-Predicted-Tokens": "17"}
    reply = daemon.post(CHAT, body, hints | lasting(500))
    [wave] = daemon.await_waves(1)
    [record] = daemon.traces(kind="request")
    expected = {"format": 1, "wave": "step 3", "group": "g", "replica": engine.url, "version": "0", "output_tokens": 30}
    expected |= {
        "prompt_tokens": reply.json["usage"]["prompt_tokens"],
        "predicted_tokens": 17,
        "finish_reason": "length",
    }
    assert record.items() >= expected.items() and record["queued"] <= record["admitted"] < record["ended"]
    assert wave.items() >= {"wave": "step 3", "requests": 1, "truncations": 1, "output_tokens": 30}.items()
    assert wave["straggler"]["serial"] == record["serial"] and 0 < wave["lower_bound_seconds"] <= wave["wall_seconds"]
    [decision] = daemon.traces(kind="decision")
    assert [candidate["replica"] for candidate in decision["candidates"]] == [decision["replica"]] == [engine.url]
    stored = b"".join(path.read_bytes() for path in daemon.state_dir.rglob("*") if path.is_file())
    assert b"secret" not in stored and reply.json["choices"][0]["message"]["content"][:12].encode() not in stored


@pytest.mark.parametrize(
    ("dialect", "measured"),
    [
        ("vllm", {"running", "waiting", "kv_usage", "generated_tokens", "preemptions"}),
        ("sglang", {"running", "waiting", "kv_usage", "preemptions"}),
    ],
)
def test_steps_follow_changes_and_polls_and_say_what_was_measured(lab, dialect, measured):
    engine = lab.engine(dialect=dialect, faults="stall", slots=8)
    daemon = lab.daemon([engine])
    clients = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, [1] * size)) for size in (10, 30)]
    poll = wait_for(lambda: [s for s in daemon.traces(kind="step") if s["cause"] == "poll" and s["waiting"] == 2])[0]
    assert set(poll["measured"]) == measured and poll["late_seconds"] > 0 and poll["running"] == 0
    change = [step for step in daemon.traces(kind="step") if step["cause"] == "change"][-1]
    assert (
        change.items()
        >= {"running": 2, "context_sum": 40, "context_min": 10, "context_max": 30, "measured": []}.items()
    )
    engine.fault("")
    assert {receive(client).status for client in clients} == {200}
    assert [step for step in daemon.traces(kind="step") if step["cause"] == "change"][-1]["running"] == 0


def test_polls_that_fall_due_while_the_daemon_is_stopped_are_counted_not_caught_up(lab):
    daemon = lab.daemon(lab.engines(1), poll_interval="10ms")
    wait_for(lambda: daemon.traces(kind="step"))
    daemon.process.popen.send_signal(signal.SIGSTOP)
    subprocess.run(["sleep", "0.3"], check=True)
    daemon.process.popen.send_signal(signal.SIGCONT)
    assert wait_for(lambda: [step for step in daemon.traces(kind="step") if step["missed_polls"] >= 20])


@pytest.mark.parametrize(("level", "kinds"), [("no_steps", {"request", "wave"}), ("off", set())])
def test_records_can_be_switched_off(lab, level, kinds):
    daemon = lab.daemon(lab.engines(1), trace=level)
    generate(daemon, 2)
    wait_for(lambda: daemon.metric("tailgate_waves_total") == 1)
    assert {record["kind"] for record in daemon.traces()} == kinds


@pytest.mark.parametrize("store", ["files", "redis"])
def test_filters_and_formats_agree_between_the_route_and_the_command(lab, store):
    engines = lab.engines(2)
    settings = {"state_dir": lab.folder / "state"} | ({"redis_url": Redis(lab).url} if store == "redis" else {})
    daemon = lab.daemon(engines, policy="least_in_flight", **settings)
    for wave in ("a", HOSTILE):
        for _ in range(4):
            daemon.post(COMPLETIONS, PLAIN, {"X-Tailgate-Wave": wave, "X-Tailgate-Group": HOSTILE})
    daemon.await_waves(2)
    requests = daemon.traces(kind="request")
    assert daemon.traces(kind="request", wave=HOSTILE) == requests[4:] and requests[4]["group"] == HOSTILE
    assert daemon.traces(kind="request", replica=engines[1].url) == requests[1::2]
    assert (
        daemon.traces(kind="request", since=requests[2]["time"] - 2e-6, until=requests[5]["time"] + 2e-6)
        == requests[2:6]
    )
    assert daemon.traces(kind="request", since="1h") == requests and not daemon.traces(
        until="2020-01-01T00:00:00+01:00"
    )
    assert {record["kind"] for record in daemon.traces(wave="a")} == {"request", "step", "wave"}

    def fetch(form):
        return daemon.get(f"/tailgate/v1/traces?format={form}&kind=request,wave").body

    assert [record["id"] for record in list(msgpack.Unpacker(io.BytesIO(fetch("msgpack"))))[:8]] == [
        r["id"] for r in requests
    ]
    assert [row["group"] for row in csv.DictReader(io.StringIO(fetch("csv").decode()))][:8] == ["'" + HOSTILE] * 8
    assert json.loads(fetch("perfetto"))["traceEvents"]
    for page in (fetch("html"), daemon.get("/tailgate/").body):
        assert b"<script>alert" not in page and len(page_data(page)["waves"]) == 2

    arguments = ["trace", "--kind", "request", "--wave", HOSTILE]
    assert lines(run(*arguments, url=daemon.url).stdout) == requests[4:]
    daemon.process.stop()
    assert lines(run(*arguments, **settings).stdout) == requests[4:]


def test_an_unknown_format_or_filter_lists_the_choices(lab):
    daemon = lab.daemon([])
    for query, choice in {
        "format=xml": "perfetto",
        "kind=x": "decision",
        "colour=red": "replica",
        "since=soon": "Unix",
    }.items():
        reply = daemon.get(f"/tailgate/v1/traces?{query}")
        assert reply.status == 400 and choice in reply.error
    result = run("trace", "--format", "xml")
    assert result.returncode == 2 and "perfetto" in result.stderr


def test_a_stalled_dump_holds_up_nothing_and_is_whole_in_the_end(lab):
    traces = lab.folder / "state" / "traces"
    traces.mkdir(parents=True)
    (traces / "00000001.msgpack").write_bytes(SAMPLE_V1.read_bytes() * 1000)
    daemon = lab.daemon(lab.engines(1))
    reader, leaver = (daemon.send("GET", "/tailgate/v1/traces?kind=request,step&until=1h") for _ in range(2))
    leaver.getresponse().close()
    leaver.close()
    generate(daemon, 20)
    assert len(daemon.traces(kind="request", since="10m", until="0s")) == 20
    expected = [record for record in read_records(SAMPLE_V1) if record["kind"] in ("request", "step")]
    assert receive(reader).body.count(b"\n") == 1000 * len(expected)


def test_files_rotate_within_their_bound(lab):
    daemon = lab.daemon(lab.engines(1), trace_max_size="64KiB")
    generate(daemon, 300)
    serials = sorted(record["serial"] for record in daemon.traces(kind="request"))
    daemon.process.stop()
    files = list((daemon.state_dir / "traces").iterdir())
    assert len(files) > 4 and 32 * 1024 < sum(file.stat().st_size for file in files) <= 64 * 1024
    assert serials[-1] == 300 and serials[0] > 100


def test_a_torn_record_loses_only_itself(lab):
    engines = lab.engines(1)
    daemon = lab.daemon(engines, trace="no_steps", wave_gap="1h")
    generate(daemon, 5)
    before = daemon.traces()
    daemon.process.kill()
    [segment] = (daemon.state_dir / "traces").iterdir()
    segment.write_bytes(segment.read_bytes()[:-9])
    (daemon.state_dir / "history.msgpack").write_bytes(b"\xde\x00\x07\xa6form")
    daemon = lab.daemon(engines, trace="no_steps")
    generate(daemon, 1)
    after = daemon.traces(kind="request")
    assert after[:4] == before[:4] and len(after) == 5
    daemon.process.stop()
    assert "passed over 1 torn" in run("trace", state_dir=daemon.state_dir).stderr
    assert lab.daemon(engines).status["history_prompts"] == 1


def test_a_full_disk_costs_traces_and_no_generation(lab):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    daemon = lab.daemon(lab.engines(1), popen={"preexec_fn": limit_files})
    generate(daemon, 100)
    wait_for(lambda: daemon.status["traces"]["dropped"] > 50)
    daemon.await_log("File too large")


def test_two_daemons_cannot_share_a_folder(lab):
    daemon = lab.daemon([])
    result = run("serve", listen=0, state_dir=daemon.state_dir)
    assert result.returncode == 1 and "another tailgate" in result.stderr and "TAILGATE_STATE_DIR" in result.stderr


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("traces/00000001.msgpack", msgpack.packb({"format": 2, "kind": "request"})),
        ("history.msgpack", msgpack.packb({"format": 2})),
        ("state.json", b'{"format": 2}'),
    ],
    ids=["traces", "history", "state"],
)
def test_a_newer_format_is_refused_by_name_and_left_untouched(lab, name, contents):
    path = lab.folder / "state" / name
    path.parent.mkdir(parents=True)
    path.write_bytes(contents)
    result = run("serve", listen=0, state_dir=lab.folder / "state")
    assert result.returncode == 1 and f"{path} has format version 2" in result.stderr
    assert {file: file.read_bytes() for file in (lab.folder / "state").rglob("*.*")} == {path: contents}


def test_a_state_folder_of_format_1_opens_whole(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/state-v1", lab.folder / "state")
    (state / "traces").mkdir()
    shutil.copy(SAMPLE_V1, state / "traces/00000001.msgpack")
    port = free_port()
    (state / "state.json").write_text((state / "state.json").read_text().replace(":8100", f":{port}"))
    engine = lab.engine(listen=port)
    engine.post("/update_weight_version", {"new_version": "7"})
    daemon = lab.daemon([engine])
    assert len(daemon.traces(kind="request")) == len(read_records(SAMPLE_V1, "request"))
    daemon.post(COMPLETIONS, body_for(COMPLETIONS, [11, 12, 13]))
    record = daemon.traces(kind="request")[-1]
    assert (record["version"], record["wave"], record["predicted_by"], record["predicted_tokens"]) == (
        "7",
        "2",
        "history",
        123,
    )


def test_redis_holds_a_bounded_stream_under_the_runs_prefix(lab):
    redis = Redis(lab)
    daemon = lab.daemon(lab.engines(1), redis_url=redis.url, run="exp-1", trace="no_steps", trace_max_records=50)
    generate(daemon, 400)
    daemon.await_waves(1)
    assert sorted(redis.client.keys()) == [b"tailgate:exp-1:" + name for name in (b"format", b"history", b"trace")]
    entries = [fields for _, fields in redis.client.xrange("tailgate:exp-1:trace")]
    assert 50 <= len(entries) < 200 and entries[-1][b"kind"] == b"wave"
    assert msgpack.unpackb(entries[-2][b"record"])["kind"] == "request"
    assert not (daemon.state_dir / "traces").exists()


@pytest.mark.parametrize("by", ["tcp", "unix"])
def test_redis_with_user_password_and_database(lab, by):
    path = f"/tmp/tailgate-test-{os.getpid()}.sock"
    redis = Redis(lab, "--requirepass", "admin", "--unixsocket", path, password="admin")
    lab.cleanups.append(lambda: os.unlink(path))
    redis.client.acl_setuser("trainer", enabled=True, passwords=["+p@ss/w:rd"], keys=["tailgate:*"], commands=["+@all"])
    where = (
        f"redis://trainer:p%40ss%2Fw:rd@localhost:{redis.port}/3"
        if by == "tcp"
        else f"unix://trainer:p%40ss%2Fw:rd@{path}?db=3"
    )
    daemon = lab.daemon(lab.engines(1), redis_url=where)
    generate(daemon, 3)
    assert len(daemon.traces(kind="request")) == 3 and list(redis.client.info("keyspace")) == ["db3"]


def test_a_wrong_password_is_reported_and_never_shown(lab):
    redis = Redis(lab, "--requirepass", "right", password="right")
    daemon = lab.daemon(lab.engines(1), redis_url=f"redis://:hunter2@127.0.0.1:{redis.port}")
    generate(daemon, 3)
    assert "WRONGPASS" in wait_for(lambda: daemon.status["traces"]["problem"])
    reply = daemon.get("/tailgate/v1/traces")
    assert reply.status == 503 and "hunter2" not in reply.error + daemon.process.log


def test_records_wait_for_a_redis_that_is_down(lab):
    redis = Redis(lab)
    daemon = lab.daemon(lab.engines(1), redis_url=redis.url, trace="no_steps", wave_gap="1h")
    generate(daemon, 1)
    assert len(daemon.traces()) == 1
    redis.process.kill()
    wait_for(lambda: daemon.status["traces"]["problem"])
    generate(daemon, 30)
    redis.start()
    wait_for(lambda: not daemon.status["traces"]["problem"])
    assert len(daemon.traces()) == 30 and daemon.status["traces"]["dropped"] == 0


@pytest.mark.parametrize("trouble", ["stopped", "full"])
def test_a_slow_or_full_redis_costs_counted_records_and_no_generation(lab, trouble):
    redis = Redis(lab)
    daemon = lab.daemon(lab.engines(1), redis_url=redis.url, trace="no_steps", wave_gap="1h", trace_buffer="16KiB")
    generate(daemon, 1)
    assert len(daemon.traces()) == 1
    if trouble == "stopped":
        redis.process.popen.send_signal(signal.SIGSTOP)
    else:
        redis.client.config_set("maxmemory", 1)
    generate(daemon, 200)
    status = wait_for(lambda: (traces := daemon.status["traces"])["dropped"] > 100 and traces)
    assert status["buffered_bytes"] < 18 * 1024 and status["problem"]
    redis.process.popen.send_signal(signal.SIGCONT)
    redis.client.config_set("maxmemory", 0)
    wait_for(lambda: daemon.status["traces"]["buffered_bytes"] == 0)
    generate(daemon, 1)
    assert len(daemon.traces()) + daemon.metric("tailgate_trace_records_dropped_total") == 202
    wait_for(lambda: daemon.status["traces"]["problem"] is None)


def test_no_record_is_lost_or_doubled_when_redis_fails_over(lab, tmp_path_factory):
    """A link to a socket stands for a host name that moves to the new primary."""
    sockets = tmp_path_factory.mktemp("s")  # The test's own folder is too long for a socket's path.
    old, new = (Redis(lab, "--unixsocket", sockets / name, "--repl-diskless-sync-delay", 0) for name in ("old", "new"))
    new.client.replicaof("127.0.0.1", old.port)
    (sockets / "primary").symlink_to("old")
    daemon = lab.daemon(lab.engines(1), redis_url=f"unix://{sockets}/primary", trace="no_steps", wave_gap="1h")
    generate(daemon, 10)
    wait_for(lambda: new.client.xlen("tailgate:default:trace") == 10, "the replica to catch up")
    new.client.replicaof("NO", "ONE")
    old.client.replicaof("127.0.0.1", new.port)
    generate(daemon, 30)
    wait_for(lambda: "READONLY" in (daemon.status["traces"]["problem"] or ""))
    (sockets / "moved").symlink_to("new")
    (sockets / "moved").replace(sockets / "primary")
    generate(daemon, 5)
    wait_for(lambda: daemon.status["traces"]["written"] == 45)
    assert sorted(record["serial"] for record in daemon.traces()) == list(range(1, 46))
    assert daemon.status["traces"].items() >= {"dropped": 0, "buffered_bytes": 0, "problem": None}.items()
    assert new.client.xlen("tailgate:default:trace") == 45


@pytest.mark.parametrize("code", ["READONLY", "MASTERDOWN", "NOREPLICAS"])
def test_a_redis_that_takes_no_writes_is_tried_ever_less_often_and_costs_only_what_overflows(lab, code):
    redis, silent_primary = Redis(lab), socket.create_server(("127.0.0.1", 0))
    lab.cleanups.append(silent_primary.close)
    settings = {"trace": "no_steps", "wave_gap": "1h", "trace_buffer": "16KiB"}
    daemon = lab.daemon(lab.engines(1), redis_url=f"redis://localhost:{redis.port}", **settings)
    generate(daemon, 1)
    wait_for(lambda: daemon.status["traces"]["written"] == 1)

    def connections():
        return redis.client.info("stats")["total_connections_received"]

    before, began = connections(), time.monotonic()
    if code == "NOREPLICAS":
        redis.client.config_set("min-replicas-to-write", 1)
    else:
        redis.client.config_set("replica-serve-stale-data", "no" if code == "MASTERDOWN" else "yes")
        redis.client.replicaof(*silent_primary.getsockname())
    generate(daemon, 100)
    wait_for(lambda: code in (daemon.status["traces"]["problem"] or ""))
    wait_for(lambda: connections() >= before + 3, "new connections")
    assert time.monotonic() - began > 0.1 + 0.2 + 0.4
    overflowed = daemon.status["traces"]["dropped"]
    redis.client.config_set("min-replicas-to-write", 0)
    redis.client.replicaof("NO", "ONE")
    wait_for(lambda: daemon.status["traces"]["buffered_bytes"] == 0)
    assert 0 < overflowed == daemon.status["traces"]["dropped"] < 90 and len(daemon.traces()) == 101 - overflowed
    daemon.process.stop()  # Only then is its log whole.
    assert daemon.process.log.count("traces are not being stored") == 1


def test_a_newer_redis_store_is_left_untouched(lab):
    redis = Redis(lab)
    redis.client.set("tailgate:default:format", 2)
    daemon = lab.daemon(lab.engines(1), redis_url=redis.url)
    generate(daemon, 2)
    assert "tailgate:default:* has format version 2" in wait_for(lambda: daemon.status["traces"]["problem"])
    assert "format version 2" in daemon.get("/tailgate/v1/traces").error
    daemon.process.stop()
    assert redis.client.keys() == [b"tailgate:default:format"] and redis.client.get("tailgate:default:format") == b"2"


def test_metrics_pass_promtool(lab):
    daemon = lab.daemon(lab.engines(1, ranks=2))
    assert daemon.sync('v"1\\').status == 200
    daemon.post(COMPLETIONS, PLAIN, lasting(21))
    check = subprocess.run(
        [program("promtool"), "check", "metrics"], input=daemon.get("/metrics?engines=false").body, capture_output=True
    )
    assert (check.returncode, check.stderr) == (0, b"")
    assert daemon.metric("tailgate_output_tokens_total") == 21
    assert (
        daemon.metric('tailgate_requests_total{finish_reason="stop"}')
        == daemon.metric("tailgate_request_seconds_count")
        == 1
    )


def test_logs_are_levelled_json_or_text_with_one_line_each(lab):
    engines = lab.engines(1)
    logs = {}
    for form, level in [("json", "info"), ("text", "info"), ("text", "error")]:
        daemon = lab.daemon(engines, log_format=form, log_level=level)
        daemon.sync(form + level, "/w\nforged line\x1b[2J")
        daemon.process.stop()
        logs[form, level] = daemon.process.log
    assert any("/w\nforged" in entry["message"] and entry["level"] == "info" for entry in lines(logs["json", "info"]))
    assert "/w\\x0aforged line\\x1b[2J" in logs["text", "info"] and logs["text", "error"] == ""


def test_top_is_plain_in_a_pipe_and_redraws_on_a_terminal(lab):
    engines = lab.engines(2, speed=20)
    daemon = lab.daemon([*engines, f"127.0.0.1:{free_port()}"], policy="fcfs")
    headers = {"X-Tailgate-Wave": "w\u009b2J".encode()}
    daemon.post(COMPLETIONS, PLAIN, headers | lasting(50))
    clients = [
        daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS, max_tokens=99999), headers | lasting(99999))
        for _ in range(3)
    ]
    daemon.await_status(in_flight=3)
    view = run("top", url=daemon.url).stdout
    assert all(part in view for part in ("1 of 4 ended", " left", "3 requests run", engines[1].url, "dead", "refused"))
    assert "\x1b" not in view and "\u009b" not in view

    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [TAILGATE, "top", "--refresh", "20ms"], stdout=theirs, env=clean_environment(url=daemon.url)
    ) as top:
        drawn = b""
        while drawn.count(b"\x1b[H") < 3:
            drawn += os.read(ours, 4096)
        top.kill()
    assert b"REPLICA" in drawn
    for client in clients:
        client.close()
    assert run("top", url=f"127.0.0.1:{free_port()}").returncode == 1


def test_a_store_that_loses_some_records_and_writes_others_has_a_problem_all_the_while(lab):
    daemon = lab.daemon(lab.engines(1), redis_url=Redis(lab).url, trace="no_steps", trace_buffer="16KiB")
    wave = {"route": COMPLETIONS, "requests": [{"samples": 200, "body": body_for(COMPLETIONS, max_tokens=1)}]}

    def problem_after_a_burst():
        """It is read once the store has caught up. A round that took too long, or lost nothing, shows nothing."""
        before, began = daemon.status["traces"], time.monotonic()
        assert daemon.post("/tailgate/v1/waves", wave).status == 200
        after = wait_for(lambda: (now := daemon.status["traces"])["buffered_bytes"] == 0 and now)
        mixed = after["dropped"] > before["dropped"] and after["written"] > before["written"]
        return mixed and time.monotonic() < began + 1.5 and [after["problem"]]

    assert wait_for(problem_after_a_burst) == ["Redis is not keeping up"]
    wait_for(lambda: daemon.status["traces"]["problem"] is None)
