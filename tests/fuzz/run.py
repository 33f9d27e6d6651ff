"""Fuzzes one target with Atheris: python tests/fuzz/run.py TARGET [-max_total_time=60 and other libFuzzer flags]"""

import functools
import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ricci"]):
    import targets

    import ricci.reference.driver.table  # noqa: F401 (Ricci would import it later, uninstrumented)


MUTATORS = {targets.run_code: targets.mutated, targets.run_program: targets.mutated_program}


def mutate_tokens(mutator, data, most_bytes, seed):
    return mutator(data.decode("latin-1"), random.Random(seed)).encode("latin-1")[:most_bytes]


def main():
    by_name = {target.__name__: target for target in targets.SEEDS}
    if len(sys.argv) < 2 or sys.argv[1] not in by_name:
        sys.exit(f"{__doc__}\nThe targets are {', '.join(by_name)}.")
    target = by_name[sys.argv[1]]
    corpus = targets.TESTS.parent / Path("build/fuzz", target.__name__)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(targets.SEEDS[target]):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = ["-timeout=10", "-max_total_time=60", f"-artifact_prefix={corpus}-", *sys.argv[2:]]
    options = {"custom_mutator": functools.partial(mutate_tokens, MUTATORS[target])} if target in MUTATORS else {}
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target, **options)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
