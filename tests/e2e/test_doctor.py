"""`tailgate doctor`. The scripted pages follow the source of vLLM 0.35.0 and SGLang 1.0.1."""

import json
import re
import resource
import subprocess

import pytest
from harness import TAILGATE, clean_environment, free_port, run
from real_servers import Llama, Redis
from scripted import ScriptedEngine

VLLM = {
    "/version": {"version": "0.35.0"},
    "/metrics": b'vllm:num_requests_running{engine="0"} 0.0\n',
    "/is_paused": {"is_paused": False},
    "/is_sleeping": {"is_sleeping": False},
    "/weight_info": {"weight_version": "default"},
    "/v1/completions/render": [{}],
    "/server_info": {"vllm_config": {"scheduler_config": {"max_num_seqs": 64}, "weight_transfer_config": {}}},
}
SGLANG = {
    "/model_info": {"model_path": "m", "weight_version": "default"},
    "/ready": 200,
    "/metrics": b"",
    "/v1/loads": {"loads": [{"dp_rank": 0, "max_running_requests": 64}]},
    "/server_info": {"version": "1.0.1", "dp_size": 1, "admin_api_key": "<redacted>"},
    "/hicache/storage-backend": {},
}
GUARDED = "/hicache/storage-backend"


def sglang_with(**flags):
    return {"/server_info": SGLANG["/server_info"] | flags}


class Visit:
    def __init__(self, lab, *engines, **settings):
        urls = ",".join(getattr(engine, "url", engine) for engine in engines)
        done = run("doctor", **{"engines": urls, "state_dir": lab.folder / "state"} | settings)
        assert not done.stderr and done.returncode == ("\n  FAIL" in done.stdout), done.stderr
        self.text = done.stdout
        self.engines, self.redis, self.host, self.nccl, _ = done.stdout.split("\n\n")
        suggestion = re.compile(r"\n  note  it does not speculate.*\n.*\n.*")  # Nearly every engine here draws it.
        self.suggestions, self.engines = suggestion.findall(self.engines), suggestion.sub("", self.engines)


def levels(section):
    return [line[2:6].strip() for line in section.splitlines()[1:] if line[2] != " "]


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize(("kind", "pages", "name"), [("vllm", VLLM, "vLLM 0.35.0"), ("sglang", SGLANG, "SGLang 1.0.1")])
@pytest.mark.parametrize("listed", [True, False])
def test_a_sound_engine_draws_no_advice_and_is_only_read(lab, kind, pages, name, listed):
    engine = ScriptedEngine(lab, kind if listed else None, pages | ({"/health": None} if kind == "sglang" else {}))
    visit = Visit(lab, engine, engine_token="key")
    assert visit.engines == f'Engines\n  ok    {name}, serving "m", 64 slots\n        on:  {engine.url}'
    assert {target for target, _ in engine.posts} <= {"/v1/completions/render"} and engine.generations.empty()
    assert {call.headers["authorization"] for call in engine.received} == {"Bearer key"}
    assert not (lab.folder / "state").exists()


@pytest.mark.parametrize(
    ("kind", "change", "level", "fix"),
    [
        ("vllm", dict.fromkeys(["/is_paused", "/weight_info", "/server_info"], 404), "warn", "VLLM_SERVER_DEV_MODE=1"),
        ("vllm", {"/metrics": b"python_info 1\n"}, "warn", "--disable-log-stats"),
        ("vllm", {"/v1/completions/render": 403}, "warn", "--enable-scale-out"),
        ("vllm", {"/is_paused": {"is_paused": True}}, "warn", "/resume"),
        ("vllm", {"/server_info": b"{broken"}, "warn", "?slots=N"),
        (
            "vllm",
            {"/server_info": {"vllm_config": VLLM["/server_info"]["vllm_config"] | {"weight_transfer_config": None}}},
            "note",
            "--weight-transfer-config",
        ),
        ("vllm", {"/server_info": 500}, "warn", "uv on its PATH"),
        ("vllm", {"/v1/models": 401}, "FAIL", "TAILGATE_ENGINE_TOKEN"),
        ("vllm", {"/health": 503}, "FAIL", "its log"),
        ("sglang", {"/metrics": 404}, "note", "--enable-metrics"),
        ("sglang", {"/ready": 503}, "warn", "/continue_generation"),
        ("sglang", {"/server_info": {"dp_size": 2}}, "note", "--dp-size"),
        ("sglang", {GUARDED: 403}, "warn", "start SGLang with --admin-api-key"),
        ("sglang", {GUARDED: 401}, "warn", "equal to TAILGATE_ENGINE_TOKEN"),
        ("sglang", {GUARDED: 404, "/destroy_weights_update_group": 403}, "warn", "start SGLang with --admin-api-key"),
        ("sglang", {GUARDED: 404}, "warn", "equal to TAILGATE_ENGINE_TOKEN"),
        ("sglang", {GUARDED: 404} | sglang_with(admin_api_key=None), "warn", "start SGLang with --admin-api-key"),
        ("sglang", sglang_with(pp_size=2), "note", "--pp-size"),
        ("sglang", sglang_with(version="0.5.12"), "note", "0.5.21"),
        ("sglang", sglang_with(enable_symm_mem=True), "note", "NCCL_CUMEM_ENABLE=1"),
        ("sglang", sglang_with(enable_deterministic_inference=True, tp_size=2), "note", "NCCL_MAX_NCHANNELS"),
        ("sglang", sglang_with(preferred_sampling_params={}), "note", "--preferred-sampling-params"),
        ("vllm", {"/is_paused": 401}, "warn", "--api-key"),
        ("vllm", {"/version": {"version": "0.24.0"}}, "note", "TAILGATE_CUT_EVERY"),
    ],
)
def test_whatever_is_missing_comes_with_its_flag(lab, kind, change, level, fix):
    found = Visit(lab, ScriptedEngine(lab, kind, (VLLM if kind == "vllm" else SGLANG) | change)).engines
    assert levels(found) == ([level] if level == "FAIL" else ["ok", level]) and fix in found.splitlines()[-1]


