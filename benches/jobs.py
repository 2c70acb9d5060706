#!/usr/bin/env python3
"""Times jobs beside their bare commands, and beside DVC on the same pipeline. Linux only.

    benches/jobs.py target/release/ballast [--dvc PATH] [--scale 10] [--repeat 3] [--limit 60] [large] [files] [steps]

Work is done under $TMPDIR. Every timed command ends with `sync`, so each pays for what it leaves to be written.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
TIMED_OUT = 124
# A file changed more lately than this is read again, whatever its times say.
SETTLING_SECONDS = 3
# The last two keep DVC from reporting its use and from looking for updates.
ENV = {"PATH": os.environ["PATH"], "DVC_NO_ANALYTICS": "1", "CI": "1"}


@dataclass
class Step:
    name: str
    command: str  # with {data} and {out}


@dataclass
class Work:
    title: str
    make_data: Callable[[Path], None]
    steps: list[Step]
    bare: str
    data_bytes: int = 0


@dataclass
class Cost:
    seconds: float
    peak_mib: float
    read: int
    written: int
    stopped: bool


def large(scale: float) -> Work:
    mebibytes = round(1024 * scale)

    def make(data: Path) -> None:
        block = os.urandom(MIB)
        with data.open("wb") as file:
            for _ in range(mebibytes):
                file.write(block)

    # The output differs from the input, so that no store can keep the two as one.
    step = Step("copy", "(echo; cat {data}) >{out}")
    bare = "(echo; cat data) >o && sha256sum data o >sums && cp data kept && cp o published"
    return Work(f"one step copies {mebibytes} MiB", make, [step], bare, mebibytes * MIB)


def files(scale: float) -> Work:
    count = round(10_000 * scale)

    def make(data: Path) -> None:
        for number in range(count):
            folder = data / str(number // 1000)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / str(number)).write_bytes(os.urandom(1024))

    return Work(f"an input of {count} files of 1 KiB", make, [Step("list", "ls {data} >{out}")], "cp -r data kept && cp -r data used")


def steps(scale: float) -> Work:
    count = round(1000 * scale)
    bare = f'for n in $(seq {count}); do sh -c "echo $n >o$n"; done'
    return Work(f"{count} trivial steps", Path.touch, [Step(f"s{n}", f"echo {n} >{{out}}") for n in range(count)], bare)


def write_pipelines(work: Work, folder: Path) -> None:
    job, stages = ["name = 'bench'", "reuse = true", "publish.to = 'site'", "inputs.data.path = 'data'"], {}
    for step in work.steps:
        reads = ["data"] * ("{data}" in step.command)
        command = step.command.format(data="in/data", out="out/o")
        job.append(f"steps.{step.name} = {{ run = ['sh', '-c', '{command}'], inputs = {reads}, outputs = ['o'] }}")
        out = f"{step.name}.out"
        stages[step.name] = {"cmd": step.command.format(data="data", out=out), "deps": reads, "outs": [out]}
    (folder / "j.job.toml").write_text("\n".join(job))
    (folder / "dvc.yaml").write_text(json.dumps({"stages": stages}))


def transferred() -> list[int]:
    """Bytes read and written by this process and the children that it has waited for."""
    return [int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines()[:2]]


def timed(command: str, folder: Path) -> Cost:
    os.sync()
    env = ENV | {"HOME": str(folder), "DVC_SITE_CACHE_DIR": str(folder / "dvc-state")}
    before, start = transferred(), time.perf_counter()
    process = subprocess.Popen(["sh", "-c", f"{command} && sync"], cwd=folder, env=env, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    code = os.waitstatus_to_exitcode(status)
    if code not in (0, TIMED_OUT):
        sys.exit(f"failed: {command}")
    read, written = (now - then for now, then in zip(transferred(), before))
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024, read, written, code == TIMED_OUT)


def measure(work: Work, args: argparse.Namespace, folder: Path) -> dict[str, list[Cost]]:
    # Each is a preparation that is not timed, and the command.
    tools = {"bare": ("", work.bare), "ballast": ("", f"{args.ballast.resolve()} run j.job.toml --quiet")}
    if args.dvc:
        setup = f"{args.dvc} init -q --no-scm && {args.dvc} config core.analytics false && {args.dvc} config core.check_update false"
        tools["dvc"] = (setup, f"timeout {args.limit} {args.dvc} repro -q")
    work.make_data(folder / "data")
    time.sleep(SETTLING_SECONDS)
    costs: dict[str, list[Cost]] = {}
    for _ in range(args.repeat):
        for name, (setup, command) in tools.items():
            write_pipelines(work, folder)
            if setup:
                timed(setup, folder)
            for label in [name] if name == "bare" else [name, f"{name}, nothing changed"]:
                costs.setdefault(label, []).append(timed(command, folder))
                if costs[label][-1].stopped:
                    break
            for path in set(folder.iterdir()) - {folder / "data"}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    return costs


def report(work: Work, costs: dict[str, list[Cost]]) -> None:
    print(work.title)
    bare = statistics.median(cost.seconds for cost in costs["bare"])
    for label, runs in costs.items():
        times = [cost.seconds for cost in runs]
        median, last = statistics.median(times), runs[-1]
        line = f"  {label:<25}{median:7.2f} s ({min(times):.2f} to {max(times):.2f}) {median / bare:6.2f} x bare {last.peak_mib:5.0f} MiB"
        if work.data_bytes:
            line += f"  read {last.read / work.data_bytes:.1f} x, wrote {last.written / work.data_bytes:.1f} x"
        if any(cost.stopped for cost in runs):
            line = f"  {label:<25}stopped, unfinished, after {max(times):.0f} s"
        print(line, flush=True)


def main() -> None:
    kinds = {kind.__name__: kind for kind in (large, files, steps)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ballast", type=Path)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(kinds)}; by default, all")
    parser.add_argument("--dvc", help="the dvc command, to time it too")
    parser.add_argument("--limit", type=int, default=0, help="stop DVC after this many seconds")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_intermixed_args()
    if unknown := set(args.kinds) - set(kinds):
        parser.error(f"unknown kinds: {', '.join(unknown)}")
    for kind in args.kinds or kinds:
        work = kinds[kind](args.scale)
        with tempfile.TemporaryDirectory() as folder:
            report(work, measure(work, args, Path(folder)))


if __name__ == "__main__":
    main()
