/* The default inference for a Matern process plus atoms: a sample of states, and antithetic draws from the
 * Student-t posterior of each. */
#include "base/text.h"
#include "infer/adaptive/matern_model.h"
#include "stats/psis.h"

/* Without atoms the states are a systematic sample of their exact posterior, so fewer suffice. */
static constexpr size_t MAX_CHAIN_STATE_COUNT = 256;
static constexpr size_t ENUMERATED_STATE_COUNT = 64;
static constexpr size_t DEFAULT_DRAW_COUNT = 1024;

/* The chain is lengthened by this factor while the R-hat of some unknown, between SEGMENT_COUNT parts of the
 * chain, exceeds the limit, and its predicted cost stays within the budget. */
static constexpr size_t INITIAL_ROUND_COUNT = 32;
static constexpr size_t LENGTHENING_FACTOR = 4;
static constexpr size_t SEGMENT_COUNT = 4;
static constexpr double MAX_R_HAT = 1.1;
static constexpr double CHAIN_OPERATION_BUDGET = 5e9;
static constexpr double MEMBER_OPERATION_BUDGET = 5e8;

static vi_status draw_from_states(vi_context *cx, vi_pool *pool, vi_matern_model *s,
                                  const vi_atom_sample *sample, vi_compressed_posterior *posterior) {
  const vi_compressed_problem *problem = s->lattice.problem;
  const size_t pair_count =
      (vi_max(problem->min_draw_count, DEFAULT_DRAW_COUNT) - 1) / (2 * sample->count) + 1;
  posterior->draws = vi_allocate_matrix(pool, problem->matrix.cols, 2 * pair_count * sample->count);
  posterior->sigma = vi_allocate_doubles(pool, posterior->draws.cols);
  VI_TRY(vi_allocate_deviations(cx, pool, pair_count, s));
  for (size_t index = 0, draw = 0; index < sample->count; index++) {
    vi_random random = {.seed = problem->seed, .family = VI_STREAM_CHAINS, .stream = index};
    vi_draw_conditional(s, &sample->states[index], (vi_deviate_source){.random = &random});
    for (size_t pair = 1; pair <= pair_count; pair++, draw += 2) {
      const double gamma = vi_draw_gamma(&random, problem->row_count / 2);
      const double sigma = vi_convert_to_sigma(problem, s->conditional.misfit, gamma);
      posterior->sigma[draw] = posterior->sigma[draw + 1] = sigma;
      for (size_t j = 0; j < s->x.rows; j++) {
        vi_get_column(posterior->draws, draw)[j] = s->x.values[j] + sigma * vi_get_column(s->x, pair)[j];
        vi_get_column(posterior->draws, draw + 1)[j] = s->x.values[j] - sigma * vi_get_column(s->x, pair)[j];
      }
    }
  }
  return VI_OK;
}

/* Resamples the posterior without atoms. */
static vi_status enumerate_states(vi_context *cx, const vi_matern_model *model, vi_atom_sample *sample) {
  VI_SCRATCH(scratch);
  const vi_matrix weights = vi_allocate_matrix(&scratch, VI_AMPLITUDE_COUNT, VI_MEMBER_COUNT);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t indices[ENUMERATED_STATE_COUNT];
  sample->max_log_density = vi_tabulate_states(model, weights);
  sample->best = model->start;
  sample->count = ENUMERATED_STATE_COUNT;
  vi_resample_systematic(weights.values, weights.rows * weights.cols, sample->count, indices);
  for (size_t k = 0; k < sample->count; k++)
    sample->states[k] =
        (vi_atom_state){.member = indices[k] / weights.rows, .amplitude = indices[k] % weights.rows};
  return VI_OK;
}

/* The largest potential scale reduction of an unknown, between consecutive segments of the draws. */
static double compute_max_r_hat(vi_matrix draws) {
  const size_t length = draws.cols / SEGMENT_COUNT;
  double max_ratio = 1;
  for (size_t j = 0; j < draws.rows; j++) {
    double total = 0, squares = 0, segment_squares = 0;
    for (size_t segment = 0; segment < SEGMENT_COUNT; segment++) {
      double sum = 0;
      for (size_t k = segment * length; k < (segment + 1) * length; k++) {
        const double value = VI_AT(draws, j, k) - VI_AT(draws, j, 0);
        sum += value;
        squares += value * value;
      }
      total += sum;
      segment_squares += sum * sum / (double)length;
    }
    const double between = segment_squares - total * total / (double)(SEGMENT_COUNT * length);
    const double correction = (double)SEGMENT_COUNT / (double)(SEGMENT_COUNT - 1);
    max_ratio = fmax(max_ratio, 1 + correction * between / (squares - segment_squares));
  }
  return sqrt(max_ratio);
}

/* Keeps evenly spaced states. */
static void thin_states(vi_atom_sample *sample, size_t count) {
  for (size_t k = 0; count < sample->count && k < count; k++)
    sample->states[k] = sample->states[k * sample->count / count];
  sample->count = vi_min(count, sample->count);
}

