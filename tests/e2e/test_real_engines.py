"""The real `openai` client, real llama-server processes and a real redis-server."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conformance.agents import greedy_turn, summary
from harness import COMPLETIONS, MESSAGES, RESPONSES, Server
from real_servers import Llama, Redis
from tiny_model import BOS, EOS, FIRST_PIECE, PIECES, write_model

NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def prompts(count, seed=0):
    rng = random.Random(seed)
    return [[BOS] + [FIRST_PIECE + rng.randrange(len(PIECES)) for _ in range(6)] for _ in range(count)]


def complete(client, prompt, stream):
    """The version and the text."""
    options = {"model": "tiny", "prompt": prompt, "max_tokens": 24, "temperature": 0, "stream": stream}
    response = client.completions.with_raw_response.create(**options)
    parsed = response.parse()
    text = "".join(part.choices[0].text for part in parsed) if stream else parsed.choices[0].text
    return response.headers.get("X-Tailgate-Version"), text


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=60)


def test_waves_and_a_sync_through_the_whole_path(lab):
    engines, redis = [Llama(lab, router=True) for _ in range(2)], Redis(lab)
    daemon = lab.daemon(engines, redis_url=redis.url, wave_gap="2s", cut="off")
    assert [(r["kind"], r["slots"], r["kv_tokens"]) for r in daemon.status["replicas"]] == [("llama", 2, 2048)] * 2
    client, wave = client_of(daemon), list(itertools.product(prompts(4), [False, True, False, True]))
    assert [model.id for model in client.models.list()] == ["tiny"]

    # Each version's truth comes from a server that tailgate has never touched.
    truths = {}
    for version, seed in [("0", 1), ("1", 2), ("2", 3)]:
        reference = Llama(lab, seed=seed)
        truths[version] = [(version, complete(client_of(reference), prompt, False)[1]) for prompt, _ in wave]
        reference.kill()
        if version != "0":
            assert (
                daemon.sync(version, write_model(lab.folder / f"step-{version}.gguf", seed)).json["outcome"]
                == "committed"
            )
        with ThreadPoolExecutor(len(wave)) as pool:
            assert list(pool.map(lambda sample: complete(client, *sample), wave)) == truths[version]
    assert all(len({text for _, text in same_prompt}) == 3 for same_prompt in zip(*truths.values(), strict=True))

    messages = [{"role": "user", "content": "hello"}]
    whole = client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, temperature=0)
    parts = client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, temperature=0, stream=True)
    assert "".join(part.choices[0].delta.content or "" for part in parts) == whole.choices[0].message.content
    with pytest.raises(openai.BadRequestError, match="context"):
        client.completions.create(model="tiny", prompt=[FIRST_PIECE] * 2000)

    records = daemon.traces(kind="request")
    assert len(records) == len({record["id"] for record in records}) == 3 * len(wave) + 3
    assert [record["version"] for record in records[: 3 * len(wave)]] == [v for v in "012" for _ in wave]
    assert {record["replica"] for record in records} == {engine.url for engine in engines}
    assert {(r["prompt_tokens"], r["tokens_estimated"]) for r in records[: 3 * len(wave)]} == {(7, False)}
    assert [(record["version"], record["groups"]) for record in daemon.await_waves(3)[:2]] == [("0", 4), ("1", 4)]
    kinds = [fields[b"kind"] for _, fields in redis.client.xrange("tailgate:default:trace")]
    assert (kinds.count(b"request"), kinds.count(b"sync")) == (len(records), 2)
    assert len(list(engines[0].model.parent.glob("*.replaced"))) == 1


@pytest.mark.threads
def test_a_file_that_was_put_in_place_is_reloaded_and_a_bad_one_is_refused(lab):
    engine = Llama(lab, router=True)
    daemon = lab.daemon([engine])
    [prompt] = prompts(1)
    _, old = complete(client_of(daemon), prompt, False)
    assert "No such file" in daemon.sync("1", lab.folder / "missing.gguf").error and daemon.states == ["ready"]

    (lab.folder / "other.bin").write_bytes(bytes(64))
    assert "not a GGUF file" in daemon.sync("1", lab.folder / "other.bin").error
    write_model(lab.folder / "new.gguf", 2).rename(engine.model)
    assert daemon.sync("2", engine.model).status == 200
    version, new = complete(client_of(daemon), prompt, False)
    assert version == "2" and new != old


def test_a_lone_llama_server_cannot_sync_and_says_so(lab):
    reply = lab.daemon([Llama(lab)]).sync("1", write_model(lab.folder / "new.gguf", 2))
    assert reply.json["outcome"] == "aborted" and "--models-dir" in reply.error


def text_and_logprobs(reply):
    choices = [frame["choices"][0] for frame in reply.frames] or reply.json["choices"]
    entries = [entry for choice in choices for entry in (choice["logprobs"] or {"content": []})["content"]]
    usage = (reply.frames[-1] if reply.frames else reply.json)["usage"]
    counts = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
    exact = (
        "".join(choice["text"] for choice in choices),
        [e["id"] for e in entries],
        choices[-1]["finish_reason"],
        counts,
    )
    return exact, [entry["logprob"] for entry in entries]


@pytest.mark.parametrize("stream", [False, True])
def test_cut_and_moved_generations_equal_uncut_ones(lab, stream):
    engines = [Llama(lab), Llama(lab)]
    daemon = lab.daemon(engines, cut_every=3, policy="least_in_flight")
    common = {"max_tokens": 60, "temperature": 0, "logprobs": 1, "stream": stream}
    bodies = [
        common | {"prompt": prompt, "logit_bias": [[EOS, 2.5 + index / 12]]} for index, prompt in enumerate(prompts(24))
    ]
    for body in bodies:
        cut, whole = daemon.post(COMPLETIONS, body), engines[0].post(COMPLETIONS, body)
        (cut_exact, cut_logprobs), (exact, logprobs) = text_and_logprobs(cut), text_and_logprobs(whole)
        assert cut_exact == exact and cut_logprobs == pytest.approx(logprobs, abs=0.02)
        assert len({frame["id"] for frame in cut.frames}) == 1 if stream else list(cut.json) == list(whole.json)
    records = daemon.traces(kind="request")
    moved = [record for record in records if len({placement["replica"] for placement in record["placements"]}) == 2]
    assert len(moved) >= 8 and {record["finish_reason"] for record in moved} == {"stop", "length"}


def ks_distance(first, second):
    def share(sample, point):
        return sum(value <= point for value in sample) / len(sample)

    return max(abs(share(first, point) - share(second, point)) for point in {*first, *second})


@pytest.mark.plain_only
def test_cutting_leaves_the_distribution_of_lengths_unchanged(lab):
    engines, count = [Llama(lab), Llama(lab)], 600
    daemon = lab.daemon(engines, cut_every=4, cut_seed=1, policy="least_in_flight")

    def lengths(server, bias, seeds):
        common = NEUTRAL | {"prompt": prompts(1)[0], "max_tokens": 64, "temperature": 1, "logit_bias": [[EOS, bias]]}
        bodies = [common | {"seed": seed} for seed in seeds]
        return [reply.json["usage"]["completion_tokens"] for reply in server.post_all(COMPLETIONS, bodies, 4)]

    # A request with a seed of its own is never cut, so the daemon seeds that side. The limit is Kolmogorov and
    # Smirnov's at a level of 0.001, and the last line shows that it is tight enough to catch a real difference.
    uncut, cut = lengths(engines[0], 2, range(count)), lengths(daemon, 2, [-1] * count)
    limit = 1.95 * (2 / count) ** 0.5
    assert daemon.metric("tailgate_cuts_total") > count
    assert ks_distance(uncut, cut) < limit
    assert ks_distance(uncut, lengths(engines[0], 2.5, range(count))) > limit


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("every", [1, 2, 5])
def test_cuts_inside_a_character_change_nothing(lab, every, stream):
    engine = Llama(lab, spelling=True)
    daemon = lab.daemon([engine], cut_every=every)
    body = {"prompt": [BOS, FIRST_PIECE], "max_tokens": 40, "temperature": 0, "stream": stream}
    exact, _ = text_and_logprobs(daemon.post(COMPLETIONS, body))
    assert exact == text_and_logprobs(engine.post(COMPLETIONS, body))[0] and exact[0] == "\u4e16a" * 10
    [record] = daemon.traces(kind="request")
    assert record["cuts"] and "repeated" in [placement["outcome"] for placement in record["placements"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_split_request_with_a_seed_equals_the_engines_own(lab, stream):
    engines = [Llama(lab, slots=4), Llama(lab, slots=4)]
    daemon = lab.daemon(engines, policy="fcfs")
    body = {"prompt": prompts(1)[0], "n": 4, "seed": 11, "max_tokens": 12, "ignore_eos": True, "stream": stream}

    def texts(reply):
        choices = [choice for frame in reply.frames or [reply.json] for choice in frame["choices"]]
        return ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(4)]

    split = texts(daemon.post(COMPLETIONS, body))
    assert split == texts(engines[0].post(COMPLETIONS, body)) and len(set(split)) == 4
    assert {record["replica"] for record in daemon.traces(kind="request")} == {engine.url for engine in engines}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_the_agents_routes_give_what_llama_server_gives(lab, path, stream):
    engine = Llama(lab)
    daemon, request = lab.daemon([engine]), greedy_turn(path, 6, stream)
    made = summary(path, daemon.post(*request))
    assert made == summary(path, Server(engine.url).post(*request))
    [record] = daemon.traces(kind="request")
    assert (record["prompt_tokens"], record["output_tokens"], record["tokens_estimated"]) == (*made[2:], False)