@pytest.mark.parametrize(("release", "known"), [("0.25.1", True), ("9.0.0", False), ("0.1.dev7", False)])
def test_an_unknown_release_is_said_to_get_the_careful_way(lab, release, known):
    engine = ScriptedEngine(lab, "vllm", VLLM | {"/version": {"version": release}, "/abort_requests": {}})
    found = Visit(lab, engine).engines
    assert levels(found) == ["ok"] and f"vLLM {release}" in found and ("careful way" in found) != known


def test_a_draft_model_draws_advice_on_reloads_and_on_cuts(lab):
    pages = SGLANG | sglang_with(model_path="m", speculative_algorithm="EAGLE", speculative_draft_model_path="d")
    found = Visit(lab, ScriptedEngine(lab, "sglang", pages)).engines
    assert levels(found) == ["ok", "note", "note", "warn"] and "sync it by NCCL" in found and "only at a limit" in found


def vllm_speculating(release="0.35.0", async_scheduling=True, **config):
    shown = {"speculative_config": {"method": "suffix", "num_speculative_tokens": 3} | config}
    shown |= {"scheduler_config": {"max_num_seqs": 64, "async_scheduling": async_scheduling}}
    return VLLM | {"/version": {"version": release}, "/server_info": {"vllm_config": shown}}


def sglang_speculating(**flags):
    return SGLANG | sglang_with(speculative_algorithm="NGRAM", **flags)


@pytest.mark.parametrize(
    ("kind", "pages", "flags", "caveat"),
    [
        ("vllm", VLLM, """--speculative-config '{"method": "suffix", "num_speculative_tokens": 3}'""", None),
        ("vllm", VLLM | {"/version": {"version": "0.32.0"}}, "--speculative-config", "arctic-inference"),
        ("sglang", SGLANG, "--speculative-ngram-max-bfs-breadth 1 --max-running-requests 64", "DP attention"),
        ("sglang", SGLANG | sglang_with(version="0.5.12"), "--speculative-algorithm NGRAM", "0.5.18"),
    ],
)
def test_speculation_is_suggested_with_the_flags_of_the_release(lab, kind, pages, flags, caveat):
    [suggestion] = Visit(lab, ScriptedEngine(lab, kind, pages)).suggestions
    note, _, fix = suggestion.strip().splitlines()
    assert flags in fix and (caveat in note if caveat else note.endswith("outputs"))


@pytest.mark.parametrize(
    ("kind", "pages", "warnings", "text"),
    [
        ("vllm", vllm_speculating(rejection_sample_method="block"), 0, "may not fix its tokens"),
        ("vllm", vllm_speculating(rejection_sample_method="fly"), 1, '"fly" changes the distribution'),
        ("vllm", vllm_speculating(rejection_sample_method="synthetic"), 1, "standard or block"),
        ("vllm", vllm_speculating(num_speculative_tokens=16), 0, "checks 16 draft tokens"),
        ("vllm", vllm_speculating("0.32.0"), 0, "min_p or logit_bias"),
        ("vllm", vllm_speculating("0.32.0", async_scheduling=False), 1, "without async scheduling"),
        ("vllm", VLLM | {"/metrics": VLLM["/metrics"] + b"vllm:spec_decode_num_drafts_total 0\n"}, 0, "a seed"),
        ("sglang", sglang_speculating(max_running_requests=64, speculative_accept_threshold_acc=1.0), 0, "a seed"),
        ("sglang", sglang_speculating(max_running_requests=48), 1, "only 48 requests"),
        ("sglang", sglang_speculating(speculative_accept_threshold_single=0.5), 1, "changes the distribution"),
        ("sglang", sglang_speculating(speculative_accept_threshold_acc=0.9), 1, "changes the distribution"),
    ],
)
def test_the_traps_of_speculation_are_named(lab, kind, pages, warnings, text):
    visit = Visit(lab, ScriptedEngine(lab, kind, pages))
    assert levels(visit.engines).count("warn") == warnings and text in visit.engines and not visit.suggestions


