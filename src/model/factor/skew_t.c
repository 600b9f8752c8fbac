/* Azzalini's skew-t likelihood, and its special cases Student-t (alpha = 0) and skew-normal (nu infinite):
 *
 *   t(r) = f(u; nu, alpha) / sigma,   u = r / sigma + centre,
 *
 * where f is the standard density of stats/skew_t.h, a Gaussian mixture in the latent w and z. */
#include "model/factor/likelihood.h"

/* The prior of alpha is normal, and that of nu - nu_min exponential. */
static constexpr double ALPHA_PRIOR_SD = 5;

typedef struct {
  vi_skew_t distribution;
  double centre;
} cache;

static_assert(sizeof(cache) <= sizeof((vi_parameters){}.cache));

static const cache *get_cache(const vi_parameters *parameters) { return (const cache *)parameters->cache; }

static const vi_skew_t *get_distribution(vi_factor_rows rows) {
  return &get_cache(rows.parameters)->distribution;
}

double vi_compute_noise_centre(vi_centre_choice centre, const vi_skew_t *distribution) {
  if (centre == VI_CENTRE_MEAN)
    return vi_skew_t_mean(distribution);
  return centre == VI_CENTRE_MODE ? distribution->mode : 0;
}

static void update_cache(const vi_factor *factor, vi_parameters *parameters) {
  cache *stored = (cache *)parameters->cache;
  vi_set_skew_t_parameters(&stored->distribution, parameters->values.nu, parameters->values.alpha);
  stored->centre = vi_compute_noise_centre(factor->centre, &stored->distribution);
}

static double get_mode(const vi_parameters *parameters) {
  return get_cache(parameters)->distribution.mode - get_cache(parameters)->centre;
}

static void standardise(vi_factor_rows rows, const double *residual, double *inverse_scale, double *u) {
  const double centre = get_cache(rows.parameters)->centre;
  vi_fill_inverse_scales(rows, inverse_scale);
  for (size_t i = 0; i < rows.count; i++)
    u[i] = residual[i] * inverse_scale[i] + centre;
}

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *variance,
                                double *log_density) {
  double u[VI_ROW_BATCH], u_variance[VI_ROW_BATCH];
  double *inverse_scale = log_density;
  if (rows.count == 0)
    return;
  standardise(rows, residual, inverse_scale, u);
  for (size_t i = 0; variance && i < rows.count; i++)
    u_variance[i] = variance[i] * vi_square(inverse_scale[i]);
  vi_compute_skew_t_lower_bounds(get_distribution(rows), u, variance ? u_variance : nullptr, rows.count,
                                 log_density);
  vi_subtract_log_scales(rows, log_density);
}

static void compute_gradient(vi_factor_rows rows, const double *residual, double *gradient) {
  double u[VI_ROW_BATCH];
  vi_jet jets[VI_ROW_BATCH];
  if (rows.count == 0)
    return;
  standardise(rows, residual, gradient, u);
  vi_compute_skew_t_jets(get_distribution(rows), u, rows.count, jets);
  for (size_t i = 0; i < rows.count; i++)
    gradient[i] *= jets[i].first_derivative;
}

/* In u, the site is exp(-(1 + alpha^2) (E[w] u^2 - 2 delta E[wz] u) / 2). */
static void update_vb_sites(vi_factor_rows rows, vi_site_arrays sites) {
  const vi_skew_t *distribution = get_distribution(rows);
  const double centre = get_cache(rows.parameters)->centre;
  const double alpha = distribution->alpha;
  const double inverse_nu = 1 / distribution->nu;
  const double inflation = 1 + alpha * alpha;
  const double z_coefficient = alpha * sqrt(inflation);
  double inverse_scale[VI_ROW_BATCH], u[VI_ROW_BATCH];
  standardise(rows, sites.residual, inverse_scale, u);
  for (size_t i = 0; i < rows.count; i++) {
    const double inverse = inverse_scale[i];
    const double u_variance = sites.variance[i] * inverse * inverse;
    vi_latent_moments latent = {.w = (1 + inverse_nu) / (1 + (u[i] * u[i] + u_variance) * inverse_nu)};
    if (alpha != 0)
      latent = vi_compute_latent_moments(distribution, u[i], u_variance);
    sites.precision[i] = inflation * latent.w * inverse * inverse;
    sites.shift[i] = (z_coefficient * latent.wz - inflation * latent.w * centre) * inverse;
  }
}

static void prepare_tilt_rule(const vi_parameters *parameters, double power, vi_tilted_quadrature *rule) {
  vi_prepare_tilted_quadrature(rule, &get_cache(parameters)->distribution, power);
}

