/* The sketch's data are z ~ N(0, sigma^2 (I + a M)), where M = B K B' has unit trace. Tridiagonalising M
 * bordered by z turns z into |z| times the first unit vector, after which each amplitude a costs O(size). */
#include "infer/field/shape_evidence.h"

#include "base/factorisation.h"
#include "base/simd.h"

/* The nodes of log a. Beyond the last, I + a M is lost in rounding. */
static constexpr size_t AMPLITUDE_COUNT = 112;
static constexpr double MIN_LOG_AMPLITUDE = -4;
static constexpr double LOG_AMPLITUDE_STEP = 0.31;

/* Amplitudes that leave fewer residual degrees of freedom fit the data exactly, and are left out. */
static constexpr double MIN_RESIDUAL_DOF = 0.02;

/* The ratio of the frequencies at the ends of a bin, for 1, 2 and 3 axes. */
static const double BIN_RATIOS[VI_MAX_AXES] = {1.1, 1.4, 1.7};

typedef struct {
  size_t first, count;
} frequency_range;

static frequency_range get_bin_from(const vi_grid *grid, size_t axis, size_t first) {
  const size_t end = vi_max(first + 1, (size_t)(BIN_RATIOS[grid->axis_count - 1] * (double)first));
  return (frequency_range){.first = first, .count = vi_min(end, grid->shape[axis]) - first};
}

static size_t count_bins(const vi_grid *grid) {
  size_t product = 1;
  for (size_t axis = 0; axis < grid->axis_count; axis++) {
    size_t count = 0;
    for (size_t first = 0; first < grid->shape[axis]; first += get_bin_from(grid, axis, first).count)
      count++;
    product *= count;
  }
  return product;
}

static void advance_bin(const vi_grid *grid, frequency_range *ranges) {
  for (size_t axis = grid->axis_count; axis-- > 0;) {
    const size_t first = (ranges[axis].first + ranges[axis].count) % grid->shape[axis];
    ranges[axis] = get_bin_from(grid, axis, first);
    if (first > 0)
      return;
  }
}

/* `images` has a row for each mode. */
static vi_status compute_bin_gram(vi_context *cx, const vi_grid *grid, const frequency_range *ranges,
                                  vi_matrix images, double *packed) {
  VI_SCRATCH(scratch);
  const size_t last_axis = grid->axis_count - 1, line_length = ranges[last_axis].count;
  size_t line_count = 1;
  for (size_t axis = 0; axis < last_axis; axis++)
    line_count *= ranges[axis].count;
  const vi_matrix rows = vi_allocate_matrix(&scratch, line_count * line_length, images.cols);
  const vi_matrix gram = vi_allocate_matrix(&scratch, images.cols, images.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t line = 0; line < line_count; line++) {
    size_t index = 0;
    for (size_t axis = 0, rest = line; axis < last_axis; rest /= ranges[axis++].count)
      index = (index + ranges[axis].first + rest % ranges[axis].count) * grid->shape[axis + 1];
    vi_copy_matrix(vi_view_rows(images, index + ranges[last_axis].first, line_length),
                   vi_view_rows(rows, line * line_length, line_length));
  }
  vi_syrk(1, rows, 0, gram);
  for (size_t j = 0; j < gram.cols; j++)
    for (size_t i = j; i < gram.rows; i++)
      *packed++ = VI_AT(gram, i, j);
  return VI_OK;
}

