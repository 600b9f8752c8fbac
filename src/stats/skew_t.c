/* The skew-t log density, its derivatives, its mean-field lower bound, and sampling:
 *
 *   log f(u) = log 2 + log t_nu(u) + log T_(nu+1)(x),   x = alpha u sqrt((nu + 1) / (nu + u^2)).
 *
 * log T_(nu+1) is evaluated by quintic Hermite interpolation in asinh(x). */
#include "stats/skew_t.h"

#include "base/vector_math.h"
#include "stats/distributions.h"

static constexpr double KNOT_SPACING = 0.175;
static constexpr double CENTRE_KNOT = (VI_CDF_KNOTS - 1) / 2.0;
static constexpr int BATCH_SIZE = 64;

double vi_noise_log_density(double error, double sigma, double alpha, double nu) {
  const double u = error / sigma;
  const double tail_factor = isinf(nu) ? 1 : sqrt((nu + 1) / (nu + u * u));
  return log(2 / sigma) + vi_student_log_density(u, nu) + vi_student_log_cdf(alpha * u * tail_factor, nu + 1);
}

/* With r = t(x) / T(x), (log T)' = r and (log T)'' = -r (r - (log t)'). */
static vi_jet make_log_cdf_jet(double x, double log_cdf, double ratio, double dof) {
  const double negative_score = isinf(dof) ? x : (dof + 1) * x / (dof + x * x);
  return (vi_jet){
      .value = log_cdf, .first_derivative = ratio, .second_derivative = -ratio * (ratio + negative_score)};
}

static vi_jet compute_exact_log_cdf(double x, double dof) {
  const double log_cdf = vi_student_log_cdf(x, dof);
  /* Far in the normal tail, log t - log T cancels, so use the asymptotic expansion. */
  if (isinf(dof) && x < -500)
    return (vi_jet){.value = log_cdf, .first_derivative = -x - 1 / x, .second_derivative = -1};
  return make_log_cdf_jet(x, log_cdf, exp(vi_student_log_density(x, dof) - log_cdf), dof);
}

/* Converts the derivatives from x to the knot index, by the chain rule. */
static void set_knot(vi_skew_t *distribution, size_t k, double x, vi_jet jet) {
  const double dx_dk = sqrt(1 + x * x) * KNOT_SPACING;
  distribution->log_cdf[k] =
      (vi_jet){.value = jet.value,
               .first_derivative = jet.first_derivative * dx_dk,
               .second_derivative = jet.second_derivative * dx_dk * dx_dk +
                                    jet.first_derivative * x * KNOT_SPACING * KNOT_SPACING};
}

/* The upper half follows from T(-x) = 1 - T(x). */
static void tabulate_log_cdf(vi_skew_t *distribution) {
  const double dof = distribution->nu + 1;
  for (size_t k = 0; k <= VI_CDF_KNOTS / 2; k++) {
    const double x = sinh(((double)k - CENTRE_KNOT) * KNOT_SPACING);
    const vi_jet lower = compute_exact_log_cdf(x, dof);
    const double probability = exp(lower.value);
    const double upper_ratio = lower.first_derivative * probability / (1 - probability);
    set_knot(distribution, k, x, lower);
    set_knot(distribution, VI_CDF_KNOTS - 1 - k, -x,
             make_log_cdf_jet(-x, log1p(-probability), upper_ratio, dof));
  }
  distribution->table_nu = distribution->nu;
}

