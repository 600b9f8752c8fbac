/* Adaptive Metropolis-Hastings for one coordinate x, with two proposals:
 *
 *   random walk:    x + step_size (+-0.95 + 0.3 N),   the Bactrian kernel of Yang and Rodriguez;
 *   independence:   location + scale T,               with T a Student-t variable.
 *
 * The Bactrian kernel avoids small steps. Its step size is tuned by the Robbins-Monro iteration. */
#include "stats/metropolis.h"

#include <math.h>

static constexpr double PROPOSAL_DOF = 4;
static constexpr double TARGET_ACCEPTANCE = 0.3;

vi_adaptive_proposal vi_init_adaptive_proposal(double location, double scale) {
  return (vi_adaptive_proposal){
      .step_size = 2 * scale, .location = location, .scale = scale, .sample_count = 10};
}

/* Of the independence proposal, up to a constant. */
static double compute_proposal_log_density(const vi_adaptive_proposal *kernel, double x) {
  const double z = (x - kernel->location) / kernel->scale;
  return -(PROPOSAL_DOF + 1) / 2 * log1p(vi_square(z) / PROPOSAL_DOF);
}

vi_proposal vi_draw_proposal(const vi_adaptive_proposal *kernel, vi_random *random, double current,
                             bool is_independent) {
  double normal[2];
  vi_draw_normals(random, normal, 2);
  if (!is_independent) {
    const double bactrian = copysign(0.95, normal[0]) + 0.3 * normal[1];
    return (vi_proposal){.value = current + kernel->step_size * bactrian};
  }
  const double chi_squared = 2 * vi_draw_gamma(random, PROPOSAL_DOF / 2);
  const double proposed = kernel->location + kernel->scale * normal[0] * sqrt(PROPOSAL_DOF / chi_squared);
  const double log_ratio =
      compute_proposal_log_density(kernel, current) - compute_proposal_log_density(kernel, proposed);
  return (vi_proposal){.value = proposed, .log_hastings_ratio = log_ratio, .is_independent = true};
}

double vi_compute_acceptance_probability(double log_ratio) {
  if (isnan(log_ratio))
    return 0;
  return log_ratio >= 0 ? 1 : exp(log_ratio);
}

/* The running moments have a learning rate of about 2 / n, which discounts the early warm-up draws. */
void vi_adapt_proposal(vi_adaptive_proposal *kernel, vi_proposal proposal, double acceptance_probability,
                       double current) {
  kernel->sample_count++;
  const double rate = 2 / (kernel->sample_count + 10);
  const double deviation = current - kernel->location;
  kernel->location += rate * deviation;
  kernel->scale = sqrt((1 - rate) * (vi_square(kernel->scale) + rate * deviation * deviation));
  if (!proposal.is_independent)
    kernel->step_size *= exp((acceptance_probability - TARGET_ACCEPTANCE) * 3 / sqrt(kernel->sample_count));
}
