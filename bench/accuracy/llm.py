#!/usr/bin/env python3
"""examples/llm.cpp beside llama.cpp's quantizer, for docs/figures.md. Files that are in WORK already are kept."""

import argparse
import re
import subprocess
from pathlib import Path

PIECES, PIECE_CHARACTERS, LENGTH = 32, 2100, 512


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


def quantized(args: argparse.Namespace, name: str, *options: object) -> Path:
    path = Path(args.work / name)
    if not path.exists():
        run(args.llm, "quantize", args.folder, "--text", args.calibration, "--out", path, *options)
    return path


def compare_gguf(args: argparse.Namespace) -> None:
    floats, matrix = quantized(args, "f16.gguf", "--type", "f16"), args.work / "imatrix.gguf"
    windows = ["-c", LENGTH, "-b", LENGTH]
    if not matrix.exists():
        run(args.tools / "llama-imatrix", "-m", floats, "-f", args.calibration, "-o", matrix, "--no-ppl", *windows)
    for kind in ("q4_0", "iq4_nl"):
        ours, theirs = quantized(args, f"{kind}.gguf", "--type", kind), args.work / f"their-{kind}.gguf"
        if not theirs.exists():
            run(args.tools / "llama-quantize", "--imatrix", matrix, floats, theirs, kind)
        for text in args.texts:
            logits = args.work / f"{text.stem}.kld"
            scorer = [args.tools / "llama-perplexity", *windows, "--kl-divergence-base", logits]
            if not logits.exists():
                run(*scorer, "-m", floats, "-f", text, "--chunks", args.windows)
            for path in (ours, theirs):
                divergence = found(r"Mean +KLD: +(\S+)", run(*scorer, "-m", path, "--kl-divergence"))
                print(f"{text.name}, {path.name}: KL {divergence:.4f}, {path.stat().st_size / 1e6:.1f} MB", flush=True)


def compare_own(args: argparse.Namespace) -> None:
    for text in args.texts:
        score = [args.llm, "score", args.folder, "--text", text, "--windows", args.windows]
        exact = found(r"perplexity (\S+)", run(*score))
        for bits in (4.25, 3.25):
            model = quantized(args, f"{bits}.safetensors", "--bits", bits)
            rounded = found(r"perplexity (\S+)", run(*score, "--model", model))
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
    parser.add_argument("--windows", type=int, default=8)
    args = parser.parse_args()
    args.llm = args.llm.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    args.calibration = excerpt(args.calibration, args.work / "calibration.txt")
    compare_gguf(args)
    compare_own(args)


if __name__ == "__main__":
    main()
