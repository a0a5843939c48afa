"""Times waves through tailgate, vllm-router and smg, over sockets, on the same simulated engines.

Each figure is a speed-up over least-in-flight routing. A peer's default policy plays the measured waves. So does the
one of its other policies that was fastest in a trial wave, and the better of the two is its best. It exits with 1 if
engines or routers fell behind the clock, as they do when the machine is busy.
"""

import argparse
import os
import resource
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from peers import PEERS, PEERS_FOLDER, install
from trace_cost import TAILGATE
from waves_chart import chart
from waves_input import add_file_flags, offline_seconds, read_file
from waves_run import Contender, Outcome, Setup, run
from workloads import WORKLOADS, Wave

BASELINE, AUTO = Contender("tailgate", "least_in_flight"), Contender("tailgate", "auto")

DEFAULTS = {peer: Contender(peer, "cache_aware") for peer in PEERS}

# Left out are the policies that place at random or by a hash alone. So are two of vllm-router's: power_of_two, which
# sees part of what sticky_least_loaded sees, and kv_aware, which needs events that the simulated engines do not send.
OTHER_POLICIES = {
    "vllm-router": [
        Contender("vllm-router", "round_robin"),
        Contender("vllm-router", "sticky_least_loaded"),
        Contender("vllm-router", "sticky_least_loaded", by_group=True),
    ],
    "smg": [
        *(Contender("smg", name) for name in ("round_robin", "power_of_two", "least_load", "prefix_hash")),
        Contender("smg", "manual", ("--assignment-mode", "min_group")),
        Contender("smg", "manual", ("--assignment-mode", "min_group"), by_group=True),
    ],
}
USUAL_WORKLOADS = ["short-answers", "long-reasoning", "tight-kv", "long-prompts", "agents", "uneven-fleet"]
USUAL_WAVES, USUAL_HEAVY_WAVES = 5, 3
LIGHT_WAVE_TOKENS = 10_000_000  # A wave that sends more over the sockets is given more time, in proportion.
HEAVY_SHARE_OF_JOBS = 3 / 8
MOST_USUAL_LAG, MOST_WORST_LAG = 0.02, 0.05
MOST_TRIAL_LAG = 0.05  # A trial only picks a policy, and luck alone moves one wave by as much.


@dataclass
class Contest:
    """One workload, and the runs that have been started on it."""

    title: str
    trial_wave: Wave
    waves: list[Wave]
    setup: Setup
    offline_seconds: float
    heavy: bool
    trials: dict[Contender, Future[Outcome]] = field(default_factory=dict)
    runs: dict[Contender, Future[Outcome]] = field(default_factory=dict)

    def start(self, pool: Executor, contender: Contender) -> None:
        if contender not in self.runs:
            self.runs[contender] = pool.submit(run, contender, self.waves, self.setup)

    def fastest_in_trial(self, peer: str) -> Contender:
        return min(OTHER_POLICIES[peer], key=lambda contender: self.trials[contender].result().seconds)

    def gains(self, contender: Contender) -> list[float]:
        pairs = zip(self.runs[BASELINE].result().seconds, self.runs[contender].result().seconds, strict=True)
        return [usual / own for usual, own in pairs]

    def gain(self, contender: Contender) -> float:
        return geometric_mean(self.gains(contender))

    def columns(self, peers: list[str]) -> dict[str, Contender]:
        columns = {"tailgate": AUTO}
        for peer in peers:
            columns[f"{peer}, default"] = DEFAULTS[peer]
            columns[f"{peer}, best"] = max(DEFAULTS[peer], self.fastest_in_trial(peer), key=self.gain)
        return columns


def prepare(name: str, arguments: argparse.Namespace, lock: Path) -> Contest:
    if workload := WORKLOADS.get(name):
        trial, *waves = workload.waves(1 + (arguments.waves or USUAL_WAVES), arguments.seed)
        title, fleet, limit = workload.title, arguments.fleet or workload.fleet, workload.lengths.max_tokens
    else:
        waves, limit = read_file(Path(name), arguments.columns)
        trial, waves = waves[-1], waves[: arguments.waves or USUAL_WAVES]
        title, fleet = Path(name).name, arguments.fleet or "8xqwen3-8b"
    turns = [turn for wave in waves for group in wave for sample in group for turn in sample]
    tokens = sum(turn.prompt_tokens + turn.output_tokens for turn in turns) / len(waves)
    real = arguments.seconds * max(tokens / LIGHT_WAVE_TOKENS, 1)
    heavy = tokens > 2 * LIGHT_WAVE_TOKENS
    if heavy and not arguments.waves:
        waves = waves[:USUAL_HEAVY_WAVES]
    offline = fmean(offline_seconds(waves, fleet))
    return Contest(
        title, trial, waves, Setup(fleet, limit, offline / real, real, arguments.peers_folder, lock), offline, heavy
    )


