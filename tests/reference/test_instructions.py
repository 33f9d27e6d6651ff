import re
from dataclasses import replace

import numpy as np
import pytest
from recorders.instructions import forms, kernel, leeway, recording, report, runner
from recorders.instructions.formats import storage
from support import toolkit

import ricci

every_family = pytest.mark.parametrize("family", forms.FAMILIES)


@pytest.fixture(scope="module")
def h100():
    return recording.Recording()


def named(name):
    return next(form for form in forms.every_form() if form.name == name)


@every_family
def test_forms_give_the_recorded_bits(device, h100, family):
    if not device.is_reference and device.target != "sm_90":
        pytest.skip("recorded for Hopper")
    if text := report.differences(runner.run(forms.family(family)), h100):
        pytest.fail(text, pytrace=False)


@every_family
def test_ptxas_assembles_every_form(family):
    for each in kernel.kernels(forms.family(family)):
        assert toolkit.ptxas(each.ptx).startswith(b"\x7fELF")


def test_every_form_is_recorded_with_its_present_operands(h100):
    assert "H100" in h100.device
    assert [form.name for form in forms.every_form() if h100.answer(form) is None] == []


def test_names_are_unique():
    assert len({form.name for form in forms.every_form()}) == len(forms.every_form())


def test_only_approximate_forms_have_an_error_bound():
    bounded = [form for form in forms.every_form() if re.match("|".join(leeway.ERRORS), form.name)]
    assert bounded == list(forms.family("approximate"))


def test_a_recording_keeps_its_bits_and_a_report_shows_a_changed_one(tmp_path):
    outcomes = [
        runner.Outcome(form, tuple(form.inputs[0].astype(storage(kind)) for kind in form.results))
        for form in forms.family("move") + forms.family("carry")
    ]
    recording.save(tmp_path / "made.xz", outcomes, "nothing")
    made = recording.Recording(tmp_path / "made.xz")
    assert report.differences(outcomes, made) == ""
    form, (total, carry), _ = next(each for each in outcomes if each.form.name == "addc.u32")
    total[0] = 0xAB
    assert report.difference(runner.Outcome(form, (total, carry)), made).splitlines() == [
        "addc.u32: 1 of 512 differ",
        "  [  0] 00000000 00000000 00  got 000000ab 00000000  want 00000000 00000000",
    ]
    assert made.answer(replace(form, inputs=form.inputs[::-1])) is None


def test_a_refused_form_is_named_and_the_rest_still_run(any_device, monkeypatch):
    def load(ptx, real=ricci.load):
        if "brev.b64" in ptx:
            raise ricci.RicciError("no such instruction")
        return real(ptx)

    if not any_device.is_reference and any_device.compute_capability < (9, 0):
        pytest.skip("written for Hopper")
    monkeypatch.setattr(ricci, "load", load)
    outcomes = runner.run([named("brev.b32"), named("brev.b64")])
    assert [(each.form.name, len(each.outputs), each.refusal) for each in outcomes] == [
        ("brev.b32", 1, ""),
        ("brev.b64", 0, "RicciError: no such instruction"),
    ]


ONE, NAN = 0x3FF << 52, 0xFFF << 51


@pytest.mark.parametrize(
    ("name", "operands", "got", "want", "accepted"),
    [
        ("rcp.rn.f32", [0x40400000], 0x3EAAAAAB, 0x3EAAAAAA, False),
        ("rcp.approx.f32", [0x40400000], 0x3EAAAAAB, 0x3EAAAAAA, True),
        ("rcp.approx.f32", [0x40400000], 0x3EAAAAAC, 0x3EAAAAAA, False),
        ("rcp.approx.f32", [0], 0x7F7FFFFF, 0x7F800000, False),
        ("sqrt.approx.f32", [0xBF800000], 0x7FC00000, 0x7FFFFFFF, False),
        ("ex2.approx.f32", [0xC3150000], 1, 0, False),
        ("sin.approx.f32", [0x80000000], 0, 0x80000000, False),
        ("sin.approx.f32", [0x40490FDB], 0xB3BBBD2E, 0, True),
        ("tanh.approx.f16x2", [0x3C003C00], 0x3A183A17, 0x3A173A18, True),
        ("tanh.approx.f16x2", [0x3C003C00], 0x3A203A18, 0x3A183A18, False),
        ("rcp.approx.ftz.f64", [ONE + 1], ONE - 2**32, ONE, True),
        ("rcp.approx.ftz.f64", [ONE + 1], ONE - 2, ONE, False),
        ("add.f64", [NAN + 1, NAN + 2], NAN + 1, NAN + 2, True),
        ("add.f64", [NAN + 1, NAN + 2], NAN + 3, NAN + 2, False),
        ("add.f64", [ONE, NAN + 2], NAN + 2 + 2**63, NAN + 2, False),
        ("copysign.f64", [NAN + 1, NAN + 2], NAN + 1, NAN + 2, False),
    ],
)
def test_leeway(name, operands, got, want, accepted):
    form = named(name)
    got, want, *inputs = (np.array([bits], storage(form.results[0])) for bits in (got, want, *operands))
    form = replace(form, inputs=tuple(inputs))
    assert leeway.acceptable(form, (got,), (want,)).tolist() == [accepted]
