"""A policy and a judge, with different weights, behind one daemon."""

import pytest
from harness import COMPLETIONS, body_for
from servers import RealEngine
from tiny_checkpoint import write_checkpoint

pytestmark = [pytest.mark.thorough, pytest.mark.releases("vllm-0.32.0")]


def test_a_sync_reaches_the_policy_and_spares_the_judge(lab, release, checkpoints):
    names = ("policy", "judge")
    engines = [
        RealEngine(lab, release, path, ["--served-model-name", name])
        for name, path in zip(names, checkpoints, strict=True)
    ]
    daemon = lab.daemon([engine.await_start() for engine in engines], probe_timeout="60s")
    (trained := lab.folder / "trained").mkdir()
    order = {"version": 1, "method": "disk", "path": str(write_checkpoint(trained, 3))}

    def ask(server, model):
        return server.post(
            COMPLETIONS,
            body_for(COMPLETIONS, max_tokens=12, temperature=0, return_token_ids=True, top={"model": model}),
        )

    def tokens(server, model):
        return ask(server, model).json["choices"][0]["token_ids"]

    before = [tokens(engine, name) for engine, name in zip(engines, names, strict=True)]
    assert before[0] != before[1] and [tokens(daemon, name) for name in names] == before
    assert daemon.post("/tailgate/v1/sync", order).status == 400

    assert daemon.post("/pause?mode=keep&model=policy").status == 200
    assert tokens(daemon, "judge") == before[1]
    assert daemon.post("/resume?model=policy").status == 200
    assert daemon.post("/tailgate/v1/sync?model=policy", order).json["outcome"] == "committed"

    daemon.process.stop()
    daemon = lab.daemon(engines, probe_timeout="60s", trained_model="policy")
    assert [ask(daemon, name).headers["X-Tailgate-Version"] for name in names] == ["1", "0"]
    assert tokens(daemon, "policy") not in before and tokens(daemon, "judge") == before[1]
    assert daemon.post("/tokenize", {"model": "judge", "prompt": "a"}).status == 200
    unknown = ask(daemon, "nonsense")
    assert unknown.status == 404 and "policy" in unknown.error and "judge" in unknown.error
