/* Conformance of every implementation of vi_factor_ops and vi_prior_ops, at seeded random parameters.
 *
 * A factor's log density is checked by its integral, and against a closed form where this file has one. Every
 * other operation is checked against long double quadrature or finite differences of that log density.
 * Setting VARINV_PRINT_ERRORS prints the largest error of each check. */
#include "support.h"

#include "api/option_values.h"
#include "model/factor/bound.h"
#include "model/noise.h"
#include "model/prior/penalty_sum.h"
#include "reference.h"
#include <stdio.h>
#include <string.h>

static constexpr size_t MAX_CASE_COUNT = 32;
static constexpr size_t ROW_COUNT = 8; /* of each factor; trial k uses row k % ROW_COUNT */
static constexpr size_t DRAW_COUNT = 20000;
static constexpr double MAX_Z_SCORE = 4.5; /* exceeded once in 150000 comparisons; there are 300 */

/* The Poisson factor changes from quadrature to Laplace's method near a count of 1100. */
static const double COUNTS[ROW_COUNT] = {0, 1, 2, 5, 40, 900, 1300, 1e6};
static const double LOWER_BOUNDS[ROW_COUNT] = {0, -INFINITY, 0, -2, 0.5, -30, -INFINITY, 7};
static const double UPPER_BOUNDS[ROW_COUNT] = {INFINITY, 1, 1, 3, 0.51, 30, INFINITY, INFINITY};
static const unsigned char GROUP_OF_ROW[ROW_COUNT] = {0, 1, 1, 0, 1, 0, 0, 1};

typedef enum {
  LOG_DENSITY,
  TOTAL_MASS,
  GRADIENT,
  BOUND_GAP,
  VB_SITE,
  TILTED_LOG_MASS,
  TILTED_MEAN,
  TILTED_VARIANCE,
  TILTED_SITE,
  CHECK_COUNT
} check_kind;

static const char *const CHECK_NAMES[CHECK_COUNT] = {"log density", "total mass",       "gradient",
                                                     "bound gap",   "variational site", "tilted log mass",
                                                     "tilted mean", "tilted variance",  "tilted site"};

/* Each tolerance is at most three times the largest error over five seeds, or a round figure above rounding
 * error. The defaults are the errors of the references' own quadrature and finite differences. */
static const double DEFAULT_TOLERANCES[CHECK_COUNT] = {
    [LOG_DENSITY] = 1e-13, [TOTAL_MASS] = 1e-12,      [GRADIENT] = 2e-10,
    [BOUND_GAP] = 1e-13,   [VB_SITE] = 1e-8,          [TILTED_LOG_MASS] = 1e-12,
    [TILTED_MEAN] = 1e-12, [TILTED_VARIANCE] = 1e-10, [TILTED_SITE] = 1e-9};

/* The exceptions for one factor. An entry of 0 keeps the default. */
typedef struct {
  const char *name;
  double at[CHECK_COUNT];
} tolerance_row;

static const tolerance_row TOLERANCES[] = {
    /* The trapezoid rule is least accurate for cavities 20 sds from the mode, at power 1/2. */
    {"t", {[TILTED_LOG_MASS] = 3e-3, [TILTED_MEAN] = 0.025, [TILTED_VARIANCE] = 8e-3, [TILTED_SITE] = 0.02}},
    /* A skewed density interpolates a table of the log CDF. Laplace's method takes the curvature at the mode,
     * whose error shows in the site of a narrow cavity, but not in its moments. */
    {"skew-normal",
     {[LOG_DENSITY] = 2e-7,
      [TOTAL_MASS] = 5e-9,
      [GRADIENT] = 1e-9,
      [BOUND_GAP] = 5e-9,
      [VB_SITE] = 1e-4,
      [TILTED_LOG_MASS] = 6e-4,
      [TILTED_MEAN] = 3e-3,
      [TILTED_VARIANCE] = 0.015,
      [TILTED_SITE] = 0.06}},
    {"skew-t",
     {[LOG_DENSITY] = 5e-8,
      [TOTAL_MASS] = 5e-8,
      [GRADIENT] = 2e-9,
      [TILTED_LOG_MASS] = 5e-3,
      [TILTED_MEAN] = 0.025,
      [TILTED_VARIANCE] = 0.018,
      [TILTED_SITE] = 0.06}},
    /* The log density cancels terms of 1e7 at the largest count. Laplace's method has an error of 1 / count.
     */
    {"poisson",
     {[LOG_DENSITY] = 4e-10,
      [TOTAL_MASS] = 5e-10,
      [GRADIENT] = 1e-6,
      [TILTED_LOG_MASS] = 1.5e-4,
      [TILTED_MEAN] = 6e-6,
      [TILTED_VARIANCE] = 1e-3,
      [TILTED_SITE] = 2.5e-3}},
    /* The reference's jitter shifts the log determinant. */
    {"penalties", {[TOTAL_MASS] = 4e-8}},
    /* The largest errors are for an interval that is far narrower than the cavity. */
    {"bound",
     {[TILTED_LOG_MASS] = 2e-5, [TILTED_MEAN] = 3e-8, [TILTED_VARIANCE] = 2e-5, [TILTED_SITE] = 2e-5}}};