/* The caller supplies hypotenuse = sqrt(1 + x^2) and abs_asinh = asinh |x|, from a vectorised loop. */
VI_INLINE vi_jet interpolate_log_cdf(const vi_skew_t *distribution, double x, double hypotenuse,
                                     double abs_asinh) {
  const double position = copysign(abs_asinh, x) * (1 / KNOT_SPACING) + CENTRE_KNOT;
  if (!(position >= 0 && position < VI_CDF_KNOTS - 1))
    return compute_exact_log_cdf(x, distribution->nu + 1);
  const vi_jet *left = &distribution->log_cdf[(int)position];
  const vi_jet *right = left + 1;
  const double t = position - (int)position;
  /* c0 to c2 match the left knot, and c3 to c5 remove the residuals r0 to r2 at the right knot. */
  const double c0 = left->value;
  const double c1 = left->first_derivative;
  const double twice_c2 = left->second_derivative;
  const double r0 = right->value - c0 - c1 - twice_c2 / 2;
  const double r1 = right->first_derivative - c1 - twice_c2;
  const double r2 = (right->second_derivative - twice_c2) / 2;
  const double c3 = 10 * r0 - 4 * r1 + r2;
  const double c4 = 7 * r1 - 15 * r0 - 2 * r2;
  const double c5 = r0 - c3 - c4;
  const double dt_dx = 1 / (KNOT_SPACING * hypotenuse);
  const double first = c1 + t * (twice_c2 + t * (3 * c3 + t * (4 * c4 + t * 5 * c5)));
  const double second = twice_c2 + t * (6 * c3 + t * (12 * c4 + t * 20 * c5));
  return (vi_jet){.value = c0 + t * (c1 + t * (twice_c2 / 2 + t * (c3 + t * (c4 + t * c5)))),
                  .first_derivative = first * dt_dx,
                  .second_derivative =
                      (second - first * KNOT_SPACING * KNOT_SPACING * x * dt_dx) * dt_dx * dt_dx};
}

/* Returns t_(nu+1)(x) / T_(nu+1)(x). If alpha is 0 there is no table, and x is 0. */
static double compute_inverse_mills_ratio(const vi_skew_t *distribution, double x) {
  if (distribution->alpha == 0)
    return 2 * exp(distribution->next_log_normaliser);
  const double hypotenuse = sqrt(1 + x * x);
  return interpolate_log_cdf(distribution, x, hypotenuse, log(fabs(x) + hypotenuse)).first_derivative;
}

/* The logarithms and square roots have loops of their own, which vectorise. The table lookups do not. */
VI_VECTORISED static void compute_jet_batch(const vi_skew_t *distribution, const double *u, size_t count,
                                            vi_jet *jets) {
  const double alpha = distribution->alpha;
  const double inverse_nu = 1 / distribution->nu;
  const double exponent = (distribution->nu + 1) / 2;
  double q[BATCH_SIZE], log_q[BATCH_SIZE]; /* q = nu / (nu + u^2) */
  double x_over_u[BATCH_SIZE], hypotenuse[BATCH_SIZE], abs_asinh[BATCH_SIZE];
#pragma omp simd
  for (size_t i = 0; i < count; i++) {
    q[i] = 1 / (1 + u[i] * u[i] * inverse_nu);
    log_q[i] = log(q[i]);
  }
  for (size_t i = 0; i < count; i++) {
    const double w = (1 + inverse_nu) * q[i];
    const double log_kernel = inverse_nu == 0 ? -u[i] * u[i] / 2 : exponent * log_q[i];
    jets[i] = (vi_jet){.value = distribution->log_normaliser + log_kernel,
                       .first_derivative = -w * u[i],
                       .second_derivative = -w * (2 * q[i] - 1)};
  }
  if (alpha == 0)
    return;
#pragma omp simd
  for (size_t i = 0; i < count; i++) {
    x_over_u[i] = alpha * sqrt((1 + inverse_nu) * q[i]);
    hypotenuse[i] = sqrt(1 + vi_square(x_over_u[i] * u[i]));
    abs_asinh[i] = log(fabs(x_over_u[i] * u[i]) + hypotenuse[i]);
  }
  for (size_t i = 0; i < count; i++) {
    const vi_jet log_cdf = interpolate_log_cdf(distribution, x_over_u[i] * u[i], hypotenuse[i], abs_asinh[i]);
    const double dx_du = x_over_u[i] * q[i];
    jets[i].value += M_LN2 + log_cdf.value;
    jets[i].first_derivative += log_cdf.first_derivative * dx_du;
    jets[i].second_derivative +=
        dx_du * (log_cdf.second_derivative * dx_du - 3 * log_cdf.first_derivative * u[i] * q[i] * inverse_nu);
  }
}

void vi_compute_skew_t_jets(const vi_skew_t *distribution, const double *u, size_t count, vi_jet *jets) {
  for (size_t first = 0; first < count; first += BATCH_SIZE)
    compute_jet_batch(distribution, u + first, vi_min(BATCH_SIZE, count - first), jets + first);
}

