#!/usr/bin/env python3
"""Looks for outages in which a policy succeeds less than no middleware. See docs/simulate.md."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

KINDS = ("refusing", "503s", "partial", "hanging", "slow", "throttled", "retry-after", "capacity")
TOLERANCE = 0.005
# Half a point is then ten calls, and both columns meet the same arrivals and luck.
MIN_CALLS = 2_000
SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Case:
    summary: str
    scenario: str


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.3g}")


def time(seconds: float) -> str:
    return f'"{round(seconds * 1_000)}ms"'


def draw_fault(rng: random.Random, kind: str, rate: float, latency: float) -> str:
    match kind:
        case "refusing":
            return 'error_rate = 1, code = "ConnectionRefusedError"'
        case "503s":
            return "error_rate = 1"
        case "partial":
            return f"error_rate = {rng.uniform(0.05, 0.95):.2f}"
        case "hanging":
            return 'latency = "1h"'
        case "slow":
            return f"latency = {time(log_uniform(rng, 2 * latency, 10))}"
        case "capacity":
            return f"workers = {max(1, int(rate * latency * rng.uniform(0.1, 0.9)))}"
    limit = f"rate_limit = {rate * rng.uniform(0.1, 0.9):.3f}"
    return limit if kind == "throttled" else f"{limit}, retry_after = {time(rng.choice((1, 2, 5, 30)))}"


def draw_case(seed: int, number: int, max_calls: int) -> Case:
    """Each case has dice of its own, so that one can be run alone."""
    rng = random.Random(f"{seed}/{number}")
    kind = KINDS[number % len(KINDS)]
    lead = 4
    while True:
        rate, length = log_uniform(rng, 0.1, 1_000), round(log_uniform(rng, 0.1, 600), 3)
        cycle = length + min(max(length, 15), 120)
        if rate * (lead + cycle) <= max_calls:
            break
    latency = rng.choice((log_uniform(rng, 0.005, 3), rng.uniform(0.005, 3)))
    safe = rng.random() < 0.5
    # A hung request would keep its worker long after the fault.
    is_limited = kind == "capacity" or (kind != "hanging" and rng.random() < 0.5)
    workers = max(2, math.ceil(rate * latency * log_uniform(rng, 1.25, 10)))
    capacity = f", workers = {workers}, queue = {rng.choice((0, 10, 100, 2_000))}" if is_limited else ""
    fault = draw_fault(rng, kind, rate, latency)
    # A scenario may have 1,000 faults.
    starts = [lead + cycle * n for n in range(min(math.ceil(MIN_CALLS / (rate * cycle)), 1_000))]
    backend = f"latency = {time(latency)}{capacity}"
    lines = [
        f"rate = {rate}",
        f"safe = {str(safe).lower()}",
        f"duration = {time(starts[-1] + cycle)}",
        f"backend = {{ {backend} }}",
        "faults = [",
        *(f"  {{ from = {time(start)}, until = {time(start + length)}, {fault} }}," for start in starts),
        "]\n",
    ]
    calls = f"{rate:g} {'safe' if safe else 'unsafe'} calls a second"
    return Case(f"{kind} ({fault}) for {length:g} s in every {cycle:g} s; {calls}; {backend}", "\n".join(lines))


def success_rates(binary: str, policy: Path, scenario: Path) -> tuple[float, float]:
    """Without middleware and with the policy. More seeds run only to confirm a loss."""
    calls = plain = ours = 0
    for seed in SEEDS:
        command = [binary, "simulate", str(policy), "--scenario", str(scenario), "--seed", str(seed)]
        done = subprocess.run([*command, "--json", "--no-naive"], capture_output=True, text=True)
        if done.returncode != 0:
            print(f"{' '.join(command)} failed:\n{done.stderr}", file=sys.stderr)
            sys.exit(2)
        without, with_policy = json.loads(done.stdout)["results"]
        calls += without["calls"]
        plain += without["succeeded"]
        ours += with_policy["succeeded"]
        if plain - ours <= TOLERANCE * calls:
            break
    return plain / calls, ours / calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default='preset = "http-api"', help="a policy's text")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", metavar="CASE", help="run just these cases")
    parser.add_argument("--max-calls", type=int, default=20_000, help="a larger case is drawn again")
    args = parser.parse_args()
    if not (binary := os.environ.get("BALLAST_BIN")):
        parser.error("set BALLAST_BIN to the ballast binary")
    if args.max_calls < MIN_CALLS:
        parser.error(f"--max-calls must be at least {MIN_CALLS}")

    folder = Path(tempfile.mkdtemp(prefix="ballast-sweep-"))
    policy = folder / "policy.toml"
    policy.write_text(args.policy)
    numbers = args.only or range(args.cases)
    losses = 0
    for number in numbers:
        case = draw_case(args.seed, number, args.max_calls)
        scenario = folder / f"{number}.scenario.toml"
        scenario.write_text(case.scenario)
        plain, ours = success_rates(binary, policy, scenario)
        if plain - ours <= TOLERANCE:
            scenario.unlink()
            continue
        losses += 1
        print(f"case {number}: {ours:.1%} succeed, against {plain:.1%} with no middleware\n  {case.summary}")
        print(f"  {binary} simulate {policy} --scenario {scenario}", flush=True)
    print(f"the policy does harm in {losses} of {len(numbers)} cases")
    if not losses:
        policy.unlink()
        folder.rmdir()
    return 1 if losses else 0


if __name__ == "__main__":
    sys.exit(main())
