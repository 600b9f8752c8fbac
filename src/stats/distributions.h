/* Standard distributions. A Student-t with infinite `dof` is the standard normal. Invalid arguments give NaN.
 */
#ifndef VI_STATS_DISTRIBUTIONS_H
#define VI_STATS_DISTRIBUTIONS_H

double vi_log_gamma(double x);

double vi_student_cdf(double x, double dof);
double vi_student_log_cdf(double x, double dof);
double vi_student_log_density(double x, double dof);
double vi_student_quantile(double probability, double dof);

/* Takes the log of the probability, for tails in which the probability itself underflows. */
double vi_student_quantile_from_log(double log_probability, double dof);

/* The probability that the integral of a squared Brownian bridge exceeds `statistic`. */
double vi_cramer_von_mises_p_value(double statistic);

/* Gamma(shape, rate 1). */
double vi_gamma_cdf(double x, double shape);
double vi_gamma_density(double x, double shape);
double vi_gamma_quantile(double probability, double shape);

/* E[X^power] for X ~ Gamma(shape, rate 1), or infinity if that moment does not exist. */
double vi_gamma_moment(double power, double shape);

/* The quantile of the ratio of two independent Gamma variables with mean 1, which is F-distributed. */
double vi_gamma_ratio_quantile(double probability, double numerator_shape, double denominator_shape);

#endif