/* Newton's method with a bisection safeguard. The mode lies between 0 and sign(alpha). */
static double find_mode(const vi_skew_t *distribution) {
  constexpr int MAX_ITERATIONS = 60;
  double lower = distribution->alpha > 0 ? 0 : -1;
  double upper = lower + 1;
  double u = distribution->alpha / (1.3 + vi_square(distribution->alpha));
  for (int iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
    vi_jet jet;
    vi_compute_skew_t_jets(distribution, &u, 1, &jet);
    const double next = u - jet.first_derivative / jet.second_derivative;
    if (fabs(next - u) < 1e-8)
      return next;
    if (jet.first_derivative > 0)
      lower = u;
    else
      upper = u;
    u = next > lower && next < upper ? next : (lower + upper) / 2;
  }
  return u;
}

void vi_set_skew_t_parameters(vi_skew_t *distribution, double nu, double alpha) {
  if (nu == distribution->nu && alpha == distribution->alpha)
    return;
  if (nu != distribution->nu) {
    distribution->log_normaliser = vi_student_log_density(0, nu);
    distribution->next_log_normaliser = vi_student_log_density(0, nu + 1);
  }
  distribution->nu = nu;
  distribution->alpha = alpha;
  if (alpha != 0 && distribution->table_nu != nu)
    tabulate_log_cdf(distribution);
  distribution->mode = alpha == 0 ? 0 : find_mode(distribution);
}

/* With Q = u^2 + variance (1 + alpha^2) and x = alpha u sqrt((nu + 1) / (nu + Q)), the bound is
 * log(2 t_nu(sqrt(Q)) T_(nu+1)(x)). */
VI_VECTORISED static void compute_lower_bound_batch(const vi_skew_t *distribution, const double *u,
                                                    const double *variance, size_t count, double *out) {
  const double nu = distribution->nu;
  const double alpha = distribution->alpha;
  const double log_normaliser = distribution->log_normaliser;
  const double conditional_precision = 1 + alpha * alpha;
  const double inverse_nu = 1 / nu;
  const double exponent = (nu + 1) / 2;
  double quadratic_form[BATCH_SIZE], x[BATCH_SIZE], hypotenuse[BATCH_SIZE], abs_asinh[BATCH_SIZE];
  for (size_t i = 0; i < count; i++)
    quadratic_form[i] = u[i] * u[i] + (variance ? variance[i] * conditional_precision : 0);
  if (isinf(nu)) {
    for (size_t i = 0; i < count; i++)
      out[i] = log_normaliser - quadratic_form[i] / 2;
  } else {
#pragma omp simd
    for (size_t i = 0; i < count; i++)
      out[i] = log_normaliser - exponent * log(1 + quadratic_form[i] * inverse_nu);
  }
  if (alpha == 0)
    return;
#pragma omp simd
  for (size_t i = 0; i < count; i++) {
    x[i] = alpha * u[i] * sqrt((1 + inverse_nu) / (1 + quadratic_form[i] * inverse_nu));
    hypotenuse[i] = sqrt(1 + x[i] * x[i]);
    abs_asinh[i] = log(fabs(x[i]) + hypotenuse[i]);
  }
  for (size_t i = 0; i < count; i++)
    out[i] += M_LN2 + interpolate_log_cdf(distribution, x[i], hypotenuse[i], abs_asinh[i]).value;
}

void vi_compute_skew_t_lower_bounds(const vi_skew_t *distribution, const double *u, const double *variance,
                                    size_t count, double *out) {
  for (size_t first = 0; first < count; first += BATCH_SIZE)
    compute_lower_bound_batch(distribution, u + first, variance ? variance + first : nullptr,
                              vi_min(BATCH_SIZE, count - first), out + first);
}

/* Given u, z is a Student-t truncated to z > 0. The T_(nu+3) in E[w] is reduced to T_(nu+1) by the recurrence
 * in the degrees of freedom. */
