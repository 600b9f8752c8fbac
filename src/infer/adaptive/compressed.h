/* The problem that each adaptive prior solves: target = matrix x + N(0, sigma^2 I), after the extra columns
 * are projected out and the rows are compressed to the numerical rank. */
#ifndef VI_INFER_ADAPTIVE_COMPRESSED_H
#define VI_INFER_ADAPTIVE_COMPRESSED_H

#include "infer/adaptive/adaptive.h"
#include "stats/random.h"
#include <math.h>

/* It is dimensionless: the matrix has unit Frobenius norm, and the fixed or initial sigma is 1. */
typedef struct {
  vi_matrix matrix;
  const double *target;
  double residual;        /* the sum of squares of the data outside the matrix's range */
  double row_count;       /* before compression, less the extra columns */
  const double *position; /* of each unknown, increasing from 0 to size - 1 */
  const double *cap;      /* the upper bound of each positive unknown; or nullptr */
  double negligible_gram; /* an entry of matrix' matrix below this is within the error of the compression */
  bool has_zero_ends, sigma_is_fixed, is_trial;
  size_t min_draw_count;
  uint64_t seed;
} vi_compressed_problem;

typedef struct {
  vi_matrix draws; /* a column each */
  double *sigma;
  vi_matrix gain;      /* the derivative of the most probable member's x with respect to the target */
  vi_matrix mode;      /* that member's x */
  double peak_weight;  /* the probability of the sums of Gaussian peaks */
  double log_evidence; /* without the terms that depend on row_count alone */
  const char *description;
} vi_compressed_posterior;

struct vi_compression {
  vi_compressed_problem problem;
  bool log_smooth, exceeds_max_rank;
  double sigma_unit; /* sigma = sigma_unit * the compressed problem's sigma */
  /* x = origin + scale * y, where y interpolates the compressed problem's x linearly if that is shorter. */
  double *origin, *scale;
  vi_matrix design;      /* the derivative of the target with respect to x */
  vi_matrix extra_slope; /* the least-squares z is a constant - extra_slope x */
  double extra_log_det;  /* of the triangular factor of the extra columns */
};

/* `basis` is orthonormal: of the extra columns, and then of the compressed rows. `basis_pool` owns it. */
vi_status vi_compress_problem(vi_context *cx, vi_pool *pool, vi_pool *basis_pool,
                              const vi_adaptive_problem *problem, vi_matrix *basis,
                              vi_compression *compression);

/* Converts solutions of the compressed problem, a column each, to x, or differences between them. */
void vi_expand_solutions(const vi_compression *compression, vi_matrix solutions, bool adds_origin,
                         vi_matrix x);

/* The Gaussian log likelihood of a sum of squares, with a free sigma integrated out. */
static inline double vi_evaluate_misfit_term(const vi_compressed_problem *problem, double misfit) {
  const double count = problem->row_count;
  return problem->sigma_is_fixed ? -misfit / 2 : -count / 2 * (1 + log(fmax(misfit / count, 1e-30)));
}

static inline size_t vi_draw_index(vi_random *random, size_t count) {
  return vi_min((size_t)(vi_draw_uniform(random) * (double)count), count - 1);
}

static inline size_t vi_draw_weighted_index(vi_random *random, const double *weights, size_t count,
                                            double total) {
  double remainder = total * vi_draw_uniform(random);
  size_t index = 0;
  while (index + 1 < count && (remainder -= weights[index]) > 0)
    index++;
  return index;
}

/* A Markov chain's moves are reversible under the compressed problem's posterior. The correction accepts or
 * rejects each by the ratio of the exact likelihood to that problem's (the surrogate transition method). */
typedef struct {
  bool (*accept)(void *user, const double *x, double sigma);
  void *user;
  bool accepts_all;
} vi_correction;

typedef struct {
  void *state;
  vi_status (*sweep)(vi_context *cx, void *state, bool tuning, vi_correction correction);
  double sweep_operations;
} vi_compressed_chain;

vi_status vi_create_matern_chain(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_random random, vi_compressed_chain *result);
vi_status vi_create_log_smooth_chain(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                     vi_random random, vi_compressed_chain *result);

/* A draw of sigma given the sum of squares, from `gamma`, a Gamma(row_count / 2) variate. */
static inline double vi_convert_to_sigma(const vi_compressed_problem *problem, double misfit, double gamma) {
  return problem->sigma_is_fixed ? 1 : sqrt(misfit / (2 * gamma));
}

vi_status vi_sample_matern_atoms(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_compressed_posterior *posterior);
vi_status vi_sample_log_smooth(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_compressed_posterior *posterior);

#endif
