"""The parts of the C and C++ standard headers that device code uses, since NVRTC has none.

Functions such as `printf`, `memcpy` and `sqrtf`, and `assert`, are built into NVRTC.
"""

from __future__ import annotations

from collections.abc import Mapping

from ricci.runtime.cpp_types import HAS_NARROW_LONG


def _defines(macros: Mapping[str, object]) -> str:
    # CUDA's own headers define some of these too.
    return "".join(
        f"#ifndef {name.partition('(')[0]}\n#define {name} {value}\n#endif\n" for name, value in macros.items()
    )


def _in_std(names: str) -> str:
    return "namespace std {\n" + "".join(f"using ::{name};\n" for name in names.split()) + "}\n"


def _range(prefix: str, bits: int) -> dict[str, str]:
    suffix = "LL" if bits == 64 else ""
    unsigned_suffix = "U" + suffix if bits >= 32 else ""
    highest = f"{2 ** (bits - 1) - 1}{suffix}"
    return {
        f"{prefix}_MIN": f"(-{highest} - 1)",
        f"{prefix}_MAX": highest,
        f"U{prefix}_MAX": f"{2**bits - 1}{unsigned_suffix}",
    }


def _stdint() -> str:
    # 64 bits are `long long`, as in CUDA's own headers, which repeat these typedefs.
    base = {8: "char", 16: "short", 32: "int", 64: "long long"}
    widths = {f"int{kind}{bits}": bits for kind in ("", "_least", "_fast") for bits in base}
    text = ""
    for name, bits in {**widths, "intptr": 64, "intmax": 64}.items():
        text += f"typedef signed {base[bits]} {name}_t;\ntypedef unsigned {base[bits]} u{name}_t;\n"
        text += _in_std(f"{name}_t u{name}_t") + _defines(_range(name.upper(), bits))
    literals = {f"{sign}INT{bits}_C(x)": "x" for sign in ("", "U") for bits in (8, 16, 32)}
    literals |= {"UINT32_C(x)": "x##U", "INT64_C(x)": "x##LL", "UINT64_C(x)": "x##ULL"}
    sizes = {"SIZE_MAX": "UINT64_MAX", "PTRDIFF_MIN": "INT64_MIN", "PTRDIFF_MAX": "INT64_MAX"}
    return text + _defines(literals | sizes) + _in_std("size_t")


_LONG_BITS = 32 if HAS_NARROW_LONG else 64
_LIMITS = _defines(
    {
        "CHAR_BIT": 8,
        "SCHAR_MIN": "(-128)",
        "SCHAR_MAX": 127,
        "UCHAR_MAX": 255,
        "CHAR_MIN": "((char)-1 < 0 ? -128 : 0)",
        "CHAR_MAX": "((char)-1 < 0 ? 127 : 255)",
        "LONG_MIN": "(-LONG_MAX - 1)",
        "LONG_MAX": f"{2 ** (_LONG_BITS - 1) - 1}L",
        "ULONG_MAX": f"{2**_LONG_BITS - 1}UL",
        **_range("SHRT", 16),
        **_range("INT", 32),
        **_range("LLONG", 64),
    }
)

_FLOAT_AND_DOUBLE = {
    "MANT_DIG": (24, 53),
    "DIG": (6, 15),
    "MIN_EXP": ("(-125)", "(-1021)"),
    "MAX_EXP": (128, 1024),
    "MIN_10_EXP": ("(-37)", "(-307)"),
    "MAX_10_EXP": (38, 308),
    "EPSILON": ("1.1920928955078125e-7f", "2.220446049250313e-16"),
    "MIN": ("1.1754943508222875e-38f", "2.2250738585072014e-308"),
    "MAX": ("3.4028234663852886e38f", "1.7976931348623157e308"),
    "TRUE_MIN": ("1.401298464324817e-45f", "4.9406564584124654e-324"),
}
_FLOAT = _defines({"FLT_RADIX": 2}) + "".join(
    _defines({f"FLT_{name}": single, f"DBL_{name}": double}) for name, (single, double) in _FLOAT_AND_DOUBLE.items()
)

_MATH_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim floor fma
    fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf nan
    nearbyint nextafter pow remainder remquo rint round scalbln scalbn sin sinh sqrt tan tanh tgamma trunc
