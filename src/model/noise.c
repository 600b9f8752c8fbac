#include "model/noise.h"

#include <math.h>

/* The prior of the trend times its covariate's sd is normal, and that of rho uniform. */
static constexpr double TREND_PRIOR_SD = 2;

vi_noise_choice vi_get_noise_family(const vi_settings *settings) {
  if (settings->noise != VI_NOISE_AUTO)
    return (vi_noise_choice)settings->noise;
  if (!isnan(settings->alpha))
    return VI_NOISE_SKEW_T;
  return isnan(settings->nu) ? VI_NOISE_AUTO : VI_NOISE_T;
}

void vi_choose_family(vi_settings *settings, vi_noise_choice family) {
  const vi_likelihood *likelihood = vi_get_likelihood(family);
  settings->noise = (int)family;
  if (!likelihood->has_heavy_tails) {
    settings->nu = settings->nu_min = settings->nu_rate = NAN;
    settings->profile_nu = false;
  }
  if (!likelihood->is_skewed)
    settings->alpha = NAN;
  if (vi_has_free_scale(likelihood)) {
    settings->gain = NAN;
    settings->read_noise = 0;
  }
}

vi_status vi_check_noise_settings(vi_context *cx, const vi_settings *settings) {
  const vi_likelihood *likelihood = vi_get_likelihood(vi_get_noise_family(settings));
  const bool mentions_nu = !isnan(settings->nu) || !isnan(settings->nu_min) || !isnan(settings->nu_rate);
  const bool mentions_sigma = !isnan(settings->sigma) || settings->trust_sigma || settings->eta > 0 ||
                              !isnan(settings->tau_prior.shape);
  if (!likelihood->has_heavy_tails && mentions_nu)
    return VI_INPUT_ERROR(cx, "%s noise has no nu, so --nu, --nu-min and --nu-rate do not apply",
                          likelihood->name);
  if (!likelihood->is_skewed && !isnan(settings->alpha))
    return VI_INPUT_ERROR(cx, "%s noise has no skewness, so --alpha does not apply", likelihood->name);
  if (likelihood->is_skewed && settings->centre == VI_CENTRE_MEAN && settings->nu <= 1)
    return VI_INPUT_ERROR(cx, "noise with nu = %g has no mean; choose another --centre", settings->nu);
  if (!vi_has_free_scale(likelihood) && mentions_sigma)
    return VI_INPUT_ERROR(
        cx,
        "%s noise has no sigma, so --sigma, --trust-sigma, --tau-prior and --eta do not apply; "
        "--lambda fixes the prior's weight",
        likelihood->name);
  if (vi_has_free_scale(likelihood) && (!isnan(settings->gain) || settings->read_noise > 0))
    return VI_INPUT_ERROR(cx, "--gain and --read-noise are for --noise poisson");
  return VI_OK;
}

static double choose_value(double given, double fallback) { return isnan(given) ? fallback : given; }

static vi_shape_settings resolve_shape(const vi_settings *settings, const vi_likelihood *likelihood) {
  const bool is_published = settings->preset == VI_PRESET_PUBLISHED;
  const int default_centre = is_published ? VI_CENTRE_LOCATION : VI_CENTRE_MODE;
  vi_shape_settings shape = {
      .centre = (vi_centre_choice)(settings->centre == VI_UNSET ? default_centre : settings->centre),
      .nu = likelihood->has_heavy_tails ? settings->nu : INFINITY,
      .alpha = likelihood->is_skewed ? settings->alpha : 0,
      .nu_min = choose_value(settings->nu_min, is_published ? 2 : 0.5),
      .nu_rate = choose_value(settings->nu_rate, is_published ? 0.5 : 0.1)};
  if (shape.centre == VI_CENTRE_MEAN)
    shape.nu_min = fmax(shape.nu_min, 2);
  return shape;
}

vi_noise vi_make_noise_model(const vi_settings *settings, const vi_hyperpriors *hyper, size_t rank,
                             const vi_noise_groups *groups, vi_noise_choice family, bool correlated) {
  return (vi_noise){.family = family,
                    .correlated = correlated,
                    .shape = resolve_shape(settings, vi_get_likelihood(family)),
                    .hyper = *hyper,
                    .group_count = groups->count,
                    .group_variations = groups->variations,
                    .covariate_sd = groups->covariate_sd,
                    .extra_lambda_power =
                        hyper->lambda_prior.shape + (hyper->lambda_count - (double)rank) / 2};
}

vi_factor vi_make_likelihood_factor(const vi_noise *noise, const vi_noise_groups *groups) {
  return (vi_factor){.ops = vi_get_likelihood(noise->family)->factor,
                     .constants = noise->constants,
                     .group_of_row = groups->group_of_row,
                     .group_count = groups->count,
                     .centre = noise->shape.centre};
}

