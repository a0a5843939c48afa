"""`tailgate push` by files, and what it makes of the checkpoints that it is given."""

import json
import os
import pty
import resource
import signal
import subprocess

import pytest
from harness import PATIENCE, TAILGATE, clean_environment, free_port, program, run, wait_for
from pushing import Receiver, fill, hashes, model, require, save, serialize
from scripted import ScriptedEngine

pytestmark = pytest.mark.threads

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


def copies(spool):
    return sorted(path.name.partition("@")[0] for path in spool.glob("*/*"))


def push(daemon, path, version, spool, **settings):
    return run("push", path, "--version", version, url=daemon.url, spool_dir=spool, **settings)


def test_a_checkpoint_that_engines_can_read_is_not_copied(lab, spool):
    engines = [Receiver(lab, "vllm"), Receiver(lab, "sglang")]
    daemon = lab.daemon(engines, token="secret")
    folder = save(lab.folder / "step 1", model(), shards=3, index=True)
    assert "status 401" in push(daemon, folder, 1, spool).stderr
    result = push(daemon, os.path.relpath(folder), 1, spool, token="secret")
    assert result.returncode == 0 and json.loads(result.stdout)["outcome"] == "committed", result.stderr
    assert "2 replicas were updated" in result.stderr and daemon.status["version"] == "1"
    assert all(f"reload {folder}" in engine.log for engine in engines)

    (lone,) = save(lab.folder / "lone", model(seed=2)).iterdir()
    assert push(daemon, lone, 2, spool, token="secret").returncode == 0
    assert engines[0].log[-1] == f"reload {lone.parent}" and not spool.exists()
    assert "none was updated" in push(daemon, lone, 2, spool, token="secret").stderr


def test_a_copy_replaces_the_last_and_another_under_its_version_is_refused(lab, spool):
    engine = Receiver(lab, "vllm")
    daemon = lab.daemon([engine])
    for seed in range(3):
        (lab.folder / f"{seed}.safetensors").write_bytes(serialize(model(seed=seed)))
    for seed, version in (0, "1"), (1, "../2"), (1, "../2"):
        assert push(daemon, lab.folder / f"{seed}.safetensors", version, spool).returncode == 0
        assert engine.holds(hashes(model(seed=seed))) and copies(spool) == [f"v{version}".replace("/", "_")]
    result = push(daemon, lab.folder / "2.safetensors", "../2", spool)
    assert result.returncode == 1 and "other weights need another version" in result.stderr
    assert copies(spool) == ["v.._2"] and engine.holds(hashes(model(seed=1)))


def test_only_the_shared_paths_are_taken_to_be_visible(lab, spool):
    engine = Receiver(lab, "sglang")
    daemon = lab.daemon([engine])
    seen, unseen = save(lab.folder / "nfs/a", model()), save(lab.folder / "nfs2/a", model(seed=1), shards=2)
    shared = f"/nowhere, {lab.folder}/nfs/"
    assert push(daemon, seen, 1, spool, shared_paths=shared).returncode == 0 and copies(spool) == []
    assert push(daemon, unseen, 2, spool, shared_paths=shared).returncode == 0 and copies(spool) == ["v2"]
    assert engine.holds(hashes(model(seed=1)))


def test_a_copy_stays_only_if_an_engine_may_need_it(lab, spool):
    engines = lab.engines(2)
    daemon = lab.daemon(engines)
    folder = save(lab.folder / "a", model())
    assert push(daemon, folder, 1, spool, shared_paths="none").returncode == 0
    assert engines[0].post("/sleep").status == 200
    result = push(daemon, folder, 2, spool, shared_paths="none")
    assert result.returncode == 1 and "ended as aborted" in result.stderr and copies(spool) == ["v1"]
    assert engines[0].post("/wake_up").status == 200
    daemon.await_states("ready", "ready")
    engines[0].fault("reload_fails:1")
    result = push(daemon, folder, 3, spool, shared_paths="none")
    assert json.loads(result.stdout)["outcome"] == "partially_committed" and result.returncode == 1
    assert copies(spool) == ["v1", "v3"]
    assert push(daemon, folder, 3, spool, shared_paths="none").returncode == 0 and copies(spool) == ["v3"]


def test_a_small_tmpfs(lab, spool):
    unshare = [program("unshare"), "--map-root-user", "--mount"]
    require(subprocess.run([*unshare, "true"], check=False).returncode == 0, "a mount namespace")
    daemon = lab.daemon(lab.engines(1))
    for name, kib in ("fits", 600), ("large", 2000), ("headers", 1000):
        save(lab.folder / name, fill({"w": ("U8", [kib * 1024])}))
    spool.mkdir()
    script = """mount -t tmpfs -o size=1m none "$TAILGATE_SPOOL_DIR"
        for step in headers:1 fits:2 large:3 fits:4; do
            "$0" push "${step%:*}" --version "${step#*:}" 2>&1 >/dev/null
            echo "status $?, left:" $(find spool -mindepth 2 -maxdepth 2 -printf '%f\\n' | cut -d@ -f1)
        done"""
    environment = clean_environment(url=daemon.url, spool_dir=spool, shared_paths="none", log_level="error")
    options = {"env": environment, "cwd": lab.folder, "text": True, "timeout": PATIENCE}
    lines = subprocess.check_output([*unshare, "sh", "-c", script, TAILGATE], **options).splitlines()
    assert "No space left on device. No engine was touched" in lines[0] and "the weights take 2.0 MiB" in lines[3]
    assert [line for line in lines if line.startswith("status")] == [
        "status 1, left:",
        "status 0, left: v2",
        "status 1, left: v2",
        "status 0, left: v4",
    ]