"""
_MATH_CONSTANTS = _defines(
    {
        "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
        "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
        "HUGE_VALF": "INFINITY",
        "HUGE_VAL": "((double)INFINITY)",
        "M_E": "2.718281828459045",
        "M_LOG2E": "1.4426950408889634",
        "M_LOG10E": "0.4342944819032518",
        "M_LN2": "0.6931471805599453",
        "M_LN10": "2.302585092994046",
        "M_PI": "3.141592653589793",
        "M_PI_2": "1.5707963267948966",
        "M_PI_4": "0.7853981633974483",
        "M_1_PI": "0.3183098861837907",
        "M_2_PI": "0.6366197723675814",
        "M_2_SQRTPI": "1.1283791670955126",
        "M_SQRT2": "1.4142135623730951",
        "M_SQRT1_2": "0.7071067811865476",
    }
)
_MATH = _in_std("abs isfinite isinf isnan signbit " + " ".join(f"{name} {name}f" for name in _MATH_FUNCTIONS.split()))

_STDDEF = (
    _defines({"offsetof(type, member)": "((size_t)__INTADDR__(&((type*)0)->member))"})
    + _in_std("size_t ptrdiff_t")
    + "namespace std { typedef decltype(nullptr) nullptr_t; }\n"
)

# Code written on Linux gets these names from stdlib.h.
_SHORT_NAMES = "typedef unsigned short ushort;\ntypedef unsigned int uint;\n"
_STDLIB = (
    _in_std("size_t malloc free abs labs llabs")
    + _defines({"EXIT_SUCCESS": 0, "EXIT_FAILURE": 1, "RAND_MAX": 2147483647})
    + _SHORT_NAMES
)

_PRINT_FORMATS = _defines(
    {
        f"PRI{letter}{width}": f'"{"ll" if width in (64, "PTR", "MAX") else ""}{letter}"'
        for letter in "diouxX"
        for width in (8, 16, 32, 64, "PTR", "MAX")
    }
)

_CHARACTER_FUNCTIONS = {
    "isdigit": "c >= '0' && c <= '9'",
    "islower": "c >= 'a' && c <= 'z'",
    "isupper": "c >= 'A' && c <= 'Z'",
    "isalpha": "islower(c) || isupper(c)",
    "isalnum": "isalpha(c) || isdigit(c)",
    "isxdigit": "isdigit(c) || (c >= 'a' && c <= 'f') || (c >= 'A' && c <= 'F')",
    "isblank": "c == ' ' || c == 9",
    "isspace": "c == ' ' || (c >= 9 && c <= 13)",
    "iscntrl": "(c >= 0 && c < ' ') || c == 127",
    "isprint": "c >= ' ' && c < 127",
    "isgraph": "c > ' ' && c < 127",
    "ispunct": "isgraph(c) && !isalnum(c)",
    "tolower": "isupper(c) ? c + 32 : c",
    "toupper": "islower(c) ? c - 32 : c",
}
_CTYPE = (
    "#ifndef RICCI_CTYPE_H\n#define RICCI_CTYPE_H\n"
    + "".join(
        f"__device__ inline int {name}(int c) {{ return {body}; }}\n" for name, body in _CHARACTER_FUNCTIONS.items()
    )
    + _in_std(" ".join(_CHARACTER_FUNCTIONS))
    + "#endif\n"
)

_C_LIBRARY = {
    "assert": "",
    "ctype": _CTYPE,
    "errno": _defines({"EINVAL": 22, "EDOM": 33, "ERANGE": 34}),
    "fenv": "",
    "float": _FLOAT,
    "inttypes": _stdint() + _PRINT_FORMATS,
    "iso646": "",
    "limits": "",
    "math": _MATH,
    "stdalign": "",
    "stdarg": _in_std("va_list"),
    "stdbool": "",
    "stddef": _STDDEF,
    "stdint": _stdint(),
    "stdio": _in_std("size_t printf") + _defines({"EOF": "(-1)"}),
    "stdlib": _STDLIB,
    "string": _in_std("size_t memcpy memset"),
    "time": _in_std("clock_t clock"),
    "wchar": _in_std("size_t"),
    # The rest declare only host functions.
    **dict.fromkeys(("locale", "setjmp", "signal", "wctype"), ""),
}
_POSIX = {
    "sys/types.h": _SHORT_NAMES
    + "typedef unsigned long ulong;\ntypedef decltype((char*)0 - (char*)0) ssize_t, off_t;\n",
    "unistd.h": "typedef long ssize_t, off_t;\n",
    **dict.fromkeys(("fcntl.h", "malloc.h", "memory.h", "strings.h", "sys/stat.h", "sys/time.h"), ""),
}

_ALGORITHM = """
#ifndef RICCI_ALGORITHM
#define RICCI_ALGORITHM
namespace std {
template <class T> __device__ constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> __device__ constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> __device__ constexpr const T& clamp(const T& x, const T& low, const T& high) {
    return x < low ? low : high < x ? high : x;
}
}
#endif
"""

# The real cuda.h declares host functions, which NVRTC refuses. Kernels want only these from it.
_CUDA = """
#ifndef __cuda_cuda_h__
#define __cuda_cuda_h__
#include <stdint.h>
#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)
typedef unsigned long long CUdeviceptr;
typedef struct alignas(CUDA_VERSION < 13000 ? 64 : 128) CUtensorMap_st { uint64_t opaque[16]; } CUtensorMap;
#endif
"""

# Read before every source. Code written for nvcc uses these constants without including anything.
# NVRTC derives private symbols' names from the first public definition, or else from the process id,
# so the empty function keeps them the same in every compilation.
PRELUDE_NAME = "ricci_prelude.h"
FIRST_DEFINITION = "ricci_first_definition"
HIDE_DEBUGGING = "RICCI_HIDE_DEBUGGING"  # defined where only Ricci asked for -G, so that the same code is compiled
_PRELUDE = (
    _LIMITS
    + _MATH_CONSTANTS
    + f"#ifdef {HIDE_DEBUGGING}\n#undef __CUDACC_DEBUG__\n#endif\n"
    + f"__device__ void {FIRST_DEFINITION}() {{}}\n"
)

HEADERS: dict[str, str] = {
    PRELUDE_NAME: _PRELUDE,
    "cuda.h": _CUDA,
    **{spelling: text for name, text in _C_LIBRARY.items() for spelling in (f"{name}.h", f"c{name}")},
    **{
        name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
        for name in ("array", "complex", "limits", "tuple", "type_traits", "utility")
    },
    **_POSIX,
    "complex.h": "#include <complex>\n",
    "algorithm": _ALGORITHM,
    "cuda_profiler_api.h": "",
    "initializer_list": "",
    "new": "",
}

# NVRTC has what these declare built in, so they can be empty where CUDA's headers are not installed.
RUNTIME_HEADERS = dict.fromkeys(("cuda_runtime.h", "device_launch_parameters.h", "vector_types.h"), "")
