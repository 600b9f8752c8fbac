#include "driver/nonlinear/jumps.h"

#include "driver/nonlinear/identifiability.h"
#include "model/nonlinear/formula_model.h"

/* The data notice a change of the model whose norm is this many noise sds. */
static constexpr double NOTICEABLE_SDS = 2;
static constexpr int MAX_EXPANSIONS = 12;
static constexpr double EXPANSION_FACTOR = 16;
static constexpr int BISECTION_COUNT = 14;

static bool has_zero_column(const vi_tangent *tangent, size_t j) {
  return vi_compute_max_abs(vi_view_columns(tangent->jacobian, j, 1)) == 0;
}

bool vi_may_jump(const vi_nonlinear_data_set *set, const vi_tangent *tangent, size_t j) {
  const vi_model_structure *structure = set->model->nonlinear->structure;
  return structure ? structure->has_jump[j] : has_zero_column(tangent, j);
}

typedef struct {
  const vi_nonlinear_data_set *set;
  const vi_tangent *tangent;
  double sigma;
  vi_matrix point, remainder, secant, residual;
  vi_matrix whitened; /* two columns of workspace */
} jump_search;

static double compute_whitened_dot(const jump_search *search, vi_matrix a, vi_matrix b) {
  vi_whiten(&search->set->whitening, a, 0, vi_view_columns(search->whitened, 0, 1));
  vi_whiten(&search->set->whitening, b, 0, vi_view_columns(search->whitened, 1, 1));
  return vi_dot(search->whitened.values, vi_get_column(search->whitened, 1), search->whitened.rows);
}

/* Evaluates K(x + step e_j) - K(x) - step J_j. A failure of the model, or a bound, counts as noticeable. */
static vi_status test_step(vi_context *cx, const jump_search *search, size_t j, double step,
                           bool *is_noticeable) {
  const vi_tangent *tangent = search->tangent;
  const double target = tangent->x[j] + step;
  vi_copy_matrix(vi_as_column(tangent->x, search->point.rows), search->point);
  search->point.values[j] = vi_clip_to_bounds(search->set->evaluator.bounds, j, target);
  VI_TRY(vi_evaluate_model(cx, &search->set->evaluator, search->point, search->remainder));
  const bool has_failed = vi_has_evaluation_failed(&search->set->evaluator, search->remainder.values);
  for (size_t i = 0; i < search->remainder.rows; i++) {
    const double linear_change = (search->point.values[j] - tangent->x[j]) * VI_AT(tangent->jacobian, i, j);
    const double remainder = search->remainder.values[i] - tangent->value[i] - linear_change;
    search->remainder.values[i] = isnan(remainder) ? 0 : remainder;
  }
  const double norm = sqrt(compute_whitened_dot(search, search->remainder, search->remainder));
  *is_noticeable = has_failed || search->point.values[j] != target || norm > NOTICEABLE_SDS * search->sigma;
  return VI_OK;
}

/* Finds the shortest noticeable step with this sign, and adds its remainder to the secant. It is 0 if the
 * model does not change in that direction. */
static vi_status find_edge(vi_context *cx, const jump_search *search, size_t j, double sign, double *edge) {
  const double magnitude = fabs(search->tangent->x[j]);
  double inner = 0, outer = sign * 1e-10 * (magnitude > 0 ? magnitude : 1);
  bool is_noticeable = false;
  *edge = 0;
  for (int expansion = 0; expansion < MAX_EXPANSIONS && !is_noticeable; expansion++) {
    inner = expansion > 0 ? outer : 0;
    outer *= EXPANSION_FACTOR;
    VI_TRY(test_step(cx, search, j, outer, &is_noticeable));
  }
  if (!is_noticeable)
    return VI_OK;
  for (int bisection = 0; bisection < BISECTION_COUNT; bisection++) {
    const double middle = (inner + outer) / 2;
    VI_TRY(test_step(cx, search, j, middle, &is_noticeable));
    *(is_noticeable ? &outer : &inner) = middle;
  }
  *edge = outer;
  VI_TRY(test_step(cx, search, j, outer, &is_noticeable));
  vi_axpy(sign, search->remainder, search->secant);
  return VI_OK;
}

