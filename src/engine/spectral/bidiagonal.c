/* The L D L' factorisation of B'B + mu I for an upper bidiagonal B, with mu = eta - shift, in the form of an
 * information filter. Extreme eigenvalues are found by multisection on Sturm counts. */
#include "engine/spectral/bidiagonal.h"

#include "base/simd.h"
#include <math.h>

/* Row j of B'B + mu I = L D L', with L unit lower bidiagonal, and of L' y. */
typedef struct {
  vi_lanes multiplier, inverse_pivot, solution;
} ldl_row;

/* Counts the eigenvalues below each point, from the signs of the pivots. */
VI_VECTORISED static void count_eigenvalues_below(const vi_bidiagonal *core, const double *points,
                                                  double *counts) {
  vi_lanes auxiliary, negative_count = {};
  VI_EACH_LANE(k)
    auxiliary[k] = -points[k];
  for (size_t j = 0; j < core->size; j++) {
    const double a = core->diagonal[j], b = core->superdiagonal[j];
    VI_EACH_LANE(k) {
      const double pivot = a * a + auxiliary[k];
      negative_count[k] += pivot < 0 ? 1 : 0;
      auxiliary[k] = b * b * (auxiliary[k] / pivot) - points[k];
    }
  }
  VI_EACH_LANE(k)
    counts[k] = negative_count[k];
}

/* Narrows the bracket [low, low exp(log_span)] of an eigenvalue; index 0 is the smallest. */
static double find_eigenvalue(const vi_bidiagonal *core, size_t eigenvalue_index, double low,
                              double log_span) {
  double points[VI_LANES], counts[VI_LANES];
  while (log_span > 1e-5) {
    log_span /= VI_LANES + 1;
    const double ratio = exp(log_span);
    for (size_t lane = 0; lane < VI_LANES; lane++)
      points[lane] = ratio * (lane ? points[lane - 1] : low);
    count_eigenvalues_below(core, points, counts);
    for (size_t lane = 0; lane < VI_LANES && counts[lane] <= (double)eigenvalue_index; lane++)
      low = points[lane];
  }
  return low * exp(log_span / 2);
}

void vi_compute_extreme_eigenvalues(const vi_bidiagonal *core, double *smallest, double *largest) {
  double max_squared_row_norm = 0;
  for (size_t j = 0; j < core->size; j++)
    max_squared_row_norm =
        fmax(max_squared_row_norm, vi_square(core->diagonal[j]) + vi_square(core->superdiagonal[j]));
  *largest =
      max_squared_row_norm > 0 ? find_eigenvalue(core, core->size - 1, 0.99 * max_squared_row_norm, 0.8) : 0;
  *smallest = max_squared_row_norm > 0 ? find_eigenvalue(core, 0, 1e-36 * max_squared_row_norm, 84) : 0;
}

void vi_solve_bidiagonal(const vi_bidiagonal *core, bool transpose, vi_matrix b) {
  constexpr int ROW_MAJOR_BLOCK_WIDTH = 256;
  const size_t block_width = b.row_stride == 1 ? 4 : ROW_MAJOR_BLOCK_WIDTH;
#pragma omp parallel for if (b.rows * b.cols > VI_MIN_PARALLEL_WORK)
  for (size_t first = 0; first < b.cols; first += block_width)
    for (size_t step = 0; step < core->size; step++) {
      const size_t j = transpose ? step : core->size - 1 - step;
      const size_t neighbour = transpose ? j - 1 : j + 1;
      const size_t previous = step == 0 ? j : neighbour;
      const double off_diagonal = step == 0 ? 0 : core->superdiagonal[vi_min(j, previous)];
      const double inverse = 1 / core->diagonal[j];
      for (size_t c = first; c < vi_min(first + block_width, b.cols); c++)
        VI_AT(b, j, c) = (VI_AT(b, j, c) - off_diagonal * VI_AT(b, previous, c)) * inverse;
    }
}

/* Moves a product into its sum of logarithms before it leaves the range of doubles. */
VI_INLINE void flush_products_to_logs(vi_lanes product, vi_lanes logs) {
  long is_extreme = 0;
#pragma omp simd reduction(| : is_extreme)
  for (size_t k = 0; k < VI_LANES; k++)
    is_extreme |= (product[k] > 1e100) | (product[k] < 1e-100);
  for (size_t k = 0; is_extreme && k < VI_LANES; k++) {
    logs[k] += log(product[k]);
    product[k] = 1;
  }
}

/* Eliminates y[j] in turn. Rows 0 to j - 1 predict y[j] with a mean and a precision, so every sum has terms
 * of one sign and there is no cancellation at any eta. `factor_rows` and `terms` may each be nullptr. */
