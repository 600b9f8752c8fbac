/* Rate-limits the calls of a problem's progress monitor, and estimates the remaining time of a stage. */
#include "api/problem.h"

#include <math.h>
#include <omp.h>

static bool call_monitor_if_due(void *state, const char *stage, double progress) {
  vi_rate_limiter *pacer = state;
  const double now = omp_get_wtime();
  if (stage != pacer->stage || progress < pacer->done) {
    pacer->stage = stage;
    pacer->since = now;
    pacer->first_done = progress;
  }
  pacer->done = progress;
  if (now < pacer->next_call)
    return true;
  const bool should_continue = pacer->monitor(pacer->user, stage, progress);
  pacer->next_call = omp_get_wtime() + pacer->min_interval;
  return should_continue;
}

vi_context vi_make_problem_context(const vi_problem *problem, vi_error *error) {
  const double requested_threads = problem->options.threads;
  return (vi_context){.error = error,
                      .max_threads = isnan(requested_threads) ? (size_t)omp_get_max_threads()
                                                              : (size_t)requested_threads,
                      .monitor = problem->rate_limiter->monitor ? call_monitor_if_due : nullptr,
                      .monitor_user = problem->rate_limiter,
                      .allreduce = problem->ranks.reduce,
                      .allreduce_user = problem->ranks.user,
                      .first_row = problem->ranks.shares[VI_DATA_ROWS].first};
}

void vi_set_monitor(vi_problem *problem, vi_monitor monitor, void *user) {
  problem->rate_limiter->monitor = monitor;
  problem->rate_limiter->user = user;
}

void vi_pace_monitor(vi_problem *problem, double seconds) {
  problem->rate_limiter->min_interval = seconds;
  problem->rate_limiter->next_call = omp_get_wtime() + seconds;
}

double vi_seconds_left(const vi_problem *problem) {
  const vi_rate_limiter *pacer = problem->rate_limiter;
  if (!(pacer->done > pacer->first_done))
    return NAN;
  const double elapsed = omp_get_wtime() - pacer->since;
  return elapsed * (1 - pacer->done) / (pacer->done - pacer->first_done);
}
