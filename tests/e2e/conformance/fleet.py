"""The engines under test, and the steps that many tests take with them."""

import random
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CHAT, COMPLETIONS, SGLANG_GENERATE, body_for, wait_for

from .dialects import DIALECTS, NATIVE, succeed
from .gaps import gap, require

ADMIN_KEY = "admin-secret"
SLOTS = 8
PROMPT = list(range(30, 70))  # It is longer than a block of the prefix cache, so that a stale cache would show.

# vLLM takes no `n` at a temperature of 0. These fields also leave only the likeliest token.
GREEDY_CHOICES = {"temperature": 1, "min_p": 1}

EACH_ROUTE = pytest.mark.parametrize("route", [NATIVE, COMPLETIONS, CHAT])
TOKEN_ROUTES = pytest.mark.parametrize("route", [NATIVE, COMPLETIONS], indirect=True)
STREAMED_OR_NOT = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def prompts(count):
    rng = random.Random(0)
    return [[32 + index, *(rng.randrange(32, 90) for _ in range(rng.randint(2, 8)))] for index in range(count)]


class Fleet(ABC):
    """Engines of one release. Between tests they are idle, and hold the weights "old" under the label "default".

    The other weights are "new", which differ; "ending", whose next token is always the end token; and "adapter", which
    is a LoRA adapter for "old". No test counts on an engine's speed: what must happen in the middle of a generation
    happens to one of `endless` tokens, which is then ended by an abort, or by the weights "ending".
    """

    end_token: int
    endless: int
    poll_interval: str
    kv_tokens: int  # These are the tokens of each rank.
    longest: int  # This is the most that a prompt and its output may add up to.

    def __init__(self, release, engines):
        self.release, self.kind, self.engines = release, release.partition("-")[0], engines
        self.dialect = DIALECTS[self.kind]
        self.unsteady_field = None if self.has("steady offsets") else "text_offset"
        self.lab, self.clients, self.daemons, self.weights_may_differ = None, None, [], False

    @abstractmethod
    def path_of(self, weights):
        """Returns the folder from which an engine loads these weights."""

    @abstractmethod
    def greedy_run(self, weights, prompt, tokens):
        """Returns how many of `tokens`, from the first, these weights would have made. It asks no engine under test."""

    def checkpoint(self, weights):
        self.weights_may_differ = True
        return self.path_of(weights)

    def has(self, feature):
        return not gap(self.release, feature)

    def require(self, *features):
        require(self.release, *features)

    def daemon(self, engines=None, **settings):
        defaults = {"poll_interval": self.poll_interval, "probe_timeout": "60s", "policy": "fcfs"}
        defaults |= {"engine_token": ADMIN_KEY, "state_dir": self.lab.folder / f"state-{len(self.daemons)}"}
        self.daemons.append(self.lab.daemon(self.engines if engines is None else engines, **defaults | settings))
        return self.daemons[-1]

    def path(self, route):
        return self.dialect.native if route == NATIVE else route

    def greedy(self, route, prompt, max_tokens, stream=False, top=None, **sampling):
        """Returns a path and a body that ask for greedy tokens with their ids and logprobs."""
        path, top = self.path(route), dict(top or {})
        if path == SGLANG_GENERATE:
            top["return_logprob"] = True
        elif path != CHAT:
            sampling["logprobs"] = 1
        if path == COMPLETIONS:
            top["return_token_ids"] = True
        if path == COMPLETIONS and self.kind == "vllm":  # It spells part of a character by what its own call made.
            top["return_tokens_as_token_ids"] = True
        if stream and path != SGLANG_GENERATE:
            top["stream_options"] = {"include_usage": True}
        return path, body_for(path, prompt, max_tokens, stream=stream, top=top, **{"temperature": 0} | sampling)

    def post_all(self, server, requests):
        return list(self.clients.map(lambda request: server.post(*request), requests))

    def endless_request(self, route=NATIVE, prompt=PROMPT, stream=False, name=None, **sampling):
        """Returns a path, a body and headers. Only the weights "ending" can bring the sample to its end token."""
        top = {self.dialect.id_field: name} if name else {}
        request = self.greedy(route, prompt, self.endless, stream, top, logit_bias={self.end_token: -20}, **sampling)
        return *request, {"X-Sim-Tokens": str(2 * self.endless)}

    def begin(self, server, *request):
        """Returns the future reply."""
        return self.clients.submit(server.post, *request)

    def begin_endless(self, server, *how, **more):
        """Returns the future reply to an endless request, once an engine has made some of its tokens."""
        before = self.running()
        reply = self.begin(server, *self.endless_request(*how, **more))
        wait_for(lambda: self.running() > before or reply.done(), "the request to run")
        assert not reply.done(), reply.result().body
        self.await_steps()
        return reply

    def running(self):
        return sum(map(self.dialect.running, self.engines))

    def await_steps(self, engines=None):
        """Whatever runs on a busy engine gains a token with each token of a request that comes later."""
        for engine in engines or filter(self.dialect.running, self.engines):
            succeed(engine, *self.greedy(NATIVE, [99], 6, ignore_eos=True))

    def pause(self, server, mode):
        return succeed(server, *self.dialect.pause_call(mode))

    def resume(self, server):
        return succeed(server, self.dialect.resume_route)

    def abort(self, server, route=None, name=None):
        """With no name, it aborts every request."""
        self.require("aborts")
        return succeed(server, *self.dialect.abort_call(self.path(route), name))

    def flush(self, engine):
        """Returns whether the engine has emptied its prefix cache, as far as it says."""
        reply = engine.post(self.dialect.flush_route)
        return reply.status == 200 and (self.kind == "sglang" or not reply.body or reply.json["success"])

    def update(self, server, weights, version):
        self.dialect.update(server, self.checkpoint(weights), version if self.has("labels") else None)

    def label(self, engine):
        return engine.get(self.dialect.label_page).json["weight_version"]

    def clear(self, engine):
        if self.has("aborts"):
            self.abort(engine)
        else:
            self.pause(engine, "abort")
            self.resume(engine)
        return self.flush(engine)

    def is_paused(self, engine):
        self.require("shown pauses")
        return self.dialect.is_paused(engine)

    def restore(self):
        """Undoes whatever a test has left, even one that failed halfway."""
        for daemon in self.daemons:
            if daemon.process.popen.returncode is None:
                busy = (status := daemon.status)["in_flight"] or status["queued"] or status["admission"] != "open"
                daemon.process.kill() if busy else daemon.process.stop()
        for engine in self.engines:
            self.resume(engine)
            wait_for(lambda engine=engine: self.clear(engine), "the engine to be idle")
            if self.weights_may_differ:
                self.update(engine, "old", "default")
        wait_for(lambda: not self.running(), "the engines to say that they are idle")
        self.daemons, self.weights_may_differ = [], False

    def lend(self, lab):
        """The body of a fixture that gives the fleet to one test."""
        self.lab = lab
        self.clients = ThreadPoolExecutor(32)
        yield self
        self.clients.shutdown(wait=False)
        self.restore()


@pytest.fixture
def fleet(pair, lab):
    yield from pair.lend(lab)


@pytest.fixture
def route(request, release):
    if request.param == COMPLETIONS:
        require(release, "completion ids")
    return request.param
