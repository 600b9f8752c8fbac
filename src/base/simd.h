/* SIMD and OpenMP loop macros. A VI_VECTORISED function is cloned for several instruction sets, and the
 * dynamic loader selects the best clone for the processor. */
#ifndef VI_BASE_SIMD_H
#define VI_BASE_SIMD_H

/* AddressSanitizer's checks prevent vectorisation, so its clones would only triple the compile time. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define VI_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VI_VECTORISED
#endif

/* For functions called from a VI_VECTORISED one: inlining compiles them for each clone's instruction set. */
#define VI_INLINE static inline __attribute__((always_inline))

constexpr int VI_LANES = 8;

/* A SIMD vector as a plain array, whose loops each clone vectorises at its register width. A GCC vector type
 * that is wider than the registers is spilled to the stack, and runs ten times slower. */
typedef double vi_lanes[VI_LANES];

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define VI_EACH_LANE(lane) _Pragma("omp simd") for (size_t lane = 0; lane < VI_LANES; lane++)

VI_INLINE double vi_sum_lanes(const vi_lanes v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

/* A loop with at most this many operations runs serially, because a parallel region would cost more. */
constexpr int VI_MIN_PARALLEL_WORK = 50000;

/* Runs `statement` for index = 0, step, ... below `count`, in parallel if the operation count `work` exceeds
 * VI_MIN_PARALLEL_WORK. An OpenMP `if` clause makes a system call even when it is false, which slows small
 * problems. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define VI_PARALLEL_FOR(work, index, count, step, statement)                                                 \
  do {                                                                                                       \
    if ((work) > VI_MIN_PARALLEL_WORK) {                                                                     \
      _Pragma("omp parallel for") for (size_t index = 0; index < (count); index += (step)) statement;        \
    } else {                                                                                                 \
      for (size_t index = 0; index < (count); index += (step))                                               \
        statement;                                                                                           \
    }                                                                                                        \
  } while (0)

#define VI_PRAGMA(text) _Pragma(#text)

/* Runs a short `statement` for each index below `count`, vectorised, and in parallel if `count` is large. The
 * trailing arguments of VI_PARALLEL_SUM are its sum-reduction variables. */
#define VI_SIMD_LOOP(clause, index, count, statement)                                                        \
  do {                                                                                                       \
    const size_t end_ = (count);                                                                             \
    if (end_ > VI_MIN_PARALLEL_WORK / 2) {                                                                   \
      VI_PRAGMA(omp parallel for simd clause) for (size_t index = 0; index < end_; index++) { statement; }   \
    } else {                                                                                                 \
      VI_PRAGMA(omp simd clause) for (size_t index = 0; index < end_; index++) { statement; }                \
    }                                                                                                        \
  } while (0)
#define VI_FOR_EACH(index, count, statement) VI_SIMD_LOOP(, index, count, statement)
#define VI_PARALLEL_SUM(index, count, statement, ...)                                                        \
  VI_SIMD_LOOP(reduction(+ : __VA_ARGS__), index, count, statement)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
