/* Azzalini's standard skew-t distribution, with the density
 *
 *   2 t_nu(u) T_(nu+1)(alpha u sqrt((nu + 1) / (nu + u^2))),
 *
 * where t and T are the Student-t density and distribution function. It is skew-normal for an infinite nu,
 * and symmetric for alpha = 0.
 *
 * Its latent-variable representation is u = delta z + sqrt(1 - delta^2) N / sqrt(w), with
 * delta = alpha / sqrt(1 + alpha^2), w ~ Gamma(nu / 2, nu / 2), z = |N'| / sqrt(w), and standard normal N,
 * N'. */
#ifndef VI_STATS_SKEW_T_H
#define VI_STATS_SKEW_T_H

#include "stats/random.h"

constexpr int VI_CDF_KNOTS = 81;

/* A function's value and first two derivatives at one point. */
typedef struct {
  double value, first_derivative, second_derivative;
} vi_jet;

/* Zero-initialise it, and then call vi_set_skew_t_parameters. */
typedef struct {
  double nu, alpha;
  double log_normaliser;      /* log t_nu(0) */
  double next_log_normaliser; /* log t_(nu+1)(0) */
  double mode;
  double table_nu; /* the nu for which log_cdf was tabulated */
  /* log T_(nu+1)(x) at knots uniform in asinh(x). Interpolation is ten times faster than the library call. */
  vi_jet log_cdf[VI_CDF_KNOTS];
} vi_skew_t;

/* Recomputes only the cached values that depend on a changed parameter. */
void vi_set_skew_t_parameters(vi_skew_t *distribution, double nu, double alpha);

/* Computes the jet of the log density at each u. */
void vi_compute_skew_t_jets(const vi_skew_t *distribution, const double *u, size_t count, vi_jet *jets);

/* Computes the variational lower bound on the expected log density for a normal of mean `u` and this
 * `variance`, maximised over the distribution of (z, w). If `variance` is nullptr, that is the log density.
 * `out` must not overlap the inputs. */
void vi_compute_skew_t_lower_bounds(const vi_skew_t *distribution, const double *u, const double *variance,
                                    size_t count, double *out);

/* E[w], E[w z] and E[z] under the distribution that maximises the bound. */
typedef struct {
  double w, wz, z;
} vi_latent_moments;
vi_latent_moments vi_compute_latent_moments(const vi_skew_t *distribution, double u, double variance);

/* Draws w and z conditional on each u. If alpha is 0, z is set to 0. */
void vi_draw_skew_t_latents(const vi_skew_t *distribution, vi_random *random, const double *u, size_t count,
                            double *w, double *z);

/* The mean is infinite if alpha is not 0 and nu <= 1. */
double vi_skew_t_mean(const vi_skew_t *distribution);
double vi_draw_skew_t(const vi_skew_t *distribution, vi_random *random);

#endif
