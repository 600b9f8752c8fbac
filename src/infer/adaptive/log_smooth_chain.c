/* The Markov chain for log-smooth. Each member keeps a state, which Hamiltonian Monte Carlo moves under that
 * member's exact posterior. A sweep proposes a member by the weights of the model average (the product-space
 * method of Carlin and Chib). */
#include "infer/adaptive/log_smooth.h"

#include <string.h>

static constexpr int INITIAL_TRAJECTORY_COUNT = 40;
static constexpr int MAX_STEP_COUNT = 64;
static constexpr double INITIAL_STEP_SIZE = 0.1;
static constexpr double TARGET_ACCEPTANCE = 0.8;
static constexpr double MAX_DURATION = 3; /* a unit Gaussian has the period 2 pi */

typedef struct {
  vi_gauss_newton *solver; /* nullptr until the member is first proposed */
  double *theta;
  double step_size, tuning_count;
} member_state;

typedef struct {
  vi_pool *pool;
  const vi_compressed_problem *problem;
  vi_model_average average;
  vi_random random;
  member_state *members;
  size_t current;
  double *x, *previous_theta;
} log_smooth_chain;

/* The step size is jittered, because the curvature varies by orders of magnitude. Returns the misfit. */
static double run_trajectory(log_smooth_chain *chain, member_state *member, bool tuning) {
  vi_trajectory trajectory = {.step_size = member->step_size * exp(-1.5 * vi_draw_uniform(&chain->random))};
  const double duration = MAX_DURATION * vi_draw_uniform(&chain->random);
  trajectory.step_count = (int)fmin(ceil(duration / trajectory.step_size), MAX_STEP_COUNT);
  const double misfit =
      vi_run_positive_trajectory(member->solver, &trajectory, &chain->random, member->theta, chain->x);
  if (tuning)
    member->step_size *= exp(2 * (trajectory.acceptance - TARGET_ACCEPTANCE) / sqrt(++member->tuning_count));
  return misfit;
}

static vi_status prepare_member(vi_context *cx, log_smooth_chain *chain, size_t index) {
  member_state *member = &chain->members[index];
  const vi_positive_model *model = &chain->average.models[index];
  if (member->solver)
    return VI_OK;
  member->theta = vi_clone_matrix(chain->pool, vi_as_column(model->mode, model->size)).values;
  member->step_size = INITIAL_STEP_SIZE;
  VI_TRY(vi_create_gauss_newton(cx, chain->pool, chain->problem, &member->solver));
  vi_prepare_positive_metric(member->solver, model);
  for (int k = 0; k < INITIAL_TRAJECTORY_COUNT; k++)
    run_trajectory(chain, member, true);
  return VI_OK;
}

/* The correction tests the change of member, or the trajectory if the member is the current one. */
static vi_status update_member(vi_context *cx, log_smooth_chain *chain, size_t index, bool tuning,
                               vi_correction correction) {
  member_state *member = &chain->members[index];
  const size_t byte_count = chain->average.models[index].size * sizeof *member->theta;
  VI_TRY(prepare_member(cx, chain, index));
  memcpy(chain->previous_theta, member->theta, byte_count);
  const double misfit = run_trajectory(chain, member, tuning);
  const double gamma = vi_draw_gamma(&chain->random, chain->problem->row_count / 2);
  if (correction.accept(correction.user, chain->x, vi_convert_to_sigma(chain->problem, misfit, gamma)))
    chain->current = index;
  else if (index == chain->current)
    memcpy(member->theta, chain->previous_theta, byte_count);
  return VI_OK;
}

static vi_status sweep(vi_context *cx, void *state, bool tuning, vi_correction correction) {
  log_smooth_chain *chain = state;
  const size_t index =
      vi_draw_weighted_index(&chain->random, chain->average.weights, chain->average.count, 1);
  VI_TRY(update_member(cx, chain, index, tuning, correction));
  return correction.accepts_all ? VI_OK : update_member(cx, chain, chain->current, tuning, correction);
}

vi_status vi_create_log_smooth_chain(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                     vi_random random, vi_compressed_chain *result) {
  log_smooth_chain *chain = VI_NEW(pool, log_smooth_chain, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *chain = (log_smooth_chain){.pool = pool, .problem = problem, .random = random};
  VI_TRY(vi_fit_model_average(cx, pool, problem, &chain->average));
  const size_t size = problem->matrix.cols;
  chain->members = VI_NEW(pool, member_state, chain->average.count);
  chain->current = (size_t)(chain->average.best - chain->average.models);
  chain->x = vi_allocate_doubles(pool, size);
  chain->previous_theta = vi_allocate_doubles(pool, size);
  *result = (vi_compressed_chain){.state = chain,
                                  .sweep = sweep,
                                  .sweep_operations = MAX_STEP_COUNT * (double)size *
                                                      (double)(2 * size + 4 * problem->matrix.rows + 100)};
  return vi_check_allocation(cx, pool);
}