def test_a_large_fleet_is_summed_up_and_the_odd_ones_are_named(lab):
    fleet = lab.engines(150)
    assert Visit(lab, *fleet).engines.endswith("on:  all 150 engines")
    closed, hung = f"http://127.0.0.1:{free_port()}", lab.engine(faults="hang").url
    stranger = ScriptedEngine(lab, pages={"/v1/models": b"<html>"}).url
    found = Visit(lab, fleet[0], closed, hung, stranger, probe_timeout="2s").engines
    assert levels(found) == ["ok", "FAIL", "FAIL", "FAIL"]
    for url, fix in [(closed, "start the engine"), (hung, "TAILGATE_PROBE_TIMEOUT"), (stranger, "?kind=generic")]:
        assert fix in found.partition(f"on:  {url}\n")[2].splitlines()[0]


def test_engines_that_differ_are_noticed_and_their_text_stays_text(lab):
    def engine(model, weights, nccl):
        info = VLLM["/server_info"] | {"system_env": {"pip_packages": f"numpy==2.2.6\nnvidia-nccl-cu13=={nccl}\n"}}
        models = json.dumps({"data": [{"id": model, "owned_by": "vllm"}]}, ensure_ascii=False).encode()
        pages = {"/v1/models": models, "/weight_info": {"weight_version": weights}, "/server_info": info}
        return ScriptedEngine(lab, "vllm", VLLM | pages)

    engines = engine("a", "1", "2.28.9"), engine("%s\x1b[2J\x7f\n", "2", "2.30.7")
    visit = Visit(lab, *engines)
    assert "several models (a, %s" in visit.engines and visit.text.replace("\n", "").isprintable()
    visit = Visit(lab, *engines, pools="off")
    assert 'some serve "a" and some "%s' in visit.engines and 'weights "1" and some "2"' in visit.engines
    assert "NCCL 2.28.9 and 2.30.7" in visit.nccl and visit.text.replace("\n", "").isprintable()


def test_real_llama_servers(lab):
    router, lone = Llama(lab, router=True), Llama(lab)
    assert levels(Visit(lab, router).engines) == ["ok"]
    assert [model["status"]["value"] for model in router.get("/models").json["data"]] == ["unloaded"]
    assert "?model=NAME" in Visit(lab, f"{router.url}?model=other").engines
    found = Visit(lab, lone).engines
    assert levels(found) == ["ok", "warn"] and "2 slots" in found and "--models-dir" in found


def test_a_real_redis(lab):
    redis = Redis(lab, "--requirepass", "hunter2", password="hunter2")

    def visit(password="hunter2"):
        found = Visit(lab, redis_url=redis.url.replace("//", f"//:{password}@" if password else "//"))
        assert "hunter" not in found.text
        return found.redis

    assert levels(visit()) == ["ok"] and "release" in visit() and redis.client.dbsize() == 0
    assert "give the password" in visit("") and "correct the user and password" in visit("hunter3")
    redis.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    assert "--maxmemory-policy noeviction" in visit()
    redis.client.replicaof("127.0.0.1", free_port())
    assert "FAIL  it is a replica" in visit()
    redis.client.replicaof("no", "one")
    redis.client.set("tailgate:default:format", 99)
    assert levels(visit()) == ["FAIL"] and "TAILGATE_RUN" in visit()
    redis.process.kill()
    assert levels(visit()) == ["FAIL"] and "refused" in visit()


def test_the_state_folder(lab):
    daemon = lab.daemon([lab.engine()])
    daemon.sync("7")
    assert "a daemon is using it" in Visit(lab).host
    daemon.process.stop()
    before, found = snapshot(daemon.state_dir), Visit(lab).host
    assert 'at version "7"' in found and "is using" not in found and snapshot(daemon.state_dir) == before
    for text, problem in [("{", "damaged"), ('{"format": 99}', "from a newer tailgate")]:
        (daemon.state_dir / "state.json").write_text(text)
        assert f"FAIL  {daemon.state_dir}/state.json is {problem}" in Visit(lab).host
    assert "Not a directory" in Visit(lab, state_dir=daemon.state_dir / "state.json/below").host


def test_a_low_descriptor_limit(lab):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))

    environment = clean_environment(state_dir=lab.folder)
    text = subprocess.run([TAILGATE, "doctor"], env=environment, preexec_fn=lower, stdout=subprocess.PIPE).stdout
    assert b"warn  1024 descriptors" in text and b"LimitNOFILE" in text


def test_nccl_fails_only_those_who_ask_for_it(lab):
    missing = lab.folder / "missing.so"
    assert "FAIL" not in levels(Visit(lab, cuda_library=missing).nccl)
    assert "FAIL" in levels(Visit(lab, cuda_library=missing, update_transport="broadcast").nccl)
    assert "FAIL" in levels(Visit(lab, nccl_library=missing).nccl)