/* It overwrites `adjoint`. */
static vi_status compute_grams(vi_context *cx, vi_pool *pool, vi_matrix adjoint,
                               vi_shape_evidence *evidence) {
  VI_SCRATCH(scratch);
  const vi_grid *grid = evidence->grid;
  const size_t bin_count = count_bins(grid);
  const vi_matrix eigenvalues = vi_allocate_zero_matrix(pool, VI_MAX_AXES, bin_count);
  evidence->eigenvalues = eigenvalues;
  const vi_matrix grams = vi_allocate_matrix(pool, adjoint.cols * (adjoint.cols + 1) / 2, bin_count);
  evidence->grams = grams;
  VI_TRY(vi_check_allocation(cx, pool));
  vi_transform transform;
  VI_TRY(vi_create_transform(cx, &scratch, VI_TRANSFORM_COSINE,
                             vi_make_extents(grid->axis_count, grid->shape), &transform));
  for (size_t k = 0; k < adjoint.cols; k++)
    VI_TRY(vi_apply_transform(cx, &transform, false, vi_get_column(adjoint, k), vi_get_column(adjoint, k)));
  frequency_range ranges[VI_MAX_AXES] = {{.count = 1}, {.count = 1}, {.count = 1}};
  for (size_t bin = 0; bin < bin_count; bin++) {
    for (size_t axis = 0; axis < grid->axis_count; axis++) {
      const size_t first = ranges[axis].first, last = first + ranges[axis].count - 1;
      VI_AT(eigenvalues, axis, bin) =
          vi_compute_axis_eigenvalue(grid, axis, sqrt((double)first * (double)last));
    }
    VI_TRY(compute_bin_gram(cx, grid, ranges, adjoint, vi_get_column(grams, bin)));
    advance_bin(grid, ranges);
  }
  return VI_OK;
}

vi_status vi_create_shape_evidence(vi_context *cx, vi_pool *pool, const vi_grid *grid, vi_field_sketch sketch,
                                   const double *weights, double sigma, vi_shape_evidence *evidence) {
  VI_SCRATCH(scratch);
  vi_pool *adjoint_pool = grid->nodes.values ? pool : &scratch;
  const vi_matrix adjoint = vi_clone_matrix(adjoint_pool, sketch.adjoint);
  VI_TRY(vi_check_allocation(cx, adjoint_pool));
  for (size_t k = 0; weights && k < adjoint.cols; k++)
    for (size_t j = 0; j < adjoint.rows; j++)
      VI_AT(adjoint, j, k) /= weights[j];
  const double max_entry = vi_compute_max_abs(adjoint);
  vi_scale_matrix(adjoint, max_entry > 0 ? 1 / max_entry : 1);
  *evidence = (vi_shape_evidence){.grid = grid, .data = sketch.data, .size = adjoint.cols, .sigma = sigma};
  if (!grid->nodes.values)
    return adjoint.cols > 0 ? compute_grams(cx, pool, adjoint, evidence) : VI_OK;
  evidence->adjoint = adjoint;
  return VI_OK;
}

static vi_status compute_grid_covariance(vi_context *cx, const vi_shape_evidence *evidence,
                                         const vi_matern_shape *shape, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_matrix variances = vi_allocate_matrix(&scratch, evidence->grams.cols, 1);
  const vi_matrix packed = vi_allocate_matrix(&scratch, evidence->grams.rows, 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t bin = 0; bin < variances.rows; bin++)
    variances.values[bin] = vi_compute_mode_variance(shape, vi_get_column(evidence->eigenvalues, bin));
  vi_gemm(1, evidence->grams, variances, 0, packed);
  const double *entry = packed.values;
  for (size_t j = 0; j < covariance.cols; j++)
    for (size_t i = j; i < covariance.rows; i++)
      VI_AT(covariance, i, j) = *entry++;
  return VI_OK;
}

