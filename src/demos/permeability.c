/* Infers an oil reservoir's permeability k from the water cut at its outlet. log k is a truncated
 * Karhunen-Loeve expansion of a Gaussian random field,
 *
 *   log k = sum_j x_j sqrt(eigenvalue_j) eigenvector_j,   x_j ~ N(0, 1).
 *
 * The squared-exponential covariance is separable, so each eigenpair is a product of two 1-D ones. */
#include "demos/demo.h"

#include "base/factorisation.h"
#include "demos/two_phase_flow.h"
#include "stats/random.h"
#include <math.h>

static constexpr int CELLS_PER_SIDE = 40;
static constexpr int CELL_COUNT = CELLS_PER_SIDE * CELLS_PER_SIDE;
static constexpr int TERM_COUNT = 20;
static constexpr int SEGMENT_COUNT = 4; /* of the outlet */
static constexpr int TIME_COUNT = 20;
static constexpr int DATA_COUNT = SEGMENT_COUNT * TIME_COUNT;
static constexpr int TIMES_PER_PRESSURE_SOLVE = 2;
static constexpr double FIELD_VARIANCE = 2;
static constexpr double CORRELATION_LENGTH = 0.2;
static constexpr double VISCOSITY_RATIO = 5;
static constexpr double SAMPLING_INTERVAL = 0.075; /* in pore volumes */

static vi_status simulate_water_cut(vi_context *cx, const double *basis, const double *x, double *water_cut) {
  VI_SCRATCH(scratch);
  const size_t segment_size = CELLS_PER_SIDE / SEGMENT_COUNT;
  double permeability[CELL_COUNT];
  vi_gemm(1, vi_as_matrix(basis, CELL_COUNT, TERM_COUNT), vi_as_column(x, TERM_COUNT), 0,
          vi_as_column(permeability, CELL_COUNT));
  for (size_t c = 0; c < CELL_COUNT; c++)
    permeability[c] = exp(permeability[c]);
  vi_two_phase_flow flow;
  VI_TRY(vi_create_two_phase_flow(cx, &scratch, CELLS_PER_SIDE, CELLS_PER_SIDE, VISCOSITY_RATIO, permeability,
                                  &flow));
  for (size_t time = 0; time < TIME_COUNT; time++) {
    if (time % TIMES_PER_PRESSURE_SOLVE == 0)
      VI_TRY(vi_solve_pressure(cx, &flow));
    vi_advance_saturation(&flow, SAMPLING_INTERVAL);
    for (size_t segment = 0; segment < SEGMENT_COUNT; segment++)
      water_cut[segment * TIME_COUNT + time] =
          vi_compute_water_cut(&flow, segment * segment_size, segment_size);
  }
  return VI_OK;
}

static int evaluate_point(void *basis, const double *x, double *water_cut) {
  VI_USE_THREADS(1);
  const vi_status status = simulate_water_cut(&(vi_context){}, basis, x, water_cut);
  return status == VI_OK ? VI_FORWARD_DONE : VI_FORWARD_FAILED;
}

static int evaluate_batch(void *basis, size_t count, const double *x, double *data) {
  return vi_evaluate_each_point(evaluate_point, basis, vi_as_matrix(x, TERM_COUNT, count),
                                vi_as_matrix(data, DATA_COUNT, count));
}

/* Selects the unused pair (i, j) of 1-D eigenvalues with the largest product, the first in a tie. Returns
 * i * CELLS_PER_SIDE + j. */
static size_t select_next_pair(const double *eigenvalues, bool *is_used) {
  size_t best_pair = 0;
  double max_product = 0;
  for (size_t pair = 0; pair < CELL_COUNT; pair++) {
    const double product = eigenvalues[pair / CELLS_PER_SIDE] * eigenvalues[pair % CELLS_PER_SIDE];
    if (!is_used[pair] && product > max_product) {
      best_pair = pair;
      max_product = product;
    }
  }
  is_used[best_pair] = true;
  return best_pair;
}

static vi_status compute_karhunen_loeve_basis(vi_context *cx, vi_matrix basis) {
  const size_t n = CELLS_PER_SIDE;
  double eigenvectors[CELL_COUNT], right_vectors[CELL_COUNT], eigenvalues[CELLS_PER_SIDE];
  bool is_used[CELL_COUNT] = {};
  for (size_t i = 0; i < n; i++) /* The SVD overwrites this 1-D correlation matrix with its eigenvectors. */
    for (size_t j = 0; j < n; j++)
      eigenvectors[i * n + j] =
          exp(-vi_square(((double)i - (double)j) / (CELLS_PER_SIDE * CORRELATION_LENGTH)) / 2);
  VI_TRY(
      vi_compute_svd(cx, vi_as_matrix(eigenvectors, n, n), eigenvalues, vi_as_matrix(right_vectors, n, n)));
  for (size_t k = 0; k < TERM_COUNT; k++) {
    const size_t pair = select_next_pair(eigenvalues, is_used);
    const size_t i = pair / n, j = pair % n;
    const double *x_mode = eigenvectors + i * n, *y_mode = eigenvectors + j * n;
    /* Each term is positive in the first cell, whichever signs LAPACK chose. */
    const double amplitude =
        copysign(sqrt(FIELD_VARIANCE * eigenvalues[i] * eigenvalues[j]), x_mode[0] * y_mode[0]);
    for (size_t c = 0; c < CELL_COUNT; c++)
      VI_AT(basis, c, k) = amplitude * x_mode[c / n] * y_mode[c % n];
  }
  return VI_OK;
}

static vi_status build_instance(vi_context *cx, vi_pool *pool, const vi_demo *, vi_demo_problem *instance) {
  const vi_matrix basis = vi_allocate_matrix(pool, CELL_COUNT, TERM_COUNT);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(compute_karhunen_loeve_basis(cx, basis));
  vi_random truth_stream = {.seed = 0, .family = VI_STREAM_NOISE, .stream = 2};
  vi_draw_normals(&truth_stream, instance->truth, TERM_COUNT);
  for (size_t k = 0; k < TERM_COUNT; k++) {
    instance->coordinates[k] = (double)k + 1;
    instance->initial_values[k] = 0;
  }
  for (size_t i = 0; i < DATA_COUNT; i++)
    instance->t[i] = SAMPLING_INTERVAL * (double)(i % TIME_COUNT + 1);
  instance->forward = (vi_forward){.unknown_count = TERM_COUNT,
                                   .evaluate = evaluate_batch,
                                   .user = basis.values,
                                   .thread_safe = true,
                                   .seconds = 2e-3};
  instance->reference_scale = 1;
  return VI_OK;
}

const vi_demo vi_flow_demo = {.name = "flow",
                              .description =
                                  "Permeability from the water cut of a two-phase flood; nonlinear",
                              .prior = "identity",
                              .rows = DATA_COUNT,
                              .cols = TERM_COUNT,
                              .build = build_instance,
                              .skewed = true,
                              .nonlinear = true,
                              .noise_level = 0.2,
                              .lambda = 1};