typedef struct fixture fixture;

typedef struct {
  const char *name;
  /* Sets the factor, its parameters, and the fixture's `mode` and `scale`. */
  void (*draw_factor)(fixture *f);
  const vi_likelihood *likelihood;
  const vi_named_prior *prior;
} test_case;

struct fixture {
  const test_case *test;
  double tolerances[CHECK_COUNT], max_errors[CHECK_COUNT];
  vi_pool pool;
  vi_random random;
  size_t trial;

  vi_factor factor;
  vi_parameters parameters;
  vi_factor_rows row;
  double mode, scale; /* the approximate location and width of the factor */
  double gain;
  vi_grid grid;
  vi_prior prior;
  quadrature_rule rule;
};

/* ---- Random factors ---- */

static double draw_uniform(fixture *f, double low, double high) {
  return low + (high - low) * vi_draw_uniform(&f->random);
}

static double draw_log_uniform(fixture *f, double low, double high) {
  return exp(draw_uniform(f, log(low), log(high)));
}

/* Each datum is its count times the gain. */
static void bind_counts(fixture *f, const double *counts, size_t row_count) {
  vi_settings settings = VI_DEFAULT_SETTINGS;
  settings.gain = f->gain;
  const vi_matrix data = vi_clone_matrix(&f->pool, vi_as_column(counts, row_count));
  vi_scale_matrix(data, f->gain);
  const vi_whitening whitening = {.rows = row_count, .source_rows = row_count};
  const vi_matrix random_image = vi_allocate_matrix(&f->pool, row_count, 1);
  vi_fill_matrix(random_image, 1);
  const vi_observations observations = {
      .settings = &settings, .values = data, .whitening = &whitening, .random_image = random_image.values};
  assert_ok(f->test->likelihood->bind_data(&test_context, &f->pool, &observations, &f->factor.constants,
                                           &(double){}));
}

/* The shape covers the limits that the likelihood declares: nu from 0.55 to 300, and |alpha| up to 50. */
static vi_hyperparameter_values draw_shape(fixture *f) {
  const vi_shape_settings shape = {.nu = NAN, .alpha = NAN, .nu_min = 0.5, .nu_rate = 0.1};
  vi_hyperparameter_list list = {};
  vi_hyperparameter_values values = {.nu = INFINITY};
  vi_theta theta = {};
  if (f->test->likelihood->add_hyperparameters)
    f->test->likelihood->add_hyperparameters(&shape, &list);
  for (size_t k = 0; k < list.free_count; k++)
    theta.at[k] = draw_uniform(f, fmax(vi_get_free(&list, k)->low, -4.6), vi_get_free(&list, k)->high);
  vi_decode_theta(&list, &theta, &values);
  return values;
}

static void draw_likelihood(fixture *f) {
  vi_hyperparameter_values values = draw_shape(f);
  values.sigma[0] = draw_log_uniform(f, 1e-3, 1e3);
  values.sigma[1] = draw_log_uniform(f, 1e-3, 1e3);
  f->factor = (vi_factor){.ops = f->test->likelihood->factor,
                          .group_of_row = GROUP_OF_ROW,
                          .group_count = 2,
                          .centre = (vi_centre_choice)(f->trial % (values.nu > 2 ? 3 : 2))};
  f->scale = values.sigma[GROUP_OF_ROW[f->row.first]];
  if (f->test->likelihood->bind_data) {
    f->gain = exp2(round(draw_uniform(f, -6, 6))); /* A power of two keeps the counts integers. */
    f->scale = f->gain * sqrt(COUNTS[f->row.first] + 1);
    bind_counts(f, COUNTS, ROW_COUNT);
  }
  vi_set_likelihood_values(&f->factor, &values, &f->parameters);
  f->mode = vi_get_mode(&f->factor, &f->parameters) * f->scale;
}

static void draw_bounds(fixture *f) {
  static const vi_bounds BOUNDS = {
      .low = LOWER_BOUNDS, .high = UPPER_BOUNDS, .shifted_low = LOWER_BOUNDS, .shifted_high = UPPER_BOUNDS};
  static const vi_bound_rows ROWS = {.bounds = &BOUNDS};
  f->factor = (vi_factor){.ops = &vi_bound_factor, .constants = &ROWS};
  f->mode = vi_clip_to_bounds(&BOUNDS, f->row.first, 0);
  f->scale = 1;
}

static void draw_prior_weights(fixture *f) {
  const vi_prior_ops *ops = f->prior.ops;
  const double lambda = f->parameters.values.lambda = draw_log_uniform(f, 1e-2, 1e2);
  for (size_t k = 0; k < VI_MAX_PENALTIES; k++)
    f->parameters.values.weights[k] = lambda * draw_log_uniform(f, 0.1, 10);
  f->factor = (vi_factor){.ops = ops->factor, .constants = f->prior.constants};
  f->mode = 0;
  f->scale = 1 / sqrt(ops->precision_coefficient * pow(lambda, ops->precision_exponent));
}