static void tilt(vi_factor_rows rows, const vi_tilted_quadrature *rule, const vi_cavity *cavities,
                 vi_matched_site *tilts) {
  const double centre = get_cache(rows.parameters)->centre;
  double inverse_scale[VI_ROW_BATCH], u[VI_ROW_BATCH] = {}, log_inverse_scale[VI_ROW_BATCH] = {};
  vi_jet jets[VI_ROW_BATCH];
  vi_fill_inverse_scales(rows, inverse_scale);
  vi_subtract_log_scales(rows, log_inverse_scale);
  for (size_t i = 0; i < rows.count; i++)
    u[i] = cavities[i].approximate_mean * inverse_scale[i] + centre;
  vi_compute_skew_t_jets(get_distribution(rows), u, rows.count, jets);
  for (size_t i = 0; i < rows.count; i++) {
    const double inverse = inverse_scale[i];
    const vi_cavity standard = {.mean = cavities[i].mean * inverse + centre,
                                .variance = cavities[i].variance * inverse * inverse,
                                .approximate_mean = u[i],
                                .approximate_variance = cavities[i].approximate_variance * inverse * inverse};
    const vi_matched_site tilted = vi_match_tilted_moments(rule, standard, jets[i]);
    tilts[i] = (vi_matched_site){.log_normaliser = tilted.log_normaliser + rule->power * log_inverse_scale[i],
                                 .shift = tilted.shift * inverse,
                                 .precision = tilted.precision * inverse * inverse};
  }
}

static void draw_latents(vi_factor_rows rows, const double *residual, vi_random *random,
                         vi_latent_arrays latents, double *workspace) {
  standardise(rows, residual, latents.w, workspace);
  vi_draw_skew_t_latents(get_distribution(rows), random, workspace, rows.count, latents.w, latents.z);
}

static void set_conditional_sites(vi_factor_rows rows, vi_latent_arrays latents, vi_site_arrays sites) {
  const double centre = get_cache(rows.parameters)->centre;
  const double alpha = get_distribution(rows)->alpha;
  const double inflation = 1 + alpha * alpha;
  const double delta = alpha / sqrt(inflation);
  vi_fill_inverse_scales(rows, sites.precision);
  for (size_t i = 0; i < rows.count; i++) {
    const double weight = inflation * latents.w[i] * sites.precision[i];
    sites.precision[i] *= weight;
    sites.shift[i] = alpha == 0 ? 0 : weight * (delta * latents.z[i] - centre);
  }
}

static double sum_log_normalisers(vi_factor_rows rows, vi_site_arrays sites) {
  const vi_hyperparameter_values *values = &rows.parameters->values;
  double group_sizes[VI_MAX_GROUPS] = {};
  double sum = (double)rows.count * log1p(vi_square(values->alpha)) / 2;
  if (!rows.factor->group_of_row)
    group_sizes[0] = (double)rows.count;
  for (size_t i = 0; rows.factor->group_of_row && i < rows.count; i++)
    group_sizes[vi_get_row_group(rows.factor, rows.first + i)]++;
  for (size_t group = 0; group < rows.factor->group_count; group++)
    sum -= group_sizes[group] * log(values->sigma[group]);
  for (size_t i = 0; values->alpha != 0 && i < rows.count; i++)
    sum -= sites.shift[i] * (sites.shift[i] / sites.precision[i]) / 2;
  return sum;
}

static vi_latent_moments compute_latent_means(vi_factor_rows row, double residual, double variance) {
  const double sigma = vi_get_group_scale(row, residual);
  const double u = residual / sigma + get_cache(row.parameters)->centre;
  return vi_compute_latent_moments(get_distribution(row), u, variance / (sigma * sigma));
}

static double draw_residual(vi_factor_rows row, vi_random *random) {
  const double u = vi_draw_skew_t(get_distribution(row), random);
  return (u - get_cache(row.parameters)->centre) * vi_get_group_scale(row, 0);
}

/* Data determine the mean of nearly symmetric noise, and the mode of very skewed noise. */
static double get_bulk_offset(const vi_parameters *parameters) {
  const double alpha = parameters->values.alpha;
  const double mode = get_cache(parameters)->distribution.mode;
  const double mean = sqrt(M_2_PI) * alpha / hypot(1, alpha);
  const double bulk = mode + (mean - mode) / (1 + alpha * alpha / 8);
  return parameters->values.typical_sigma * (get_cache(parameters)->centre - bulk);
}

