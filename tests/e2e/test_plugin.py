"""The plugin's steps and profiles against the real daemon, with vLLM's own SchedulerOutput and a stand-in for CUDA."""

import gc
import json
import logging
import random
import signal
import sys
from types import SimpleNamespace

import pytest
from fake_cuda import fake_cuda
from harness import COMPLETIONS, body_for, free_port, receive, run, wait_for
from http_stub import SAMPLE
from plugin_rig import Core, load_vllm_module
from scripted import ScriptedEngine

from tailgate import vllm_plugin
from tailgate.vllm_plugin import capture, link, settings
from tailgate.vllm_plugin.batch import read_batch

STEPS, PROFILE = "/tailgate/v1/steps", "/tailgate/v1/profile"


@pytest.fixture
def core(lab, monkeypatch):
    def use_fake(self, device):
        self.cuda, self.device = fake_cuda(device.note), device

    def start(daemon, engine=None, **options):
        named = {"plugin_engine": engine.url} if engine else {}
        return Core(lab, outputs, url=getattr(daemon, "url", daemon), **named | options)

    unneeded = ["vllm.multimodal.utils", "vllm.utils.gc_utils", "vllm.v1.metrics.iteration_workload"]
    outputs = load_vllm_module(monkeypatch, "vllm.v1.core.sched.output", *unneeded)
    monkeypatch.setattr(link, "INTERVAL", 0.01)
    monkeypatch.setattr(link, "LONGEST_BACKOFF", 0.02)
    monkeypatch.setattr(capture.Cuda, "__init__", use_fake)
    return start


def exact_steps(daemon, count):
    def find():
        steps = [step for step in daemon.traces(kind="step") if step.get("exact")]
        return len(steps) >= count and steps

    return wait_for(find, f"{count} exact steps")


@pytest.mark.plain_only
def test_the_quick_count_of_a_batch_equals_the_plain_one(core):
    engine, rng = core(f"127.0.0.1:{free_port()}"), random.Random(0)
    for _ in range(500):
        new = [(f"n{i}", rng.randrange(50), rng.randint(1, 50), 0) for i in range(rng.randrange(3))]
        cached, drafts, decodes = [], {}, []
        for i in range(rng.randrange(8)):
            draft, chunk, made = rng.choice([0, 0, 3]), rng.choice([0, 0, 0, 7]), rng.choice([0, 4, 4, 4])
            cached.append((f"c{i}", rng.randint(1, 99), 1 + draft + chunk, made))
            drafts |= {f"c{i}": [1] * draft} if draft else {}
            decodes += [cached[-1]] if made and not chunk else []
        expected = ()
        for part in ([request for request in new + cached if request not in decodes], decodes):
            expected += (len(part), sum(r[2] for r in part), sum(r[1] + r[2] for r in part))
        assert read_batch(engine.output(new, cached, drafts)) == expected


@pytest.mark.parametrize("ahead", [0, 1])
def test_steps_become_exact_records_of_their_rank(lab, core, ahead):
    simulated = lab.engine(ranks=2, slots=16)
    daemon = lab.daemon([simulated], token="secret")
    engine = core(daemon, simulated, rank=1, ahead=ahead, token="secret")
    engine.step(new=[("a", 0, 20, 0), ("b", 16, 4, 0)])
    engine.step(cached=[("a", 20, 1, 1)], preempted=["b"], ending=["a"])
    engine.step(preempted=["c"])
    engine.step(new=[("b", 0, 21, 0)], ending=["b", "d"])
    engine.drain()
    steps = exact_steps(daemon, 3)
    fields = ["step", "running", "prefill_tokens", "decode_tokens", "context_sum", "preempted", "finished"]
    assert [[step[field] for field in fields] for step in steps] == [
        [0, 2, 24, 0, 40, 0, 0],
        [1, 1, 0, 1, 21, 1, 1],
        [2, 1, 21, 0, 21, 1, 2],
    ]
    shared = {"replica": f"{simulated.url}#1", "cause": "model", "waiting": 3, "kv_usage": 0.25, "slots": 16}
    assert all(shared.items() <= step.items() and step["seconds"] > 0 for step in steps)


