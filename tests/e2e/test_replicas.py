"""Engines that come and go: an operator's calls, catching up, marker files, and a daemon that is killed."""

import pytest
from collective import SYNC, Fabric, Trainer
from harness import COMPLETIONS, body_for, free_port, receive, wait_for
from scripted import Vllm

pytestmark = pytest.mark.threads

GREEDY = body_for(COMPLETIONS, temperature=0)


def operate(daemon, action, engine, **more):
    return daemon.post("/tailgate/v1/replicas", {"action": action, "url": getattr(engine, "url", engine)} | more)


def servers(daemon):
    return {reply.headers["X-Tailgate-Replica"] for reply in daemon.post_all(COMPLETIONS, [GREEDY] * 8)}


def checkpoint(folder, contents=b"weights"):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(contents)
    return folder


def test_an_operator_adds_drains_and_removes(lab):
    first, second = lab.engine(faults="stall"), lab.engine()
    daemon = lab.daemon([], policy="least_in_flight")
    client = daemon.send("POST", COMPLETIONS, GREEDY)
    assert operate(daemon, "add", f"{first.url}/v1?slots=3").json["url"] == first.url
    daemon.await_status(in_flight=1)
    operate(daemon, "add", second)
    assert operate(daemon, "drain", first).json.items() >= {"state": "draining", "in_flight": 1}.items()
    assert servers(daemon) == {second.url} and daemon.status["replicas"][0]["slots"] == 3
    assert operate(daemon, "remove", first).status == 200 and len(daemon.states) == 2
    first.fault("")
    assert receive(client).headers["X-Tailgate-Replica"] == first.url
    daemon.await_states("ready")
    assert first.url not in daemon.get("/metrics").body.decode() and operate(daemon, "drain", first).status == 404
    operate(daemon, "add", first)
    wait_for(lambda: servers(daemon) == {first.url, second.url})


def test_an_engine_that_is_removed_during_its_update_stays_out(lab):
    fabric = Fabric(lab)
    leaving, staying = Vllm(lab, fabric), Vllm(lab, fabric)
    daemon = lab.daemon([leaving, staying])
    trainer = Trainer(daemon, fabric)
    trainer.on_event = lambda event: event.get("index") == 1 and not operate(daemon, "remove", leaving)
    assert trainer.sync(1)["outcome"] == "committed" and not leaving.paused
    assert servers(daemon) == {staying.url}


def test_unfencing_takes_the_fleets_version_and_resumes_the_engine(lab):
    good, bad = lab.engine(), lab.engine(faults="reload_fails:1")
    daemon = lab.daemon([good, bad], policy="least_in_flight")
    daemon.sync(4)
    assert [operate(daemon, "unfence", bad, **more).status for more in ({}, {"version": 3})] == [400, 409]
    assert daemon.states == ["ready", "fenced"] and operate(daemon, "unfence", bad, version=4).json["version"] == "4"
    daemon.await_states("ready", "ready")
    assert servers(daemon) == {good.url, bad.url}


def test_bad_calls_of_an_operator_are_named(lab):
    daemon = lab.daemon([])
    assert "add, drain, remove or unfence" in operate(daemon, "evict", "http://127.0.0.1:1").error
    assert "TLS" in operate(daemon, "add", "https://127.0.0.1:1").error
    assert "urls" in operate(daemon, "add", "x", urls=1).error and daemon.states == []


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_added_engines_outlast_the_daemon(lab, how):
    kept, gone = lab.engine(), lab.engine()
    daemon = lab.daemon([])
    operate(daemon, "add", kept), operate(daemon, "add", gone)
    assert daemon.sync(2).status == 200
    getattr(daemon.process, how)()
    gone.process.kill()
    daemon = lab.daemon([])
    daemon.await_states(*(["ready", "dead"] if how == "kill" else ["ready"]))
    assert daemon.post(COMPLETIONS, GREEDY).headers["X-Tailgate-Version"] == "2"


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_new_and_restarted_engines_are_caught_up_while_the_rest_serve(lab, dialect):
    port = free_port()
    steady, restarted = lab.engine(dialect=dialect), lab.engine(dialect=dialect, listen=port)
    daemon = lab.daemon([steady, restarted], policy="least_in_flight")
    path = checkpoint(lab.folder / "7")
    assert daemon.sync(7, path).status == 200
    restarted.process.kill()
    newcomers = [lab.engine(dialect=dialect, listen=port), lab.engine(dialect=dialect)]
    operate(daemon, "add", newcomers[1])
    texts = set()

    def all_serve():
        texts.update(reply.json["choices"][0]["text"] for reply in daemon.post_all(COMPLETIONS, [GREEDY] * 6))
        return all(engine.state["calls"][0] for engine in newcomers)

    wait_for(all_serve)
    assert len(texts) == 1 and [engine.state["weights_path"] for engine in newcomers] == [str(path)] * 2
    records = wait_for(lambda: daemon.traces(kind="sync")[1:])
    assert {(record["mode"], record["closed_seconds"]) for record in records} == {("catch_up", 0)}
    assert steady.state["reloads"] == 1


