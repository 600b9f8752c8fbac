/* A few steps of sparse Bayesian learning on a smooth envelope of the prior's sd. MacKay's update is
 *
 *   variance *= S(mean^2 / prior variance) / S(1 - posterior variance / prior variance),
 *
 * where S is a local average. Its fixed point is a few points, with error bars that are far too narrow, so
 * the number of steps is part of the model. */
#include "infer/field/focusing.h"

#include "base/factorisation.h"

static constexpr int STEP_COUNT = 3;
static constexpr double MIN_ENVELOPE = 0.01;

/* A direction of the sketch with a lower ratio of signal to noise variance is left out of the moments. */
static constexpr double MIN_SIGNAL_TO_NOISE = 0.01;

typedef struct {
  vi_field_sketch sketch;
  vi_prior prior;
  vi_matrix standard_form, gram; /* A' = T'H'P, and A A' */
  vi_amplitude_fit fit;
} sketch_fit;

static vi_status fit_sketch(vi_context *cx, vi_pool *pool, double sigma, sketch_fit *state) {
  const vi_matrix adjoint = state->sketch.adjoint;
  state->standard_form = vi_allocate_matrix(pool, adjoint.rows, adjoint.cols);
  state->gram = vi_allocate_matrix(pool, adjoint.cols, adjoint.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_apply_penalty_inverse_adjoint(&state->prior.penalty, adjoint, state->standard_form);
  vi_syrk(1, state->standard_form, 0, state->gram);
  vi_symmetrise_from_lower(state->gram);
  return vi_fit_amplitude(cx, state->gram, state->sketch.data, sigma, &state->fit);
}

/* Fills the numerator and the denominator of the update, before averaging. It destroys the Gram matrix. */
static vi_status compute_update_terms(vi_context *cx, const sketch_fit *state, vi_matrix terms) {
  VI_SCRATCH(scratch);
  const size_t size = terms.rows;
  const double amplitude = state->fit.amplitude;
  double *eigenvalues = vi_allocate_doubles(&scratch, state->gram.cols);
  double *variances = vi_allocate_doubles(&scratch, size);
  const vi_matrix right = vi_allocate_matrix(&scratch, state->gram.cols, state->gram.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_svd(cx, state->gram, eigenvalues, right));
  size_t rank = 1;
  while (rank < right.cols && amplitude * eigenvalues[rank] > MIN_SIGNAL_TO_NOISE)
    rank++;
  const vi_matrix directions = vi_allocate_matrix(&scratch, size, rank);
  const vi_matrix images = vi_allocate_matrix(&scratch, size, rank);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_penalty_variances(cx, &state->prior.penalty, variances));
  vi_gemm(1, state->standard_form, vi_view_columns(state->gram, 0, rank), 0, directions);
  vi_apply_penalty_inverse(&state->prior.penalty, directions, images);
  vi_fill_matrix(terms, 0);
  for (size_t k = 0; k < rank; k++) {
    const double gain = amplitude / (1 + amplitude * eigenvalues[k]);
    const double coefficient = vi_dot(vi_get_column(state->gram, k), state->sketch.data, right.cols);
    vi_axpy(gain * coefficient, vi_view_columns(images, k, 1), vi_view_columns(terms, 0, 1));
    vi_add_row_squares(vi_view_columns(images, k, 1), gain, vi_get_column(terms, 1));
  }
  for (size_t j = 0; j < size; j++) { /* The amplitude and sigma are common factors. */
    VI_AT(terms, j, 0) = vi_square(VI_AT(terms, j, 0)) / variances[j];
    VI_AT(terms, j, 1) /= variances[j];
  }
  return VI_OK;
}

/* The local average is the product with the covariance `smoother`. */
static vi_status update_weights(vi_context *cx, const sketch_fit *state, const vi_penalty *smoother,
                                const double *initial, double *weights) {
  VI_SCRATCH(scratch);
  const vi_matrix terms = vi_allocate_matrix(&scratch, smoother->size, 2);
  const vi_matrix workspace = vi_allocate_matrix(&scratch, smoother->size, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_update_terms(cx, state, terms));
  vi_apply_penalty_inverse_adjoint(smoother, terms, workspace);
  vi_apply_penalty_inverse(smoother, workspace, terms);
  const double min_denominator = 1e-10 * vi_compute_max_abs(vi_view_columns(terms, 1, 1));
  const vi_matrix envelope = vi_view_columns(workspace, 0, 1);
  for (size_t j = 0; j < terms.rows; j++)
    envelope.values[j] = initial[j] / weights[j] *
                         sqrt(fmax(VI_AT(terms, j, 0), 0) / fmax(VI_AT(terms, j, 1), min_denominator));
  const double max_envelope = vi_compute_max_abs(envelope);
  for (size_t j = 0; max_envelope > 0 && j < terms.rows; j++)
    weights[j] = initial[j] / fmax(envelope.values[j] / max_envelope, MIN_ENVELOPE);
  return VI_OK;
}

vi_status vi_focus_prior(vi_context *cx, vi_pool *pool, const vi_grid *grid, vi_field_sketch sketch,
                         const vi_matern_shape *shape, const double *initial, double sigma,
                         vi_focused_prior *focused) {
  VI_SCRATCH(scratch);
  double *weights = vi_clone_matrix(pool, vi_as_column(initial, grid->size)).values;
  VI_TRY(vi_check_allocation(cx, pool));
  vi_matern_shape smoother_shape = *shape;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    smoother_shape.length[axis] /= 2;
  vi_prior smoother;
  VI_TRY(vi_create_matern_prior(cx, &scratch, grid, &smoother_shape, nullptr, VI_FACTOR_ONLY, &smoother));
  for (int step = 0; step <= STEP_COUNT; step++) {
    VI_SCRATCH(step_pool);
    sketch_fit state = {.sketch = sketch};
    VI_TRY(vi_create_matern_prior(cx, &step_pool, grid, shape, weights, VI_FACTOR_ONLY, &state.prior));
    VI_TRY(fit_sketch(cx, &step_pool, sigma, &state));
    *focused = (vi_focused_prior){.weights = weights, .fit = state.fit};
    if (step < STEP_COUNT)
      VI_TRY(update_weights(cx, &state, &smoother.penalty, initial, weights));
  }
  return VI_OK;
}
