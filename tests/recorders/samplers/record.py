"""Records an H100's answers for textures and sparse products, and says where the reference device's differ.

python tests/recorders/samplers/record.py answers.npz    # records first, unless the file exists
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).resolve().with_name("answers.cu")
ROOT = SOURCE.parents[3]
RECORDING = ROOT / "tests/data/samplers/h100.npz"


def answers(*command):
    lines = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    named = (line.partition(":") for line in lines)
    return {name: np.array([int(word, 16) for word in words.split()], "uint32") for name, _, words in named}


def on_reference_device():
    return answers(sys.executable, "-m", "ricci", "exec", SOURCE, "-fmad=false", "-w")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", type=Path, help="an .npz file")
    path = parser.parse_args().recording
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["nvcc", "-arch=sm_90a", "-fmad=false", "-w", SOURCE, "-o", f"{folder}/answers"], check=True)
            np.savez_compressed(path, **answers(f"{folder}/answers"))
    recorded, ours = np.load(path), on_reference_device()
    differing = [name for name in ours if (ours[name] != recorded[name]).any()]
    for name in differing:
        error = abs(ours[name].view("float32") - recorded[name].view("float32")).max()
        print(f"{name}: {(ours[name] != recorded[name]).mean():.1%} of the words differ, by up to {error:.2g}")
    print(f"{len(ours) - len(differing)} of {len(ours)} cases have the recorded bits.")


if __name__ == "__main__":
    main()
