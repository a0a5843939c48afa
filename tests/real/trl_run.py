"""Trains the tiny model to write lowercase letters, with one of TRL's trainers and a daemon as its vLLM server.

Usage: trl_run.py grpo|async URL CHECKPOINT STEPS FOLDER

It leaves these in FOLDER, for check_trainers.py:
- checkpoint-N, the weights after N steps, and trainer_state.json, the trainer's own metrics
- replies.jsonl, the headers and body of each generation that the trainer was given
- probes.jsonl, a sample that each engine gave directly after each of the async trainer's updates
"""

import json
import os
import string
import sys
from pathlib import Path

import aiohttp
import requests
import trl_on_cpu
from datasets import Dataset
from harness import COMPLETIONS, free_port
from logprob_gaps import vllm_request
from transformers import TrainerCallback

TRAINER, URL, CHECKPOINT, STEPS, FOLDER = sys.argv[1:]

# A prompt is shorter than a block, so that no first call is served from the prefix cache, whose weights may be older.
PROMPTS = [[{"role": "user", "content": f"Task {number}"}] for number in range(200)]
SETTINGS = {
    "output_dir": FOLDER,
    "vllm_server_base_url": URL,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "max_steps": int(STEPS),
    "num_generations": 8,
    "max_completion_length": 24,
    "learning_rate": 1e-2,  # One step must move the logprobs far enough to tell the versions apart.
    "lr_scheduler_type": "constant",
    "save_strategy": "steps",
    "save_steps": 1,
    "save_only_model": True,
    "logging_steps": 1,
    "report_to": "none",
    "disable_tqdm": True,
}


def lowercase_share(completions, **_):
    texts = [completion[-1].get("content") or "" for completion in completions]
    return [sum(letter in string.ascii_lowercase for letter in text) / max(len(text), 1) for text in texts]


def record(file, **fields):
    with Path(FOLDER, file).open("a") as lines:
        print(json.dumps(fields), file=lines, flush=True)


def record_reply(url, headers, body):
    if str(url).endswith(COMPLETIONS):
        record("replies.jsonl", headers=dict(headers), body=body)


def record_replies():
    """GRPOTrainer generates through `requests`, and the async trainer through `aiohttp` in a process of its own."""
    read, read_async = requests.Response.json, aiohttp.ClientResponse.json

    def recording(reply):
        record_reply(reply.url, reply.headers, body := read(reply))
        return body

    async def recording_async(reply):
        record_reply(reply.url, reply.headers, body := await read_async(reply))
        return body

    requests.Response.json, aiohttp.ClientResponse.json = recording, recording_async


class ProbeEngines(TrainerCallback):
    """The async trainer's own samples may skip an engine at some version, or a whole version."""

    def on_step_begin(self, args, state, control, **_):
        for replica in requests.get(f"{URL}/tailgate/v1/status").json()["replicas"]:
            reply = requests.post(replica["url"] + COMPLETIONS, json=vllm_request([40, 41, 42], 8))
            record("probes.jsonl", step=state.global_step, engine=replica["url"], body=json.loads(reply.content))

    on_train_end = on_step_begin


def grpo_trainer(**arguments):
    trl_on_cpu.prepare_grpo_trainer()
    from trl import GRPOConfig, GRPOTrainer

    server = {"use_vllm": True, "vllm_mode": "server", "vllm_group_port": free_port()}
    config = GRPOConfig(**SETTINGS, **server, per_device_train_batch_size=16, model_init_kwargs={"dtype": "float32"})
    return GRPOTrainer(args=config, **arguments)


def async_grpo_trainer(**arguments):
    trl_on_cpu.prepare_async_grpo_trainer()
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    config = AsyncGRPOConfig(**SETTINGS, dtype="float32", token_budget=512, max_concurrent_rollouts=24)
    return AsyncGRPOTrainer(args=config, callbacks=[ProbeEngines()], **arguments)


# The async trainer's child process imports this file too.
record_replies()

if __name__ == "__main__":
    os.dup2(2, 1)  # The lab keeps only standard error.
    make = {"grpo": grpo_trainer, "async": async_grpo_trainer}[TRAINER]
    trainer = make(model=CHECKPOINT, reward_funcs=lowercase_share, train_dataset=Dataset.from_dict({"prompt": PROMPTS}))
    trainer.train()
    trainer.save_state()
