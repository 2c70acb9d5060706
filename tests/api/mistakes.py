#!/usr/bin/env python3
"""Compiles mistakes.rs, and checks that each function's first error has its `// says:` texts.

Only words are compared, with module paths left out, so rustc's layout is free to change.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().with_name("mistakes.rs")
MISTAKE = re.compile(r"((?:^// says: .*\n)+)(?:async )?fn (\w+)(?s:.*?)^}", re.MULTILINE)
# The same selection as CI's `clippy` step, whose build is reused.
COMPILE = "clippy --quiet --workspace --all-features --test mistakes --message-format json"


def without_paths(text: str) -> str:
    return re.sub(r"\b[a-z_0-9]+::", "", text)


def words(diagnostic: dict[str, Any]) -> str:
    """What a diagnostic says, without the source that it quotes."""
    labels = [span["label"] or "" for span in diagnostic["spans"]]
    return "\n".join([diagnostic["message"], *labels, *map(words, diagnostic["children"])])


def errors() -> list[tuple[int, dict[str, Any]]]:
    """Each error in the source, with its line, in the order of lines."""
    command = [os.environ.get("CARGO", "cargo"), *COMPILE.split()]
    output = subprocess.run(command, cwd=SOURCE.parent, stdout=subprocess.PIPE, text=True, check=False)
    found = []
    for line in output.stdout.splitlines():
        diagnostic = json.loads(line).get("message")
        if not diagnostic or diagnostic["level"] != "error":
            continue
        for span in diagnostic["spans"]:
            if span["is_primary"] and Path(span["file_name"]).name == SOURCE.name:
                found.append((span["line_start"], diagnostic))
            elif span["is_primary"]:
                sys.exit(diagnostic["rendered"])
    return sorted(found, key=lambda error: error[0])


def main() -> None:
    source, found = SOURCE.read_text(), errors()
    mistakes = list(MISTAKE.finditer(source))
    failures = [] if mistakes else [f"{SOURCE.name} has no mistakes"]
    for mistake in mistakes:
        first, last = (source.count("\n", 0, offset) + 1 for offset in mistake.span())
        error = next((error for line, error in found if first <= line <= last), None)
        if error is None:
            failures.append(f"{mistake[2]}: no error")
            continue
        for text in re.findall(r"// says: (.*)", mistake[1]):
            if without_paths(text) not in without_paths(words(error)):
                failures.append(f"{mistake[2]}: the error does not say: {text}\n{error['rendered']}")
    if failures:
        sys.exit("\n".join(failures))
    print(f"{len(mistakes)} mistakes give the expected errors")


if __name__ == "__main__":
    main()
