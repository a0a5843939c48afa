"""The Python package: the daemon's life, disk syncs, status and traces."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from dumps import page_data
from harness import BUILD, ROOT, VLLM_GENERATE, body_for, clean_environment, free_port, run, wait_for
from scripted import ScriptedEngine

import tailgate

PRELUDE = f"import tailgate, pathlib; tailgate._native.folders[:] = [pathlib.Path({str(BUILD)!r})]\n"


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("TAILGATE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("TAILGATE_POLL_INTERVAL", "50ms")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def generate(client, name=None, samples=4):
    return list(client.wave(VLLM_GENERATE, [{"body": body_for(VLLM_GENERATE), "samples": samples}], name=name))


def test_a_run_from_start_to_traces(lab, tmp_path, monkeypatch):
    engines = lab.engines(2)
    monkeypatch.chdir(tmp_path)
    with tailgate.serve([e.url for e in engines], policy="fcfs", cut=False, token="s3cret", log="log") as daemon:
        daemon.wait_until_ready()
        command = Path(f"/proc/{daemon.pid}/cmdline").read_text()
        assert "--cut=off" in command and "s3cret" not in command and daemon.status()["policy"] == "fcfs"
        assert {result.version for result in generate(daemon, "007")} == {"0"}
        assert daemon.sync(1, "weights")["outcome"] == "committed"
        assert json.loads((tmp_path / "state/state.json").read_text())["path"] == str(tmp_path / "weights")
        assert {result.version for result in generate(daemon, "a&b", samples=2)} == {"1"}

        requests = daemon.traces()
        assert [*zip(requests.wave, requests.version, strict=True)] == [("007", "0")] * 4 + [("a&b", "1")] * 2
        assert requests.output_tokens.dtype == "int64" and len(daemon.traces(wave="a&b")) == 2
        assert daemon.traces("sync").outcome.tolist() == ["committed"] and daemon.traces(wave="none").empty
        with pytest.raises(tailgate.TailgateError, match="colour"):
            daemon.traces(colour="red")
        wait_for(lambda: len(daemon.traces("wave")) == 2)
        daemon.save_report("report.html")
        with pytest.raises(tailgate.TailgateError) as refusal:
            tailgate.Client(daemon.url).status()
        assert (refusal.value.status, refusal.value.code) == (401, "bad_token")

    assert not alive(daemon.pid) and "is listening" in Path("log").read_text()
    assert len(page_data(Path("report.html").read_bytes())["waves"]) == 2
    assert tailgate.read_traces(tmp_path / "state").equals(requests)
    run("trace", "--format", "msgpack", "--output", tmp_path / "dump", state_dir=tmp_path / "state")
    assert tailgate.read_traces("dump", "wave")["straggler.output_tokens"].min() > 0
    with pytest.raises(tailgate.TailgateError, match="missing"):
        tailgate.read_traces("missing")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"policy": "best"}, "least_in_flight"), ({"max_inflite": 3}, "max-inflite"), ({"redis_url": "x"}, "REDIS_URL")],
)
def test_a_bad_setting_raises_the_daemons_own_words(lab, settings, cause):
    with pytest.raises(tailgate.TailgateError, match=cause), tailgate.serve(lab.engine().url, **settings):
        pass


def test_an_exception_stops_the_daemon_even_with_work_that_never_ends(lab):
    engine = lab.engine(faults="stall")
    with pytest.raises(ZeroDivisionError), tailgate.serve(engine.url, shutdown_timeout="none") as daemon:
        wave = daemon.wave(VLLM_GENERATE, [{"body": body_for(VLLM_GENERATE)}])
        raise ZeroDivisionError
    assert not alive(daemon.pid) and [result.status for result in wave] == [503]


def test_the_daemon_dies_with_a_trainer_that_is_killed(lab):
    script = "import sys\nwith tailgate.serve(sys.argv[1]) as d: print(d.pid, flush=True); sys.stdin.read()"
    trainer = lab.spawn([sys.executable, "-c", PRELUDE + script, lab.engine().url], stdin=subprocess.PIPE)
    pid = int(trainer.first_line())
    assert alive(pid)
    trainer.kill()
    wait_for(lambda: not alive(pid), "the daemon's end")


def test_the_daemon_outlives_the_thread_that_started_it_and_a_forked_child(lab):
    script = """
import os, sys, threading
serving, started = tailgate.serve(sys.argv[1]), []
thread = threading.Thread(target=lambda: started.append(serving.__enter__()))
thread.start(), thread.join()
if not os.fork():
    serving.__exit__(None, None, None)
    os._exit(0)
os.wait()
print(started[0].sync(1, "/weights")["outcome"])
"""
    assert lab.spawn([sys.executable, "-c", PRELUDE + script, lab.engine().url]).first_line() == "committed"


def test_waiting_for_engines_names_the_one_that_is_missing(lab):
    missing = f"http://127.0.0.1:{free_port()}"
    client = tailgate.Client(lab.daemon([lab.engine(), missing], detect=False).url)
    with pytest.raises(tailgate.TailgateError, match=f"{missing} is"):
        client.wait_until_ready(0.2)


def test_a_failed_sync_raises_with_each_replicas_result(lab):
    client = tailgate.Client(lab.daemon([lab.engine(), lab.engine(faults="reload_fails:1")]).url)
    with pytest.raises(tailgate.SyncFailed) as failure:
        client.sync("7", "/weights/7")
    assert failure.value.outcome == "partially_committed"
    assert [replica["result"] for replica in failure.value.reply["replicas"]] == ["updated", "failed"]
    assert client.sync("7", "/weights/7")["outcome"] == "committed"
    with pytest.raises(tailgate.TailgateError, match="mode") as refusal:
        client.sync("8", "/weights/8", mode="fast")
    assert refusal.value.status == 400


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sync_does_not_wait_for_a_daemon_that_has_died_or_frozen(lab, blow):
    daemon = lab.daemon([lab.engine(faults="reload_hangs")])
    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(tailgate.Client(daemon.url, timeout=2).sync, 1, "/weights")
        wait_for(lambda: daemon.status["sync"])
        daemon.process.popen.send_signal(blow)
        assert syncing.exception().outcome == "unknown"
    daemon.process.kill()


def test_the_wrong_address_is_named(lab):
    with pytest.raises(tailgate.TailgateError, match="cannot reach the daemon at http://127"):
        tailgate.Client(f"127.0.0.1:{free_port()}").status()
    with pytest.raises(tailgate.TailgateError, match="may not be tailgate"):
        tailgate.Client(ScriptedEngine(lab).url).status()
    for url in ("ftp://host", "http://host:port", "http://"):
        with pytest.raises(ValueError, match="http://host:port"):
            tailgate.Client(url)


def test_nothing_is_left_open(lab):
    url = lab.engine().url
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/proc/self/fd"))
    with tailgate.serve(url) as daemon:
        generate(daemon)
        daemon.sync(1, "/weights")
    assert set(threading.enumerate()) <= threads and len(os.listdir("/proc/self/fd")) <= len(descriptors)


def test_importing_needs_only_the_standard_library_and_the_module_runs_the_binary():
    script = PRELUDE + "import sys, tailgate.__main__; sys.argv[1:] = ['--version']; tailgate.__main__.main()"
    printed = subprocess.run([sys.executable, "-S", "-c", script], capture_output=True, text=True)
    assert printed.stdout == run("--version").stdout, printed.stderr