/* Each longer run takes the previous ones as its warm-up. */
static vi_status sample_until_mixed(vi_context *cx, vi_pool *pool, vi_matern_model *model,
                                    vi_atom_chain *chain, vi_atom_sample *sample,
                                    vi_compressed_posterior *posterior, double *r_hat) {
  const size_t min_draw_count = model->lattice.problem->min_draw_count;
  const double budget = model->lattice.problem->is_trial ? 0 : CHAIN_OPERATION_BUDGET;
  const double max_round_count = budget / vi_count_round_operations(model);
  for (size_t round_count = vi_max(INITIAL_ROUND_COUNT, min_draw_count / 64 * SEGMENT_COUNT);;) {
    sample->states = vi_allocate(pool, round_count * VI_STATES_PER_ROUND, sizeof *sample->states);
    sample->count = 0;
    VI_TRY(vi_check_allocation(cx, pool));
    VI_TRY(vi_extend_atom_sample(cx, chain, round_count, sample));
    thin_states(sample, vi_max(MAX_CHAIN_STATE_COUNT, min_draw_count / 4));
    const vi_atom_state current = vi_get_atom_state(chain);
    VI_TRY(draw_from_states(cx, pool, model, sample, posterior));
    vi_set_atom_state(chain, &current);
    *r_hat = compute_max_r_hat(posterior->draws);
    if (*r_hat < MAX_R_HAT || max_round_count < 2 * (double)round_count)
      return VI_OK;
    round_count = (size_t)fmin((double)(LENGTHENING_FACTOR * round_count), max_round_count);
  }
}

static void append_percentages(char *text, size_t capacity, const char *const *names, const double *fractions,
                               size_t count) {
  for (size_t k = 0; k < count; k++)
    if (fractions[k] >= 0.05)
      vi_append_formatted(text, capacity, "%s%s %.0f%%", *text ? ", " : "", names[k], 100 * fractions[k]);
}

static const char *describe_states(vi_pool *pool, const vi_dictionary *dictionary,
                                   const vi_atom_sample *sample, double r_hat) {
  static const char *const KINDS[] = {"stationary", "zero at the ends", "finer at the start",
                                      "finer at the end", "unordered"};
  static const char *const SMOOTHNESSES[] = {"1/2", "3/2", "5/2", "infinite"};
  static const char *const ATOMS[] = {"trends", "spikes", "steps", "kinks", "bumps", "cusps"};
  double kinds[VI_COUNT(KINDS)] = {}, smoothnesses[VI_SMOOTHNESS_COUNT] = {}, atoms[VI_ATOM_KIND_COUNT] = {};
  const double weight = 1 / (double)sample->count;
  for (const vi_atom_state *state = sample->states; state < sample->states + sample->count; state++) {
    kinds[state->member / VI_MEMBERS_PER_KIND] += weight;
    if (state->member != VI_WHITE_MEMBER)
      smoothnesses[state->member % VI_MEMBERS_PER_KIND / VI_LENGTH_COUNT] += weight;
    for (size_t k = 0; k < state->atom_count; k++)
      atoms[dictionary->atoms[state->atoms[k]].kind] += weight;
  }
  char kind_text[160] = "", smoothness_text[80] = "", atom_text[160] = "";
  append_percentages(kind_text, sizeof kind_text, KINDS, kinds, VI_COUNT(KINDS));
  append_percentages(smoothness_text, sizeof smoothness_text, SMOOTHNESSES, smoothnesses,
                     VI_SMOOTHNESS_COUNT);
  for (size_t kind = 0; kind < VI_ATOM_KIND_COUNT; kind++)
    if (atoms[kind] >= 0.1)
      vi_append_formatted(atom_text, sizeof atom_text, "%s%.1f %s", *atom_text ? ", " : "on average ",
                          atoms[kind], ATOMS[kind]);
  if (r_hat >= MAX_R_HAT && *atom_text)
    vi_append_formatted(atom_text, sizeof atom_text, " (R-hat %.2f)", r_hat);
  return vi_format_string(pool, "a Gaussian process (%s%s%s) and %s", kind_text,
                          *smoothness_text ? "; smoothness " : "", smoothness_text,
                          *atom_text ? atom_text : "no atoms");
}

vi_status vi_sample_matern_atoms(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_compressed_posterior *posterior) {
  vi_matern_model model;
  vi_atom_chain *chain;
  bool has_atoms;
  double r_hat = 1;
  vi_atom_sample sample = {.states = VI_NEW(pool, vi_atom_state, ENUMERATED_STATE_COUNT)};
  VI_TRY(vi_create_matern_model(cx, pool, problem, &model));
  VI_TRY(enumerate_states(cx, &model, &sample));
  const vi_random random = {.seed = problem->seed, .family = VI_STREAM_CHAINS, .stream = UINT32_MAX};
  const double member_operations = 10 * pow((double)problem->matrix.rows, 3) + 1e6;
  const size_t new_member_count = (size_t)fmax(MEMBER_OPERATION_BUDGET / member_operations, 8);
  VI_TRY(vi_create_atom_chain(cx, pool, &model.lattice, &model.dictionary, model.start, random, &chain));
  VI_TRY(vi_run_atom_pilot(cx, chain, new_member_count, &has_atoms));
  if (has_atoms)
    VI_TRY(sample_until_mixed(cx, pool, &model, chain, &sample, posterior, &r_hat));
  else
    VI_TRY(draw_from_states(cx, pool, &model, &sample, posterior));
  posterior->log_evidence = sample.max_log_density;
  posterior->description = describe_states(pool, &model.dictionary, &sample, r_hat);
  VI_TRY(vi_compute_matern_gain(cx, pool, &model, &sample.best, &posterior->gain));
  posterior->mode = vi_allocate_matrix(pool, problem->matrix.cols, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_gemm(1, posterior->gain, vi_as_column(problem->target, problem->matrix.rows), 0, posterior->mode);
  return VI_OK;
}