/* Makes the secant orthogonal to the residual, so that the point remains the least-squares solution. Only the
 * rows at the jump change, because a column that held the whole residual would let heavy tails fit exactly.
 */
static void orthogonalise_secant(const jump_search *search) {
  const vi_matrix local_residual = search->remainder;
  const double threshold = vi_compute_max_abs(search->secant) / 10;
  size_t count = 0;
  for (size_t i = 0; i < local_residual.rows; i++) {
    const bool is_at_jump = fabs(search->secant.values[i]) > threshold;
    local_residual.values[i] = is_at_jump ? search->residual.values[i] : 0;
    count += is_at_jump;
  }
  const double overlap = compute_whitened_dot(search, local_residual, search->residual);
  if (count > 1 && overlap > 0)
    vi_axpy(-compute_whitened_dot(search, search->secant, search->residual) / overlap, local_residual,
            search->secant);
}

static vi_status replace_column(vi_context *cx, const jump_search *search, size_t j, bool *is_replaced) {
  const vi_tangent *tangent = search->tangent;
  double low, high;
  vi_fill_matrix(search->secant, 0);
  VI_TRY(find_edge(cx, search, j, -1, &low));
  VI_TRY(find_edge(cx, search, j, 1, &high));
  orthogonalise_secant(search);
  const double norm = sqrt(compute_whitened_dot(search, search->secant, search->secant));
  if (!(norm > 0) || low == 0 || high == 0)
    return VI_OK;
  if (has_zero_column(tangent, j))
    tangent->x[j] = vi_clip_to_bounds(search->set->evaluator.bounds, j, tangent->x[j] + (low + high) / 2);
  vi_scale_matrix(search->secant, search->sigma * sqrt(12) / ((high - low) * norm));
  vi_copy_matrix(search->secant, vi_view_columns(tangent->jacobian, j, 1));
  *is_replaced = true;
  return VI_OK;
}

vi_status vi_replace_jump_columns(vi_context *cx, const vi_nonlinear_data_set *set, const vi_tangent *tangent,
                                  bool *has_jumps) {
  VI_SCRATCH(scratch);
  const size_t size = tangent->jacobian.cols;
  const size_t rows = set->evaluator.rows;
  bool may_jump = false;
  *has_jumps = false;
  for (size_t j = 0; j < size; j++)
    may_jump = may_jump || vi_may_jump(set, tangent, j);
  if (!may_jump || !vi_is_parametric(set))
    return VI_OK;
  bool *is_unidentified = VI_NEW(&scratch, bool, size);
  jump_search search = {.set = set,
                        .tangent = tangent,
                        .point = vi_allocate_matrix(&scratch, size, 1),
                        .remainder = vi_allocate_matrix(&scratch, rows, 1),
                        .secant = vi_allocate_matrix(&scratch, rows, 1),
                        .residual = vi_allocate_matrix(&scratch, rows, 1),
                        .whitened = vi_allocate_matrix(&scratch, set->whitening.rows, 2)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_find_unidentified(cx, set, tangent, is_unidentified));
  for (size_t i = 0; i < rows; i++)
    search.residual.values[i] =
        isnan(set->evaluator.data[i]) ? 0 : set->evaluator.data[i] - tangent->value[i];
  search.sigma = vi_estimate_noise_sd(set, compute_whitened_dot(&search, search.residual, search.residual));
  for (size_t j = 0; j < size; j++)
    if (vi_may_jump(set, tangent, j) && (is_unidentified[j] || has_zero_column(tangent, j)))
      VI_TRY(replace_column(cx, &search, j, has_jumps));
  return VI_OK;
}
