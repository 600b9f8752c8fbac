/* Exponential kernels, whose inversion is the inverse Laplace transform, by the trapezoid rule:
 *
 *   decay: exp(-t / x),   laplace: exp(-t x),   recovery: 1 - c exp(-t / x),
 *
 * where c is the inversion factor. */
#include "kernels/kernel.h"

#include "base/vector_math.h"

/* Entries with a larger exponent are zero, because subnormal numbers would slow every product with H. */
static constexpr double MAX_EXPONENT = 80;

/* The loop has no branches, so that it vectorises. */
VI_VECTORISED void vi_fill_exponentials(double t, bool x_is_rate, const vi_grid *grid, double *row) {
  const double *x = grid->position, *width = grid->width;
#pragma omp simd
  for (size_t j = 0; j < grid->size; j++) {
    const double product = x_is_rate ? t * x[j] : t / x[j];
    const double exponent = t == 0 ? 0 : product; /* x may be 0 too */
    const double mask = exponent < MAX_EXPONENT ? 1.0 : 0.0;
    row[j] = width[j] * exp(exponent < MAX_EXPONENT ? -exponent : -MAX_EXPONENT) * mask;
  }
}

static void fill_decay_row(const vi_kernel_spec *, double t, const vi_grid *grid, double *row) {
  vi_fill_exponentials(t, false, grid, row);
}

static void fill_laplace_row(const vi_kernel_spec *, double t, const vi_grid *grid, double *row) {
  vi_fill_exponentials(t, true, grid, row);
}

/* Magnitudes have the opposite sign before the null time. */
static double evaluate_recovery_sign(const vi_kernel_spec *spec, double t, bool) {
  return t < spec->null_time ? -1 : 1;
}

static void fill_recovery_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  const double sign = evaluate_recovery_sign(spec, t, false);
  vi_fill_exponentials(t, false, grid, row);
  for (size_t j = 0; j < grid->size; j++)
    row[j] = sign * (grid->width[j] - spec->constant * row[j]);
}

/* From half the smallest positive t to four times the largest. */
static vi_status choose_time_grid(vi_context *cx, const vi_kernel_spec *, vi_data_coordinates points,
                                  double *first, double *last, size_t *size) {
  *first = INFINITY;
  for (size_t i = 0; i < points.count; i++)
    if (points.t[i] > 0)
      *first = fmin(*first, points.t[i] / 2);
  *last = 4 * points.max;
  *size = 100;
  if (!isfinite(*first))
    return VI_INPUT_ERROR(cx, "a default grid needs positive times, but the largest t is %g", points.max);
  return VI_OK;
}

static vi_status choose_rate_grid(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                  double *first, double *last, size_t *size) {
  double min_time, max_time;
  VI_TRY(choose_time_grid(cx, spec, points, &min_time, &max_time, size));
  *first = 1 / max_time;
  *last = 1 / min_time;
  return VI_OK;
}

vi_status vi_add_decay_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                  vi_quantity_list *list) {
  VI_TRY(vi_add_area(cx, spec, grid, list));
  VI_TRY(vi_add_mean(cx, grid, list));
  if (grid->position[0] <= 0)
    return VI_OK;
  double *numerator, *denominator;
  VI_TRY(vi_add_ratio(cx, list, "log_mean", exp, &numerator, &denominator));
  for (size_t j = 0; j < grid->size; j++) {
    numerator[j] = grid->width[j] * log(grid->position[j]);
    denominator[j] = grid->width[j];
  }
  return VI_OK;
}

/* With an estimate c0 of the inversion factor, the model is d = integral of f (1 - c0 exp(-t / x)) + offset.
 * For A = integral of f, the true area is then A + offset, and the true factor is c = c0 A / (A + offset).
 * The offset is the unknown that follows the grid's. */
static vi_status add_recovery_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                         vi_quantity_list *list) {
  VI_TRY(vi_add_decay_quantities(cx, spec, grid, list));
  const size_t offset_index = grid->size;
  double *area_weights = list->items[0].weights.values;
  double *numerator, *denominator;
  area_weights[offset_index] = 1;
  VI_TRY(vi_add_ratio(cx, list, "c", nullptr, &numerator, &denominator));
  for (size_t j = 0; j < grid->size; j++) {
    numerator[j] = spec->constant * area_weights[j];
    denominator[j] = area_weights[j];
  }
  denominator[offset_index] = 1;
  return VI_OK;
}

static double rescale_recovery(const vi_grid *grid, const double *unknowns, vi_kernel_spec *spec) {
  const double area = vi_dot(grid->width, unknowns, grid->size);
  const double factor = 1 + unknowns[grid->size] / area;
  if (!(factor > 0 && isfinite(factor)))
    return 1;
  spec->constant /= factor;
  return factor;
}

/* Returns 1 - d(earliest t) / d(latest t) over the data that are not missing, clamped to [1, 2]. */
static double estimate_inversion_factor(const vi_kernel_spec *spec, vi_data_coordinates points,
                                        const double *data) {
  size_t earliest = 0, latest = 0;
  for (size_t i = 0; i < points.count; i++) {
    if (isnan(data[i]))
      continue;
    if (isnan(data[earliest]) || points.t[i] < points.t[earliest])
      earliest = i;
    if (isnan(data[latest]) || points.t[i] > points.t[latest])
      latest = i;
  }
  const double sign = evaluate_recovery_sign(spec, points.t[earliest], false);
  return fmax(fmin(1 - sign * data[earliest] / data[latest], 2), 1);
}

static vi_status initialise_recovery(vi_context *, vi_data_coordinates points, const double *data,
                                     vi_kernel_spec *spec) {
  spec->constant = estimate_inversion_factor(spec, points, data);
  return VI_OK;
}

