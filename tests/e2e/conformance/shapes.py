"""A simulated engine's replies have the keys and types of a real one's. Only the real tier has both to compare."""

from itertools import filterfalse

import pytest
from harness import Server
from replies import outcome

from .dialects import NATIVE
from .fleet import ADMIN_KEY, EACH_ROUTE, STREAMED_OR_NOT
from .samples import TIMING

# The keys of these are data, such as tokens and the names of adapters.
MAPS = ("top_logprobs[]", "loaded_adapters")

# Of these pages, which tell of hundreds of settings and figures, the simulated engines have only what tailgate reads.
PAGES = {
    "vllm": ["/v1/models", "/server_info?config_format=json"],
    "sglang": ["/v1/models", "/server_info", "/model_info", "/v1/loads?include=core", "/hicache/storage-backend"],
}


def shape_of(value, path=""):
    """Returns each path within the value, with its type."""
    found = {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}
    if isinstance(value, dict):
        for key in filterfalse(TIMING.fullmatch, value):
            found |= shape_of(value[key], f"{path}.{'*' if path.endswith(MAPS) and 'token_id' not in value else key}")
    elif isinstance(value, list):
        for member in value:
            found |= shape_of(member, f"{path}[]")
    return found


def shape_of_answer(reply):
    """The engines' errors have several forms, and tailgate reads none, so only their status counts."""
    is_json = reply.status == 200 and reply.body and "json" in reply.headers.get("Content-Type", "")
    return {f"status {reply.status}"} | (shape_of(reply.json) if is_json else set())


@pytest.fixture
def simulated(fleet, lab):
    fleet.require("being simulated")
    key = {"admin_api_key": ADMIN_KEY} if fleet.kind == "sglang" else {}
    engine = Server(lab.engine(dialect=fleet.kind, speed=1, **key).url)
    engine.headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    return engine


@STREAMED_OR_NOT
@EACH_ROUTE
def test_a_simulated_generation_has_the_shape_of_a_real_one(fleet, simulated, route, stream):
    request, real = fleet.greedy(route, [40, 41, 42], 4, stream, ignore_eos=True), fleet.engines[0]
    assert shape_of(outcome(simulated.post(*request))) == shape_of(outcome(real.post(*request)))


def test_simulated_admin_routes_answer_in_the_shapes_of_real_ones(fleet, simulated):
    dialect, adapter = fleet.dialect, {"lora_name": "shaped", "lora_path": str(fleet.checkpoint("adapter"))}
    calls = [dialect.pause_call("recompute"), dialect.reload_call(fleet.checkpoint("old")), (dialect.flush_route, {})]
    calls += [(dialect.resume_route, {}), (dialect.sleep_route, {}), (dialect.wake_route, {})]
    calls += [("/update_weight_version", {"new_version": "7"}), ("/detokenize", {"tokens": [40, 41]})]
    calls += [dialect.abort_call(), dialect.abort_call(fleet.path(NATIVE), "nobody")]
    calls += [(route, adapter) for route in (dialect.load_route, dialect.unload_route) for _ in range(2)]
    for call in calls:
        assert shape_of_answer(simulated.post(*call)) == shape_of_answer(fleet.engines[0].post(*call)), call
    for page in ["/version", "/is_paused", "/is_sleeping", "/weight_info", "/ready"]:
        assert shape_of_answer(simulated.get(page)) == shape_of_answer(fleet.engines[0].get(page)), page


def test_simulated_pages_say_nothing_that_real_ones_do_not(fleet, simulated):
    for page in PAGES[fleet.kind]:
        assert shape_of_answer(simulated.get(page)) - shape_of_answer(fleet.engines[0].get(page)) == set(), page
