"""A checkpoint path that is wrong, or that only the engines can see."""

import pytest
from collective import Fabric, RefusedError
from outcomes import results, served, weights
from scripted import Sglang, Vllm

pytestmark = pytest.mark.threads


class PickyVllm(Vllm):
    """As vLLM does, it lets go of its weights before it looks for the new ones."""

    def rpc_reload_weights(self, weights_path):
        self.words = ["half"]
        if "typo" in weights_path:
            raise RefusedError(f"no weights in {weights_path}")
        self.words = [weights_path]


class PickySglang(Sglang):
    message = "Failed to get weights iterator: no such folder."

    def on_update_weights_from_disk(self, body):
        if "typo" in body["model_path"]:
            raise RefusedError(self.message)
        super().on_update_weights_from_disk(body)


def fleet(lab, kind, count=3, **more):
    fabric = Fabric(lab)
    return [kind(lab, fabric, **more) for _ in range(count)]


@pytest.mark.parametrize("mode", ["drain", "rolling", "keep"])
def test_a_mistyped_path_costs_one_engine_and_the_next_sync_mends_it(lab, mode):
    engines = fleet(lab, PickyVllm)
    daemon = lab.daemon(engines)
    reply = daemon.sync("1", "/typo", mode=mode)
    assert (reply.json["outcome"], results(reply.json)) == ("failed_needs_restart", ["failed", *["untouched"] * 2])
    assert "/typo, and sync again" in reply.error and "no restart" in reply.error
    assert daemon.states == ["fenced", "ready", "ready"] and weights(daemon) == {("0", "initial")}
    assert daemon.sync("1", "/right", mode=mode).status == 200 and weights(daemon) == {("1", "/right")}


def test_the_same_mistake_again_costs_no_second_engine(lab):
    daemon = lab.daemon(fleet(lab, PickyVllm))
    for _ in range(3):
        assert results(daemon.sync("1", "/typo").json) == ["failed", "untouched", "untouched"]


def test_an_engine_that_is_broken_does_not_stop_every_sync(lab):
    engines = fleet(lab, Vllm)
    daemon = lab.daemon(engines)
    engines[0].refusals["/collective_rpc"] = 500
    assert results(daemon.sync("1").json) == ["failed", "untouched", "untouched"]
    assert results(daemon.sync("1").json) == ["failed", "updated", "updated"]


def test_the_engine_that_tried_a_mistyped_path_gets_the_last_checkpoint_back(lab):
    [engine] = fleet(lab, PickyVllm, 1)
    daemon = lab.daemon([engine])
    assert daemon.sync("1", "/first").status == 200 and daemon.sync("2", "/typo").status == 502
    assert served(daemon) == {(engine.url, "1", "/first")}


@pytest.mark.parametrize(("first", "second"), [("run/step_1", "run/typo"), ("step_1/hf", "step_20/hf")])
def test_a_path_that_is_missing_where_the_last_was_seen_is_refused_once(lab, first, second):
    engines = fleet(lab, Vllm)
    daemon = lab.daemon(engines)
    assert daemon.sync("1", lab.checkpoint(first)).status == 200
    reply = daemon.sync("2", lab.folder / second)
    assert reply.json["outcome"] == "aborted" and "send the same sync again" in reply.error
    assert [len(engine.sent("/collective_rpc")) for engine in engines] == [1] * 3
    assert daemon.sync("2", lab.folder / second).status == 200


def test_a_path_elsewhere_that_only_the_engines_see_needs_no_second_try(lab):
    daemon = lab.daemon(fleet(lab, Vllm))
    assert daemon.sync("1", lab.checkpoint("1")).status == daemon.sync("2", "/their/own/disk").status == 200


def test_sglang_finds_a_mistyped_path_before_it_loads_and_nothing_is_fenced(lab):
    daemon = lab.daemon(fleet(lab, PickySglang))
    assert daemon.sync("1", "/typo").json["outcome"] == "aborted"
    assert daemon.post("/update_weights_from_disk", {"model_path": "/typo"}).status == 400
    assert daemon.states == ["ready"] * 3 and weights(daemon) == {("0", "initial")}


@pytest.mark.parametrize(
    ("message", "info"),
    [
        ("Failed to update weights: a shape differs. Rolled back to original weights.", {}),
        (f"{PickySglang.message} | Succeeded to update model weights.", {}),
        (PickySglang.message, {"nnodes": 2}),
    ],
)
def test_an_sglang_of_which_some_rank_may_have_loaded_is_fenced(lab, message, info):
    engines = fleet(lab, PickySglang, 2, info=info)
    engines[0].message = message
    daemon = lab.daemon(engines)
    assert daemon.sync("1", "/typo").json["outcome"] == "failed_needs_restart" and daemon.states == ["fenced", "ready"]