def test_a_limit_on_file_size_is_an_error_and_not_a_signal(lab, spool):
    daemon = lab.daemon(lab.engines(1))
    result = subprocess.run(
        [TAILGATE, "push", save(lab.folder / "a", model()), "--version", "1"],
        env=clean_environment(url=daemon.url, spool_dir=spool, shared_paths="none"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "File too large" in result.stderr and list(spool.iterdir()) == []


def test_the_default_spool_is_refused_for_an_engine_that_is_not_here(lab):
    status = {"version": "0", "replicas": [{"url": "http://[1::2::3]:8000"}]}
    daemon = ScriptedEngine(lab, pages={"/tailgate/v1/status": status})
    result = run("push", save(lab.folder / "a", model()), "--version", 1, url=daemon.url, shared_paths="none")
    assert "is not on this host" in result.stderr and "TAILGATE_SPOOL_DIR" in result.stderr and not daemon.posts


def test_an_interrupt_gives_up_a_sync_that_is_draining(lab, spool):
    engine = lab.engine(speed=1)
    daemon = lab.daemon([engine])
    request = daemon.send("POST", "/v1/completions", {"prompt": [1], "max_tokens": 9999}, {"X-Sim-Tokens": "9999"})
    daemon.await_status(in_flight=1)
    screen, terminal = pty.openpty()
    command = [TAILGATE, "push", save(lab.folder / "a", model()), "--version", "1"]
    environment = clean_environment(url=daemon.url, spool_dir=spool, shared_paths="none")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=terminal) as pusher:
        shown = bytearray()
        wait_for(lambda: shown.extend(os.read(screen, 4096)) or b"drain     [" + b"#" * 24 + b"] 100%" in shown)
        assert "is still running" in push(daemon, command[2], 2, spool, shared_paths="none").stderr
        pusher.send_signal(signal.SIGINT)
        assert json.loads(pusher.communicate(timeout=PATIENCE)[0])["outcome"] == "aborted" and pusher.returncode == 1
    assert daemon.status["admission"] == "open" and list(spool.iterdir()) == []
    request.close(), os.close(screen), os.close(terminal)


def test_what_is_missing_is_named(lab):
    folder = save(lab.folder / "a", model())
    assert run("push", folder).returncode == 2 and "--version is missing" in run("push", folder).stderr
    assert "TAILGATE_URL says where" in run("push", folder, "--version", 1, url=f"127.0.0.1:{free_port()}").stderr
    assert "status 404" in run("push", folder, "--version", 1, url=lab.engine().url).stderr
    assert "cpu_serialize, auto, broadcast" in run("push", folder, "--version", 1, update_transport="nccl").stderr


def rewrite(edit):
    return lambda folder: (folder / SECOND).write_bytes(serialize(fill({"a": ("F32", [4]), "b": ("F32", [4])}), edit))


def index_of(weight_map):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda folder: os.truncate(folder / SECOND, 5000), f"{SECOND}: it is truncated: the tensor model."),
        (lambda folder: os.truncate(folder / SECOND, 100), f"{SECOND}: it is truncated: its header"),
        (lambda folder: os.truncate(folder / SECOND, 0), f"{SECOND}: it is truncated: it has only 0"),
        (lambda folder: os.truncate(folder / SECOND, 10**6), "bytes after its last tensor"),
        (lambda folder: (folder / SECOND).write_text("version https://git-lfs\n"), "git lfs pull"),
        (lambda folder: (folder / SECOND).write_bytes(b"\2\0\0\0\0\0\0\0{x"), f"{SECOND}: its header is invalid JSON"),
        (rewrite(lambda header: header["b"].update(shape=[5])), "b has 16 bytes, but its dtype and shape need 20"),
        (rewrite(lambda header: header["b"].update(shape=[2**62, 4])), "b has a negative or impossibly large shape"),
        (rewrite(lambda header: header["b"].update(shape=[-4])), "the shape of the tensor b"),
        (rewrite(lambda header: header["b"].update(dtype="F33")), 'b has no known dtype: "F33"'),
        (rewrite(lambda header: header["b"].update(data_offsets=[8, 24])), "b overlaps"),
        (rewrite(lambda header: header["b"].update(data_offsets=[20, 36])), "b comes after a gap"),
        (rewrite(lambda header: header["b"].update(data_offsets=[16])), "data_offsets of the tensor b"),
        (rewrite(lambda header: header.update({"model.embed_tokens.weight": header.pop("b")})), "and again in"),
        (lambda folder: (folder / SECOND).unlink(), f"is incomplete: it has {FIRST}"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "holds no .safetensors file"),
        (lambda folder: os.mkfifo(folder / "pipe.safetensors"), "pipe.safetensors: it is not a plain file"),
        (index_of({"x": "gone.safetensors"}), "gone.safetensors: No such file"),
        (index_of({"x\n": FIRST}), f"puts the tensor x\\x0a in {FIRST}, which does not have it"),
        (index_of({"x": f"../a/{FIRST}"}), "no file of its folder"),
        (index_of({}), f"{INDEX}: it has no weight_map"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_before_the_daemon_is_asked(tmp_path, spoil, said):
    folder = save(tmp_path / "a", model(), shards=2)
    spoil(folder)
    result = run("push", folder, "--version", 1, url=f"127.0.0.1:{free_port()}")
    assert result.returncode == 1 and said in result.stderr and "No engine was touched" in result.stderr
