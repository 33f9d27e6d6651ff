"""Float arithmetic."""

from recorders.instructions.forms.form import table

ROUND = "{.rn,.rz,.rm,.rp}"
HALF = "{f16,f16x2}"
BRAIN = "{bf16,bf16x2}"
EXTREMUM = "{.NaN}{.xorsign.abs}"


def _of(types, flags=""):
    yield from table(f"{{add,sub,mul}}{{,{ROUND}}}{flags}.{types}", "T = T T")
    yield from table(f"{{fma,mad}}{ROUND}{flags}.{types}", "T = T T T")
    yield from table(f"copysign.{types}", "T = T T")
    yield from table(f"testp.{{finite,infinite,number,notanumber,normal,subnormal}}.{types}", "pred = T")


def single():
    yield from _of("f32", "{.ftz}{.sat}")
    yield from table(f"div{ROUND}{{.ftz}}.f32 {{min,max}}{{.ftz}}{EXTREMUM}.f32", "T = T T")
    yield from table(f"{{rcp,sqrt}}{ROUND}{{.ftz}}.f32 {{abs,neg}}{{.ftz}}.f32", "T = T")


def double():
    yield from _of("f64")
    yield from table(f"div{ROUND}.f64 {{min,max}}.f64", "T = T T")
    yield from table(f"{{rcp,sqrt}}{ROUND}.f64 {{abs,neg}}.f64", "T = T")


def half():
    yield from table(f"{{add,sub,mul}}{{.rn}}{{{{.ftz}}{{.sat}}.{HALF},.{BRAIN}}}", "T = T T")
    yield from table(f"fma.rn{{.ftz}}{{,.sat,.relu}}.{HALF} fma.rn{{.relu}}.{BRAIN}", "T = T T T")
    yield from table(f"fma.rn.oob{{.relu}}.{{{HALF},{BRAIN}}}", "T = T T T")
    yield from table(f"{{min,max}}{{.ftz}}{EXTREMUM}.{HALF} {{min,max}}{EXTREMUM}.{BRAIN}", "T = T T")
    yield from table(f"{{abs,neg}}{{.ftz}}.{HALF} {{abs,neg}}.{BRAIN}", "T = T")


def approximate():
    yield from table("div.{approx,full}{.ftz}.f32", "T = T T")
    yield from table("{rcp,sqrt,rsqrt,sin,cos,lg2,ex2}.approx{.ftz}.f32", "T = T")
    yield from table("rcp.approx.ftz.f64 rsqrt.approx{.ftz}.f64", "T = T")
    yield from table(f"tanh.approx.{{f32,{HALF},{BRAIN}}} ex2.approx.{{{HALF},ftz.{BRAIN}}}", "T = T")