static void draw_named_prior(fixture *f) {
  f->grid = vi_make_index_grid(ROW_COUNT + 2);
  assert_ok(vi_create_named_prior(&test_context, &f->pool, f->test->prior, (vi_differences){.grid = &f->grid},
                                  VI_FACTOR_AND_MATRIX, &f->prior));
  draw_prior_weights(f);
}

typedef struct {
  const char *shape;
  size_t size;
  vi_boundary_condition end;
  size_t term_count;
  vi_penalty_term terms[3];
} penalty_sum_case;

/* The first three take the banded determinant, and the others the Kronecker sum. */
static const penalty_sum_case PENALTY_SUMS[] = {
    {"6", 6, VI_FREE, 2, {{.order = 2, .axis = VI_MAX_AXES}, {.order = 0, .axis = VI_MAX_AXES}}},
    {"15", 15, VI_FREE, 2, {{.order = 1, .axis = VI_MAX_AXES}, {.order = 2, .axis = VI_MAX_AXES}}},
    {"4x5", 20, VI_PERIODIC, 2, {{.order = 1, .axis = VI_MAX_AXES}, {.order = 2, .axis = 0}}},
    {"4x5", 20, VI_FREE, 2, {{.order = 1, .axis = 0}, {.order = 2, .axis = 1}}},
    {"5x3", 15, VI_ZERO, 2, {{.order = 1, .axis = VI_MAX_AXES}, {.order = 0, .axis = VI_MAX_AXES}}},
    {"3x4x3",
     36,
     VI_REFLECTING,
     3,
     {{.order = 1, .axis = 0}, {.order = 2, .axis = 1}, {.order = 1, .axis = 2}}},
    {"4x5", 20, VI_PERIODIC, 2, {{.order = 2, .axis = 0}, {.order = 1, .axis = 1}}}};

static void draw_penalty_sum(fixture *f) {
  const penalty_sum_case *sum = &PENALTY_SUMS[f->trial % VI_COUNT(PENALTY_SUMS)];
  const bool is_implicit = f->trial % 2;
  f->grid = vi_make_index_grid(sum->size);
  assert_ok(vi_reshape_grid(&test_context, sum->shape, &f->grid));
  const vi_differences differences = {.grid = &f->grid, .boundary_conditions = {sum->end, sum->end}};
  assert_ok(vi_create_penalty_sum(&test_context, &f->pool, differences, sum->terms, sum->term_count,
                                  is_implicit, &f->prior));
  draw_prior_weights(f);
}

static void run_trials(fixture *f, size_t trial_count, void (*check)(fixture *f)) {
  for (f->trial = 0; f->trial < trial_count; f->trial++) {
    f->row = vi_select_row(&f->factor, &f->parameters, f->trial % ROW_COUNT);
    f->test->draw_factor(f);
    check(f);
    vi_clear_pool(&f->pool);
  }
}

/* ---- Evaluation and comparison ---- */

static double evaluate_log_density(const fixture *f, double residual, const double *variance) {
  double log_density;
  f->factor.ops->compute_log_density(f->row, &residual, variance, &log_density);
  return log_density;
}

static double evaluate_gradient(const fixture *f, double residual) {
  double gradient;
  f->factor.ops->compute_gradient(f->row, &residual, &gradient);
  return gradient;
}

static vi_interval get_support(const fixture *f) {
  return f->factor.ops->get_support ? f->factor.ops->get_support(f->row)
                                    : (vi_interval){.low = -INFINITY, .high = INFINITY};
}

/* A point inside the support, between 0.1 and `max_distance` scales from the mode. */
static double draw_residual(fixture *f, double max_distance) {
  const vi_interval support = get_support(f);
  for (;;) {
    const double distance = draw_log_uniform(f, 0.1, max_distance) * f->scale;
    const double residual = f->mode + copysign(distance, draw_uniform(f, -1, 1));
    if (residual > support.low + f->scale / 20 && residual < support.high - f->scale / 20)
      return residual;
  }
}

/* Covers the support within [low, high], and resolves the factor's mode and the ends of its support. */
static quadrature_mesh create_factor_mesh(const fixture *f, double low, double high) {
  const vi_interval support = get_support(f);
  quadrature_mesh mesh = create_mesh(fmax(low, support.low), fmin(high, support.high));
  refine_mesh(&mesh, f->mode, f->scale / 128);
  return mesh;
}

/* The tail of the heaviest density beyond 1e24 scales has a mass of 1e-13. */
static long double integrate_factor(fixture *f, double upper_limit) {
  quadrature_mesh mesh = create_factor_mesh(f, -1e24 * f->scale, fmin(upper_limit, 1e24 * f->scale));
  build_quadrature_rule(&mesh, &f->rule);
  long double mass = 0;
  for (size_t j = 0; j < f->rule.count; j++)
    mass += f->rule.weights[j] * expl(evaluate_log_density(f, f->rule.nodes[j], nullptr));
  return mass;
}

