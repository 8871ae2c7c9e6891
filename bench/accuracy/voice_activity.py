"""Quantizes Silero VAD with its state carried, and scores other audio: voice_activity.py TORSHQ FOLDER [SHARE].

The model is the silero-vad package's. The recordings are those of Debian's pocketsphinx-testdata and codec2-examples,
under SHARE (/usr/share). ONNX Runtime runs the float model, and any quantized ONNX file.
"""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Floats = NDArray[np.float32]
SPHINX = "pocketsphinx/test/data"
# The model has one network for 16 kHz and one for 8 kHz. A .raw file does not state its rate.
CALIBRATION = {
    16000: [f"{SPHINX}/librivox/*.wav", f"{SPHINX}/cards/*.wav"],
    8000: [f"codec2/wav/{name}.wav" for name in ("hts1a", "hts2a", "big_dog", "forig", "morig")],
}
TEST = {
    16000: ["codec2/raw/speech_orig_16k.wav", "codec2/wav/wia_16kHz.wav", f"{SPHINX}/*.raw"],
    8000: [f"codec2/raw/{name}.raw" for name in ("vk5qi", "kristoff", "cq_ref", "mmt1")],
}


def frames_of(path: Path, rate: int, random: np.random.Generator) -> Floats:
    """Frames of 32 ms, each after 4 ms of the one before. A second of faint noise goes before, and of zeros after."""
    if path.suffix == ".wav":
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (rate, 2, 1):
                raise ValueError(f"{path} is not 16-bit mono at {rate} Hz")
            raw = file.readframes(file.getnframes())
    else:
        raw = path.read_bytes()
    hop, context = rate * 32 // 1000, rate * 4 // 1000
    parts = [np.zeros(context), random.normal(0, 0.002, rate), np.frombuffer(raw, "<i2") / 32768, np.zeros(rate)]
    audio = np.concatenate(parts).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(audio, context + hop)[::hop]


def write_recordings(folder: Path, share: Path, patterns: dict[int, list[str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for rate, names in patterns.items():
        for name in names:
            paths = sorted(share.glob(name))
            if not paths:
                raise FileNotFoundError(share / name)
            for path in paths:
                np.savez(folder / f"{rate}_{path.stem}.npz", input=frames_of(path, rate, random), sr=np.int64(rate))


def speech_probabilities(program: str, model: Path, recording: Path) -> Floats:
    if model.suffix != ".onnx":
        outputs = model.with_name("outputs.npz")
        command = [program, "run", str(model), str(recording), "--state", "stateN=state", "-o", str(outputs), "-q"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return np.asarray(np.load(outputs)["output"], np.float32).ravel()
    session, data = onnxruntime.InferenceSession(model), dict(np.load(recording))
    state, found = np.zeros((2, 1, 128), np.float32), []
    for frame in data["input"]:
        probability, state = session.run(None, {"input": frame[None], "state": state, "sr": data["sr"]})
        found.append(probability.item())
    return np.array(found, np.float32)


def main() -> int:
    program, folder = sys.argv[1], Path(sys.argv[2])
    share = Path(sys.argv[3] if len(sys.argv) > 3 else "/usr/share")
    write_recordings(folder / "calibration", share, CALIBRATION)
    write_recordings(folder / "test", share, TEST)
    model = folder / "silero_vad.onnx"
    shutil.copy(str(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/" + model.name)), model)
    recordings = sorted((folder / "test").iterdir())
    expected = np.concatenate([speech_probabilities(program, model, path) for path in recordings])
    is_speech = expected > 0.5
    print(f"{len(recordings)} recordings, {len(expected)} frames, {is_speech.sum()} of them speech to the float model")
    is_met = True
    for output in (folder / "int8.safetensors", folder / "int8.onnx"):
        command = [program, "quantize", str(model), "--data", str(folder / "calibration"), "--state", "stateN=state"]
        done = subprocess.run([*command, "-o", str(output), "--json", "-q"], check=True, stdout=subprocess.PIPE)
        ratio = model.stat().st_size / json.loads(done.stdout)["file_bytes"]
        got = np.concatenate([speech_probabilities(program, output, path) for path in recordings])
        agrees = (got > 0.5) == is_speech
        print(
            f"{output.name}: {ratio:.2f}x smaller, agrees on {agrees.mean():.2%} of frames",
            f"({agrees[is_speech].mean():.2%} of speech, {agrees[~is_speech].mean():.2%} of silence),",
            f"probabilities differ by {np.abs(got - expected).mean():.4f} on average",
        )
        is_met = is_met and ratio >= 2.5 and bool(agrees.mean() >= 0.99)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
