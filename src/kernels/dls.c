/* Dynamic light scattering, by the Siegert relation and the trapezoid rule:
 *
 *   g2(t) - 1 = B + beta (integral of G(R) exp(-D q^2 t) d ln R)^2,
 *   q = 4 pi n sin(angle / 2) / wavelength,   D = k T / (6 pi viscosity R).
 *
 * G is the intensity-weighted distribution of hydrodynamic radii, and has unit area. Without the solvent and
 * the optics it is a distribution of decay times. spec->constant is the estimate of sqrt(beta). */
#include "kernels/kernel.h"

#include <math.h>

static constexpr double BOLTZMANN_CONSTANT = 1.380649e-23;
static constexpr double DEFAULT_T_UNIT = 1e-3;

/* A detector's afterpulses correlate for about this long, in seconds. */
static constexpr double AFTERPULSE_TIME = 2.5e-7;
static constexpr double MAX_AFTERPULSE_LAG = 1e-6;

/* The limits of the default grid, in nm. */
static constexpr double MIN_RADIUS = 0.3;
static constexpr double MAX_RADIUS = 2e4;

static constexpr double WINSOR_PROBABILITY = 0.04;
static constexpr double WINSOR_FACTOR = 1.0 / 3;

static const vi_kernel DECAY_TIME_KERNEL;

static void fill_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  vi_fill_exponentials(t * spec->t_factor, false, grid, row);
  vi_scale_matrix(vi_as_column(row, grid->size), spec->constant);
}

/* t_factor is R times the decay rate, in nm for each unit of t. */
static vi_status prepare(vi_context *cx, vi_pool *, vi_data_coordinates, vi_kernel_spec *spec) {
  vi_instrument *instrument = &spec->instrument;
  const struct {
    const char *option;
    double value;
  } settings[] = {{"temperature", instrument->temperature},
                  {"viscosity", instrument->viscosity},
                  {"refractive-index", instrument->refractive_index},
                  {"wavelength", instrument->wavelength},
                  {"angle", instrument->angle}};
  size_t missing_count = 0;
  const char *missing = nullptr;
  for (size_t k = 0; k < VI_COUNT(settings); k++)
    if (isnan(settings[k].value)) {
      missing = settings[k].option;
      missing_count++;
    }
  if (missing_count == VI_COUNT(settings)) {
    spec->kernel = &DECAY_TIME_KERNEL;
    return VI_OK;
  }
  if (missing)
    return VI_INPUT_ERROR(cx,
                          "radii need --temperature, --viscosity, --refractive-index, --wavelength and "
                          "--angle, but --%s is not given",
                          missing);
  if (instrument->angle > 180)
    return VI_INPUT_ERROR(cx, "--angle is %g degrees; it must be at most 180", instrument->angle);
  if (instrument->temperature < 150)
    return VI_INPUT_ERROR(cx, "--temperature is %g, but its unit is the kelvin", instrument->temperature);
  if (isnan(instrument->t_unit))
    instrument->t_unit = DEFAULT_T_UNIT;
  const double q = 4 * M_PI * instrument->refractive_index * sin(instrument->angle * M_PI / 360) /
                   (1e-9 * instrument->wavelength);
  const double friction = 6 * M_PI * 1e-3 * instrument->viscosity;
  spec->t_factor = 1e9 * instrument->t_unit * q * q * BOLTZMANN_CONSTANT * instrument->temperature / friction;
  return VI_OK;
}

static bool has_short_lags(const vi_kernel_spec *spec, vi_data_coordinates points) {
  size_t count = 0;
  for (size_t i = 0; i < points.count; i++)
    count += points.t[i] * spec->instrument.t_unit < MAX_AFTERPULSE_LAG;
  return count >= 3;
}

static double evaluate_afterpulsing(const vi_kernel_spec *spec, double t, bool) {
  return exp(-fmin(t * spec->instrument.t_unit / AFTERPULSE_TIME, 80));
}

/* Decay times from twice the first lag that is free of afterpulses to the last lag. */
static vi_status choose_default_grid(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  double min_lag = INFINITY;
  for (size_t i = 0; i < points.count; i++)
    if (points.t[i] > 0)
      min_lag = fmin(min_lag, points.t[i]);
  *first = 2 * fmax(min_lag, MAX_AFTERPULSE_LAG / spec->instrument.t_unit) * spec->t_factor;
  *last = points.max * spec->t_factor;
  *size = 100;
  if (spec->kernel == &vi_dls_kernel) {
    *first = fmax(*first, MIN_RADIUS);
    *last = fmin(*last, MAX_RADIUS);
  }
  if (!(*first < *last))
    return VI_INPUT_ERROR(cx, "the lags from %g to %g give no range for a default grid; check --t-unit",
                          points.min, points.max);
  return VI_OK;
}

/* The sum of x^power under the distribution, for power <= 0. It would be dominated by a trace of fast decay,
 * such as rotation or multiple scattering, so x is winsorised: it counts as at least a fraction of a low
 * quantile. */
static double compute_moment(const vi_grid *grid, const double *unknowns, int power) {
  double remainder = WINSOR_PROBABILITY * vi_dot(grid->width, unknowns, grid->size);
  size_t quantile = 0;
  for (; quantile + 1 < grid->size && remainder > grid->width[quantile] * unknowns[quantile]; quantile++)
    remainder -= grid->width[quantile] * unknowns[quantile];
  const double min_x = WINSOR_FACTOR * grid->position[quantile];
  double sum = 0;
  for (size_t j = 0; j < grid->size; j++) {
    const double inverse = 1 / fmax(grid->position[j], min_x);
    double term = grid->width[j] * unknowns[j];
    for (int k = power; k < 0; k++)
      term *= inverse;
    sum += term;
  }
  return sum;
}