static void check_error(fixture *f, check_kind kind, long double actual, long double expected,
                        long double unit) {
  const double error = (double)fabsl((actual - expected) / unit);
  f->max_errors[kind] = fmax(f->max_errors[kind], error);
  if (!(error <= f->tolerances[kind]))
    fail_msg("trial %zu: the %s is %.12Lg; expected %.12Lg. The error %.3g exceeds %g", f->trial,
             CHECK_NAMES[kind], actual, expected, error, f->tolerances[kind]);
}

/* ---- Densities and normalisers ---- */

static long double compute_t_log_density(long double x, long double nu) {
  if (isinf(nu))
    return -(x * x + logl(2 * M_PIl)) / 2;
  return lgammal((nu + 1) / 2) - lgammal(nu / 2) - (logl(nu * M_PIl) + (nu + 1) * log1pl(x * x / nu)) / 2;
}

static long double compute_t_cdf(fixture *f, double x, long double nu) {
  if (isinf(nu))
    return erfcl(-x / sqrtl(2)) / 2;
  quadrature_mesh mesh = create_mesh(fabs(x), 1e9);
  refine_mesh(&mesh, fabs(x), 1.0 / 16);
  build_quadrature_rule(&mesh, &f->rule);
  const long double log_peak = compute_t_log_density(0, nu);
  long double tail = 0;
  for (size_t j = 0; j < f->rule.count; j++)
    tail += f->rule.weights[j] * expl(log_peak - (nu + 1) * log1pl(vi_square(f->rule.nodes[j]) / nu) / 2);
  return x < 0 ? tail : 1 - tail;
}

/* Azzalini's density is 2 t_nu(u) T_(nu+1)(alpha u sqrt((nu + 1) / (nu + u^2))), about its location. */
static void check_skew_t_formula(fixture *f) {
  const vi_hyperparameter_values values = f->parameters.values;
  f->factor.centre = VI_CENTRE_LOCATION;
  vi_set_likelihood_values(&f->factor, &values, &f->parameters);
  const double u = draw_uniform(f, -2.5, 2.5);
  const double argument = values.alpha * u * sqrt((1 + 1 / values.nu) / (1 + u * u / values.nu));
  const long double expected =
      compute_t_log_density(u, values.nu) + logl(2 * compute_t_cdf(f, argument, values.nu + 1) / f->scale);
  check_error(f, LOG_DENSITY, evaluate_log_density(f, u * f->scale, nullptr), expected, 1 + fabsl(expected));
}

static void check_poisson_formula(fixture *f) {
  const double residual = draw_residual(f, 30);
  const long double count = COUNTS[f->row.first];
  const long double rate = count - residual / f->gain;
  const long double expected = count * logl(rate) - rate - lgammal(count + 1) - logl(f->gain);
  check_error(f, LOG_DENSITY, evaluate_log_density(f, residual, nullptr), expected, 1 + fabsl(expected));
}

/* Also checks that the gradient is zero at the mode, and that the requested centre is at a residual of 0. */
static void check_density_is_normalised(fixture *f) {
  check_error(f, TOTAL_MASS, integrate_factor(f, INFINITY), 1, 1);
  check_error(f, GRADIENT, evaluate_gradient(f, f->mode), 0, 1 / f->scale);
  if (f->factor.centre == VI_CENTRE_MODE)
    assert_near(f->mode, 0, 0);
  if (f->factor.centre != VI_CENTRE_MEAN)
    return;
  long double mean = 0;
  for (size_t j = 0; j < f->rule.count; j++)
    mean += f->rule.weights[j] * f->rule.nodes[j] * expl(evaluate_log_density(f, f->rule.nodes[j], nullptr));
  check_error(f, TOTAL_MASS, mean, 0, f->scale);
}

/* The density is per unit of data, in which consecutive counts differ by the gain. */
static void check_counts_are_normalised(fixture *f) {
  const double rate = COUNTS[f->row.first] + draw_uniform(f, 0, 1);
  const double radius = 10 * sqrt(rate) + 20;
  const size_t row_count = (size_t)(2 * radius);
  double *counts = vi_allocate_doubles(&f->pool, row_count);
  for (size_t i = 0; i < row_count; i++)
    counts[i] = floor(fmax(rate - radius, 0)) + (double)i;
  bind_counts(f, counts, row_count);
  long double mass = 0;
  for (f->row.first = 0; f->row.first < row_count; f->row.first++)
    mass += f->gain * expl(evaluate_log_density(f, f->gain * (counts[f->row.first] - rate), nullptr));
  check_error(f, TOTAL_MASS, mass, 1, 1);
}

static void check_indicator(fixture *f) {
  const double residual = draw_uniform(f, -3, 8);
  const bool is_inside = residual >= LOWER_BOUNDS[f->row.first] && residual <= UPPER_BOUNDS[f->row.first];
  assert_near(exp(evaluate_log_density(f, residual, nullptr)), is_inside, 0);
  assert_true(get_support(f).low == LOWER_BOUNDS[f->row.first]);
  assert_true(get_support(f).high == UPPER_BOUNDS[f->row.first]);
}

