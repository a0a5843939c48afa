"""GRPO on the CPU: torch trains, two llama-server replicas generate through tailgate, and each step ends in a sync.

At every version, the engines' logprobs must match the trainer's, and must not match those of the version before.
"""

import argparse
import contextlib
import copy
import csv
import os
import random
import re
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from curve import write_curve
from llama_cpp import llama_server, write_gguf

import tailgate

QUESTION = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
REPLICAS = 2
ALTERNATIVES = 5  # logprobs are also compared for this many likeliest tokens, since a sure token's is always near 0
TOLERANCE = 0.002
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}  # sample from the policy itself


@dataclass
class Sample:
    prompt: list[int]
    replica: str
    reward: float
    tokens: list[list[int]]  # for each position: the sampled token, then the alternatives
    logprobs: list[list[float]]  # the engine's, for each of those
    text: str
    advantage: float = 0.0


def reward(text: str, finished: bool, answer: int, length_share: float) -> float:
    """Half is for ending on the right number, and half for being brief."""
    right = finished and re.findall(r"\d+", text)[-1:] == [str(answer)]
    return 0.5 * right + 0.5 * (1 - length_share) * bool(re.search(r"\d", text))


def roll_out(daemon: tailgate.Client, tokenizer: Any, step: int, options: argparse.Namespace) -> list[Sample]:
    rng = random.Random(f"{options.seed} {step}")
    sums = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(options.prompts)]
    prompts = [tokenizer.encode(QUESTION.format(a, b), add_special_tokens=False) for a, b in sums]
    common = UNFILTERED | {"model": "policy", "max_tokens": options.max_tokens, "logprobs": ALTERNATIVES}
    requests = [
        {"samples": options.samples, "body": common | {"prompt": prompt, "seed": rng.randrange(2**30)}}
        for prompt in prompts
    ]
    groups: list[list[Sample]] = [[] for _ in prompts]
    for result in daemon.wave("/v1/completions", requests, name=f"step-{step}"):
        if result.error and result.status != 500:
            sys.exit(f"a sample failed: {result.error}")
        if result.version != str(step):
            sys.exit(f"{result.replica} answered from version {result.version} in step {step}")
        # When the model samples broken UTF-8, llama-server answers 500 or leaves tokens out. That earns nothing.
        choice = {} if result.error else result.body["choices"][0]
        entries = (choice.get("logprobs") or {}).get("content", [])
        sample = Sample(prompts[result.index], str(result.replica), 0.0, [], [], choice.get("text", ""))
        if entries and len(entries) == result.body["usage"]["completion_tokens"]:
            rows = [[entry, *entry["top_logprobs"]] for entry in entries]
            sample.tokens = [[entry["id"] for entry in row] for row in rows]
            sample.logprobs = [[entry["logprob"] for entry in row] for row in rows]
            finished, share = choice["finish_reason"] == "stop", len(entries) / options.max_tokens
            sample.reward = reward(sample.text, finished, sum(sums[result.index]), share)
        groups[result.index].append(sample)
    for group in groups:
        rewards = torch.tensor([sample.reward for sample in group])
        for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            sample.advantage = float(advantage)
    return [sample for group in groups for sample in group]


def logprobs_of(model: Any, samples: list[Sample]) -> list[torch.Tensor]:
    """For each sample, the model's own figures in the shape of `sample.logprobs`."""
    # All go in one row, in which siblings share their prompt. A token sees the earlier ones of its prompt and sample.
    cells: list[tuple[int, int, int, int]] = []  # token, position, where its prompt begins, and its sample or -1
    starts: dict[tuple[int, ...], int] = {}
    predictors = []
    for number, sample in enumerate(samples):
        size, start = len(sample.prompt), starts.setdefault(tuple(sample.prompt), len(cells))
        if start == len(cells):
            cells += [(token, position, start, -1) for position, token in enumerate(sample.prompt)]
        predictors += [start + size - 1, *range(len(cells), len(cells) + len(sample.tokens) - 1)]
        cells += [(row[0], position, start, number) for position, row in enumerate(sample.tokens[:-1], size)]
    ids, positions, prompt, owner = torch.tensor(cells).T
    sees = ((prompt[:, None] == prompt) & ((owner[:, None] == owner) | (owner == -1))).tril()
    output = model.model(ids[None], attention_mask=sees[None, None], position_ids=positions[None], use_cache=False)
    tokens = torch.tensor([row for sample in samples for row in sample.tokens])
    picked = model.lm_head(output.last_hidden_state[0, predictors]).log_softmax(-1).gather(1, tokens)
    return list(picked.split([len(sample.tokens) for sample in samples]))


def gap(sample: Sample, logprobs: torch.Tensor) -> float:
    return float((logprobs.detach() - torch.tensor(sample.logprobs)).abs().max().nan_to_num(torch.inf))


