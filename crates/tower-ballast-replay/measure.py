#!/usr/bin/env python3
"""Prints the CPU time and peak memory of large jobs. Usage: measure.py PATH/TO/ballast [steps|input]"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(label: str, folder: Path, *arguments: str) -> None:
    """Runs ballast once. The figures include its children; Linux gives the memory in KiB."""
    command = [os.path.abspath(sys.argv[1]), *arguments, "--quiet"]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{label} failed")
    print(f"{label}: {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB", flush=True)


def chain(folder: Path, length: int) -> None:
    steps = (
        f"steps.s{n} = {{ run = ['sh', '-c', 'echo {n} >out/o'], outputs = ['o'], after = {[f's{n - 1}'] if n else []} }}\n"
        for n in range(length)
    )
    (folder / "j.job.toml").write_text("name = 'chain'\npublish.to = 'site'\n" + "".join(steps))
    measure(f"run of {length} steps", folder, "run", "j.job.toml")
    measure(f"replay of {length} steps", folder, "replay", "last", "--reason", "measure")


def large_input(folder: Path) -> None:
    with (folder / "large").open("wb") as file:
        file.truncate(2 << 30)
    step = "steps.a = { run = ['test', '-s', 'in/x'], inputs = ['x'] }"
    (folder / "j.job.toml").write_text(f"name = 'large'\ninputs.x.path = 'large'\n{step}")
    measure("run with a 2 GiB input", folder, "run", "j.job.toml")


if __name__ == "__main__":
    parts = sys.argv[2:] or ["steps", "input"]
    for length in (100, 1000) if "steps" in parts else ():
        with tempfile.TemporaryDirectory() as scratch:
            chain(Path(scratch), length)
    if "input" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            large_input(Path(scratch))
