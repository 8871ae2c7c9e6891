#!/usr/bin/env python3
"""examples/llm.cpp beside llama.cpp's quantizer, for docs/figures.md. Files that are in WORK already are kept."""

import argparse
import functools
import os
import re
import subprocess
import time
from pathlib import Path

PIECES, PIECE_CHARACTERS, LENGTH = 32, 2100, 512
KL_WINDOWS, PERPLEXITY_WINDOWS = 8, 16


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.stdout.decode(errors="replace")


def found(pattern: str, text: str) -> float:
    match = re.search(pattern, text)
    if match is None:
        raise SystemExit(f"there is no '{pattern}' in:\n{text}")
    return float(match[1])


def excerpt(source: Path, path: Path) -> Path:
    """Just over 32 windows from all over the text, so that both quantizers see the same tokens."""
    text = source.read_text()
    starts = (text.index(" ", piece * (len(text) // PIECES)) for piece in range(PIECES))
    path.write_text("".join(text[start : start + PIECE_CHARACTERS] for start in starts))
    return path


def quantized(args: argparse.Namespace, name: str, text: Path, *options: object) -> Path:
    path = Path(args.work / name)
    if path.exists():
        return path
    command = list(map(str, (args.llm, "quantize", args.folder, "--text", text, "--out", path, *options)))
    start = time.monotonic()
    with path.with_suffix(".log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    if status != 0:
        raise SystemExit(path.with_suffix(".log").read_text())
    print(
        f"{name}: written in {time.monotonic() - start:.0f} s, with {usage.ru_utime + usage.ru_stime:.0f} s of CPU "
        f"and {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )
    return path


def compare_gguf(args: argparse.Namespace) -> None:
    calibration = excerpt(args.calibration, args.work / "calibration.txt")
    floats, matrix = quantized(args, "f16.gguf", calibration, "--type", "f16"), args.work / "imatrix.gguf"
    windows = ["-c", LENGTH, "-b", LENGTH, "-t", args.threads]
    if not matrix.exists():
        run(args.tools / "llama-imatrix", "-m", floats, "-f", calibration, "-o", matrix, "--no-ppl", *windows)
    for kind in ("iq4_nl", "q4_0"):
        ours, theirs = quantized(args, f"{kind}.gguf", calibration, "--type", kind), args.work / f"their-{kind}.gguf"
        if not theirs.exists():
            run(args.tools / "llama-quantize", "--imatrix", matrix, floats, theirs, kind, args.threads)
        for text in args.texts:
            logits = args.work / f"{text.stem}.kld"
            scorer = [args.tools / "llama-perplexity", *windows, "--kl-divergence-base", logits]
            if not logits.exists():
                run(*scorer, "-m", floats, "-f", text, "--chunks", KL_WINDOWS)
            for path in (ours, theirs):
                divergence = found(r"Mean +KLD: +(\S+)", run(*scorer, "-m", path, "--kl-divergence"))
                print(f"{text.name}, {path.name}: KL {divergence:.4f}, {path.stat().st_size / 1e6:.1f} MB", flush=True)


def compare_own(args: argparse.Namespace) -> None:
    @functools.cache
    def perplexity(text: Path, *model: object) -> float:
        output = run(args.llm, "score", args.folder, "--text", text, "--windows", PERPLEXITY_WINDOWS, *model)
        return found(r"perplexity (\S+)", output)

    for bits in (4.25, 3.25):
        model = quantized(args, f"{bits}.safetensors", args.calibration, "--bits", bits)
        for text in args.texts:
            rounded, exact = perplexity(text, "--model", model), perplexity(text)
            print(
                f"{text.name}, {bits} bits: {rounded:.2f} against {exact:.2f}, {rounded / exact - 1:+.1%}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm", type=Path, help="the program")
    parser.add_argument("folder", type=Path, help="the model")
    parser.add_argument("tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("work", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="to score")
    parser.add_argument("--only", choices=("gguf", "own"), help="one of the two comparisons")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    args.llm = args.llm.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["TORSHQ_THREADS"] = str(args.threads)
    if args.only != "own":
        compare_gguf(args)
    if args.only != "gguf":
        compare_own(args)


if __name__ == "__main__":
    main()
