"""What byte_activations costs two pretrained classifiers, for docs/figures.md. The data is beside_runtimes.py's."""

import argparse
import json
import math
from pathlib import Path

import beside_runtimes
import no_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("torshq", type=Path)
    parser.set_defaults(format="safetensors")
    args = parser.parse_args()
    for name in beside_runtimes.CONVOLUTIONAL:
        folder = args.folder / name
        beside_runtimes.prepare(name, folder, [])
        no_recipe.quantize(args, folder, "chosen", "--save-recipe", folder / "chosen.json")
        for label, recipe in (("plain", {}), ("chosen", json.loads((folder / "chosen.json").read_text()))):
            for in_bytes in (False, True):
                (folder / "recipe.json").write_text(json.dumps(recipe | {"byte_activations": in_bytes}))
                result, _ = no_recipe.quantize(args, folder, "tried", "--recipe", folder / "recipe.json")
                print(f"{name}, {label}{', bytes' * in_bytes}: {-10 * math.log10(result['score']):.1f} dB", flush=True)


if __name__ == "__main__":
    main()
