/* Long double references for the conformance suites: Cholesky factorisation, and composite Gauss-Legendre
 * quadrature. They call nothing in the library. */
#ifndef VI_TESTS_REFERENCE_H
#define VI_TESTS_REFERENCE_H

#include <math.h>
#include <stdlib.h>

/* ---- Positive definite matrices, contiguous and row-major ---- */

/* Overwrites the lower triangle of `a` with its Cholesky factor, and returns log det a. */
static inline long double factor_cholesky(size_t size, long double *a) {
  long double log_det = 0;
  for (size_t i = 0; i < size; i++) {
    for (size_t j = 0; j <= i; j++) {
      long double remainder = a[i * size + j];
      for (size_t k = 0; k < j; k++)
        remainder -= a[i * size + k] * a[j * size + k];
      a[i * size + j] = j < i ? remainder / a[j * size + j] : sqrtl(remainder);
    }
    log_det += 2 * logl(a[i * size + i]);
  }
  return log_det;
}

/* Overwrites `rhs` with the solution. */
static inline void solve_cholesky(size_t size, const long double *factor, long double *rhs) {
  for (size_t i = 0; i < size; i++) {
    for (size_t k = 0; k < i; k++)
      rhs[i] -= factor[i * size + k] * rhs[k];
    rhs[i] /= factor[i * size + i];
  }
  for (size_t i = size; i-- > 0;) {
    for (size_t k = i + 1; k < size; k++)
      rhs[i] -= factor[k * size + i] * rhs[k];
    rhs[i] /= factor[i * size + i];
  }
}

/* Overwrites `a` with its Cholesky factor, and returns log det a. */
static inline long double invert_positive_definite(size_t size, long double *a, long double *inverse) {
  const long double log_det = factor_cholesky(size, a);
  for (size_t i = 0; i < size; i++) {
    for (size_t j = 0; j < size; j++)
      inverse[i * size + j] = i == j;
    solve_cholesky(size, a, inverse + i * size);
  }
  return log_det;
}

/* ---- Quadrature ---- */

static constexpr size_t PANEL_NODE_COUNT = 12;
static constexpr size_t MAX_BREAKPOINT_COUNT = 512;

/* The panels lie between consecutive breakpoints, within [low, high]. Both limits are finite. */
typedef struct {
  double low, high;
  size_t count;
  double breakpoints[MAX_BREAKPOINT_COUNT];
} quadrature_mesh;

/* The nodes are doubles, so that the library can evaluate an integrand at them. */
typedef struct {
  size_t count;
  double nodes[MAX_BREAKPOINT_COUNT * PANEL_NODE_COUNT];
  long double weights[MAX_BREAKPOINT_COUNT * PANEL_NODE_COUNT];
} quadrature_rule;

static inline quadrature_mesh create_mesh(double low, double high) {
  return (quadrature_mesh){.low = low, .high = high, .count = 2, .breakpoints = {low, high}};
}

static inline void add_breakpoint(quadrature_mesh *mesh, double position) {
  if (mesh->count == MAX_BREAKPOINT_COUNT)
    abort();
  if (position > mesh->low && position < mesh->high)
    mesh->breakpoints[mesh->count++] = position;
}

/* Adds panels that double in width on both sides of `centre`, starting at `min_width`. */
static inline void refine_mesh(quadrature_mesh *mesh, double centre, double min_width) {
  if (!isfinite(centre))
    return;
  add_breakpoint(mesh, centre);
  for (int level = 0; ldexp(min_width, level) < mesh->high - mesh->low; level++) {
    add_breakpoint(mesh, centre - ldexp(min_width, level));
    add_breakpoint(mesh, centre + ldexp(min_width, level));
  }
}

static inline int compare_doubles(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline void build_quadrature_rule(quadrature_mesh *mesh, quadrature_rule *rule) {
  /* The positive nodes of the rule on [-1, 1], each with its weight. */
  static const long double HALF_RULE[PANEL_NODE_COUNT / 2][2] = {
      {0.981560634246719250691L, 0.047175336386511827195L},
      {0.904117256370474856678L, 0.106939325995318430960L},
      {0.769902674194304687037L, 0.160078328543346226335L},
      {0.587317954286617447297L, 0.203167426723065921749L},
      {0.367831498998180193753L, 0.233492536538354808761L},
      {0.125233408511468915472L, 0.249147045813402785001L}};
  qsort(mesh->breakpoints, mesh->count, sizeof(double), compare_doubles);
  rule->count = 0;
  for (size_t panel = 1; panel < mesh->count; panel++) {
    const long double start = mesh->breakpoints[panel - 1];
    const long double half_width = (mesh->breakpoints[panel] - start) / 2;
    for (size_t j = 0; half_width > 0 && j < PANEL_NODE_COUNT; j++) {
      const long double *node = HALF_RULE[j / 2];
      rule->nodes[rule->count] = (double)(start + half_width * (j % 2 ? 1 + node[0] : 1 - node[0]));
      rule->weights[rule->count++] = half_width * node[1];
    }
  }
}

#endif