VI_VECTORISED static void factor_shifted_gram(const vi_reduced_problem *data, const double *etas,
                                              size_t count, ldl_row *factor_rows, vi_tikhonov_terms *terms) {
  const vi_bidiagonal *core = data->core;
  vi_lanes eta, mu, inverse_eta, precision, precision_derivative, product, objective;
  vi_lanes predicted_mean = {}, trace = {}, log_det = {};
  VI_EACH_LANE(k) {
    eta[k] = etas[vi_min(k, count - 1)];
    precision[k] = mu[k] = eta[k] - core->shift;
    inverse_eta[k] = 1 / eta[k];
    precision_derivative[k] = product[k] = 1;
    objective[k] = data->squared_residual;
  }
  for (size_t j = 0; j < core->size; j++) {
    const double a = core->diagonal[j], b = core->superdiagonal[j], datum = data->rotated_data[j];
    ldl_row discarded_row, *out = factor_rows ? factor_rows + j : &discarded_row;
    VI_EACH_LANE(k) {
      const double pivot = a * a + precision[k], inverse = 1 / pivot,
                   precision_fraction = precision[k] * inverse;
      const double innovation = datum - a * predicted_mean[k], multiplier = a * b * inverse;
      out->multiplier[k] = multiplier;
      out->inverse_pivot[k] = inverse;
      out->solution[k] = predicted_mean[k] + a * inverse * innovation;
      precision[k] = mu[k] + precision_fraction * (b * b);
      const double scaled_innovation = precision_fraction * innovation / precision[k];
      predicted_mean[k] = b * scaled_innovation;
      objective[k] += mu[k] * scaled_innovation * innovation;
      trace[k] += precision_derivative[k] * inverse;
      precision_derivative[k] = 1 + multiplier * multiplier * precision_derivative[k];
      product[k] *= pivot * inverse_eta[k];
    }
    if (terms && j % 2 == 1)
      flush_products_to_logs(product, log_det);
  }
  for (size_t lane = 0; terms && lane < count; lane++)
    terms[lane] = (vi_tikhonov_terms){.log_det = log_det[lane] + log(product[lane]),
                                      .objective = objective[lane],
                                      .dof = fmax((double)core->size - eta[lane] * trace[lane], 0)};
}

VI_VECTORISED static void back_substitute(const vi_reduced_problem *data, const ldl_row *factor_rows,
                                          size_t count, vi_tikhonov_terms *terms) {
  const vi_bidiagonal *core = data->core;
  vi_lanes next_y = {}, penalty = {}, misfit;
  VI_EACH_LANE(k)
    misfit[k] = data->squared_residual;
  for (size_t j = core->size; j-- > 0;)
    VI_EACH_LANE(k) {
      const double y = factor_rows[j].solution[k] - factor_rows[j].multiplier[k] * next_y[k];
      const double residual =
          data->rotated_data[j] - core->diagonal[j] * y - core->superdiagonal[j] * next_y[k];
      penalty[k] += y * y;
      misfit[k] += residual * residual;
      next_y[k] = y;
    }
  for (size_t lane = 0; lane < count; lane++) {
    terms[lane].penalty = penalty[lane];
    terms[lane].misfit = fmax(misfit[lane] - core->shift * penalty[lane], 1e-16 * misfit[lane]);
  }
}

size_t vi_get_terms_workspace_size(const vi_bidiagonal *core) {
  return core->size * sizeof(ldl_row) / sizeof(double);
}

void vi_compute_reduced_terms(const vi_reduced_problem *data, const double *eta, size_t count, double *work,
                              vi_tikhonov_terms *terms) {
  for (size_t first = 0; first < count; first += VI_LANES) {
    const size_t lanes = vi_min(VI_LANES, count - first);
    factor_shifted_gram(data, eta + first, lanes, (ldl_row *)work, terms + first);
    if (work)
      back_substitute(data, (const ldl_row *)work, lanes, terms + first);
  }
}

double vi_factor_reduced_problem(const vi_reduced_problem *data, double eta, double *work) {
  vi_tikhonov_terms terms;
  factor_shifted_gram(data, &eta, 1, (ldl_row *)work, &terms);
  return terms.objective;
}

void vi_draw_reduced_coefficients(const vi_reduced_problem *data, const double *work, double sigma,
                                  double *coefficients) {
  const ldl_row *factor_rows = (const ldl_row *)work;
  double *y = coefficients + data->nullity, next_y = 0;
  for (size_t j = 0; j < data->nullity; j++)
    coefficients[j] = data->null_coefficients[j] + sigma * coefficients[j];
  for (size_t j = data->core->size; j-- > 0;) {
    const ldl_row *row = &factor_rows[j];
    y[j] = row->solution[0] + sigma * sqrt(row->inverse_pivot[0]) * y[j] - row->multiplier[0] * next_y;
    next_y = y[j];
  }
}