vi_latent_moments vi_compute_latent_moments(const vi_skew_t *distribution, double u, double variance) {
  const double inverse_nu = 1 / distribution->nu;
  const double conditional_precision = 1 + vi_square(distribution->alpha);
  const double conditional_sd = 1 / sqrt(conditional_precision);
  const double quadratic_form = u * u + variance * conditional_precision;
  const double inverse_scale = sqrt((1 + inverse_nu) / (1 + quadratic_form * inverse_nu));
  const double x = inverse_scale * distribution->alpha * u;
  const double ratio = compute_inverse_mills_ratio(distribution, x);
  const double location = distribution->alpha * conditional_sd * u;
  const double w = inverse_scale * inverse_scale * fmax(1 + x * ratio / (distribution->nu + 1), 1e-6);
  return (vi_latent_moments){.w = w,
                             .wz = w * location + conditional_sd * inverse_scale * ratio,
                             .z = location +
                                  conditional_sd / inverse_scale * ratio * (1 + (1 + x * x) * inverse_nu)};
}

/* Given u, z is delta u plus a scaled Student-t with nu + 1 degrees of freedom, truncated to z > 0. `student`
 * is the first trial for rejection sampling. Inversion takes over if the acceptance rate is low. */
static double draw_truncated_latent(const vi_skew_t *distribution, vi_random *random, double u,
                                    double student) {
  constexpr int MAX_REJECTIONS = 8;
  const double nu = distribution->nu;
  const double scale = sqrt((1 + u * u / nu) / (1 + 1 / nu));
  const double x = distribution->alpha * u / scale;
  for (int attempt = 0; student < -x && x > -1 && attempt < MAX_REJECTIONS; attempt++) {
    student = vi_draw_normal(random);
    if (!isinf(nu))
      student /= sqrt(2 * vi_draw_gamma(random, (nu + 1) / 2) / (nu + 1));
  }
  if (student < -x) {
    const double log_probability = vi_student_log_cdf(x, nu + 1) + log(vi_draw_uniform(random));
    student = -vi_student_quantile_from_log(log_probability, nu + 1);
  }
  return fmax(x + student, 0) * scale / sqrt(1 + vi_square(distribution->alpha));
}

void vi_draw_skew_t_latents(const vi_skew_t *distribution, vi_random *random, const double *u, size_t count,
                            double *w, double *z) {
  const double nu = distribution->nu;
  const double conditional_precision = 1 + vi_square(distribution->alpha);
  const double delta = distribution->alpha / sqrt(conditional_precision);
  if (isinf(nu))
    vi_fill_matrix(vi_as_column(w, count), 1);
  else
    vi_draw_gammas(random, (nu + 1) / 2, w, count);
  if (distribution->alpha == 0) {
    vi_fill_matrix(vi_as_column(z, count), 0);
  } else {
    /* The Gamma variates in w are used up in the Student-t trials, so w is drawn again afterwards. */
    vi_draw_normals(random, z, count);
    for (size_t i = 0; i < count; i++) {
      const double student = isinf(nu) ? z[i] : z[i] * sqrt((nu + 1) / (2 * w[i]));
      z[i] = draw_truncated_latent(distribution, random, u[i], student);
    }
    if (!isinf(nu))
      vi_draw_gammas(random, nu / 2 + 1, w, count);
  }
  if (isinf(nu))
    return;
  for (size_t i = 0; i < count; i++)
    w[i] *= 2 / (nu + z[i] * z[i] + conditional_precision * vi_square(u[i] - delta * z[i]));
}

/* delta sqrt(2 / pi) E[w^(-1/2)]. */
double vi_skew_t_mean(const vi_skew_t *distribution) {
  const double nu = distribution->nu;
  if (distribution->alpha == 0)
    return 0;
  const double mean_scale = isinf(nu) ? 1 : sqrt(nu / 2) * vi_gamma_moment(-0.5, nu / 2);
  const double delta = distribution->alpha / sqrt(1 + vi_square(distribution->alpha));
  return delta * sqrt(2 / M_PI) * mean_scale;
}

double vi_draw_skew_t(const vi_skew_t *distribution, vi_random *random) {
  const double nu = distribution->nu;
  double normal[2];
  vi_draw_normals(random, normal, 2);
  const double w = isinf(nu) ? 1 : vi_draw_gamma(random, nu / 2) / (nu / 2);
  return (distribution->alpha * fabs(normal[0]) + normal[1]) / sqrt((1 + vi_square(distribution->alpha)) * w);
}