void vi_set_likelihood_values(const vi_factor *factor, const vi_hyperparameter_values *values,
                              vi_parameters *parameters) {
  parameters->values = *values;
  if (factor->ops->update_cache)
    factor->ops->update_cache(factor, parameters);
}

/* The constants of the next two are a power, a rate and a log normaliser. */
static double compute_weight_log_prior(const vi_hyperparameter *parameter, double lambda) {
  return parameter->prior[0] * log(lambda) - parameter->prior[1] * lambda + parameter->prior[2];
}

static double compute_scale_log_prior(const vi_hyperparameter *parameter, double sigma) {
  return M_LN2 + compute_weight_log_prior(parameter, 1 / vi_square(sigma));
}

static double compute_rho_log_prior(const vi_hyperparameter *, double rho) {
  return log((1 - rho * rho) / 2);
}

static double compute_trend_log_prior(const vi_hyperparameter *parameter, double trend) {
  const double z_score = trend / parameter->scale / TREND_PRIOR_SD;
  return -(z_score * z_score + log(2 * M_PI)) / 2 - log(TREND_PRIOR_SD);
}

static vi_hyperparameter make_positive_parameter(vi_effect effect, double fixed, double power,
                                                 vi_gamma prior) {
  vi_hyperparameter parameter = {.effect = effect,
                                 .fixed = fixed,
                                 .bijection = &vi_log_bijection,
                                 .scale = 1,
                                 .low = -INFINITY,
                                 .high = INFINITY,
                                 .prior = {power, prior.rate, vi_compute_gamma_log_normaliser(prior)}};
  if (power != 0 || prior.rate > 0)
    parameter.compute_log_prior =
        effect == VI_NOISE_SCALE ? compute_scale_log_prior : compute_weight_log_prior;
  return parameter;
}

static void add_weights(const vi_noise *noise, vi_hyperparameter_list *list) {
  const vi_hyperpriors *hyper = &noise->hyper;
  vi_hyperparameter weight =
      make_positive_parameter(VI_PRIOR_WEIGHT, hyper->lambda, noise->extra_lambda_power, hyper->lambda_prior);
  weight.name = "lambda";
  weight.slot = VI_SLOT(lambda);
  if (vi_has_several_weights(hyper->prior))
    hyper->prior->ops->add_weights(hyper->prior, hyper->precision_limits, weight, list);
  else if (hyper->has_weight && !vi_is_lambda_tied(noise))
    vi_add_hyperparameter(list, weight);
}

static void add_whitening(const vi_noise *noise, vi_hyperparameter_list *list) {
  if (noise->correlated)
    vi_add_hyperparameter(list, (vi_hyperparameter){.name = "rho",
                                                    .effect = VI_NOISE_WHITENING,
                                                    .slot = VI_SLOT(rho),
                                                    .fixed = NAN,
                                                    .bijection = &vi_atanh_bijection,
                                                    .scale = 1,
                                                    .low = -atanh(VI_MAX_RHO),
                                                    .high = atanh(VI_MAX_RHO),
                                                    .compute_log_prior = compute_rho_log_prior});
  if (noise->covariate_sd > 0)
    vi_add_hyperparameter(list, (vi_hyperparameter){.name = "gamma",
                                                    .effect = VI_NOISE_WHITENING,
                                                    .slot = VI_SLOT(trend),
                                                    .fixed = NAN,
                                                    .bijection = &vi_identity_bijection,
                                                    .scale = 1 / noise->covariate_sd,
                                                    .low = -5 * TREND_PRIOR_SD,
                                                    .high = 5 * TREND_PRIOR_SD,
                                                    .compute_log_prior = compute_trend_log_prior});
}

void vi_list_hyperparameters(const vi_noise *noise, vi_hyperparameter_list *list) {
  const vi_likelihood *likelihood = vi_get_likelihood(noise->family);
  const vi_hyperpriors *hyper = &noise->hyper;
  list->count = list->free_count = 0;
  add_weights(noise, list);
  if (likelihood->add_hyperparameters)
    likelihood->add_hyperparameters(&noise->shape, list);
  add_whitening(noise, list);
  vi_hyperparameter scale =
      make_positive_parameter(VI_NOISE_SCALE, 1 / sqrt(hyper->tau), hyper->tau_prior.shape, hyper->tau_prior);
  scale.name = "sigma";
  for (size_t group = 0; group < noise->group_count; group++) {
    scale.slot = VI_SLOT(sigma) + group * sizeof(double);
    scale.pooling_unit = noise->group_variations && !hyper->tau_informed ? noise->group_variations[group] : 0;
    vi_add_hyperparameter(list, scale);
  }
}

