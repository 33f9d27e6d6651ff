"""Shows how forms differ on the current device from the recording."""

import argparse
import fnmatch
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from recorders.instructions import forms, kernel, recording, report, runner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", help="a family, or a form's name with shell wildcards")
    parser.add_argument("--file", default=recording.H100, help="another recording")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--recorded", action="store_true", help="print the recorded answers, and run nothing")
    mode.add_argument("--ptx", action="store_true", help="print the kernels, and run nothing")
    options = parser.parse_args()
    if options.pattern in forms.FAMILIES:
        chosen = forms.family(options.pattern)
    else:
        chosen = [form for form in forms.every_form() if fnmatch.fnmatchcase(form.name, options.pattern)]
    if not chosen:
        return f"No form matches {options.pattern}. The families are {', '.join(forms.FAMILIES)}."

    if options.ptx:
        print(*(each.ptx for each in kernel.kernels(chosen)), sep="\n")
        return 0
    answers = recording.Recording(options.file)
    if options.recorded:
        for form in chosen:
            want = answers.answer(form)
            print(form.name if want else f"{form.name}: not recorded with these operands")
            for row in range(form.threads if want else 0):
                print(f"  [{row:3}] {report.hexadecimal(form.inputs, row)}  gave {report.hexadecimal(want, row)}")
        return 0
    text = report.differences(runner.run(chosen), answers, limit=sys.maxsize)
    print(text or f"All {len(chosen)} forms agree with {answers.device}.")
    return int(bool(text))


if __name__ == "__main__":
    sys.exit(main())