def hold(contests: list[Contest], peers: list[str], pools: dict[bool, Executor]) -> None:
    """Heavy workloads have a small pool of their own, since many such runs at once would starve the routers."""
    for contest in contests:
        for contender in (contender for peer in peers for contender in OTHER_POLICIES[peer]):
            contest.trials[contender] = pools[contest.heavy].submit(run, contender, [contest.trial_wave], contest.setup)
    for contest in contests:
        for contender in [BASELINE, AUTO, *(DEFAULTS[peer] for peer in peers)]:
            contest.start(pools[contest.heavy], contender)
    for contest in sorted(contests, key=lambda contest: contest.heavy):
        for peer in peers:
            contest.start(pools[contest.heavy], contest.fastest_in_trial(peer))
    for contest in contests:
        for contender, future in contest.runs.items():
            outcome = future.result()
            times = ", ".join(f"{seconds:.0f}" for seconds in outcome.seconds)
            about = f"{outcome.prefilled_tokens:,} tokens prefilled, lag {outcome.usual_lag:.1%}"
            print(f"{contest.title}, {contender.router} {contender}: {times} s, {about}", file=sys.stderr)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n")


def print_gains(contests: list[Contest], peers: list[str]) -> None:
    def cell(contest: Contest, name: str, contender: Contender) -> str:
        gains = contest.gains(contender)
        about = f" ({min(gains):.2f} to {max(gains):.2f})" if contender == AUTO else ""
        return f"{contest.gain(contender):.2f}{about}" + (f" `{contender}`" if name.endswith("best") else "")

    print("Simulated speed-up over least-in-flight routing, as the geometric mean of the waves:\n")
    rows = [[c.title, *(cell(c, *column) for column in c.columns(peers).items())] for c in contests]
    print_table(["Workload", *contests[0].columns(peers)], rows)


def print_trials(contests: list[Contest]) -> None:
    print("Simulated seconds of the trial wave:\n")
    rows = [
        [f"{contender.router} `{contender}`", *(f"{c.trials[contender].result().seconds[0]:.0f}" for c in contests)]
        for contender in contests[0].trials
    ]
    print_table(["Policy", *(contest.title for contest in contests)], rows)


def print_clocks(contests: list[Contest]) -> bool:
    """Returns whether the engines and the routers kept up with the clock in all runs."""
    print("The baseline's wave, and the lag behind the clock as a share of a wave in the worst measured run:\n")
    rows, behind = [], []
    for contest in contests:
        outcomes = [future.result() for future in contest.runs.values()]
        in_trials = max((future.result().usual_lag for future in contest.trials.values()), default=0)
        usual, worst = max(o.usual_lag for o in outcomes), max(o.worst_lag for o in outcomes)
        times = fmean(contest.runs[BASELINE].result().seconds), contest.offline_seconds
        rows.append([contest.title, *(f"{seconds:.0f} s" for seconds in times), f"{contest.setup.speed:.0f}x"])
        rows[-1] += [f"{usual:.1%}", f"{worst:.1%}"]
        if usual > MOST_USUAL_LAG or worst > MOST_WORST_LAG or in_trials > MOST_TRIAL_LAG:
            behind.append(contest.title)
    print_table(["Workload", "Over sockets", "In `tailgate sim`", "Sped up", "Usual lag", "Worst lag"], rows)
    if behind:
        print(f"Engines or routers fell behind the clock, so do not trust: {', '.join(behind)}.")
        print("Run it on an idle machine, or with fewer --jobs or more --seconds.")
    return not behind


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev bench waves", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"files of lengths, or some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--fleet", help="as for `tailgate sim`; by default the workload's, or 8xqwen3-8b for a file")
    add_file_flags(parser)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="the routers beside tailgate")
    parser.add_argument("--waves", type=positive, help="how many are measured (5, or 3 of a heavy workload)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=positive, default=14, help="the real time that a wave is sped up to (14)")
    parser.add_argument("--jobs", type=positive, default=4 * len(os.sched_getaffinity(0)), help="runs at once")
    parser.add_argument("--chart", type=Path, help="by default docs/waves.svg if no other flag or workload is given")
    parser.add_argument("--peers-folder", type=Path, default=PEERS_FOLDER, help="where they are installed")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in WORKLOADS and not Path(name).exists():
            parser.error(f"{name} is neither a file nor one of {', '.join(WORKLOADS)}")
    readme_chart = Path(__file__).resolve().parents[2] / "docs" / "waves.svg"
    arguments.chart = arguments.chart or (TAILGATE.parent / "waves.svg" if sys.argv[1:] else readme_chart)
    return arguments


def main() -> int:
    arguments = parse_arguments()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    peers = [peer for peer in PEERS if peer in arguments.peers]
    for peer in peers:
        install(peer, arguments.peers_folder)
    lock = TAILGATE.parent / "waves.lock"
    contests = [prepare(name, arguments, lock) for name in arguments.workloads or USUAL_WORKLOADS]
    heavy_jobs = max(round(HEAVY_SHARE_OF_JOBS * arguments.jobs), 1)
    pools = {True: ProcessPoolExecutor(heavy_jobs), False: ProcessPoolExecutor(max(arguments.jobs - heavy_jobs, 1))}
    try:
        hold(contests, peers, pools)
    finally:
        for pool in pools.values():
            pool.shutdown(cancel_futures=True)
    print_gains(contests, peers)
    if peers:
        print_trials(contests)
    kept_time = print_clocks(contests)
    gains = {c.title: {name: c.gain(contender) for name, contender in c.columns(peers).items()} for c in contests}
    note = "Real routers over sockets, with no GPU. Higher is better."
    note += "".join(f" {PEERS[peer].replace('==', ' is ')}." for peer in peers)
    arguments.chart.write_text(chart(gains, note + ("" if kept_time else " NOT RELIABLE: the machine was busy.")))
    print(f"The chart is {arguments.chart}.")
    return int(not kept_time)


if __name__ == "__main__":
    sys.exit(main())
