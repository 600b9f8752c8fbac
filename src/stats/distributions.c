/* Wrappers around the standalone Rmath library. It prints a warning for an invalid argument, so each wrapper
 * validates its arguments first. */
#include "stats/distributions.h"

#define MATHLIB_STANDALONE
#include <Rmath.h>

static bool is_probability(double p) { return p >= 0 && p <= 1; }

static bool is_valid_shape(double shape) { return shape > 0 && isfinite(shape); }

double vi_log_gamma(double x) { return x > 0 ? lgammafn(x) : NAN; }

double vi_student_cdf(double x, double dof) { return dof > 0 ? pt(x, dof, true, false) : NAN; }

double vi_student_log_cdf(double x, double dof) { return dof > 0 ? pt(x, dof, true, true) : NAN; }

double vi_student_log_density(double x, double dof) { return dof > 0 ? dt(x, dof, true) : NAN; }

double vi_student_quantile(double probability, double dof) {
  return dof > 0 && is_probability(probability) ? qt(probability, dof, true, false) : NAN;
}

double vi_student_quantile_from_log(double log_probability, double dof) {
  return dof > 0 && log_probability <= 0 ? qt(log_probability, dof, true, true) : NAN;
}

/* The Anderson-Darling series for the distribution function, with u_k = (4k + 1)^2 / (16 x):
 *
 *   F(x) = 1 / (pi sqrt(x)) sum_k |binomial(-1/2, k)| sqrt(4k + 1) exp(-u_k) K_(1/4)(u_k).
 *
 * The number of significant terms grows with x, so the sum runs until u_k = 20. Above x = 10, 1 - F < 1e-22.
 */
double vi_cramer_von_mises_p_value(double statistic) {
  if (statistic >= 10)
    return 0;
  if (!(statistic > 0))
    return statistic == 0 ? 1 : NAN;
  double sum = 0;
  double binomial = 1;
  double workspace[1];
  for (int k = 0; (4 * k + 1) * (4 * k + 1) < 320 * statistic; k++) {
    const double m = 4 * k + 1;
    const double u = m * m / (16 * statistic);
    sum += binomial * sqrt(m) * exp(-u) * bessel_k_ex(u, 0.25, 1, workspace);
    binomial *= (k + 0.5) / (k + 1);
  }
  return fmax(1 - sum / (M_PI * sqrt(statistic)), 0);
}

double vi_gamma_cdf(double x, double shape) {
  return is_valid_shape(shape) ? pgamma(x, shape, 1, true, false) : NAN;
}

double vi_gamma_density(double x, double shape) {
  return is_valid_shape(shape) ? dgamma(x, shape, 1, false) : NAN;
}

double vi_gamma_quantile(double probability, double shape) {
  return is_valid_shape(shape) && is_probability(probability) ? qgamma(probability, shape, 1, true, false)
                                                              : NAN;
}

/* Gamma(shape + power) / Gamma(shape), through the beta function, which avoids cancellation at large shapes.
 */
double vi_gamma_moment(double power, double shape) {
  if (power == 0)
    return 1;
  if (!is_valid_shape(shape) || shape + power <= 0)
    return INFINITY;
  if (power > 0)
    return exp(lgammafn(power) - lbeta(shape, power));
  return exp(lbeta(shape + power, -power) - lgammafn(-power));
}

double vi_gamma_ratio_quantile(double probability, double numerator_shape, double denominator_shape) {
  if (!is_valid_shape(numerator_shape) || !is_valid_shape(denominator_shape) || !is_probability(probability))
    return NAN;
  /* Rmath's qf treats more than 4e5 degrees of freedom as infinite, so use the odds of a beta variable. */
  const double beta = qbeta(probability, numerator_shape, denominator_shape, true, false);
  const double complement =
      beta < 0.5 ? 1 - beta : qbeta(probability, denominator_shape, numerator_shape, false, false);
  return beta / complement * (denominator_shape / numerator_shape);
}
