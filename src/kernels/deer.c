/* Double electron-electron resonance, with a homogeneous three-dimensional background:
 *
 *   V(t) = V0 (1 - depth + depth * integral of K(t - t0, r) P(r) dr) exp(-k |t - t0|),
 *   K = integral from 0 to 1 of cos(phi (1 - 3 u^2)) du,   phi = DIPOLAR_CONSTANT |t| / r^3.
 *
 * P has unit area. spec->constant is the estimate of V0 depth, and V0 (1 - depth) is an extra coefficient. */
#include "kernels/kernel.h"

#include <cerf.h>
#include <complex.h>
#include <math.h>

/* For two free electrons, in rad nm^3 / us. */
static constexpr double DIPOLAR_CONSTANT = 326.98;

/* K is interpolated in a table, and beyond it is given by its asymptotic expansion. */
static constexpr double TABLE_STEP = 1.0 / 32;
static constexpr size_t TABLE_SIZE = 2048;

/* The trapezoid rule aliases an oscillation whose phase changes by 2 pi from one node to the next. K is
 * tapered to zero about this change, which amounts to a band-limited interpolation of P. */
static constexpr double CUTOFF_PHASE_STEP = 4.5;

static constexpr double MIN_DISTANCE = 1.5; /* nm */

static constexpr double MAX_WIDTH_FRACTION = 0.8; /* of the largest reliable distance */

/* A longer trace is taken to be in ns, and a shorter one in s, if the unit of t is not given. */
static constexpr double MAX_DURATION = 150;
static constexpr double MIN_DURATION = 1e-3;

enum { ZERO_TIME, DECAY_RATE };

/* By the complex error function: K = Re(exp(i phi) sqrt(pi) erf(z) / (2 z)), with z^2 = 3 i phi. */
static double compute_dipolar_kernel(double phi) {
  if (phi == 0)
    return 1;
  const double complex z = sqrt(1.5 * phi) * (1 + I);
  return creal(cexp(I * phi) * cerf(z) / z) * sqrt(M_PI) / 2;
}

/* Interpolates by the cubic through four entries. Entry k holds K at phi = (k - 1) TABLE_STEP. */
static double evaluate_dipolar_kernel(const double *table, double phi) {
  const double position = phi / TABLE_STEP;
  if (position >= TABLE_SIZE - 3)
    return sqrt(M_PI / (12 * phi)) * cos(phi - M_PI / 4) + sin(2 * phi) / (6 * phi);
  const double *p = table + (size_t)position;
  const double u = position - floor(position);
  return (u + 1) * (u - 2) * ((u - 1) * p[1] - u * p[2]) / 2 +
         u * (u - 1) * ((u + 1) * p[3] - (u - 2) * p[0]) / 6;
}

static double evaluate_background(const vi_kernel_spec *spec, double t, bool) {
  return exp(-spec->parameters[DECAY_RATE].value * fabs(t - spec->parameters[ZERO_TIME].value));
}

static void fill_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  const double factor = spec->constant * evaluate_background(spec, t, false);
  const double unit_phase = DIPOLAR_CONSTANT * spec->t_factor * fabs(t - spec->parameters[ZERO_TIME].value);
  for (size_t j = 0; j < grid->size; j++) {
    const double r = grid->position[j];
    const double phi = unit_phase / (r * r * r);
    const double phase_step = 3 * phi * grid->width[j] / (grid->is_logarithmic ? 1 : r);
    const double exponent = vi_square(vi_square(vi_square(phase_step / CUTOFF_PHASE_STEP)));
    const double taper = exponent < 1e-4 ? 1 - exponent : exp(-fmin(exponent, 30));
    row[j] = exponent < 30 ? factor * grid->width[j] * taper * evaluate_dipolar_kernel(spec->table, phi) : 0;
  }
}

static vi_status prepare(vi_context *cx, vi_pool *pool, vi_data_coordinates points, vi_kernel_spec *spec) {
  const double duration = points.max - points.min;
  if (!(duration > 0))
    return VI_INPUT_ERROR(cx, "the deer kernel needs a range of times, but every t is %g", points.max);
  if (!isnan(spec->instrument.t_unit))
    spec->t_factor = 1e6 * spec->instrument.t_unit;
  else if (duration > MAX_DURATION)
    spec->t_factor = 1e-3;
  else if (duration < MIN_DURATION)
    spec->t_factor = 1e6;
  double *table = vi_allocate_doubles(pool, TABLE_SIZE);
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t k = 0; k < TABLE_SIZE; k++)
    table[k] = compute_dipolar_kernel(fabs((double)k - 1) * TABLE_STEP);
  spec->table = table;
  return VI_OK;
}

static double average_rows(vi_matrix sorted, size_t column, size_t first, size_t count) {
  double sum = 0;
  for (size_t i = first; i < first + count; i++)
    sum += VI_AT(sorted, i, column);
  return sum / (double)count;
}

/* The zero time starts at the maximum of a moving average, and the rate at the decay over the last two
 * thirds. */
