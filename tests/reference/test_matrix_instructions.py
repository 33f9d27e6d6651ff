import pytest
from recorders.matrices import forms, runner
from support import toolkit

every_family = pytest.mark.parametrize("family", forms.FAMILIES)


@every_family
def test_forms_give_the_recorded_bits(device, family):
    if device.target != "sm_90":
        pytest.skip("recorded for Hopper")
    h100 = runner.recorded()
    differences = [
        f"{form.name}: {trial}"
        for form, output in runner.answers(family)
        for trial, got, want in zip(form.trials, runner.digests(form, output), h100[form.name], strict=True)
        if got != want
    ]
    assert differences == []


@every_family
def test_ptxas_assembles_every_form(family):
    assert toolkit.ptxas(runner.module_text(family), "sm_90a").startswith(b"\x7fELF")


def test_the_recording_is_an_h100s_and_has_each_form_once():
    names = [form.name for family in forms.FAMILIES.values() for form in family()]
    h100 = runner.recorded()
    assert "H100" in h100.pop("device")
    assert sorted(names) == sorted(h100)