static vi_status compute_node_covariance(vi_context *cx, const vi_shape_evidence *evidence,
                                         const vi_matern_shape *shape, vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_matrix adjoint = evidence->adjoint;
  const vi_matrix correlations = vi_allocate_matrix(&scratch, adjoint.rows, adjoint.rows);
  const vi_matrix product = vi_allocate_matrix(&scratch, adjoint.rows, adjoint.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matern_correlations(evidence->grid->nodes, shape, correlations);
  vi_symmetrise_from_lower(correlations);
  vi_gemm(1, correlations, adjoint, 0, product);
  vi_gemm(1, vi_view_transpose(adjoint), product, 0, covariance);
  return VI_OK;
}

/* Eliminates I + a T from the last row up, so that the final pivot is 1 / (I + a T)^-1 at (1, 1). */
VI_VECTORISED static void eliminate_upwards(const double *diagonal, const double *off_diagonal, size_t size,
                                            double *pivots, double *log_dets) {
  double amplitudes[AMPLITUDE_COUNT], products[AMPLITUDE_COUNT];
  for (size_t k = 0; k < AMPLITUDE_COUNT; k++) {
    amplitudes[k] = exp(MIN_LOG_AMPLITUDE + LOG_AMPLITUDE_STEP * (double)k);
    pivots[k] = products[k] = 1;
    log_dets[k] = 0;
  }
  for (size_t i = size; i-- > 0;) {
    const double coupling = i + 1 < size ? off_diagonal[i] : 0;
    for (size_t k = 0; k < AMPLITUDE_COUNT; k++) {
      const double pivot = 1 + amplitudes[k] * diagonal[i] - vi_square(amplitudes[k] * coupling) / pivots[k];
      pivots[k] = pivot > 1 ? pivot : 1;
      products[k] *= pivots[k];
    }
    for (size_t k = 0; i % 16 == 0 && k < AMPLITUDE_COUNT; k++) {
      log_dets[k] += log(products[k]);
      products[k] = 1;
    }
  }
}

static vi_amplitude_fit integrate_amplitude(const double *diagonal, const double *off_diagonal, size_t size,
                                            double data_norm, double sigma) {
  double pivots[AMPLITUDE_COUNT], log_dets[AMPLITUDE_COUNT], log_densities[AMPLITUDE_COUNT];
  eliminate_upwards(diagonal, off_diagonal, size, pivots, log_dets);
  vi_amplitude_fit fit = {.log_evidence = -INFINITY};
  size_t count = 0;
  for (; count < AMPLITUDE_COUNT; count++) {
    const double dof = count ? (log_dets[count] - log_dets[count - 1]) / LOG_AMPLITUDE_STEP : 0;
    if (isnan(sigma) && (double)size - dof < MIN_RESIDUAL_DOF)
      break;
    const double misfit_term =
        isnan(sigma) ? -(double)size * log(pivots[count]) : vi_square(data_norm / sigma) / pivots[count];
    log_densities[count] = -(misfit_term + log_dets[count]) / 2;
    if (log_densities[count] > fit.log_evidence)
      fit = (vi_amplitude_fit){.log_evidence = log_densities[count],
                               .amplitude = exp(MIN_LOG_AMPLITUDE + LOG_AMPLITUDE_STEP * (double)count),
                               .dof = dof};
  }
  double sum = 0;
  for (size_t k = 0; k < count; k++)
    sum += exp(log_densities[k] - fit.log_evidence);
  fit.log_evidence += log(sum);
  return fit;
}

vi_status vi_fit_amplitude(vi_context *cx, vi_matrix covariance, const double *data, double sigma,
                           vi_amplitude_fit *fit) {
  VI_SCRATCH(scratch);
  const size_t size = covariance.rows;
  const double data_norm = sqrt(vi_dot(data, data, size));
  double trace = 0;
  for (size_t i = 0; i < size; i++)
    trace += VI_AT(covariance, i, i);
  *fit = (vi_amplitude_fit){};
  if (data_norm == 0 || trace == 0)
    return VI_OK;
  const vi_matrix bordered = vi_allocate_zero_matrix(&scratch, size + 1, size + 1);
  double *diagonal = vi_allocate_doubles(&scratch, size + 1);
  double *off_diagonal = vi_allocate_doubles(&scratch, size + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < size; j++) {
    VI_AT(bordered, j + 1, 0) = data[j] / data_norm;
    for (size_t i = j; i < size; i++)
      VI_AT(bordered, i + 1, j + 1) = VI_AT(covariance, i, j) / trace;
  }
  VI_TRY(vi_reduce_to_tridiagonal(cx, bordered, diagonal, off_diagonal));
  *fit = integrate_amplitude(diagonal + 1, off_diagonal + 1, size, data_norm, sigma);
  fit->amplitude /= trace;
  return VI_OK;
}

vi_status vi_evaluate_shape_evidence(vi_context *cx, const vi_shape_evidence *evidence,
                                     const vi_matern_shape *shape, double *value) {
  VI_SCRATCH(scratch);
  *value = 0;
  if (evidence->size == 0)
    return VI_OK;
  const vi_matrix covariance = vi_allocate_matrix(&scratch, evidence->size, evidence->size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(evidence->grid->nodes.values ? compute_node_covariance(cx, evidence, shape, covariance)
                                      : compute_grid_covariance(cx, evidence, shape, covariance));
  vi_amplitude_fit fit;
  VI_TRY(vi_fit_amplitude(cx, covariance, evidence->data, evidence->sigma, &fit));
  *value = fit.log_evidence;
  return VI_OK;
}