static double evaluate_log_normaliser(fixture *f) {
  double log_normaliser;
  assert_ok(
      f->prior.ops->compute_log_normaliser(&test_context, &f->prior, &f->parameters.values, &log_normaliser));
  return log_normaliser;
}

/* On a line with free ends the rows of L are independent, so the integral is a product over them. */
static void check_product_normaliser(fixture *f) {
  assert_int_equal(f->prior.penalty.rank, f->prior.matrix.rows);
  long double log_mass = 0;
  for (f->row.first = 0; f->row.first < f->prior.matrix.rows; f->row.first++)
    log_mass += logl(integrate_factor(f, INFINITY));
  check_error(f, TOTAL_MASS, evaluate_log_normaliser(f), -log_mass, 1);
}

/* Returns log det(L' W L + jitter I), where W holds the precisions of the factor's rows, or ones. */
static long double compute_prior_log_det(fixture *f, bool is_weighted, long double jitter) {
  const vi_csr_matrix *matrix = &f->prior.matrix;
  const size_t size = matrix->cols;
  long double *precision = VI_NEW(&f->pool, long double, size *size);
  for (size_t row = 0; row < matrix->rows; row++) {
    f->row.first = row;
    const long double weight = is_weighted ? -2 * evaluate_log_density(f, 1, nullptr) : 1;
    for (size_t a = matrix->row_start[row]; a < matrix->row_start[row + 1]; a++)
      for (size_t b = matrix->row_start[row]; b < matrix->row_start[row + 1]; b++)
        precision[matrix->column[a] * size + matrix->column[b]] +=
            weight * matrix->value[a] * matrix->value[b];
  }
  for (size_t j = 0; j < size; j++)
    precision[j * size + j] += jitter;
  return factor_cholesky(size, precision);
}

/* Each null direction adds log(jitter) to a log determinant, which gives the rank without a null basis. */
static void check_gaussian_normaliser(fixture *f) {
  constexpr long double JITTER = 1e-10L;
  const long double lambda = f->parameters.values.lambda;
  const long double unweighted = compute_prior_log_det(f, false, JITTER);
  const long double nullity = roundl((compute_prior_log_det(f, false, 2 * JITTER) - unweighted) / logl(2));
  const long double rank = f->grid.size - nullity;
  const long double weighted = compute_prior_log_det(f, true, lambda * JITTER) - nullity * logl(lambda);
  assert_int_equal(f->prior.penalty.rank, (size_t)rank);
  check_error(f, TOTAL_MASS, evaluate_log_normaliser(f), (weighted - unweighted - rank * logl(2 * M_PIl)) / 2,
              1);
}

static void check_densities(fixture *f) {
  const vi_likelihood *likelihood = f->test->likelihood;
  const vi_factor_ops *ops = f->factor.ops;
  if (likelihood)
    run_trials(f, 24, likelihood->bind_data ? check_counts_are_normalised : check_density_is_normalised);
  if (f->prior.ops)
    run_trials(f, 14, ops->traits & VI_EXACT_SITES ? check_gaussian_normaliser : check_product_normaliser);
  if (ops == vi_gaussian_likelihood.factor || ops == vi_skew_t_likelihood.factor)
    run_trials(f, 100, check_skew_t_formula);
  if (ops == vi_poisson_likelihood.factor)
    run_trials(f, 200, check_poisson_formula);
  if (ops == &vi_bound_factor)
    run_trials(f, 200, check_indicator);
}

/* ---- Gradients and variational bounds ---- */

/* The fourth-order central difference along (residual_step, variance_step), per step. */
static long double differentiate_bound(const fixture *f, double residual, double variance,
                                       double residual_step, double variance_step) {
  static const double COEFFICIENTS[] = {1, -8, 0, 8, -1};
  long double sum = 0;
  for (int k = -2; k <= 2; k++) {
    const double moved_variance = variance + k * variance_step;
    sum += (long double)COEFFICIENTS[k + 2] *
           evaluate_log_density(f, residual + k * residual_step, variance > 0 ? &moved_variance : nullptr);
  }
  return sum / 12;
}

static void check_gradient(fixture *f) {
  const double residual = draw_residual(f, 100);
  const double step = 2e-4 * f->scale;
  const long double expected = differentiate_bound(f, residual, 0, step, 0) / step;
  check_error(f, GRADIENT, evaluate_gradient(f, residual), expected, fabsl(expected) + 1 / f->scale);
}

static long double compute_normal_log_density(double x, double mean, double variance) {
  const long double deviation = (long double)x - mean;
  return -(deviation * deviation / variance + logl(2 * M_PIl * variance)) / 2;
}

