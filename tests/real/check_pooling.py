"""Engines that were started to embed, called through tailgate."""

import openai
import pytest
from releases import kind_of
from servers import RealEngine

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.32.0", "sglang-1.0.1")]
FLAGS = {"vllm": ["--runner", "pooling", "--convert", "embed"], "sglang": ["--is-embedding"]}
OWN_ROUTE = {"vllm": ("/score", {"queries": "a", "documents": ["b", "c"]}), "sglang": ("/encode", {"text": ["b", "c"]})}


def test_embeddings_pass_whole(lab, release, checkpoints):
    kind = kind_of(release)
    engine = RealEngine(lab, release, checkpoints[0], FLAGS[kind]).await_start()
    daemon = lab.daemon([engine], probe_timeout="60s")

    def embed(server):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            return client.embeddings.create(model="simulated", input=["one", "and two"])

    through, direct = embed(daemon), embed(engine)
    for ours, theirs in zip(through.data, direct.data, strict=True):
        assert ours.embedding == pytest.approx(theirs.embedding, abs=1e-2)
    reply = daemon.post(*OWN_ROUTE[kind])
    assert reply.status == 200 and len(reply.json["data"] if kind == "vllm" else reply.json) == 2, reply.body
    records = daemon.traces(kind="request")
    assert [(r["finish_reason"], r["output_tokens"]) for r in records] == [("stop", 0)] * 2
    assert records[0]["prompt_tokens"] == direct.usage.prompt_tokens