/* Data that are nowhere negative may be magnitudes. Their sign then changes just before or after the minimum.
 */
static size_t list_null_times(vi_data_coordinates points, const double *data, vi_kernel_spec *alternatives) {
  size_t argmin = 0;
  for (size_t i = 0; i < points.count; i++)
    if (isnan(data[argmin]) || data[i] < data[argmin])
      argmin = i;
  if (!(data[argmin] >= 0) || points.t[argmin] == points.min)
    return 0;
  for (size_t k = 0; k < 2; k++) {
    alternatives[k].null_time = k ? nextafter(points.t[argmin], INFINITY) : points.t[argmin];
    alternatives[k].constant = estimate_inversion_factor(&alternatives[k], points, data);
  }
  return 2;
}

/* With an instrument response, the kernel is its convolution with the decay. */
static vi_status prepare_decay(vi_context *, vi_pool *, vi_data_coordinates, vi_kernel_spec *spec) {
  if (spec->instrument.irf)
    spec->kernel = &vi_reconvolution_kernel;
  return VI_OK;
}

/* Zero-order phase correction: rotates the signal z onto the positive real axis. The phase is arg(sum of z^2)
 * / 2, up to a sign. The sign makes the largest values of a decay positive, or the latest values of a
 * recovery. */
static void correct_phase(vi_complex_data *data, bool is_recovery) {
  double sum_real = 0, sum_imag = 0;
  for (size_t i = 0; i < data->count; i++)
    if (!isnan(data->real[i] + data->imag[i])) {
      sum_real += vi_square(data->real[i]) - vi_square(data->imag[i]);
      sum_imag += 2 * data->real[i] * data->imag[i];
    }
  const double phase = atan2(sum_imag, sum_real) / 2;
  const double min_t = vi_scan_coordinates(data->t, data->count).min;
  double weighted_sum = 0;
  for (size_t i = 0; i < data->count; i++) {
    data->real[i] = cos(phase) * data->real[i] + sin(phase) * data->imag[i];
    const double weight = is_recovery ? vi_square(data->t[i] - min_t) : fabs(data->real[i]);
    if (!isnan(data->real[i]))
      weighted_sum += weight * data->real[i];
  }
  const bool is_inverted = weighted_sum < 0;
  vi_scale_matrix(vi_as_column(data->real, data->count), is_inverted ? -1 : 1);
  data->phase = remainder(phase + (is_inverted ? M_PI : 0), 2 * M_PI);
  data->imag = nullptr;
}

vi_status vi_correct_decay_phase(vi_context *, vi_complex_data *data) {
  correct_phase(data, false);
  return VI_OK;
}

static vi_status correct_recovery_phase(vi_context *, vi_complex_data *data) {
  correct_phase(data, true);
  return VI_OK;
}

#define AMPLITUDE_UNITS                                                                                      \
  "area={d},peak_area={d},background={d},mean={x},log_mean={x},mode={x},median={x},sd={x},peak_position={x}"

#define COMMON_FIELDS                                                                                        \
  .default_ends = "zero", .has_log_grid = true, .requires_nonnegative_x = true,                              \
  .column_names = {.t = "time|t|tau|delay|ti|te|echo time",                                                  \
                   .d = "real|re|signal|amplitude|intensity|counts|magnitude",                               \
                   .imag = "imag|im|imaginary",                                                              \
                   .sigma = "sigma|sd|error|err"},                                                           \
  .requires_nonnegative_t = true, .edge_sensitive_quantities = "area, mean and log_mean"

const vi_kernel vi_decay_kernel = {
    .name = "decay",
    .equation = "d(t) = ∫ f(x) exp(−t/x) d ln x",
    .units = "x={t}," AMPLITUDE_UNITS,
    COMMON_FIELDS,
    .labels = {.x = "relaxation time", .solution = "amplitude", .t = "time", .d = "signal"},
    .fill_row = fill_decay_row,
    .prepare = prepare_decay,
    .choose_default_grid = choose_time_grid,
    .add_quantities = vi_add_decay_quantities,
    .prepare_complex_data = vi_correct_decay_phase,
    .extra_columns = {VI_CANDIDATE_BACKGROUND}};

const vi_kernel vi_laplace_kernel = {
    .name = "laplace",
    .equation = "d(t) = ∫ f(x) exp(−t x) d ln x",
    .units = "x=1/{t}," AMPLITUDE_UNITS,
    COMMON_FIELDS,
    .labels = {.x = "rate", .solution = "amplitude", .t = "time", .d = "signal"},
    .fill_row = fill_laplace_row,
    .choose_default_grid = choose_rate_grid,
    .add_quantities = vi_add_decay_quantities,
    .prepare_complex_data = vi_correct_decay_phase,
    .extra_columns = {VI_CANDIDATE_BACKGROUND}};

const vi_kernel vi_recovery_kernel = {
    .name = "recovery",
    .equation = "d(t) = ∫ f(x) [1 − c exp(−t/x)] d ln x",
    .units = "x={t}," AMPLITUDE_UNITS,
    COMMON_FIELDS,
    .labels = {.x = "relaxation time", .solution = "amplitude", .t = "time", .d = "signal"},
    .fill_row = fill_recovery_row,
    .choose_default_grid = choose_time_grid,
    .add_quantities = add_recovery_quantities,
    .prepare_complex_data = correct_recovery_phase,
    .initialise = initialise_recovery,
    .list_alternatives = list_null_times,
    .rescale = rescale_recovery,
    .has_area_offset = true,
    .extra_columns = {{.name = "offset", .evaluate = evaluate_recovery_sign}}};
