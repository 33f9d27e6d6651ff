"""Runs NVIDIA's CUDA samples, unchanged, through `ricci exec`. Each checks its own results.

python tests/scripts/run_cuda_samples.py /path/to/cuda-samples [--no-sanitize] [NAME ...]
"""

import argparse
import subprocess
import sys
from pathlib import Path

SMALL_MATRICES = "-wA=64 -hA=64 -wB=64 -hB=64"
# These need no second GPU and none of NVIDIA's compiled libraries, and are small enough for a CPU.
WITHOUT_ARGUMENTS = """asyncAPI binaryPartitionCG clock dct8x8 deviceQuery dwtHaar1D fp16ScalarProduct graphMemoryNodes
    inlinePTX LargeKernelParameter lineOfSight newdelete scalarProd shfl_scan simpleAtomicIntrinsics simpleAWBarrier
    simpleCallback simpleCooperativeGroups simpleCubemapTexture simpleCudaGraphs simpleHyperQ simpleLayeredTexture
    simpleMultiGPU simpleOccupancy simplePrintf simpleSurfaceWrite simpleTemplates simpleTexture simpleVoteIntrinsics
    simpleZeroCopy stereoDisparity streamOrderedAllocation StreamPriorities systemWideAtomics template
    vectorAdd warpAggregatedAtomicsCG"""
# These link to GLUT, but with a file they open no window, and compare their image with a GPU's.
WITH_IMAGES = {
    "bicubicTexture": "-mode=3 -file=data/3_fastcubic.ppm",
    "bindlessTexture": "-file=data/ref_bindlessTexture.bin",
    "boxFilter": "-radius=14 -file=data/ref_14.ppm",
    "imageDenoising": "-kernel=1 -file=data/ref_knn.ppm",
    "simpleTexture3D": "-file=ref_texture3D.bin",
    "SobelFilter": "-mode=1 -file=data/ref_tex.pgm",
    "volumeRender": "-file=ref_volume.ppm",
}
SAMPLES = {
    **WITH_IMAGES,
    **dict.fromkeys(WITHOUT_ARGUMENTS.split(), ""),
    **dict.fromkeys(("matrixMul", "globalToShmemAsyncCopy"), SMALL_MATRICES),
    **dict.fromkeys(("reduction", "reductionMultiBlockCG", "threadFenceReduction"), "n=65536"),
    "eigenvalues": "-matrix-size=256 -iters-timing=1",
    "radixSortThrust": "n=10000 iterations=1",
    "SobolQRNG": "vectors=1024 dimensions=10",
    "transpose": "dimX=128 dimY=128",
}


def passes(root, name, options):
    folder = next(root.glob(f"Samples/*/{name}"))
    # A sample looks for its data under the name of its first source.
    sources = sorted((*folder.glob("*.cu"), *folder.glob("*.cpp")), key=lambda path: (path.stem != name, path))
    building = [*(each.name for each in sources), "-O2", "-w", "--extended-lambda", "-I.", f"-I{root}/Common"]
    building += ["-lglut", "-lGL", "-lGLU"] if name in WITH_IMAGES else []
    command = [sys.executable, "-m", "ricci", "exec", *options, *building, "--", *SAMPLES.get(name, "").split()]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    print(f"{name}: {f'exit status {result.returncode}' if result.returncode else 'passed'}\n{result.stderr}".strip())
    return result.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=Path, help="a checkout of NVIDIA's cuda-samples for CUDA 13.0")
    parser.add_argument("names", nargs="*", default=list(SAMPLES))
    parser.add_argument("--no-sanitize", dest="options", action="store_const", const=["--no-sanitize"], default=[])
    given = parser.parse_intermixed_args()
    passed = sum(passes(given.root.resolve(), name, given.options) for name in given.names)
    print(f"{passed} of {len(given.names)} passed.")
    return passed < len(given.names)


if __name__ == "__main__":
    sys.exit(main())