static void check_variational_bound(fixture *f) {
  const double mean = draw_residual(f, 30);
  const double sd = draw_log_uniform(f, 1e-2, 30) * f->scale;
  const double variance = sd * sd;
  const double log_density = evaluate_log_density(f, mean, nullptr);
  check_error(f, BOUND_GAP, evaluate_log_density(f, mean, &(double){0}), log_density, 1 + fabs(log_density));
  quadrature_mesh mesh = create_factor_mesh(f, mean - 10 * sd, mean + 10 * sd);
  refine_mesh(&mesh, mean, sd);
  build_quadrature_rule(&mesh, &f->rule);
  long double expected = 0;
  for (size_t j = 0; j < f->rule.count; j++)
    expected += f->rule.weights[j] * expl(compute_normal_log_density(f->rule.nodes[j], mean, variance)) *
                evaluate_log_density(f, f->rule.nodes[j], nullptr);
  const double bound = evaluate_log_density(f, mean, &variance);
  if (bound > expected || f->factor.ops->traits & VI_EXACT_SITES)
    check_error(f, BOUND_GAP, bound, expected, 1 + fabsl(expected));
}

/* By the envelope theorem, the optimal site has the bound's derivatives in the mean and the variance. */
static void check_variational_site(fixture *f) {
  double mean = draw_residual(f, 30);
  double variance = vi_square(draw_log_uniform(f, 0.1, 30) * f->scale);
  double precision, shift;
  f->factor.ops->update_vb_sites(
      f->row,
      (vi_site_arrays){.precision = &precision, .shift = &shift, .residual = &mean, .variance = &variance});
  const double mean_step = 1e-3 * sqrt(variance);
  const double variance_step = 1e-2 * variance;
  const long double slope = differentiate_bound(f, mean, variance, mean_step, 0) / mean_step;
  const long double curvature = differentiate_bound(f, mean, variance, 0, variance_step) / variance_step;
  check_error(f, VB_SITE, shift - precision * mean, slope, fabsl(slope) + 1 / f->scale);
  check_error(f, VB_SITE, precision, -2 * curvature, 2 * curvature);
}

/* ---- Moment matching ---- */

typedef struct {
  long double log_mass, mean, variance;
  double peak; /* the node with the highest density */
} tilted_moments;

static tilted_moments integrate_on_mesh(fixture *f, quadrature_mesh *mesh, vi_cavity cavity, double power) {
  static long double log_terms[VI_COUNT(f->rule.nodes)];
  build_quadrature_rule(mesh, &f->rule);
  size_t peak = 0;
  for (size_t j = 0; j < f->rule.count; j++) {
    const long double deviation = (long double)f->rule.nodes[j] - cavity.mean;
    log_terms[j] = power * evaluate_log_density(f, f->rule.nodes[j], nullptr) -
                   deviation * deviation / (2 * cavity.variance);
    peak = log_terms[j] > log_terms[peak] ? j : peak;
  }
  long double mass = 0, first_moment = 0, second_moment = 0;
  for (size_t j = 0; j < f->rule.count; j++) {
    if (log_terms[j] < log_terms[peak] - 100)
      continue;
    const long double term = f->rule.weights[j] * expl(log_terms[j] - log_terms[peak]);
    const long double offset = (long double)f->rule.nodes[j] - f->rule.nodes[peak];
    mass += term;
    first_moment += term * offset;
    second_moment += term * offset * offset;
  }
  const long double mean_offset = first_moment / mass;
  return (tilted_moments){.log_mass = log_terms[peak] + logl(mass) - logl(2 * M_PIl * cavity.variance) / 2,
                          .mean = f->rule.nodes[peak] + mean_offset,
                          .variance = second_moment / mass - mean_offset * mean_offset,
                          .peak = f->rule.nodes[peak]};
}

/* The tilted mode can be far from both the cavity and the factor, so each pass refines at the last peak. */
static tilted_moments integrate_tilted(fixture *f, vi_cavity cavity, double power) {
  const double sd = sqrt(cavity.variance);
  const double radius = fabs(cavity.mean - f->mode) + 12 * sd;
  double peak = NAN;
  for (;;) {
    quadrature_mesh mesh = create_factor_mesh(f, cavity.mean - radius, cavity.mean + radius);
    refine_mesh(&mesh, cavity.mean, sd);
    refine_mesh(&mesh, peak, fmin(sd, f->scale) / 4096);
    const tilted_moments moments = integrate_on_mesh(f, &mesh, cavity, power);
    assert_true(isfinite(moments.log_mass));
    if (vi_square(moments.peak - peak) <= moments.variance)
      return moments;
    peak = moments.peak;
  }
}

/* The cavity has an sd of 0.01 to 1000 scales. Its mean is within 3 combined sds of the mode, or in one trial
 * of three within 30. The approximate moments are inexact, as they are before the iteration converges. */