/* The factor's rows for all coefficients, null-space ones first, for each group of VI_LANES values of eta. */
static ldl_row *tabulate_factors(vi_pool *pool, const vi_reduced_problem *data, const double *eta,
                                 size_t count) {
  const size_t length = data->nullity + data->core->size;
  ldl_row *table = vi_allocate(pool, (count + VI_LANES - 1) / VI_LANES * length, sizeof(ldl_row));
  for (size_t first = 0; table && first < count; first += VI_LANES) {
    ldl_row *factor_rows = table + first / VI_LANES * length;
    for (size_t j = 0; j < data->nullity; j++)
      VI_EACH_LANE(k) {
        factor_rows[j].multiplier[k] = 0;
        factor_rows[j].inverse_pivot[k] = 1;
        factor_rows[j].solution[k] = data->null_coefficients[j];
      }
    factor_shifted_gram(data, eta + first, vi_min(VI_LANES, count - first), factor_rows + data->nullity,
                        nullptr);
  }
  return table;
}

static constexpr int TILE_HEIGHT = 8;

/* With w = L^-1 row, the mean is w . L'y and the variance is w' D^-1 w. A short tile repeats its last row. */
VI_VECTORISED static void compute_tile_moments(const ldl_row *factor_rows, vi_matrix rows, vi_matrix mean,
                                               vi_matrix variance) {
  vi_lanes w[TILE_HEIGHT] = {}, sum[TILE_HEIGHT] = {}, squares[TILE_HEIGHT] = {}, multiplier = {};
  size_t offset[TILE_HEIGHT];
  for (size_t i = 0; i < TILE_HEIGHT; i++)
    offset[i] = vi_min(i, rows.rows - 1) * rows.row_stride;
  for (size_t j = 0; j < rows.cols; j++) {
    const double *column = vi_get_column(rows, j);
    __builtin_prefetch(vi_get_column(rows, vi_min(j + 16, rows.cols - 1)) + offset[TILE_HEIGHT - 1]);
#pragma GCC unroll 8
    for (size_t i = 0; i < TILE_HEIGHT; i++) {
      const double entry = column[offset[i]];
      VI_EACH_LANE(k) {
        w[i][k] = entry - multiplier[k] * w[i][k];
        sum[i][k] += w[i][k] * factor_rows[j].solution[k];
        squares[i][k] += w[i][k] * factor_rows[j].inverse_pivot[k] * w[i][k];
      }
    }
    VI_EACH_LANE(k)
      multiplier[k] = factor_rows[j].multiplier[k];
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < TILE_HEIGHT; i++)
    VI_EACH_LANE(k) {
      vi_get_column(mean, vi_min(i, rows.rows - 1))[k] = sum[i][k];
      vi_get_column(variance, vi_min(i, rows.rows - 1))[k] = squares[i][k];
    }
}

vi_status vi_compute_reduced_marginals(vi_context *cx, const vi_reduced_problem *data, const double *eta,
                                       size_t count, vi_matrix rows, vi_matrix mean, vi_matrix variance) {
  VI_SCRATCH(scratch);
  const ldl_row *table = tabulate_factors(&scratch, data, eta, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
#pragma omp parallel for if (rows.rows * rows.cols * count > VI_MIN_PARALLEL_WORK)
  for (size_t first_row = 0; first_row < rows.rows; first_row += TILE_HEIGHT)
    for (size_t first = 0; first < count; first += VI_LANES)
      compute_tile_moments(table + first / VI_LANES * rows.cols,
                           vi_view_rows(rows, first_row, vi_min(TILE_HEIGHT, rows.rows - first_row)),
                           vi_view_rows(vi_view_panel(mean, first_row, TILE_HEIGHT), first, VI_LANES),
                           vi_view_rows(vi_view_panel(variance, first_row, TILE_HEIGHT), first, VI_LANES));
  return VI_OK;
}

/* S is the inverse of the bidiagonal sqrt(D) L'. */
vi_status vi_apply_reduced_covariance_root(vi_context *cx, const vi_reduced_problem *data, double eta,
                                           bool transpose, vi_matrix b) {
  VI_SCRATCH(scratch);
  const ldl_row *factor_rows = tabulate_factors(&scratch, data, &eta, 1);
  const vi_bidiagonal factor = {.size = b.rows,
                                .diagonal = vi_allocate_doubles(&scratch, b.rows),
                                .superdiagonal = vi_allocate_doubles(&scratch, b.rows)};
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < b.rows; j++) {
    factor.diagonal[j] = 1 / sqrt(factor_rows[j].inverse_pivot[0]);
    factor.superdiagonal[j] = factor.diagonal[j] * factor_rows[j].multiplier[0];
  }
  vi_solve_bidiagonal(&factor, transpose, b);
  return VI_OK;
}
