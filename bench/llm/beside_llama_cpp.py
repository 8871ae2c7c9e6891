#!/usr/bin/env python3
"""The speed of examples/llm.cpp beside llama.cpp's, for docs/figures.md. Each side's best run counts."""

import argparse
import json
import os
import subprocess
from pathlib import Path

PROMPT_TOKENS, NEW_TOKENS, RUNS = 384, 64, 3

Rates = list[tuple[float, float]]  # of prompts and of decoding, for each run


def lines_of(threads: int, *command: object) -> list[str]:
    environment = {**os.environ, "TORSHQ_THREADS": str(threads)}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, check=False)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return done.stdout.splitlines()


def ours(args: argparse.Namespace, threads: int, capacity: int) -> Rates:
    lines = lines_of(threads, args.speed.resolve(), args.folder, args.model, capacity, PROMPT_TOKENS, NEW_TOKENS, RUNS)
    return [(float(prompts), float(decoding)) for prompts, decoding in map(str.split, lines)]


def theirs(args: argparse.Namespace, threads: int, capacity: int, flash: str) -> Rates:
    setting = ["-m", args.gguf, "-c", capacity, "-t", threads, "-fa", flash, "--output-format", "jsonl"]
    work = ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", ",".join("1" * RUNS)]
    lines = lines_of(threads, args.tools / "llama-batched-bench", *setting, *work)
    return [(run["speed_pp"], run["speed_tg"]) for run in (json.loads(line) for line in lines if line.startswith("{"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speed", type=Path, help="speed.cpp, built")
    parser.add_argument("folder", type=Path, help="the published model")
    parser.add_argument("model", type=Path, help="what `llm quantize --bits` saved")
    parser.add_argument("tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("gguf", type=Path)
    args = parser.parse_args()
    for threads in (1, 2):
        for capacity in (512, 8192):
            own = ours(args, threads, capacity)
            peer = theirs(args, threads, capacity, "on") + theirs(args, threads, capacity, "off")
            for place, work in enumerate(("prompts", "decoding")):
                best, peers_best = (max(run[place] for run in runs) for runs in (own, peer))
                print(
                    f"{threads} threads, capacity {capacity}, {work}: {best:.0f} tokens a second against "
                    f"{peers_best:.0f}, {best / peers_best:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