static void check_tilt(fixture *f) {
  const vi_factor_ops *ops = f->factor.ops;
  const double power = ops->traits & VI_LOG_CONCAVE || draw_uniform(f, 0, 1) < 0.5 ? 1 : 0.5;
  const double sd = draw_log_uniform(f, 1e-2, 1e3) * f->scale;
  const double z_score = draw_uniform(f, -1, 1) * (f->trial % 3 ? 3 : 30);
  vi_cavity cavity = {.mean = f->mode + z_score * hypot(sd, f->scale), .variance = sd * sd};
  const tilted_moments expected = integrate_tilted(f, cavity, power);
  cavity.approximate_mean = (double)(expected.mean + draw_uniform(f, -0.3, 0.3) * sqrtl(expected.variance));
  cavity.approximate_variance = (double)expected.variance * draw_log_uniform(f, 0.8, 1.25);
  vi_tilted_quadrature rule;
  vi_matched_site site;
  if (ops->prepare_tilt_rule)
    ops->prepare_tilt_rule(&f->parameters, power, &rule);
  ops->tilt(f->row, ops->prepare_tilt_rule ? &rule : nullptr, &cavity, &site);

  const long double cavity_precision = 1.0L / cavity.variance;
  const long double variance = 1 / (cavity_precision + site.precision);
  const long double mean =
      cavity.approximate_mean +
      variance * (site.shift + (cavity.mean - cavity.approximate_mean) * cavity_precision);
  check_error(f, TILTED_LOG_MASS, site.log_normaliser, expected.log_mass, 1);
  check_error(f, TILTED_MEAN, mean, expected.mean, sqrtl(expected.variance));
  check_error(f, TILTED_VARIANCE, variance, expected.variance, expected.variance);

  /* A narrow cavity determines the moments almost alone, so the site is also compared. */
  const long double precision = 1 / expected.variance - cavity_precision;
  const long double slope = (expected.mean - cavity.mean) * cavity_precision;
  const long double precision_unit = fabsl(precision) + 1 / vi_square(f->scale);
  check_error(f, TILTED_SITE, site.precision, precision, precision_unit);
  check_error(f, TILTED_SITE, site.shift - site.precision * (expected.mean - cavity.approximate_mean), slope,
              fabsl(slope) + sqrtl(precision_unit));
}

/* ---- Gaussian mixtures ---- */

static void check_sample_mean(const double *sample, double expected, double unit) {
  long double sum = 0, sum_of_squares = 0;
  for (size_t k = 0; k < DRAW_COUNT; k++) {
    sum += sample[k] - expected;
    sum_of_squares += vi_square(sample[k] - expected);
  }
  const double mean_error = (double)(sum / DRAW_COUNT);
  const double variance = fmax((double)(sum_of_squares / DRAW_COUNT) - mean_error * mean_error, 0);
  assert_near(expected + mean_error, expected, MAX_Z_SCORE * sqrt(variance / DRAW_COUNT) + 1e-4 * unit);
}

/* Given r, the conditional site's slope g and precision p satisfy the identities of Fisher and Louis:
 * E[g] = (log t)', and E[p - (g - E[g])^2] = -(log t)''. */
static void check_latent_draws(fixture *f) {
  static double slopes[DRAW_COUNT], curvatures[DRAW_COUNT], weights[DRAW_COUNT];
  const vi_latent_ops *mixture = f->factor.ops->mixture;
  const double residual = draw_residual(f, 5);
  const double gradient = evaluate_gradient(f, residual);
  const double step = 1e-4 * f->scale;
  for (size_t k = 0; k < DRAW_COUNT; k++) {
    double precision, shift;
    const vi_latent_arrays latents = {.w = &weights[k], .z = &(double){}};
    mixture->draw_latents(f->row, &residual, &f->random, latents, &(double){});
    mixture->set_conditional_sites(f->row, latents,
                                   (vi_site_arrays){.precision = &precision, .shift = &shift});
    slopes[k] = shift - precision * residual;
    curvatures[k] = vi_square(slopes[k] - gradient) - precision;
  }
  const double curvature =
      (evaluate_gradient(f, residual + step) - evaluate_gradient(f, residual - step)) / (2 * step);
  check_sample_mean(slopes, gradient, fabs(gradient));
  check_sample_mean(curvatures, curvature, fabs(curvature));
  if (mixture->compute_latent_means)
    check_sample_mean(weights, mixture->compute_latent_means(f->row, residual, 0).w, 1);
}

/* At w = 1, the conditional density has the same integral at all parameters: sqrt(2 pi). */
static void check_conditional_normaliser(fixture *f) {
  double precision, shift;
  const vi_site_arrays sites = {.precision = &precision, .shift = &shift};
  const vi_latent_arrays latents = {.w = &(double){1}, .z = &(double){draw_uniform(f, 0, 2)}};
  f->factor.ops->mixture->set_conditional_sites(f->row, latents, sites);
  const double log_site_integral = (shift * shift / precision - log(precision)) / 2;
  assert_near(f->factor.ops->mixture->sum_log_normalisers(f->row, sites), -log_site_integral, 1e-10);
}

static void check_residual_draws(fixture *f) {
  const double threshold = f->mode + draw_uniform(f, -1, 1) * f->scale;
  const double probability = (double)integrate_factor(f, threshold);
  double count_below = 0;
  for (size_t k = 0; k < DRAW_COUNT; k++)
    count_below += f->factor.ops->mixture->draw_residual(f->row, &f->random) < threshold;
  assert_near(count_below, DRAW_COUNT * probability,
              MAX_Z_SCORE * sqrt(DRAW_COUNT * probability * fabs(1 - probability) + 1));
}

/* ---- Batches ---- */