def test_an_engine_is_recognised_by_a_call_and_late_steps_find_their_wave(lab, core):
    engines = [ScriptedEngine(lab, "vllm"), ScriptedEngine(lab, "vllm")]
    daemon = lab.daemon(engines, policy="least_in_flight", wave_gap="1ms")
    waiting = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS), {"X-Tailgate-Wave": "w"}) for _ in engines]
    calls, engine = [engine.next_call() for engine in engines], core(daemon, plugin_every=2)
    engine.step(new=[("someone else's", 0, 3, 0), (f"cmpl-{calls[1].headers['x-request-id']}-0-ab12", 0, 3, 0)])
    [first] = exact_steps(daemon, 1)
    assert (first["replica"], first["waves"]) == (engines[1].url, ["w"])

    held = []
    engine.watcher.link.add = held.append
    engine.step(ending=["a"])
    engine.step(ending=["b"])
    for call in calls:
        call.reply(SAMPLE)
    assert [receive(connection).status for connection in waiting] == [200, 200] and daemon.await_waves(1)
    engine.step()
    engine.step()
    (ended, number, _, *rest), after = held
    engine.watcher.link.steps.extend([(ended, number, 30, *rest), after])  # long, since its time is only near
    assert [(s["step"], s["finished"], s["waves"]) for s in exact_steps(daemon, 3)[1:]] == [(2, 2, ["w"]), (4, 0, [])]


def test_a_daemon_that_is_away_or_frozen_costs_only_records(lab, core, monkeypatch, caplog):
    monkeypatch.setattr(link, "STEPS_KEPT", 100)
    simulated, port = lab.engine(), free_port()
    engine = core(f"127.0.0.1:{port}", simulated)
    for _ in range(250):
        engine.step()
    wait_for(lambda: "cannot report" in caplog.text)
    daemon = lab.daemon([simulated], listen=port)
    assert [step["step"] for step in exact_steps(daemon, 100)] == list(range(150, 250))
    wait_for(lambda: "150 steps did not reach tailgate" in caplog.text)

    daemon.process.popen.send_signal(signal.SIGSTOP)
    for _ in range(250):
        engine.step()
    daemon.process.popen.send_signal(signal.SIGCONT)
    wait_for(lambda: engine.step() or exact_steps(daemon, 1)[-1]["step"] >= 500)
    numbers = [step["step"] for step in exact_steps(daemon, 1)]
    assert numbers == sorted(set(numbers))


@pytest.mark.plain_only
def test_a_plugin_that_breaks_leaves_the_engine_running(core, caplog):
    engine = core(f"127.0.0.1:{free_port()}")
    del engine.scheduler.get_kv_cache_usage
    for _ in range(3):
        engine.step()
    assert caplog.text.count("the engine goes on without it") == 1 and engine.calls[0].count("sample") == 3


@pytest.mark.plain_only
def test_a_discarded_engine_is_freed_and_its_thread_ends(lab, core):
    thread = core(f"127.0.0.1:{free_port()}").watcher.link.thread
    lab.cleanups.clear()
    wait_for(lambda: gc.collect() is not None and not thread.is_alive(), "the thread to end")


def test_an_engine_that_the_daemon_does_not_know_is_told_so(lab, core, caplog):
    daemon = lab.daemon([lab.engine()])
    core(daemon).step()
    wait_for(lambda: "has not recognised this engine by its requests" in caplog.text)
    core(daemon, SimpleNamespace(url="http://127.0.0.1:1"))
    wait_for(lambda: "TAILGATE_PLUGIN_ENGINE is http://127.0.0.1:1, which is none of the daemon's" in caplog.text)


def test_bad_reports_are_refused_whole(lab):
    simulated = lab.engine()
    daemon, row = lab.daemon([simulated]), [5, *[1] * 12]
    good = {"format": 1, "replica": simulated.url, "time": 6, "fields": link.FIELDS, "steps": [row]}
    for change, message in [
        ({"format": 2}, "format must be 1"),
        ({"steps": None}, "steps must be an array"),
        ({"fields": link.FIELDS[:-1]}, "fields lacks finished"),
        ({"fields": [1]}, "fields must list"),
        ({"steps": [row, row[:-1]]}, "steps[1] must"),
        ({"steps": [row, [*row, 1]]}, "steps[1] must"),
        ({"steps": [row, [7, *row[1:]]]}, "steps[1] must"),
        *(({"steps": [row, [*row[:-1], odd]]}, "steps[1] must") for odd in (-1, "1", None, 1e300, float("nan"))),
        ({"steps": [row] * 4097}, "at most 4096"),
    ]:
        reply = daemon.post(STEPS, good | change)
        assert reply.status == 400 and message in reply.error, change
    assert daemon.post(STEPS, b"{").status == 400
    assert daemon.post(STEPS, good | {"replica": "other", "request_ids": [1, "x"]}).json["replica"] is None
    assert daemon.post(STEPS, good | {"fields": [*link.FIELDS, "later"], "steps": [[*row, "x"]]}).status == 200
    assert len(exact_steps(daemon, 1)) == 1