static double compute_nu_log_prior(const vi_hyperparameter *parameter, double nu) {
  const double scaled_excess = parameter->prior[0] * (nu - parameter->offset);
  return log(scaled_excess) - scaled_excess;
}

static double compute_alpha_log_prior(const vi_hyperparameter *, double alpha) {
  const double log_jacobian = log(1 + alpha * alpha) / 2;
  return log_jacobian - (log(2 * M_PI) + vi_square(alpha / ALPHA_PRIOR_SD)) / 2 - log(ALPHA_PRIOR_SD);
}

static void add_nu(const vi_shape_settings *shape, vi_hyperparameter_list *list) {
  const double high = log(30 / shape->nu_rate);
  vi_add_hyperparameter(list,
                        (vi_hyperparameter){.name = "nu",
                                            .effect = VI_NOISE_SHAPE,
                                            .slot = VI_SLOT(nu),
                                            .fixed = shape->nu,
                                            .bijection = &vi_log_bijection,
                                            .offset = shape->nu_min,
                                            .scale = 1,
                                            .low = fmin(shape->nu_min < 0.05 ? log(0.05) : -12, high - 8),
                                            .high = high,
                                            .min_start = log(0.25),
                                            .max_start = log(3 / shape->nu_rate),
                                            .compute_log_prior = compute_nu_log_prior,
                                            .prior = {shape->nu_rate}});
}

static void add_alpha(const vi_shape_settings *shape, vi_hyperparameter_list *list) {
  vi_add_hyperparameter(list, (vi_hyperparameter){.name = "alpha",
                                                  .effect = VI_NOISE_SHAPE,
                                                  .slot = VI_SLOT(alpha),
                                                  .fixed = shape->alpha,
                                                  .bijection = &vi_asinh_bijection,
                                                  .scale = 1,
                                                  .low = -asinh(10 * ALPHA_PRIOR_SD),
                                                  .high = asinh(10 * ALPHA_PRIOR_SD),
                                                  .compute_log_prior = compute_alpha_log_prior});
}

static void add_nu_and_alpha(const vi_shape_settings *shape, vi_hyperparameter_list *list) {
  add_nu(shape, list);
  add_alpha(shape, list);
}

/* (nu + 1) / nu makes the scale orthogonal to nu. The root is the sd of a standard skew-normal. */
static double compute_scale_ratio(const vi_hyperparameter_values *values) {
  const double alpha = values->alpha;
  return (1 + 1 / values->nu) * sqrt(1 - M_2_PI * alpha * alpha / (1 + alpha * alpha));
}

static const vi_latent_ops MIXTURE = {.draw_latents = draw_latents,
                                      .set_conditional_sites = set_conditional_sites,
                                      .sum_log_normalisers = sum_log_normalisers,
                                      .compute_latent_means = compute_latent_means,
                                      .draw_residual = draw_residual,
                                      .get_bulk_offset = get_bulk_offset};

static const vi_factor_ops FACTOR = {.update_cache = update_cache,
                                     .compute_log_density = compute_log_density,
                                     .compute_gradient = compute_gradient,
                                     .update_vb_sites = update_vb_sites,
                                     .prepare_tilt_rule = prepare_tilt_rule,
                                     .tilt = tilt,
                                     .get_scale = vi_get_group_scale,
                                     .get_mode = get_mode,
                                     .mixture = &MIXTURE};

const vi_likelihood vi_student_t_likelihood = {.name = "t",
                                               .description = "Student-t",
                                               .factor = &FACTOR,
                                               .has_heavy_tails = true,
                                               .complexity = 2,
                                               .add_hyperparameters = add_nu,
                                               .compute_scale_ratio = compute_scale_ratio};

const vi_likelihood vi_skew_normal_likelihood = {.name = "skew-normal",
                                                 .description = "skew-normal",
                                                 .factor = &FACTOR,
                                                 .is_skewed = true,
                                                 .symmetric_family = VI_NOISE_GAUSSIAN,
                                                 .complexity = 4,
                                                 .add_hyperparameters = add_alpha,
                                                 .compute_scale_ratio = compute_scale_ratio};

const vi_likelihood vi_skew_t_likelihood = {.name = "skew-t",
                                            .description = "Azzalini's skew-t",
                                            .factor = &FACTOR,
                                            .has_heavy_tails = true,
                                            .is_skewed = true,
                                            .symmetric_family = VI_NOISE_T,
                                            .complexity = 4,
                                            .add_hyperparameters = add_nu_and_alpha,
                                            .compute_scale_ratio = compute_scale_ratio};