/* A call on several rows gives what a call on each does, but for the rounding of vectorised functions. */
static void check_batch(fixture *f) {
  const vi_factor_rows rows = vi_select_batch(&f->factor, &f->parameters, 1, ROW_COUNT);
  const vi_factor_ops *ops = f->factor.ops;
  double residuals[ROW_COUNT], log_densities[ROW_COUNT];
  vi_cavity cavities[ROW_COUNT];
  vi_matched_site sites[ROW_COUNT];
  vi_tilted_quadrature rule;
  for (size_t i = 0; i < rows.count; i++) {
    residuals[i] = draw_uniform(f, -1, 0) * f->scale;
    const double variance = vi_square(draw_uniform(f, 0.1, 1) * f->scale);
    cavities[i] = (vi_cavity){.mean = residuals[i],
                              .variance = variance,
                              .approximate_mean = residuals[i],
                              .approximate_variance = variance};
  }
  ops->compute_log_density(rows, residuals, nullptr, log_densities);
  if (ops->prepare_tilt_rule)
    ops->prepare_tilt_rule(&f->parameters, 1, &rule);
  if (ops->tilt)
    ops->tilt(rows, &rule, cavities, sites);
  for (size_t i = 0; i < rows.count; i++) {
    f->row.first = rows.first + i;
    const double expected = evaluate_log_density(f, residuals[i], nullptr);
    if (log_densities[i] != expected)
      assert_near(log_densities[i], expected, 1e-10 * (1 + fabs(expected)));
    if (!ops->tilt)
      continue;
    vi_matched_site site;
    ops->tilt(f->row, &rule, &cavities[i], &site);
    assert_near(sites[i].log_normaliser, site.log_normaliser, 1e-10 * (1 + fabs(site.log_normaliser)));
  }
}

/* ---- The suite ---- */

static void test_operations_match_reference(void **state) {
  fixture *f = *state;
  run_trials(f, 8, check_batch);
  const vi_factor_ops *ops = f->factor.ops;
  assert_true(ops->update_vb_sites || ops->tilt);
  check_densities(f);
  if (ops->compute_gradient)
    run_trials(f, 200, check_gradient);
  if (ops->update_vb_sites) {
    run_trials(f, 200, check_variational_bound);
    run_trials(f, 200, check_variational_site);
  }
  if (ops->tilt)
    run_trials(f, 400, check_tilt);
  if (ops->mixture)
    run_trials(f, 16, check_latent_draws);
  if (ops->mixture && f->test->likelihood) {
    run_trials(f, 24, check_conditional_normaliser);
    run_trials(f, 16, check_residual_draws);
  }
}

static int create_fixture(void **state) {
  fixture *f = test_calloc(1, sizeof *f);
  f->test = *state;
  *state = f;
  f->random = (vi_random){.seed = 1, .family = VI_STREAM_NOISE};
  memcpy(f->tolerances, DEFAULT_TOLERANCES, sizeof f->tolerances);
  for (size_t k = 0; k < VI_COUNT(TOLERANCES); k++)
    for (size_t kind = 0; kind < CHECK_COUNT; kind++)
      if (strcmp(TOLERANCES[k].name, f->test->name) == 0 && TOLERANCES[k].at[kind] > 0)
        f->tolerances[kind] = TOLERANCES[k].at[kind];
  return 0;
}

static int destroy_fixture(void **state) {
  fixture *f = *state;
  for (size_t kind = 0; getenv("VARINV_PRINT_ERRORS") && kind < CHECK_COUNT; kind++)
    printf("%s: %s %.1e\n", f->test->name, CHECK_NAMES[kind], f->max_errors[kind]);
  vi_clear_pool(&f->pool);
  test_free(f);
  return 0;
}

static size_t list_cases(test_case *cases) {
  size_t count = 0;
  const vi_likelihood *likelihood;
  const vi_named_prior *prior;
  for (size_t family = 0; (likelihood = vi_get_likelihood(family)); family++)
    if (likelihood->factor)
      cases[count++] =
          (test_case){.name = likelihood->name, .draw_factor = draw_likelihood, .likelihood = likelihood};
  for (size_t index = 0; (prior = vi_get_named_prior(index)); index++)
    if (prior->ops)
      cases[count++] = (test_case){.name = prior->name, .draw_factor = draw_named_prior, .prior = prior};
  cases[count++] = (test_case){.name = "penalties", .draw_factor = draw_penalty_sum};
  cases[count++] = (test_case){.name = "bound", .draw_factor = draw_bounds};
  return count;
}

int main() {
  test_case cases[MAX_CASE_COUNT];
  struct CMUnitTest tests[MAX_CASE_COUNT];
  const size_t case_count = list_cases(cases);
  for (size_t k = 0; k < case_count; k++)
    tests[k] = (struct CMUnitTest){.name = cases[k].name,
                                   .test_func = test_operations_match_reference,
                                   .setup_func = create_fixture,
                                   .teardown_func = destroy_fixture,
                                   .initial_state = &cases[k]};
  return _cmocka_run_group_tests("factors", tests, case_count, nullptr, nullptr);
}
