#include "infer/fit.h"

#include <math.h>

vi_fit vi_init_fit(vi_pool *pool) {
  return (vi_fit){.pool = pool, .min_required_eta = INFINITY, .log_evidence = NAN, .converged = true};
}

void vi_append_hyperparameter_summary(vi_fit *fit, vi_summary summary) {
  vi_summary *hypers = vi_reserve_capacity(fit->pool, fit->hypers, fit->hyper_count + 1, sizeof *hypers);
  if (!hypers)
    return;
  fit->hypers = hypers;
  hypers[fit->hyper_count++] = summary;
}

vi_summary vi_make_point_summary(const char *name, double value, bool is_fixed) {
  const double limit = is_fixed ? value : NAN;
  return (vi_summary){
      .name = name, .mean = value, .sd = is_fixed ? 0 : NAN, .lower = limit, .median = value, .upper = limit};
}

void vi_append_point_summaries(vi_fit *fit, const vi_hyperpriors *hyper, double eta, double tau) {
  vi_append_hyperparameter_summary(fit, vi_make_point_summary("sigma", 1 / sqrt(tau), !isnan(hyper->tau)));
  if (!hyper->shows_weight)
    return;
  vi_append_hyperparameter_summary(fit, vi_make_point_summary("lambda", eta * tau, !isnan(hyper->lambda)));
  vi_append_hyperparameter_summary(fit, vi_make_point_summary("eta", eta, !isnan(hyper->eta)));
}

void vi_warn_of_eta_limit(vi_fit *fit, vi_eta_limit limit) {
  static const char *const MESSAGES[] = {
      [VI_LIMIT_NO_SIGNAL] = "no signal was found beyond the prior's null space: eta is at its upper limit",
      [VI_LIMIT_EXACT_FIT] =
          ("these data do not determine the noise level: they can be fitted exactly, and eta is at its "
           "lower limit; give --sigma if it is known"),
      [VI_LIMIT_ROUNDING] = ("eta is at its lower limit, below which it is lost in rounding, so sigma is "
                             "only an upper bound on the noise"),
      [VI_LIMIT_SOLVER] = ("eta is the lowest that the iterations reach, so the noise may be less than "
                           "sigma, and the solution smoother than it need be; raise --max-iter to go lower")};
  fit->has_no_signal = fit->has_no_signal || limit == VI_LIMIT_NO_SIGNAL;
  vi_append_warning(fit->pool, &fit->warnings, "%s", MESSAGES[limit]);
}

void vi_record_sweep(vi_fit *fit, vi_sweep sweep) {
  vi_sweep *history = vi_reserve_capacity(fit->pool, fit->history, fit->iterations + 1, sizeof *history);
  if (!history)
    return;
  fit->history = history;
  history[fit->iterations++] = sweep;
}