def test_a_step_is_dated_by_the_quickest_report(lab):
    simulated = lab.engine()
    daemon = lab.daemon([simulated])
    report = {"format": 1, "replica": simulated.url, "time": 1000, "fields": link.FIELDS, "steps": []}
    offset = daemon.post(STEPS, report).json["time"] - 1000
    for later in (1, 2):  # as if the quickest had taken so many seconds less
        assert daemon.post(STEPS, report | {"offset": offset - later, "steps": [[999, *[1] * 12]]}).status == 200
    first, second = exact_steps(daemon, 2)
    assert first["time"] - second["time"] == pytest.approx(1, abs=1e-3)


def arm(daemon, *engines, **fields):
    waiting = daemon.send("POST", PROFILE, fields)
    wait_for(lambda: all(engine.watcher.profiler.order for engine in engines), "the request")
    return waiting


def captured(numbers):
    inside = [call for number in numbers for call in (f"tailgate step {number}", "execute", "sample", "end")]
    return ["synchronize", "start", *inside, "synchronize", "stop"]


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_profile_captures_its_steps_on_the_chosen_replicas_and_disarms(lab, core, ahead):
    simulated = lab.engines(2)
    daemon, plain = lab.daemon(simulated), ["execute", "sample"]
    chosen, other = (core(daemon, one, workers=2, ahead=ahead) for one in simulated)
    for first in (0, 7):
        waiting = arm(daemon, chosen, start=2, stop=5, replicas=[simulated[0].url])
        assert daemon.post(PROFILE, {"stop": 1}).status == 409
        for _ in range(7):
            chosen.step()
            other.step()
        result = {"result": "complete", "first_step": first + 2, "steps": 3, "workers": 2, "error": None}
        assert receive(waiting).json == {"outcome": "complete", "replicas": [{"name": simulated[0].url} | result]}
        assert chosen.calls == [plain * 2 + captured(range(first + 2, first + 5)) + plain * 2] * 2
        assert not any({"execute_model", "sample_tokens"} & set(vars(w.model_runner)) for w in chosen.workers)
        wait_for(lambda: not chosen.watcher.profiler.order)
        for calls in chosen.calls:
            calls.clear()
    assert set(other.calls[0]) == set(plain)


def test_a_profile_that_runs_out_of_steps_is_an_error_and_stops_by_itself(lab, core):
    simulated = lab.engine()
    daemon = lab.daemon([simulated])
    engine = core(daemon, simulated)
    waiting = arm(daemon, engine, stop=5, timeout="2s")
    engine.step()
    engine.step()
    reply = receive(waiting)
    assert (reply.status, reply.json["outcome"]) == (502, "incomplete") and "ran out after 2 of 5 steps" in reply.error
    wait_for(lambda: engine.calls[0] == captured([0, 1]), "the idle worker to stop")


def test_a_caller_that_leaves_disarms(lab, core):
    simulated = lab.engine()
    daemon = lab.daemon([simulated])
    engine = core(daemon, simulated)
    waiting = arm(daemon, engine, stop=5)
    engine.step()
    waiting.close()
    wait_for(lambda: not engine.watcher.profiler.order)
    engine.step()
    assert engine.calls[0] == [*captured([0]), "execute", "sample"]


def test_one_workers_failure_stops_the_others(lab, core):
    simulated = lab.engine()
    daemon = lab.daemon([simulated])
    engine = core(daemon, simulated, workers=2)
    engine.workers[1].device.note = lambda call: 1 / 0
    waiting = arm(daemon, engine, stop=5)
    engine.step()
    assert "worker 1: division by zero" in receive(waiting).error
    assert engine.calls == [[*captured([]), "execute", "sample"], ["execute", "sample"]]


def test_a_profile_names_each_replica_that_cannot_take_it(lab, core):
    stalled, steps_only, doomed = (lab.engine(faults="stall") for _ in range(3))
    daemon = lab.daemon([stalled, steps_only, doomed], probe_timeout="300ms", policy="least_in_flight")
    core(daemon, steps_only, plugin="steps")
    waiting = arm(daemon, core(daemon, doomed), stop=5)
    doomed.process.stop()
    requests = [daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS)) for _ in range(2)]
    errors = [replica["error"] for replica in receive(waiting).json["replicas"]]
    assert "no plugin has reported" in errors[0] and "does not name profile" in errors[1] and "is dead" in errors[2]
    for request in requests:
        request.close()


