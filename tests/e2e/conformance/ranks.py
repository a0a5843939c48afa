"""One engine with two data-parallel ranks, whose memory and context are small."""

import pytest

from .cuts import varied_requests
from .dialects import NATIVE
from .fleet import PROMPT, SLOTS, TOKEN_ROUTES
from .samples import assert_made_by, assert_same, sample_of


@pytest.fixture
def tight(ranked, lab):
    yield from ranked.lend(lab)


def rank_names(fleet):
    return [f"{fleet.engines[0].url}#{rank}" for rank in range(2)]


def test_each_rank_is_a_replica(tight):
    found = [(r["name"], r["slots"], r["kv_tokens"], r["state"]) for r in tight.daemon().status["replicas"]]
    assert found == [(name, SLOTS, tight.kv_tokens, "ready") for name in rank_names(tight)]


@TOKEN_ROUTES
def test_generations_that_are_cut_and_moved_between_ranks_equal_uncut_ones(tight, route):
    daemon, requests = tight.daemon(cut_every=3), varied_requests(tight, route, False)
    for cut, uncut in zip(tight.post_all(daemon, requests), tight.post_all(tight.engines[0], requests), strict=True):
        assert_same(cut, uncut)
    placed = {p["replica"] for record in daemon.traces(kind="request") for p in record["placements"]}
    assert placed == set(rank_names(tight))


def test_a_limit_past_the_context_stops_at_its_end(tight):
    tight.require("limit past the context")
    request = tight.greedy(NATIVE, [40] * (tight.longest - 7), 10**6, ignore_eos=True)
    for server in (tight.engines[0], tight.daemon(cut_every=2)):
        sample = sample_of(server.post(*request))
        assert (len(sample.tokens), sample.finish) == (7, "length")


def test_a_sync_reaches_each_rank(tight):
    tight.require("completion ids")
    daemon = tight.daemon()
    assert daemon.sync("7", tight.checkpoint("new")).json["outcome"] == "committed"
    reply = daemon.post(*tight.greedy("/v1/completions", [PROMPT, PROMPT], 12, ignore_eos=True))
    for choice in reply.json["choices"]:
        assert_made_by(tight, "new", PROMPT, choice["token_ids"])
    records = daemon.traces(kind="request")
    assert sorted((r["replica"], r["version"]) for r in records) == [(name, "7") for name in rank_names(tight)]
