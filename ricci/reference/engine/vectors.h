/* Lets the compiler use AVX2 in hot loops, while the build still runs on any x86-64 CPU. */
#ifndef RICCI_VECTORS_H
#define RICCI_VECTORS_H

#if defined(__GNUC__) && !defined(__clang__)
#define INDEPENDENT _Pragma("GCC ivdep")
#define UNROLLED _Pragma("GCC unroll 8")
#define ROLLED _Pragma("GCC unroll 1") /* or it unrolls a short loop first, and then cannot vectorize it */
#else
#define INDEPENDENT
#define UNROLLED
#define ROLLED
#endif

#ifdef __GNUC__
#define OUTLINED __attribute__((noinline)) /* a VECTORIZED function inlines all else that it calls */
#else
#define OUTLINED
#endif

/* Starts the definition of a static function that has a second copy for such CPUs. Both give the same bits. */
#if defined(__GNUC__) && defined(__x86_64__) && defined(__linux__)
#define VECTORIZED(type, name, parameters, arguments)                                                          \
    static inline type name##_body parameters;                                                                 \
    __attribute__((flatten, target("avx2,fma,bmi,bmi2"))) static type name##_avx2 parameters {                 \
        return name##_body arguments;                                                                          \
    }                                                                                                          \
    OUTLINED static type name##_anywhere parameters { return name##_body arguments; }                          \
    static type name parameters {                                                                              \
        bool has_all =                                                                                         \
            __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"); \
        return has_all ? name##_avx2 arguments : name##_anywhere arguments;                                    \
    }                                                                                                          \
    static inline type name##_body parameters
#else
#define VECTORIZED(type, name, parameters, arguments) static type name parameters
#endif

#endif