static double compute_scale_ratio(const vi_noise *noise, const vi_hyperparameter_values *values) {
  const vi_likelihood *likelihood = vi_get_likelihood(noise->family);
  const bool applies = likelihood->compute_scale_ratio && isnan(noise->hyper.tau);
  return applies ? likelihood->compute_scale_ratio(values) : 1;
}

vi_hyperparameter_values vi_compute_values(const vi_noise *noise, const vi_hyperparameter_list *list,
                                           const vi_theta *theta) {
  const vi_prior *prior = noise->hyper.prior;
  vi_hyperparameter_values values = {.lambda = 1, .nu = INFINITY, .typical_sigma = 1};
  vi_decode_theta(list, theta, &values);
  const double scale_ratio = compute_scale_ratio(noise, &values);
  for (size_t group = 0; group < noise->group_count; group++) {
    values.sigma[group] /= scale_ratio;
    values.typical_sigma *= pow(values.sigma[group], 1 / (double)noise->group_count);
  }
  if (vi_has_several_weights(prior))
    values.lambda = prior->ops->get_typical_precision(prior, &values);
  if (vi_is_lambda_tied(noise))
    values.lambda = noise->hyper.eta / vi_square(values.typical_sigma);
  values.eta = values.lambda * vi_square(values.typical_sigma);
  return values;
}

vi_theta vi_compute_theta(const vi_noise *noise, const vi_hyperparameter_list *list,
                          const vi_hyperparameter_values *values) {
  vi_hyperparameter_values adjusted = *values;
  for (size_t k = 0; k < vi_count_free(list, VI_PRIOR_WEIGHT); k++)
    vi_write_slot(&adjusted, vi_get_free(list, k)->slot, values->lambda * vi_get_free(list, k)->scale);
  /* The ratio is that of the shape as it is encoded, within the limits of a start. */
  const vi_theta shape_theta = vi_encode_theta(list, &adjusted);
  const vi_hyperparameter_values encoded = vi_compute_values(noise, list, &shape_theta);
  const double scale_ratio = compute_scale_ratio(noise, &encoded);
  for (size_t group = 0; group < noise->group_count; group++)
    adjusted.sigma[group] *= scale_ratio;
  return vi_encode_theta(list, &adjusted);
}

vi_hyperparameter_values vi_make_conjugate_values(double eta, double tau) {
  const double sigma = 1 / sqrt(tau);
  return (vi_hyperparameter_values){
      .lambda = eta * tau, .eta = eta, .nu = INFINITY, .sigma = {sigma}, .typical_sigma = sigma};
}

static void add_reported(vi_reported_hyperparameters *reported, const char *name, size_t slot, double fixed) {
  reported->items[reported->count++] = (vi_reported_hyperparameter){
      .name = name, .slot = slot, .fixed = fixed, .bijection = &vi_log_bijection};
}

/* A likelihood without a free scale reports sigma = 1, the factor on its own sd, and has no eta. */
vi_reported_hyperparameters vi_list_reported_hyperparameters(vi_pool *pool, const vi_noise *noise,
                                                             const char *const *group_names) {
  const vi_hyperpriors *hyper = &noise->hyper;
  const bool has_scale = vi_has_free_scale(vi_get_likelihood(noise->family));
  const bool has_several_weights = vi_has_several_weights(hyper->prior);
  vi_hyperparameter_list list;
  vi_reported_hyperparameters reported = {};
  vi_list_hyperparameters(noise, &list);
  add_reported(&reported, "sigma", VI_SLOT(typical_sigma), has_scale ? 1 / sqrt(hyper->tau) : 1);
  if (hyper->shows_weight && !has_several_weights)
    add_reported(&reported, "lambda", VI_SLOT(lambda), hyper->lambda);
  if (hyper->shows_weight && !has_several_weights && has_scale)
    add_reported(&reported, "eta", VI_SLOT(eta), hyper->eta);
  size_t group = 0;
  for (const vi_hyperparameter *item = list.items; item < list.items + list.count; item++) {
    const bool is_scale = item->effect == VI_NOISE_SCALE;
    if (item->slot == VI_SLOT(lambda) || (is_scale && noise->group_count == 1))
      continue;
    const char *name = is_scale ? vi_format_string(pool, "sigma(%s)", group_names[group++]) : item->name;
    reported.items[reported.count++] = (vi_reported_hyperparameter){
        .name = name, .slot = item->slot, .fixed = item->fixed, .bijection = item->bijection};
  }
  return reported;
}