def gap_to_stale(stale: Any, samples: list[Sample]) -> float:
    """What the check would have seen on the replica that is hardest to catch, from only four of its samples."""
    replicas = {sample.replica for sample in samples}
    with torch.no_grad():
        probes = [[sample for sample in samples if sample.replica == replica][:4] for replica in replicas]
        return min(max(map(gap, probe, logprobs_of(stale, probe))) for probe in probes)


def train(model: Any, tokenizer: Any, daemon: tailgate.Client, weights: Path, options: argparse.Namespace) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, weight_decay=0, fused=True)
    stale, history = copy.deepcopy(model), []
    print("version  reward  tokens  unusable  replicas  logprob gap: this version  previous  seconds")
    for step in range(options.steps + 1):
        began, last = time.monotonic(), step == options.steps
        drawn = roll_out(daemon, tokenizer, step, options)
        samples = [sample for sample in drawn if sample.tokens]
        if not samples:
            sys.exit(f"no sample was usable; see the logs in {options.output}")
        with torch.set_grad_enabled(not last):
            logprobs = logprobs_of(model, samples)
        tokens = sum(len(sample.tokens) for sample in samples)
        row = {
            "version": step,
            "reward": sum(sample.reward for sample in drawn) / len(drawn),
            "tokens": tokens / len(samples),
            "unusable": len(drawn) - len(samples),
            "replicas": len({sample.replica for sample in samples}),
            "gap": max(map(gap, samples, logprobs)),
            "gap_to_previous": gap_to_stale(stale, samples) if step else torch.nan,
        }
        if row["gap"] > TOLERANCE:
            sys.exit(f"the engines do not hold version {step}: their logprobs are off by {row['gap']:.4f}")

        if not last:
            # One update for each wave, so the importance ratio is 1 and there is nothing to clip.
            terms = [sample.advantage * own[:, 0].sum() for sample, own in zip(samples, logprobs, strict=True)]
            torch.autograd.backward(-torch.stack(terms).sum() / tokens)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            stale.load_state_dict(model.state_dict())
            optimizer.step()
            optimizer.zero_grad()
            before, weights = weights, write_gguf(model, tokenizer, weights.with_stem(str(step + 1)))
            daemon.sync(step + 1, weights)
            before.unlink()

        history.append(row | {"seconds": time.monotonic() - began})
        layout = "{:7} {:7.3f} {:7.1f} {:9} {:9} {:26.6f} {:9.4f} {:8.1f}   {!r}"
        print(layout.format(*history[-1].values(), samples[0].text), flush=True)
        save(history, options.output)

    if blind := [row["version"] for row in history if row["gap_to_previous"] <= TOLERANCE]:
        sys.exit(f"versions {blind} are so like the ones before that the check proves nothing there")
    print(f"At every version the logprobs match within {TOLERANCE}, and the previous version's do not.")


def save(history: list[dict[str, Any]], folder: Path) -> None:
    with (folder / "steps.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, history[0])
        writer.writeheader()
        writer.writerows(history)
    write_curve([row["reward"] for row in history], folder / "reward.svg")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=16, help="updates, each with a sync")
    parser.add_argument("--prompts", type=int, default=4, help="in a wave")
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--max-tokens", type=int, default=16, help="in a sample")
    parser.add_argument("--learning-rate", type=float, default=1e-5, help="AdamW's")
    parser.add_argument("--seed", type=int, default=0, help="of prompts and samples")
    parser.add_argument("--output", type=Path, default=Path("build/grpo"), help="for the curve, report and logs")
    options = parser.parse_args()
    if min(options.steps, options.prompts, options.samples - 1, options.max_tokens) < 1:
        parser.error("it takes at least one step, one prompt, two samples and one token")
    return options


def main() -> None:
    options, began = parse_options(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped too
    options.output.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if model.config.model_type != "llama" or model.config.rope_parameters["rope_type"] != "default":
        sys.exit(f"{options.model} is not a plain Llama model, which is all that llama_cpp.py can export")

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.output))).resolve()
        weights = write_gguf(model, tokenizer, scratch / "0.gguf")
        slots = -(-options.prompts * options.samples // REPLICAS)
        engines = [
            stack.enter_context(llama_server(weights, scratch / name, options.output / f"{name}.log", slots))
            for name in (f"llama-{number}" for number in range(REPLICAS))
        ]
        log = options.output / "tailgate.log"
        daemon = stack.enter_context(tailgate.serve(engines, state_dir=scratch / "state", log=log))
        daemon.wait_until_ready(120)
        train(model, tokenizer, daemon, weights, options)
        daemon.save_report(options.output / "report.html")
        print(daemon.traces().groupby("replica").output_tokens.agg(samples="count", tokens="sum").to_string())
        print(f"The median sync closed admission for {daemon.traces('sync').closed_seconds.median():.1f} s.")
    print(f"{time.monotonic() - began:.0f} s, and {sum(os.times()[:4]):.0f} s of CPU time. See {options.output}.")


if __name__ == "__main__":
    main()
