#!/usr/bin/env python3
"""Looks for traffic and faults under which a policy does worse than no middleware. See docs/simulate.md."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FAULTS = ("refusing", "503s", "partial", "hanging", "slow", "throttled", "retry-after", "capacity", "random-429s")
# What a kind of call may lose against no middleware: shares of its calls, and milliseconds of its median.
TOLERANCE = {"succeed": 0.005, "succeed within 5 s": 0.02, "ms median": 10}
# Half a point is then ten calls, and both columns meet the same arrivals and luck.
MIN_CALLS = 2_000
# The median of a kind of which fewer than half succeed.
NEVER_MS = 1e9
SEEDS = (1, 2, 3)
# The calm before the first fault, in seconds.
LEAD = 4
FALLBACK_POLICY = '\n[[fallback]]\nurls = ["http://fallback.invalid"]\n'
ALL = "all calls"

# For a kind and a figure: its value with no middleware, and with the policy.
Means = dict[tuple[str, str], tuple[float, float]]


@dataclass
class Case:
    summary: str
    scenario: str
    has_fallback: bool
    # The kinds of call that no fault strikes, and that share no workers with one that it does.
    healthy: list[str] = field(default_factory=list)


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return float(f"{math.exp(rng.uniform(math.log(low), math.log(high))):.3g}")


def time(seconds: float) -> str:
    return f'"{round(seconds * 1_000)}ms"'


def draw_latency(rng: random.Random) -> float:
    return rng.choice((log_uniform(rng, 0.005, 3), rng.uniform(0.005, 3)))


def draw_fault(rng: random.Random, fault: str, rate: float, latency: float, busy: float) -> str:
    """A fault for calls that come at `rate`, take `latency`, and keep `busy` workers at work."""
    match fault:
        case "refusing":
            return 'error_rate = 1, code = "ConnectionRefusedError"'
        case "503s":
            return "error_rate = 1"
        case "partial":
            return f"error_rate = {rng.uniform(0.05, 0.95):.2f}"
        case "random-429s":
            return f'error_rate = {min(1, rng.uniform(0.05, 1.3)):.2f}, code = "HTTP_429"'
        case "hanging":
            return 'latency = "1h"'
        case "slow":
            share = rng.choice((1, round(rng.uniform(0.05, 0.95), 2)))
            return f"latency = {time(log_uniform(rng, 2 * latency, 10))}, slow_share = {share}"
        case "capacity":
            return f"workers = {max(1, int(busy * rng.uniform(0.1, 0.9)))}"
    limit = f"rate_limit = {rate * rng.uniform(0.1, 0.9):.3f}"
    return limit if fault == "throttled" else f"{limit}, retry_after = {time(rng.choice((1, 2, 5, 30)))}"


@dataclass(frozen=True)
class Kind:
    name: str
    share: float
    safe: bool
    latency: float
    stream: float

    def __str__(self) -> str:
        return (
            f'{{ name = "{self.name}", weight = {self.share:.3f}, safe = {str(self.safe).lower()}, '
            f"latency = {time(self.latency)}, stream = {time(self.stream)} }}"
        )


def draw_kinds(rng: random.Random) -> list[Kind]:
    """Routes and tenants. Kinds that differ only in their tenant take the same time."""
    names = rng.sample(("read/a", "read/b", "write/a", "write/b"), rng.choice((1, 1, 2, 3)))
    weights = [log_uniform(rng, 1, 10) for _ in names]
    routes = {
        route: (rng.random() < 0.5, draw_latency(rng), log_uniform(rng, 1, 60) if rng.random() < 0.15 else 0)
        for route in ("read", "write")
    }
    return [Kind(name, weight / sum(weights), *routes[name.split("/")[0]]) for name, weight in zip(names, weights)]


def draw_case(seed: int, number: int, max_calls: int) -> Case:
    """Each case has dice of its own, so that one can be run alone."""
    rng = random.Random(f"{seed}/{number}")
    fault = FAULTS[number % len(FAULTS)]
    while True:
        rate, length = log_uniform(rng, 0.1, 1_000), round(log_uniform(rng, 0.1, 600), 3)
        cycle = length + min(max(length, 15), 120)
        if rate * (LEAD + cycle) <= max_calls:
            break
    # A scenario may have 1,000 faults.
    starts = [LEAD + cycle * n for n in range(min(math.ceil(MIN_CALLS / (rate * cycle)), 1_000))]

    kinds = draw_kinds(rng)
    struck = kinds[0] if len(kinds) > 1 and fault != "capacity" and rng.random() < 0.7 else None
    slow_share = round(rng.uniform(0.02, 0.5), 2) if rng.random() < 0.15 else 0
    slow_latency = rng.uniform(1, 3.5)
    backend = [f"slow_share = {slow_share}, slow_latency = {time(slow_latency)}"] if slow_share else []
    busy = rate * sum(k.share * (k.latency + slow_share * (slow_latency - k.latency) + k.stream) for k in kinds)
    # A hung request would keep its worker long after the fault.
    is_limited = fault == "capacity" or (fault != "hanging" and rng.random() < 0.5)
    if is_limited:
        workers = max(2, math.ceil(busy * log_uniform(rng, 1.25, 10)))
        backend.append(f"workers = {workers}, queue = {rng.choice((0, 10, 100, 2_000))}")
    effect = draw_fault(rng, fault, rate * (struck.share if struck else 1), kinds[0].latency, busy)
    if struck:
        effect += f', kind = "{struck.name}"'

    traffic = [f"rate = {rate}", f"kinds = [{', '.join(map(str, kinds))}]", f"backend = {{ {', '.join(backend)} }}"]
    if rng.random() < 0.15:
        traffic.append(f"callers = {math.ceil(busy * log_uniform(rng, 1.5, 10)) + 3}")
    if rng.random() < 0.2:
        traffic.append(f"processes = {rng.choice((2, 4, 16))}")
    if has_fallback := rng.random() < 0.15:
        traffic.append("fallback = {}")
    timeline = [f"duration = {time(starts[-1] + cycle)}"]
    summary = [f"{fault} ({effect}) for {length:g} s in every {cycle:g} s", *traffic]
    if rng.random() < 0.2:
        calls, after = rng.choice((20, 100)), rng.uniform(1, 14)
        bursts = (f"{{ at = {time(start + length + after)}, calls = {calls} }}" for start in starts[:20])
        timeline.append(f"bursts = [{', '.join(bursts)}]")
        summary.append(f"a burst of {calls}, {after:.0f} s after the fault")
    faults = (f"  {{ from = {time(start)}, until = {time(start + length)}, {effect} }}," for start in starts)
    scenario = "\n".join([*traffic, *timeline, "faults = [", *faults, "]\n"])
    healthy = [kind.name for kind in kinds if struck and kind != struck and not is_limited]
    return Case("; ".join(summary), scenario, has_fallback, healthy)


def simulate(binary: str, policy: Path, scenario: Path, seed: int) -> list[dict[str, Any]]:
    command = [binary, "simulate", str(policy), "--scenario", str(scenario), "--seed", str(seed)]
    done = subprocess.run([*command, "--json", "--no-naive"], capture_output=True, text=True)
    if done.returncode != 0:
        print(f"{' '.join(command)} failed:\n{done.stderr}", file=sys.stderr)
        sys.exit(2)
    results: list[dict[str, Any]] = json.loads(done.stdout)["results"]
    return results


def figures(kind: dict[str, Any], is_healthy: bool) -> dict[str, float]:
    judged = {"succeed": kind["success_rate"], "succeed within 5 s": kind["success_within_5s_rate"]}
    if is_healthy:
        judged["ms median"] = kind["median_ms"] or NEVER_MS
    return judged


def find_harm(binary: str, policy: Path, scenario: Path, case: Case) -> tuple[Means, Means]:
    """The kinds' figures that are worse than with no middleware, and all figures. More seeds only confirm a loss."""
    means: Means = {}
    for count, seed in enumerate(SEEDS, 1):
        without, with_policy = simulate(binary, policy, scenario, seed)
        for pair in [*zip(without["kinds"], with_policy["kinds"]), (without, with_policy)]:
            name = pair[0].get("name", ALL)
            plain, ours = (figures(kind, name in case.healthy) for kind in pair)
            for figure in plain:
                a, b = means.get((name, figure), (0, 0))
                means[name, figure] = (a + (plain[figure] - a) / count, b + (ours[figure] - b) / count)
        harm = {
            (name, figure): (a, b)
            for (name, figure), (a, b) in means.items()
            if name != ALL and (b - a if figure == "ms median" else a - b) > TOLERANCE[figure]
        }
        if not harm:
            break
    return harm, means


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
    if args.max_calls < 2 * MIN_CALLS:
        parser.error(f"--max-calls must be at least {2 * MIN_CALLS}")

    folder = Path(tempfile.mkdtemp(prefix="ballast-sweep-"))
    policies = {False: folder / "policy.toml", True: folder / "with-fallback.toml"}
    policies[False].write_text(args.policy)
    policies[True].write_text(args.policy + FALLBACK_POLICY)
    numbers = args.only or range(args.cases)
    harmed = net_losses = 0
    by_figure: Counter[str] = Counter()
    for number in numbers:
        case = draw_case(args.seed, number, args.max_calls)
        policy, scenario = policies[case.has_fallback], folder / f"{number}.scenario.toml"
        scenario.write_text(case.scenario)
        harm, means = find_harm(binary, policy, scenario, case)
        if not harm:
            scenario.unlink()
            continue
        harmed += 1
        totals = {key: pair for key, pair in means.items() if key[0] == ALL}
        plain, ours = totals[ALL, "succeed"]
        net_losses += plain - ours > TOLERANCE["succeed"]
        by_figure.update({figure for _, figure in harm})
        print(f"case {number}: {case.summary}")
        for (name, figure), (plain, ours) in (harm | totals).items():
            form = ".0f" if figure == "ms median" else ".1%"
            print(f"  {name}: {ours:{form}} {figure}, against {plain:{form}} with no middleware")
        print(f"  {binary} simulate {policy} --scenario {scenario}", flush=True)
    counts = ", ".join(f"{by_figure[figure]} by `{figure}`" for figure in TOLERANCE)
    print(f"the policy does harm in {harmed} of {len(numbers)} cases: {counts}")
    print(f"fewer calls succeed in all in {net_losses} of them")
    if not harmed:
        for policy in policies.values():
            policy.unlink()
        folder.rmdir()
    return 1 if harmed else 0


if __name__ == "__main__":
    sys.exit(main())