def test_bad_requests_and_a_daemon_that_stops(lab, core):
    simulated = lab.engine(faults="stall")
    daemon = lab.daemon([simulated], shutdown_timeout="1ms")
    for fields, message in [
        ([], "must be an object"),
        ({"start": 2, "stop": 2}, "stop the greater"),
        ({"start": -1, "stop": 2}, "whole numbers"),
        ({"stop": 2, "steps": 1}, 'unknown field "steps"'),
        ({"stop": 2, "timeout": 5}, "timeout must be"),
        ({"stop": 2, "replicas": []}, "one or more names"),
        ({"stop": 2, "replicas": [simulated.url, 5]}, "one or more names"),
        ({"stop": 2, "replicas": ["http://other"]}, "there is no replica http://other"),
    ]:
        reply = daemon.post(PROFILE, fields)
        assert reply.status == 400 and message in reply.error, fields
    waiting = arm(daemon, core(daemon, simulated), stop=1)
    request = daemon.send("POST", COMPLETIONS, body_for(COMPLETIONS))
    daemon.await_status(in_flight=1)
    daemon.process.stop()
    assert receive(waiting).status == receive(request).status == 503


@pytest.mark.parametrize(
    ("variables", "release", "message"),
    [
        ({"PLUGIN": "all"}, "0.99.1+cu130", "and this is vLLM 0.99.1+cu130"),
        ({"PLUGIN": "all"}, "dev", "and this is vLLM dev"),
        ({"PLUGIN": "step"}, "0.35.0", "TAILGATE_PLUGIN is 'step'; it takes all, or some of steps, profile, replay"),
        ({"PLUGIN": "all", "PLUGIN_EVERY": "0"}, "0.35.0", "TAILGATE_PLUGIN_EVERY is '0'"),
        ({"PLUGIN": "all", "URL": "https://secret@host"}, "0.35.0", "TAILGATE_URL must be an http://host:port URL"),
        ({"PLUGIN": "all", "TOKEN": "a secret"}, "0.35.0", "TAILGATE_TOKEN must be printable"),
        ({"PLUGIN": "all"}, "0.35.0", "ModuleNotFoundError"),
        ({"PLUGIN": ""}, "0.99.0", None),
    ],
)
def test_the_plugin_stays_off_and_says_why(monkeypatch, caplog, variables, release, message):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=release))
    for name, value in variables.items():
        monkeypatch.setenv(f"TAILGATE_{name}", value)
    vllm_plugin.register()
    assert [record.levelno for record in caplog.records] == ([logging.ERROR] if message else [])
    assert (message or "") in caplog.text and "secret" not in caplog.text


def test_the_table_of_settings_has_the_plugins_variables():
    page = run("settings").stdout.partition("## The vLLM plugin")[2]
    assert all(f"`{name}`" in page for name in settings.VARIABLES)


def test_the_simulator_fits_its_costs_to_exact_steps(lab):
    """The replica's steps take twice as long as the preset's, and now and then far longer."""
    rng, common = random.Random(0), {"format": 1, "instance": "i", "replica": "r"}
    records = [{"kind": "request", "serial": i, "prompt_tokens": 900, "output_tokens": 40 * i} for i in range(1, 65)]
    for number in range(3000):
        batch, prefill = rng.randint(1, 256), rng.choice([0] * 9 + [rng.randint(100, 8000)])
        context = batch * rng.randint(200, 1500)
        seconds = 2 * (6.7e-3 + 9e-6 * batch + 50.6e-9 * context + 21.7e-6 * prefill) * rng.gauss(1, 0.03)
        step = {"kind": "step", "exact": True, "seconds": seconds * (1 if number % 300 else 500), "slots": 256}
        records.append(step | {"decode_requests": batch, "decode_context": context, "prefill_tokens": prefill})
    learned = {
        "replica": "r",
        "step_ns": 1e6,
        "sequence_ns": 0,
        "context_token_ns": 0,
        "prefill_token_ns": 0,
        "slots": 256,
    }

    def wave_seconds(records, *flags):
        (path := lab.folder / "run.jsonl").write_text("\n".join(json.dumps(common | record) for record in records))
        done = run("sim", path, "--policies", "least_in_flight", "--orders", 1, *flags)
        return float(next(line for line in done.stdout.splitlines() if line.startswith("least_in_flight")).split()[1])

    truth = wave_seconds(records, "--fleet", "1xqwen3-8b:slowdown=2")
    assert wave_seconds(records) == pytest.approx(truth, rel=0.02)
    assert wave_seconds([*records, {"kind": "wave", "fleet": [learned]}]) == pytest.approx(truth, rel=0.02)
    assert wave_seconds([*records[:100], {"kind": "wave", "fleet": [learned]}]) < truth / 5
