"""What the vLLM plugin's step trace costs an engine, with a real daemon taking the reports.

The scheduler is a stand-in that does nothing, so all the time over that of the bare loop is the plugin's. Steps come at
a fast engine's pace, and each has fresh lists, so that caches are no warmer than they would be.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))
from tailgate.vllm_plugin import settings, watcher  # noqa: E402

STEPS, STEP_SECONDS, ROUNDS, TARGET_MICROSECONDS = 600, 0.005, 3, 50
CASES = [(32, "decoding"), (256, "decoding"), (256, "prefilling"), (256, "speculating"), (1024, "decoding")]


class Part(SimpleNamespace):
    """Can be referred to weakly."""


def make_output(batch, kind, rng):
    ids = [f"cmpl-{number:032x}-0" for number in range(batch)]
    computed = [rng.randrange(300, 9000) for _ in ids]
    cached = SimpleNamespace(req_ids=ids, num_computed_tokens=computed, num_output_tokens=[c - 200 for c in computed])
    drafts = {name: [1, 2, 3] for name in ids} if kind == "speculating" else {}
    scheduled, new = dict.fromkeys(ids, 4 if drafts else 1), []
    if kind == "prefilling":
        new = [SimpleNamespace(req_id=f"new-{number}", num_computed_tokens=0) for number in range(8)]
        scheduled |= {request.req_id: 500 for request in new} | {ids[-1]: 2000}
        cached.num_output_tokens[-1] = 0
    return SimpleNamespace(
        scheduled_new_reqs=new,
        scheduled_cached_reqs=cached,
        num_scheduled_tokens=scheduled,
        total_num_scheduled_tokens=sum(scheduled.values()),
        scheduled_spec_decode_tokens=drafts,
        finished_req_ids=set(),
        preempted_req_ids=set(),
    )


def measure(batch, kind, variables):
    """Microseconds of CPU a step: on the engine's thread, and on the others."""
    scheduler = SimpleNamespace(
        schedule=lambda output: output,
        update_from_output=lambda output, result: result,
        shutdown=lambda: None,
        finished_req_ids=set(),
        get_request_counts=lambda: (batch, 0),
        get_kv_cache_usage=lambda: 0.123456789,
    )
    if variables:
        config = SimpleNamespace(parallel_config=SimpleNamespace(data_parallel_index=0))
        core = Part(scheduler=scheduler, model_executor=Part(), vllm_config=config)
        watcher.Watcher(core, settings.read_settings(variables)).start()
    rng, spent = random.Random(0), 0
    others = time.process_time() - time.thread_time()
    for _ in range(STEPS):
        output = make_output(batch, kind, rng)
        began = time.thread_time()
        scheduler.schedule(output)
        scheduled = time.thread_time()
        time.sleep(STEP_SECONDS)
        woke = time.thread_time()
        scheduler.update_from_output(output, None)
        spent += time.thread_time() - woke + scheduled - began
    scheduler.shutdown()
    return spent / STEPS * 1e6, (time.process_time() - time.thread_time() - others) / STEPS * 1e6


def start(stack, *arguments):
    command = [Path(os.environ.get("BUILD_DIR", ROOT / "build"), "tailgate"), *arguments, "--listen", "0"]
    process = stack.enter_context(
        subprocess.Popen([*command, "--log-level", "error"], stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.terminate)
    return process.stdout.readline().split()[-1]


def main():
    with ExitStack() as stack:
        folder, engine = stack.enter_context(tempfile.TemporaryDirectory()), start(stack, "engine")
        url = start(stack, "serve", "--engines", engine, "--state-dir", folder)
        variables = {"TAILGATE_PLUGIN": "all", "TAILGATE_URL": url, "TAILGATE_PLUGIN_ENGINE": engine}
        print(f"Microseconds of CPU a step, medians of {ROUNDS} rounds. The target is {TARGET_MICROSECONDS} in all.")
        print(f"{'batch':>5} {'':12} {'engine thread':>14} {'link thread':>12} {'all':>6}")
        for batch, kind in CASES:
            rounds = [(measure(batch, kind, None), measure(batch, kind, variables)) for _ in range(ROUNDS)]
            own, other = (statistics.median(on[i] - off[i] for off, on in rounds) for i in (0, 1))
            print(f"{batch:5} {kind:12} {own:14.1f} {other:12.1f} {own + other:6.1f}", flush=True)
        with urllib.request.urlopen(f"{url}/tailgate/v1/traces?kind=step") as dump:
            stored = sum(json.loads(line).get("exact", False) for line in dump)
        assert stored == len(CASES) * ROUNDS * STEPS, f"only {stored} steps were stored"


if __name__ == "__main__":
    main()
