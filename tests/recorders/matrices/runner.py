"""Runs forms on the current device, and keeps a digest of each trial's answer.

python tests/recorders/matrices/runner.py tests/data/matrices/h100.txt    # records again, on an H100
"""

import argparse
import sys
import zlib
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import ricci
from recorders.matrices import forms

H100 = Path(__file__).parents[2] / "data/matrices/h100.txt"


def module_text(family):
    entries = [
        f""".visible .entry form{index}(.param .u64 rows, .param .u64 answers, .param .u32 row_bytes) {{
.reg .b64 %in, %out, %at; .reg .b32 %thread, %trial, %nbytes;
ld.param.u64 %in, [rows]; ld.param.u64 %out, [answers]; ld.param.u32 %nbytes, [row_bytes];
mov.u32 %thread, %tid.x; mov.u32 %trial, %ctaid.x;
mad.wide.u32 %in, %trial, %nbytes, %in; mad.wide.u32 %out, %trial, {form.output_bytes}, %out;
{form.body}}}
"""
        for index, form in enumerate(forms.FAMILIES[family]())
    ]
    return ".version 8.7\n.target sm_90a\n.address_size 64\n" + "".join(entries)


def answers(family):
    """Each form, with the bytes that it wrote in each trial."""
    module = ricci.load(module_text(family))
    for index, form in enumerate(forms.FAMILIES[family]()):
        rows = np.stack([np.concatenate(form.row(trial)) for trial in form.trials])
        output = ricci.zeros((len(rows), form.output_bytes), "uint8")
        module[f"form{index}"][len(rows), form.threads](ricci.array(rows), output, rows.shape[1])
        yield form, output.numpy()


def digests(form, output):
    if form.result == "f64":  # which of several NaNs survives is not modelled
        output = np.where(np.isnan(output.view("f8")), np.nan, output.view("f8"))
    return [f"{zlib.crc32(row.tobytes()):08x}" for row in output]


def recorded():
    lines = (line.partition(": ") for line in H100.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path, help="the file of digests to write")
    parser.add_argument("--answers", type=Path, help="an .npz file for the answers themselves, to study a difference")
    parser.add_argument("--family", choices=forms.FAMILIES, help="only this one")
    options = parser.parse_args()
    families = [options.family] if options.family else forms.FAMILIES
    everything = [each for family in families for each in answers(family)]
    lines = [f"{form.name}: {' '.join(digests(form, output))}\n" for form, output in everything]
    options.output.write_text(f"device: {ricci.device().name}\n" + "".join(lines))
    if options.answers:
        np.savez_compressed(options.answers, **{form.name: output for form, output in everything})


if __name__ == "__main__":
    main()
