/* The Laplace prior of `tv` and `sparse`: p(x) = (lambda / 2)^rank * product of t(r), where r = L x and
 * t(r) = exp(-lambda |r|). It is a Gaussian mixture with the variance w / lambda^2 and an exponential w. */
#include "model/prior.h"

static void compute_log_density(vi_factor_rows rows, const double *residual, const double *variance,
                                double *log_density) {
  const double lambda = rows.parameters->values.lambda;
  for (size_t i = 0; i < rows.count; i++)
    log_density[i] = -lambda * (variance ? sqrt(vi_square(residual[i]) + variance[i]) : fabs(residual[i]));
}

static void compute_gradient(vi_factor_rows rows, const double *residual, double *gradient) {
  for (size_t i = 0; i < rows.count; i++)
    gradient[i] = -copysign(rows.parameters->values.lambda, residual[i]);
}

/* A row that acts only on unknowns fixed at zero has no variance, and gets a flat site. */
static void update_vb_sites(vi_factor_rows rows, vi_site_arrays sites) {
  for (size_t i = 0; i < rows.count; i++) {
    const double magnitude = sqrt(vi_square(sites.residual[i]) + sites.variance[i]);
    sites.precision[i] = magnitude > 0 ? rows.parameters->values.lambda / magnitude : 0;
    sites.shift[i] = 0;
  }
}

static void tilt(vi_factor_rows rows, const vi_tilted_quadrature *, const vi_cavity *cavities,
                 vi_matched_site *tilts) {
  const double lambda = rows.parameters->values.lambda;
  for (size_t i = 0; i < rows.count; i++) {
    const vi_cavity cavity = cavities[i];
    tilts[i] = (vi_matched_site){};
    if (cavity.variance > 0)
      tilts[i] =
          vi_convert_moments(cavity, vi_compute_laplace_tilted_moments(cavity.mean, cavity.variance, lambda));
  }
}

/* 1 / w is inverse Gaussian, and is drawn by the method of Michael, Schucany and Haas. */
static void draw_latents(vi_factor_rows rows, const double *residual, vi_random *random,
                         vi_latent_arrays latents, double *) {
  vi_draw_normals(random, latents.w, rows.count);
  for (size_t i = 0; i < rows.count; i++) {
    const double magnitude = rows.parameters->values.lambda * fabs(residual[i]);
    const double half_square = vi_square(latents.w[i]) / 2;
    const double root = magnitude + half_square + sqrt(half_square * (2 * magnitude + half_square));
    const bool takes_larger_root = vi_draw_uniform(random) * (root + magnitude) <= root;
    latents.w[i] = takes_larger_root ? root : magnitude * magnitude / root;
  }
}

static void set_conditional_sites(vi_factor_rows rows, vi_latent_arrays latents, vi_site_arrays sites) {
  for (size_t i = 0; i < rows.count; i++) {
    sites.precision[i] = vi_square(rows.parameters->values.lambda) / latents.w[i];
    sites.shift[i] = 0;
  }
}

static vi_status compute_log_normaliser(vi_context *, const vi_prior *prior,
                                        const vi_hyperparameter_values *values, double *log_normaliser) {
  *log_normaliser = (double)prior->penalty.rank * log(values->lambda / 2);
  return VI_OK;
}

/* The prior is far wider at a jump than the Gaussian with its variance. */
static double get_min_precision(const vi_prior *, const vi_hyperparameter_values *values) {
  return vi_square(values->lambda) / 2 / 1000;
}

static const vi_latent_ops MIXTURE = {.draw_latents = draw_latents,
                                      .set_conditional_sites = set_conditional_sites};

static const vi_factor_ops FACTOR = {.traits = VI_LOG_CONCAVE,
                                     .compute_log_density = compute_log_density,
                                     .compute_gradient = compute_gradient,
                                     .update_vb_sites = update_vb_sites,
                                     .tilt = tilt,
                                     .mixture = &MIXTURE};

const vi_prior_ops vi_laplace_prior = {.factor = &FACTOR,
                                       .precision_coefficient = 0.5,
                                       .precision_exponent = 2,
                                       .compute_log_normaliser = compute_log_normaliser,
                                       .get_min_precision = get_min_precision};