static vi_status initialise(vi_context *cx, vi_data_coordinates points, const double *data,
                            vi_kernel_spec *spec) {
  VI_SCRATCH(scratch);
  vi_matrix sorted;
  VI_TRY(vi_sort_data(cx, &scratch, points, data, &sorted));
  if (sorted.rows < 12)
    return VI_INPUT_ERROR(cx, "the deer kernel needs at least 12 data, but there are %zu", sorted.rows);
  const size_t window = 1 + sorted.rows / 100, third = sorted.rows / 3;
  size_t argmax = 0;
  for (size_t i = 0; i + window <= sorted.rows / 2; i++)
    if (average_rows(sorted, 1, i, window) > average_rows(sorted, 1, argmax, window))
      argmax = i;
  spec->constant = average_rows(sorted, 1, argmax, window);
  if (!(spec->constant > 0))
    return VI_INPUT_ERROR(cx, "a deer trace must be positive at its zero time, but its maximum is %g",
                          spec->constant);
  const double ratio = average_rows(sorted, 1, third, third) / average_rows(sorted, 1, 2 * third, third);
  const double interval = average_rows(sorted, 0, 2 * third, third) - average_rows(sorted, 0, third, third);
  const double duration = points.max - points.min;
  spec->parameters[ZERO_TIME] = (vi_kernel_parameter){.name = "zero_time",
                                                      .value = average_rows(sorted, 0, argmax, window),
                                                      .lower = -INFINITY,
                                                      .upper = INFINITY,
                                                      .scale = duration / 200};
  spec->parameters[DECAY_RATE] =
      (vi_kernel_parameter){.name = "background_rate",
                            .value = fmin(fmax(log(ratio) / interval, 0), 10 / duration),
                            .upper = INFINITY,
                            .scale = 0.1 / duration};
  spec->parameter_count = 2;
  return VI_OK;
}

/* The largest distance whose mean the trace determines, in nm. */
static double compute_reliable_distance(const vi_kernel_spec *spec, vi_data_coordinates points) {
  return 5 * cbrt(spec->t_factor * (points.max - fmax(spec->parameters[ZERO_TIME].value, points.min)) / 2);
}

static vi_status choose_default_grid(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  *first = MIN_DISTANCE;
  *last = compute_reliable_distance(spec, points);
  *size = 100;
  if (!(*last > *first))
    return VI_INPUT_ERROR(cx, "a trace of %g us resolves no distance above %g nm; check --t-unit",
                          spec->t_factor * (points.max - points.min), MIN_DISTANCE);
  return VI_OK;
}

static vi_status add_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                vi_quantity_list *list) {
  if (grid->position[0] <= 0)
    return VI_INPUT_ERROR(cx, "the deer kernel needs a positive grid, but it starts at %g",
                          grid->position[0]);
  double *numerator, *denominator;
  VI_TRY(vi_add_mean(cx, grid, list));
  VI_TRY(vi_add_ratio(cx, list, "depth", nullptr, &numerator, &denominator));
  for (size_t j = 0; j < grid->size; j++)
    numerator[j] = denominator[j] = spec->constant * grid->width[j];
  denominator[grid->size] = 1;
  return VI_OK;
}

static vi_status check_distances(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                 vi_solution *solution, vi_summary_list *derived) {
  const double limit = compute_reliable_distance(spec, points);
  const double median = vi_find_summary(derived, "median").median;
  if (median > MAX_WIDTH_FRACTION * limit)
    vi_append_warning(solution->pool, &solution->fit.warnings,
                      "the median distance is %.3g nm, but a trace of this length determines a width only up "
                      "to %.3g nm, and a mean up to %.3g nm",
                      median, MAX_WIDTH_FRACTION * limit, limit);
  VI_TRY(vi_check_allocation(cx, solution->pool));
  return vi_append_summary(cx, derived, vi_make_point_summary("reliable_distance", limit, false));
}

const vi_kernel vi_deer_kernel = {
    .name = "deer",
    .default_columns = "t,d",
    .equation = "V(t) = V₀ [1 − λ + λ ∫ K(t − t₀, r) P(r) dr] exp(−k |t − t₀|), with the dipolar kernel K",
    .column_names = {.t = "time|t",
                     .d = "real|re|V|signal|intensity",
                     .imag = "imag|im|imaginary",
                     .sigma = "sigma|sd|error|err"},
    .units = "x=nm,mean=nm,sd=nm,mode=nm,median=nm,peak_position=nm,peak_width=nm,reliable_distance=nm,zero_"
             "time={t},"
             "background_rate=1/{t},unmodulated={d}",
    .default_ends = "zero",
    .labels = {.x = "distance r (nm)", .solution = "P(r)", .t = "time", .d = "V"},
    .fill_row = fill_row,
    .prepare = prepare,
    .initialise = initialise,
    .rescale = vi_normalise_area,
    .prepare_complex_data = vi_correct_decay_phase,
    .choose_default_grid = choose_default_grid,
    .add_quantities = add_quantities,
    .review_solution = check_distances,
    .extra_columns = {{.name = "unmodulated", .evaluate = evaluate_background}},
    .edge_sensitive_quantities = "depth, mean and sd",
    .requires_nonnegative_x = true};