/* The mean of x under the weight x^constant, which is a negative power. */
static double evaluate_weighted_mean(const vi_statistic *statistic, const vi_grid *grid,
                                     const double *unknowns) {
  const int power = (int)statistic->constant;
  return compute_moment(grid, unknowns, power + 1) / compute_moment(grid, unknowns, power);
}

/* The variance of the decay rate, which is proportional to 1 / x, over its squared mean. */
static double evaluate_pdi(const vi_statistic *, const vi_grid *grid, const double *unknowns) {
  return compute_moment(grid, unknowns, 0) * compute_moment(grid, unknowns, -2) /
             vi_square(compute_moment(grid, unknowns, -1)) -
         1;
}

static vi_status add_weighted_mean(vi_context *cx, const char *name, int power, vi_quantity_list *list) {
  return vi_add_statistic(
      cx, list, (vi_statistic){.name = name, .evaluate = evaluate_weighted_mean, .constant = power});
}

static double evaluate_beta(const vi_statistic *statistic, const vi_grid *grid, const double *unknowns) {
  return vi_square(statistic->constant * vi_dot(grid->width, unknowns, grid->size));
}

/* The harmonic mean of x is its mean under the weight 1 / x. */
static vi_status add_time_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                     vi_quantity_list *list) {
  if (grid->position[0] <= 0)
    return VI_INPUT_ERROR(cx, "the dls kernel needs a positive grid, but it starts at %g", grid->position[0]);
  VI_TRY(add_weighted_mean(cx, "z_average", -1, list));
  VI_TRY(vi_add_decay_quantities(cx, spec, grid, list));
  VI_TRY(vi_add_statistic(cx, list, (vi_statistic){.name = "pdi", .evaluate = evaluate_pdi}));
  return vi_add_statistic(
      cx, list, (vi_statistic){.name = "beta", .evaluate = evaluate_beta, .constant = spec->constant});
}

/* In Rayleigh's limit a particle's intensity is proportional to R^6, and its volume to R^3. */
static vi_status add_radius_quantities(vi_context *cx, const vi_kernel_spec *spec, const vi_grid *grid,
                                       vi_quantity_list *list) {
  VI_TRY(add_time_quantities(cx, spec, grid, list));
  VI_TRY(add_weighted_mean(cx, "volume_mean", -3, list));
  return add_weighted_mean(cx, "number_mean", -6, list);
}

static const vi_header_setting HEADER_SETTINGS[] = {
    {.option = "temperature", .names = "temperature|temp", .units = {{"K", 1, 0}, {"°C|C|degC", 1, 273.15}}},
    {.option = "viscosity",
     .names = "viscosity",
     .units = {{"cP|mPas|mPa s|mPa·s", 1, 0}, {"Pas|Pa s|Pa·s", 1e3, 0}}},
    {.option = "refractive-index", .names = "refractive index|refraction index", .units = {{"", 1, 0}}},
    {.option = "wavelength",
     .names = "wavelength",
     .units = {{"nm", 1, 0}, {"um|µm", 1e3, 0}, {"m", 1e9, 0}}},
    {.option = "angle",
     .names = "angle|scattering angle",
     .units = {{"°|deg|degrees", 1, 0}, {"rad", 180 / M_PI, 0}}},
    {}};

#define SIZE_UNITS                                                                                           \
  "z_average={x},mean={x},log_mean={x},volume_mean={x},number_mean={x},mode={x},median={x},sd={x},peak_"     \
  "position={x}"

#define COMMON_FIELDS                                                                                        \
  .name = "dls", .default_columns = "t,d", .default_ends = "zero",                                           \
  .column_names = {.t = "lag|lag time|delay|delay time|tau|time|t",                                          \
                   .d = "g2-1|g2|correlation",                                                               \
                   .sigma = "sigma|sd|error|err",                                                            \
                   .block = "Correlation"},                                                                  \
  .header_settings = HEADER_SETTINGS, .fill_row = fill_row, .is_squared = true,                              \
  .rescale = vi_normalise_area, .choose_default_grid = choose_default_grid,                                  \
  .extra_columns = {{.name = "background", .evaluate = vi_evaluate_constant_column},                         \
                    {.name = "afterpulsing",                                                                 \
                     .evaluate = evaluate_afterpulsing,                                                      \
                     .is_needed = has_short_lags}},                                                          \
  .edge_sensitive_quantities = "z_average, pdi and the means", .has_log_grid = true,                         \
  .requires_nonnegative_t = true, .requires_nonnegative_x = true

const vi_kernel vi_dls_kernel = {
    COMMON_FIELDS,
    .equation =
        "g₂(t) − 1 = B + β [∫ G(R) exp(−D q² t) d ln R]², with D = kT / (6πηR) and q = 4πn sin(θ/2) / λ",
    .units = "x=nm," SIZE_UNITS,
    .labels = {.x = "hydrodynamic radius (nm)", .solution = "intensity weight", .t = "lag", .d = "g₂ − 1"},
    .prepare = prepare,
    .add_quantities = add_radius_quantities};

static const vi_kernel DECAY_TIME_KERNEL = {
    COMMON_FIELDS, .equation = "g₂(t) − 1 = B + β [∫ G(x) exp(−t/x) d ln x]²", .units = "x={t}," SIZE_UNITS,
    .labels = {.x = "decay time", .solution = "intensity weight", .t = "lag", .d = "g₂ − 1"},
    .add_quantities = add_time_quantities};