@pytest.mark.parametrize("why", ["overwritten", "a path that is used again", "nccl"])
def test_an_engine_is_not_caught_up_from_what_may_be_other_weights(lab, why):
    fabric = Fabric(lab)
    daemon = lab.daemon([Vllm(lab, fabric)])
    if why == "overwritten":
        daemon.sync(1, checkpoint(lab.folder / "latest"))
        checkpoint(lab.folder / "latest", b"newer weights")
    else:
        daemon.sync(0, "/remote/latest")
        Trainer(daemon, fabric).sync(1) if why == "nccl" else daemon.sync(1, "/remote/latest")
    late = Vllm(lab, fabric)
    operate(daemon, "add", late)
    daemon.await_states("ready", "fenced")
    polls = len(daemon.traces(kind="step"))
    wait_for(lambda: len(daemon.traces(kind="step")) > polls + 6)
    assert not late.calls and daemon.status["version"] == "1"
    daemon.process.stop()  # Only then is its log whole.
    assert ("have changed or gone" in daemon.process.log) == (why == "overwritten")


def test_a_sync_waits_for_its_marker_while_still_serving_and_publishes_another(lab):
    daemon, path = lab.daemon([lab.engine()]), checkpoint(lab.folder / "1")
    sync = daemon.send("POST", SYNC, {"version": 1, "path": str(path), "wait_for": "STABLE", "publish": "LOADED"})
    wait_for(lambda: "STABLE is not there yet" in daemon.status["waiting_for"])
    assert daemon.post(COMPLETIONS, GREEDY).headers["X-Tailgate-Version"] == "0" and not (path / "LOADED").exists()
    (path / "STABLE").touch()
    assert receive(sync).status == 200 and (path / "LOADED").read_text() == "1"


def test_a_marker_that_never_comes_or_cannot_be_written_aborts_the_sync(lab):
    engine = lab.engine()
    daemon = lab.daemon([engine], sync_timeout="1s")
    assert "/weights/1/STABLE is not there" in daemon.sync(1, wait_for="STABLE").error
    assert "cannot write /weights/1/LOADED" in daemon.sync(1, publish="LOADED").error
    assert daemon.sync(1, publish="../x").status == 400 and engine.state["reloads"] == 0


@pytest.mark.parametrize(
    ("path", "phase"),
    [
        ("/pause", "pause"),
        ("/init_weight_transfer_engine", "join"),
        ("/finish_weight_update", "transfer"),
        ("/reset_prefix_cache", "flush"),
        ("/update_weight_version", "verify"),
        ("/shutdown_weight_transfer_engine", "leave"),
        ("/resume", "resume"),
    ],
)
def test_after_kill_9_in_any_phase_the_engine_is_in_doubt_until_a_sync(lab, path, phase):
    fabric = Fabric(lab)
    engine = Vllm(lab, fabric)
    daemon = lab.daemon([engine])
    assert daemon.sync(1).status == 200
    trainer, engine.faults[path] = Trainer(daemon, fabric), "hang"

    def kill(event):
        if event.get("phase") == phase if phase != "transfer" else event.get("index") == 2:
            trainer.on_event = lambda _: True
            if phase == "transfer":
                trainer.take_part(trainer.groups["vllm"], 3, "2.2")
            wait_for(lambda: path not in engine.faults)
            daemon.process.kill()
            raise InterruptedError

    trainer.on_event = kill
    with pytest.raises(InterruptedError):
        trainer.sync(2)
    daemon = lab.daemon([engine])
    assert (daemon.status["version"], daemon.states) == ("1", ["fenced"])
    assert daemon.sync(2).status == 200
    assert daemon.post(COMPLETIONS, GREEDY).json["choices"][0]["text"] == "/weights/2"


def test_a_version_that_stands_for_other_weights_is_not_answered_as_committed(lab):
    engine, path = lab.engine(), checkpoint(lab.folder / "10")
    daemon = lab.daemon([engine])
    assert daemon.sync(10, path).status == daemon.sync(10, path).status == 200
    assert "have changed" in daemon.sync(10, checkpoint(path, b"the step, done again")).error
    daemon.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/unnamed"}})
    daemon.await_status(version="11", admission="open")
    assert daemon.sync(11).json["error"]["code"] == "version_in_use" and daemon.sync(12).status == 200
