"""Runs `tailgate sim`, for its tests."""

import json
import subprocess

from harness import BUILD


def sim(*arguments):
    command = [BUILD / "tailgate", "sim", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def table(path, *flags):
    done = sim(path, "--table", "jsonl", "--orders", "1", *flags)
    assert done.returncode == 0, done.stderr
    return {row["policy"]: row for row in map(json.loads, done.stdout.splitlines())}


def save(folder, content, name="lengths.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save_episodes(folder, rng, groups):
    """One wave of groups of four episodes, whose contexts grow by a tool's result and an answer in each turn."""
    rows = ["group,sample,turn,prompt_tokens,output_tokens,tool_seconds"]
    for group in range(groups):
        for sample in range(4):
            context = 1000
            for turn in range(rng.randint(1, 12)):
                output = rng.randint(20, 300)
                rows.append(f"{group},{sample},{turn},{context},{output},{rng.lognormvariate(0, 1):.3f}")
                context += output + rng.randint(100, 1500)
    return save(folder, "\n".join(rows), "episodes.csv")
