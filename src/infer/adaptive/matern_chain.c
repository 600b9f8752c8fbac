/* The Markov chain for a Matern process plus atoms, in non-centred form: x = mean(state) + sigma
 * deviation(state, deviates), where the deviates are standard normal under the compressed problem. The atom
 * chain moves the state, and preconditioned Crank-Nicolson steps move the deviates. */
#include "infer/adaptive/matern_model.h"

/* The sines of the angles by which the deviates rotate, if a correction can reject them. */
static const double DEVIATE_STEPS[] = {1, 0.5, 0.25};

typedef struct {
  vi_matern_model model;
  vi_atom_chain *atoms;
  vi_random random;
  vi_matrix deviates, proposed;
  double gamma; /* the variate behind sigma */
  double *x;
  /* The probability without atoms of each amplitude of each member that the initial search has prepared. */
  vi_matrix state_weights;
  double member_weights[VI_MEMBER_COUNT];
} matern_chain;

static bool propose(matern_chain *chain, vi_matrix deviates, double gamma, vi_correction correction) {
  vi_matern_model *model = &chain->model;
  const vi_atom_state state = vi_get_atom_state(chain->atoms);
  vi_draw_conditional(model, &state, (vi_deviate_source){.values = deviates.values});
  const double sigma = vi_convert_to_sigma(model->lattice.problem, model->conditional.misfit, gamma);
  for (size_t j = 0; j < model->x.rows; j++)
    chain->x[j] = VI_AT(model->x, j, 0) + sigma * VI_AT(model->x, j, 1);
  return correction.accept(correction.user, chain->x, sigma);
}

static void update_deviates(matern_chain *chain, double step, vi_correction correction) {
  const double gamma = vi_draw_gamma(&chain->random, chain->model.lattice.problem->row_count / 2);
  vi_draw_normals(&chain->random, chain->proposed.values, chain->proposed.rows);
  vi_scale_matrix(chain->proposed, step);
  vi_axpy(sqrt(1 - step * step), chain->deviates, chain->proposed);
  if (!propose(chain, chain->proposed, gamma, correction))
    return;
  vi_copy_matrix(chain->proposed, chain->deviates);
  chain->gamma = gamma;
}

/* A Gibbs step among the tabulated states, which joins members that are not neighbours. */
static void redraw_member(matern_chain *chain) {
  vi_atom_state state = vi_get_atom_state(chain->atoms);
  if (state.atom_count > 0 || VI_AT(chain->state_weights, state.amplitude, state.member) == 0)
    return;
  state.member = vi_draw_weighted_index(&chain->random, chain->member_weights, VI_MEMBER_COUNT, 1);
  state.amplitude = vi_draw_weighted_index(&chain->random, vi_get_column(chain->state_weights, state.member),
                                           VI_AMPLITUDE_COUNT, chain->member_weights[state.member]);
  vi_set_atom_state(chain->atoms, &state);
}

static vi_status sweep(vi_context *cx, void *state, bool, vi_correction correction) {
  matern_chain *chain = state;
  for (vi_atom_move move = 0; move <= VI_MOVE_COUNT; move++) {
    const vi_atom_state previous = vi_get_atom_state(chain->atoms);
    if (move < VI_MOVE_COUNT)
      VI_TRY(vi_move_atom_chain(cx, chain->atoms, move));
    else
      redraw_member(chain);
    if (!correction.accepts_all && !propose(chain, chain->deviates, chain->gamma, correction))
      vi_set_atom_state(chain->atoms, &previous);
  }
  for (size_t k = 0; k < (correction.accepts_all ? 1 : VI_COUNT(DEVIATE_STEPS)); k++)
    update_deviates(chain, DEVIATE_STEPS[k], correction);
  return VI_OK;
}

vi_status vi_create_matern_chain(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_random random, vi_compressed_chain *result) {
  matern_chain *chain = VI_NEW(pool, matern_chain, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_matern_model *model = &chain->model;
  VI_TRY(vi_create_matern_model(cx, pool, problem, model));
  chain->random = random;
  chain->gamma = problem->row_count / 2;
  chain->deviates = vi_allocate_zero_matrix(pool, vi_count_deviates(model), 1);
  chain->proposed = vi_allocate_matrix(pool, chain->deviates.rows, 1);
  chain->x = vi_allocate_doubles(pool, problem->matrix.cols);
  chain->state_weights = vi_allocate_matrix(pool, VI_AMPLITUDE_COUNT, VI_MEMBER_COUNT);
  VI_TRY(vi_allocate_deviations(cx, pool, 1, model));
  vi_tabulate_states(model, chain->state_weights);
  for (size_t member = 0; member < VI_MEMBER_COUNT; member++)
    for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++)
      chain->member_weights[member] += VI_AT(chain->state_weights, a, member);
  random.counter = UINT64_MAX / 2;
  *result = (vi_compressed_chain){
      .state = chain, .sweep = sweep, .sweep_operations = vi_count_round_operations(model)};
  return vi_create_atom_chain(cx, pool, &model->lattice, &model->dictionary, model->start, random,
                              &chain->atoms);
}
