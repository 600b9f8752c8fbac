/* Reversible-jump MCMC for x = g + sum_j beta_j a_j. Birth, death and replacement steps draw an atom from its
 * full conditional over the dictionary. That needs S_j = a_j' C^-1 a_j and Q_j = a_j' C^-1 b for each atom's
 * image a_j, where C is the covariance of the target b; both follow by rank-one updates. Metropolis-Hastings
 * steps move the member, its amplitude, the atoms' variance and their shapes. */
#include "infer/adaptive/atom_chain.h"

#include "base/factorisation.h"
#include "base/vector_math.h"
#include <string.h>

static constexpr int STEPS_PER_ROUND = 12;
static constexpr size_t ROUNDS_PER_MEMBER_UPDATE = 8;
static constexpr int MEMBER_PROPOSAL_COUNT = 6;
static constexpr double BIRTH_PROBABILITY = 0.3; /* and of death */
static constexpr double MAX_TRACKING_ERROR = 1;  /* in the log likelihood */
static const double AMPLITUDE_STEPS[] = {16, 0, 6, 2, 2};

/* The prior odds of one atom against none, and of each further one. */
static constexpr double FIRST_ATOM_ODDS = 0.003;
static constexpr double NEXT_ATOM_ODDS = 0.8;
static constexpr double KIND_CONCENTRATION = 2; /* of the Dirichlet prior on the kinds' probabilities */

/* Denser detail is left to the rough members of the process. */
static constexpr size_t MIN_CELLS_PER_ATOM = 5;

/* The pilot rounds raise the odds of the first atom by this factor. If they
 * often end without any, atoms are improbable under the true prior, and the chain stops. */
static constexpr double PILOT_ODDS_FACTOR = 30;
static constexpr int PILOT_ROUND_COUNT = 15;
static constexpr int MAX_EMPTY_PILOT_ROUNDS = 3;

/* Forward selection scores a state by its log density plus an entropy for each atom, and prefers atoms to
 * none by a margin, since the chain leaves such a state more easily than it finds one. */
static constexpr double ATOM_ENTROPY = 1.5;
static constexpr double ATOM_MARGIN = 5;
static constexpr int MAX_FAILED_SELECTIONS = 2;

/* The smooth process starts with this fraction of the data's sum of squares at most, so that it stays smooth.
 */
static constexpr double MAX_INITIAL_SIGNAL_FRACTION = 0.01;

/* The range of log(atom_variance / max x^2). Its prior is flat below 0 and exponential above, because one
 * tall atom that the data cannot tell from a broad one would dominate the mean. */
static constexpr double MIN_LOG_VARIANCE = -4;
static constexpr double MAX_LOG_VARIANCE = 4;

struct vi_atom_chain {
  vi_process_lattice *lattice;
  const vi_dictionary *dictionary;
  vi_random random;
  vi_atom_state state;
  size_t max_atom_count;
  double reference_variance, first_atom_odds;
  vi_atom_conditional conditional;
  vi_atom_kind first_kind, last_kind; /* of the candidates; the arrays below are current only for those */
  size_t rotated_member[VI_ATOM_KIND_COUNT];
  size_t max_member_count;     /* once this many are prepared, the chain stays among them */
  vi_matrix rotated, whitened; /* the dictionary's images times W, and times L^-T too */
  vi_matrix overlaps;          /* of the whitened images with each active one */
  size_t spare_atom;           /* whose overlaps follow the active atoms'; or SIZE_MAX */
  double *sparsity, *quality;  /* S and Q */
  double *weights, *update, *rotated_row;
  vi_matrix covariance; /* of the active coefficients, over sigma^2 */
  double mean[VI_MAX_ATOM_COUNT], misfit;
};

/* The rows of the candidates. */
static vi_matrix view_candidates(const vi_atom_chain *chain, vi_matrix a) {
  const size_t *start = chain->dictionary->kind_start;
  return vi_view_rows(a, start[chain->first_kind], start[chain->last_kind + 1] - start[chain->first_kind]);
}

static vi_matrix view_candidate_values(const vi_atom_chain *chain, const double *values) {
  return view_candidates(chain, vi_as_column(values, chain->whitened.rows));
}

vi_status vi_allocate_conditional(vi_context *cx, vi_pool *pool, size_t rank,
                                  vi_atom_conditional *conditional) {
  constexpr size_t CAPACITY = VI_MAX_ATOM_COUNT + 1;
  *conditional = (vi_atom_conditional){.rotated = vi_allocate_matrix(pool, CAPACITY, rank),
                                       .whitened = vi_allocate_matrix(pool, CAPACITY, rank),
                                       .root = vi_allocate_matrix(pool, CAPACITY, CAPACITY),
                                       .scores = vi_allocate_doubles(pool, CAPACITY)};
  return vi_check_allocation(cx, pool);
}

static void rotate_active_atoms(const vi_process_member *member, const vi_dictionary *dictionary,
                                const vi_atom_state *state, vi_atom_conditional *c) {
  const size_t count = state->atom_count;
  const size_t rank = member->rotation.rows;
  const vi_matrix images = vi_as_matrix(c->whitened.values, rank, count);
  for (size_t k = 0; k < count; k++)
    vi_copy_matrix(vi_view_transpose(vi_view_rows(dictionary->images, state->atoms[k], 1)),
                   vi_view_columns(images, k, 1));
  c->rotated = vi_as_matrix(c->rotated.values, count + 1, rank);
  vi_gemm(1, vi_view_transpose(images), member->rotation, 0, vi_view_rows(c->rotated, 0, count));
  for (size_t i = 0; i < rank; i++)
    VI_AT(c->rotated, count, i) = member->target[i];
}

/* For a state with the member and the atoms of c->rotated. */
static void condition_rotated(const vi_process_lattice *lattice, const vi_atom_state *state,
                              vi_atom_conditional *c) {
  const vi_process_member *member = lattice->members[state->member];
  const size_t count = state->atom_count;
  const vi_matrix gram = vi_as_matrix(c->root.values, count + 1, count + 1);
  c->whitened = vi_as_matrix(c->whitened.values, count + 1, c->rotated.cols);
  vi_whiten_rows(member, state->amplitude, c->rotated, c->whitened);
  vi_gemm(1, c->whitened, vi_view_transpose(c->whitened), 0, gram);
  c->root = vi_view_rows(vi_view_columns(gram, 0, count), 0, count);
  for (size_t k = 0; k < count; k++) {
    VI_AT(gram, k, k) += 1 / state->atom_variance + 1e-13 * VI_AT(gram, k, k);
    c->scores[k] = VI_AT(gram, count, k);
  }
  double log_det = member->log_det[state->amplitude];
  if (count > 0 && vi_factorise_cholesky(c->root) == 0)
    vi_solve_triangular(c->root, true, vi_as_column(c->scores, count));
  else if (count > 0)
    log_det = INFINITY;
  for (size_t k = 0; k < count; k++)
    log_det += log(vi_square(VI_AT(c->root, k, k)) * state->atom_variance);
  const double total = VI_AT(gram, count, count);
  c->misfit = lattice->problem->residual + fmax(total - vi_dot(c->scores, c->scores, count), 1e-14 * total);
  c->log_density = member->log_prior[state->amplitude] - log_det / 2 +
                   vi_evaluate_misfit_term(lattice->problem, c->misfit);
}

void vi_condition_on_state(const vi_process_lattice *lattice, const vi_dictionary *dictionary,
                           const vi_atom_state *state, vi_atom_conditional *conditional) {
  rotate_active_atoms(lattice->members[state->member], dictionary, state, conditional);
  condition_rotated(lattice, state, conditional);
}

/* Proposal probabilities for the amplitudes of `member` that keep log det C near `log_det`. */
static void weigh_amplitudes(const vi_process_member *member, double log_det, double *weights) {
  const double width = 0.5 + 0.7 * sqrt(log_det);
  double total = 0;
  for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++) {
    weights[a] = 1 / vi_square(1 + vi_square((member->log_det[a] - log_det) / width));
    total += weights[a];
  }
  vi_scale_matrix(vi_as_column(weights, VI_AMPLITUDE_COUNT), 1 / total);
}

static vi_status update_member(vi_context *cx, vi_atom_chain *chain, double *log_density) {
  vi_process_member *const *members = chain->lattice->members;
  const vi_atom_state *state = &chain->state;
  vi_atom_state proposal = *state;
  size_t neighbours[VI_MAX_NEIGHBOUR_COUNT];
  double weights[VI_AMPLITUDE_COUNT];
  const size_t forward_count = vi_list_neighbours(state->member, neighbours);
  proposal.member = neighbours[vi_draw_index(&chain->random, forward_count)];
  if (!members[proposal.member] && chain->lattice->prepared_count >= chain->max_member_count)
    return VI_OK;
  VI_TRY(vi_prepare_member(cx, chain->lattice, proposal.member));
  weigh_amplitudes(members[proposal.member], members[state->member]->log_det[state->amplitude], weights);
  proposal.amplitude = vi_draw_weighted_index(&chain->random, weights, VI_AMPLITUDE_COUNT, 1);
  const double forward = weights[proposal.amplitude] / (double)forward_count;
  weigh_amplitudes(members[state->member], members[proposal.member]->log_det[proposal.amplitude], weights);
  const double backward = weights[state->amplitude] / (double)vi_list_neighbours(proposal.member, neighbours);
  vi_condition_on_state(chain->lattice, chain->dictionary, &proposal, &chain->conditional);
  if (log(vi_draw_uniform(&chain->random) * forward / backward) <
      chain->conditional.log_density - *log_density) {
    chain->state = proposal;
    *log_density = chain->conditional.log_density;
  }
  return VI_OK;
}

/* A random-walk step on the amplitude or, if its size is 0, on the atoms' variance. */
static void update_scale(vi_atom_chain *chain, double amplitude_step, double *log_density) {
  vi_atom_state proposal = chain->state;
  const double normal = vi_draw_normal(&chain->random);
  const double amplitude = (double)proposal.amplitude + round(amplitude_step * normal);
  if (amplitude_step == 0)
    proposal.atom_variance *= exp(3 * normal / sqrt(1 + (double)proposal.atom_count));
  const double log_variance = log(proposal.atom_variance / chain->reference_variance);
  if (amplitude < 0 || amplitude >= VI_AMPLITUDE_COUNT || log_variance < MIN_LOG_VARIANCE ||
      log_variance > MAX_LOG_VARIANCE)
    return;
  proposal.amplitude = (size_t)amplitude;
  condition_rotated(chain->lattice, &proposal, &chain->conditional);
  const double log_prior_ratio =
      fmax(log(chain->state.atom_variance / chain->reference_variance), 0) - fmax(log_variance, 0);
  if (log(vi_draw_uniform(&chain->random)) <
      chain->conditional.log_density - *log_density + log_prior_ratio) {
    chain->state = proposal;
    *log_density = chain->conditional.log_density;
  }
}

static double compute_log_density(vi_atom_chain *chain) {
  vi_condition_on_state(chain->lattice, chain->dictionary, &chain->state, &chain->conditional);
  return chain->conditional.log_density;
}

static double update_scales(vi_atom_chain *chain) {
  double log_density = compute_log_density(chain);
  for (size_t step = 0; step < VI_COUNT(AMPLITUDE_STEPS); step++)
    update_scale(chain, AMPLITUDE_STEPS[step], &log_density);
  return log_density;
}

/* Copies an entry's image times W into the rows of the conditional that hold it. */
static void rotate_entry(vi_atom_chain *chain, size_t entry) {
  const vi_atom_state *state = &chain->state;
  const vi_matrix rotation = chain->lattice->members[state->member]->rotation;
  const vi_matrix row = vi_view_transpose(vi_as_column(chain->rotated_row, rotation.cols));
  vi_gemm(1, vi_view_transpose(rotation),
          vi_view_transpose(vi_view_rows(chain->dictionary->images, entry, 1)), 0, vi_view_transpose(row));
  for (size_t k = 0; k < state->atom_count; k++)
    if (state->atoms[k] == entry)
      vi_copy_matrix(row, vi_view_rows(chain->conditional.rotated, k, 1));
  size_t *rotated_member = &chain->rotated_member[chain->dictionary->atoms[entry].kind];
  if (*rotated_member == state->member)
    vi_copy_matrix(row, vi_view_rows(chain->rotated, entry, 1));
  else
    *rotated_member = SIZE_MAX;
}

/* An inactive entry's shape is an auxiliary variable, which is uniform in its box. */
static bool redraw_shape(vi_atom_chain *chain, size_t entry) {
  const vi_atom_box box = chain->dictionary->boxes[entry];
  vi_atom atom = box.middle;
  atom.centre += box.centre_range * (vi_draw_uniform(&chain->random) - 0.5);
  atom.width *= exp(box.log_width_range * (vi_draw_uniform(&chain->random) - 0.5));
  return vi_set_atom(chain->dictionary, entry, atom);
}

static size_t count_occurrences(const vi_atom_state *state, size_t entry) {
  size_t count = 0;
  for (size_t k = 0; k < state->atom_count; k++)
    count += state->atoms[k] == entry;
  return count;
}

/* The log ratio of the prior densities and of the proposals, for a step of the centre by `normal` sds. */
static double compute_crossing_log_ratio(const vi_dictionary *dictionary, size_t source, size_t destination,
                                         double normal) {
  const double range_ratio =
      dictionary->boxes[source].centre_range / dictionary->boxes[destination].centre_range;
  return log(dictionary->prior[destination] / dictionary->prior[source] * vi_square(range_ratio)) +
         vi_square(normal) * (1 - vi_square(range_ratio)) / 2;
}

/* A random-walk step of active atom k, at a random scale. It may cross into the box of an inactive entry. */
static void update_shape(vi_atom_chain *chain, size_t k, double *log_density) {
  const vi_dictionary *dictionary = chain->dictionary;
  vi_atom_state *state = &chain->state;
  const size_t source = state->atoms[k];
  const vi_atom_box box = dictionary->boxes[source];
  if (box.centre_range == 0)
    return;
  const double scale = 0.4 * exp(-3 * vi_draw_uniform(&chain->random));
  const double normal = vi_draw_normal(&chain->random);
  vi_atom proposal = dictionary->atoms[source];
  proposal.centre += scale * box.centre_range * normal;
  proposal.width *= exp(scale * box.log_width_range * vi_draw_normal(&chain->random));
  const size_t destination = vi_find_entry(dictionary, proposal);
  const bool crosses = destination != source;
  if (destination == SIZE_MAX ||
      (crosses && count_occurrences(state, source) + count_occurrences(state, destination) > 1))
    return;
  const vi_atom replaced = dictionary->atoms[destination];
  state->atoms[k] = destination;
  vi_set_atom(dictionary, destination, proposal);
  rotate_entry(chain, destination);
  condition_rotated(chain->lattice, state, &chain->conditional);
  const double log_ratio = chain->conditional.log_density - *log_density +
                           compute_crossing_log_ratio(dictionary, source, destination, normal);
  if (log(vi_draw_uniform(&chain->random)) < log_ratio) {
    *log_density = chain->conditional.log_density;
    if (crosses)
      redraw_shape(chain, source);
  } else {
    state->atoms[k] = source;
    vi_set_atom(dictionary, destination, replaced);
    rotate_entry(chain, destination);
  }
  if (crosses)
    rotate_entry(chain, source);
}

/* S -= precision update^2 and Q -= coefficient update. */
VI_VECTORISED static void update_factors(vi_atom_chain *chain, double precision, double coefficient) {
  const size_t *start = chain->dictionary->kind_start;
  const size_t end = start[chain->last_kind + 1];
#pragma omp simd
  for (size_t j = start[chain->first_kind]; j < end; j++) {
    chain->sparsity[j] -= precision * chain->update[j] * chain->update[j];
    chain->quality[j] -= coefficient * chain->update[j];
  }
}

static void update_coefficients(vi_atom_chain *chain, size_t count, const double *direction, double precision,
                                double coefficient) {
  for (size_t k = 0; k < count; k++) {
    chain->mean[k] -= coefficient * direction[k];
    for (size_t l = 0; l < count; l++)
      VI_AT(chain->covariance, l, k) += precision * direction[k] * direction[l];
  }
}

static void add_atom(vi_atom_chain *chain, size_t atom) {
  const size_t count = chain->state.atom_count++;
  const vi_matrix column = vi_view_columns(chain->overlaps, count, 1);
  const vi_matrix update = view_candidate_values(chain, chain->update);
  if (atom != chain->spare_atom)
    vi_gemm(1, view_candidates(chain, chain->whitened),
            vi_view_transpose(vi_view_rows(chain->whitened, atom, 1)), 0, view_candidates(chain, column));
  chain->spare_atom = SIZE_MAX;
  chain->state.atoms[count] = atom;
  double direction[VI_MAX_ATOM_COUNT] = {};
  for (size_t k = 0; k < count; k++)
    for (size_t l = 0; l < count; l++)
      direction[l] += VI_AT(chain->covariance, l, k) * column.values[chain->state.atoms[k]];
  vi_copy_matrix(view_candidates(chain, column), update);
  vi_gemm(-1, view_candidates(chain, vi_view_columns(chain->overlaps, 0, count)),
          vi_as_column(direction, count), 1, update);
  const double variance = 1 / (fmax(chain->sparsity[atom], 0) + 1 / chain->state.atom_variance);
  const double coefficient = variance * chain->quality[atom];
  chain->misfit = fmax(chain->misfit - coefficient * chain->quality[atom], 1e-12 * chain->misfit);
  update_factors(chain, variance, coefficient);
  update_coefficients(chain, count, direction, variance, coefficient);
  for (size_t k = 0; k < count; k++)
    VI_AT(chain->covariance, k, count) = VI_AT(chain->covariance, count, k) = -variance * direction[k];
  VI_AT(chain->covariance, count, count) = variance;
  chain->mean[count] = coefficient;
}

/* The last active atom takes the index of the one removed. */
static void remove_atom(vi_atom_chain *chain, size_t index) {
  const size_t count = chain->state.atom_count;
  const size_t last = chain->state.atom_count = count - 1;
  const vi_matrix overlaps = view_candidates(chain, chain->overlaps);
  const vi_matrix update = view_candidate_values(chain, chain->update);
  double direction[VI_MAX_ATOM_COUNT];
  memcpy(direction, vi_get_column(chain->covariance, index), count * sizeof *direction);
  const double precision = 1 / direction[index];
  const double coefficient = precision * chain->mean[index];
  chain->misfit += coefficient * chain->mean[index];
  vi_gemm(1, vi_view_columns(overlaps, 0, count), vi_as_column(direction, count), 0, update);
  update_factors(chain, -precision, -coefficient);
  update_coefficients(chain, count, direction, -precision, coefficient);
  chain->spare_atom = chain->state.atoms[index];
  if (index == last)
    return;
  chain->state.atoms[index] = chain->state.atoms[last];
  chain->mean[index] = chain->mean[last];
  for (size_t k = 0; k < count; k++)
    VI_AT(chain->covariance, k, index) = VI_AT(chain->covariance, k, last);
  for (size_t k = 0; k < count; k++)
    VI_AT(chain->covariance, index, k) = VI_AT(chain->covariance, last, k);
  vi_copy_matrix(vi_view_columns(overlaps, index, 1), update);
  vi_copy_matrix(vi_view_columns(overlaps, last, 1), vi_view_columns(overlaps, index, 1));
  vi_copy_matrix(update, vi_view_columns(overlaps, last, 1));
}

static void rotate_candidates(vi_atom_chain *chain) {
  const size_t member = chain->state.member;
  for (vi_atom_kind kind = chain->first_kind; kind <= chain->last_kind; kind++) {
    const size_t first = chain->dictionary->kind_start[kind];
    const size_t count = chain->dictionary->kind_start[kind + 1] - first;
    if (chain->rotated_member[kind] != member)
      vi_gemm(1, vi_view_rows(chain->dictionary->images, first, count),
              chain->lattice->members[member]->rotation, 0, vi_view_rows(chain->rotated, first, count));
    chain->rotated_member[kind] = member;
  }
}

/* Computes S and Q afresh, after the hyperparameters have moved. */
static void restart_factors(vi_atom_chain *chain) {
  const vi_atom_state state = chain->state;
  const vi_process_member *member = chain->lattice->members[state.member];
  const size_t rank = member->rotation.rows;
  const vi_matrix whitened = view_candidates(chain, chain->whitened);
  const vi_matrix overlaps = view_candidates(chain, chain->overlaps);
  const vi_matrix sparsity = view_candidate_values(chain, chain->sparsity);
  rotate_candidates(chain);
  vi_whiten_rows(member, state.amplitude, view_candidates(chain, chain->rotated), whitened);
  vi_condition_on_state(chain->lattice, chain->dictionary, &state, &chain->conditional);
  const vi_matrix active = chain->conditional.whitened;
  vi_gemm(1, whitened, vi_view_transpose(active), 0, vi_view_columns(overlaps, 0, active.rows));
  vi_copy_matrix(vi_view_columns(overlaps, state.atom_count, 1),
                 view_candidate_values(chain, chain->quality));
  vi_fill_matrix(sparsity, 0);
  vi_add_row_squares(whitened, 1, sparsity.values);
  chain->misfit = chain->lattice->problem->residual;
  for (size_t i = 0; i < rank; i++)
    chain->misfit += vi_square(VI_AT(active, state.atom_count, i));
  chain->state.atom_count = 0;
  for (size_t k = 0; k < state.atom_count; k++)
    add_atom(chain, chain->spare_atom = state.atoms[k]);
  chain->spare_atom = SIZE_MAX;
}

/* The probability of a kind after the first `count` active atoms, under a Dirichlet prior on the kinds. */
static double predict_kind(const vi_atom_chain *chain, size_t count, vi_atom_kind kind) {
  double weight = KIND_CONCENTRATION * chain->dictionary->kind_prior[kind];
  for (size_t k = 0; k < count; k++)
    weight += chain->dictionary->atoms[chain->state.atoms[k]].kind == kind;
  return weight / (KIND_CONCENTRATION + (double)count);
}

/* Sets the log Bayes factors of one kind of atom, without their determinants, in chain->update; and the
 * remaining factors of their weights. */
VI_VECTORISED static void compute_gains(vi_atom_chain *chain, vi_atom_kind kind) {
  const vi_compressed_problem *problem = chain->lattice->problem;
  const size_t first = chain->dictionary->kind_start[kind];
  const size_t end = chain->dictionary->kind_start[kind + 1];
  const double kind_probability = predict_kind(chain, chain->state.atom_count, kind);
  const double variance = chain->state.atom_variance;
  const double inverse_misfit = 1 / chain->misfit;
  const double half_count = problem->row_count / 2;
  const double *sparsity = chain->sparsity, *quality = chain->quality, *prior = chain->dictionary->prior;
  double *gain = chain->update, *weights = chain->weights;
#pragma omp simd
  for (size_t j = first; j < end; j++) {
    const double root = 1 / sqrt(1 + variance * fabs(sparsity[j]));
    gain[j] = variance * vi_square(root * quality[j]) / 2;
    weights[j] = kind_probability * prior[j] * root;
  }
  if (problem->sigma_is_fixed)
    return;
#pragma omp simd
  for (size_t j = first; j < end; j++)
    gain[j] = -half_count * log(fabs(1 - 2 * gain[j] * inverse_misfit) + 1e-12);
}

/* Atoms of adjacent kinds. Each has a weight in proportion to its prior times its Bayes factor. */
typedef struct {
  size_t first, count;
  double total;        /* of the weights */
  double log_marginal; /* of those products' sum */
} atom_candidates;

VI_VECTORISED static atom_candidates weigh_atoms(vi_atom_chain *chain) {
  const vi_atom_kind first_kind = chain->first_kind, last_kind = chain->last_kind;
  const size_t first = chain->dictionary->kind_start[first_kind];
  const size_t count = chain->dictionary->kind_start[last_kind + 1] - first;
  for (vi_atom_kind kind = first_kind; kind <= last_kind; kind++)
    compute_gains(chain, kind);
  double *gain = chain->update + first, *weights = chain->weights + first;
  double max_gain = 0, total = 0;
#pragma omp simd reduction(max : max_gain)
  for (size_t j = 0; j < count; j++)
    max_gain = gain[j] > max_gain ? gain[j] : max_gain;
  for (size_t j = 0; j < count; j++)
    gain[j] = gain[j] - max_gain > -200 ? gain[j] - max_gain : -200;
#pragma omp simd reduction(+ : total)
  for (size_t j = 0; j < count; j++) {
    weights[j] *= exp(gain[j]);
    total += weights[j];
  }
  return (atom_candidates){
      .first = first, .count = count, .total = total, .log_marginal = max_gain + log(total)};
}

static void add_candidate(vi_atom_chain *chain, atom_candidates candidates) {
  const double *weights = chain->weights + candidates.first;
  add_atom(chain, candidates.first +
                      vi_draw_weighted_index(&chain->random, weights, candidates.count, candidates.total));
}

static void update_atoms(vi_atom_chain *chain, double choice) {
  const bool is_birth = choice < BIRTH_PROBABILITY;
  const bool is_replacement = choice >= 2 * BIRTH_PROBABILITY;
  if (chain->state.atom_count == (is_birth ? chain->max_atom_count : 0))
    return;
  if (!is_birth)
    remove_atom(chain, vi_draw_index(&chain->random, chain->state.atom_count));
  const atom_candidates candidates = weigh_atoms(chain);
  const double odds = chain->state.atom_count > 0 ? NEXT_ATOM_ODDS : chain->first_atom_odds;
  const double log_ratio = candidates.log_marginal + log(odds);
  const double log_uniform = log(vi_draw_uniform(&chain->random));
  if (is_replacement || (is_birth ? log_uniform < log_ratio : log_uniform >= -log_ratio))
    add_candidate(chain, candidates);
}

/* At a high signal-to-noise ratio, nearly collinear atoms make the rank-one updates inaccurate. The steps are
 * undone if the misfit that they have tracked is wrong. */
static void run_atom_steps(vi_atom_chain *chain, int step_count) {
  const vi_compressed_problem *problem = chain->lattice->problem;
  const vi_atom_state initial = chain->state;
  for (int step = 0; step < step_count; step++)
    update_atoms(chain, vi_draw_uniform(&chain->random));
  compute_log_density(chain);
  const double error = vi_evaluate_misfit_term(problem, chain->misfit) -
                       vi_evaluate_misfit_term(problem, chain->conditional.misfit);
  if (fabs(error) < MAX_TRACKING_ERROR)
    return;
  chain->state = initial;
  restart_factors(chain);
}

/* The log prior of the state's atoms, as a set. */
static double compute_log_atom_prior(const vi_atom_chain *chain) {
  double sum = 0;
  for (size_t k = 0; k < chain->state.atom_count; k++) {
    const size_t atom = chain->state.atoms[k];
    const double prior =
        predict_kind(chain, k, chain->dictionary->atoms[atom].kind) * chain->dictionary->prior[atom];
    sum += log((k > 0 ? NEXT_ATOM_ODDS : FIRST_ATOM_ODDS) * (double)(k + 1) * prior);
  }
  return sum;
}

vi_atom_state vi_get_atom_state(const vi_atom_chain *chain) {
  vi_atom_state state = chain->state;
  for (size_t k = 0; k < state.atom_count; k++)
    state.shapes[k] = chain->dictionary->atoms[state.atoms[k]];
  return state;
}

void vi_set_atom_state(vi_atom_chain *chain, const vi_atom_state *state) {
  for (size_t k = 0; k < chain->state.atom_count; k++) {
    const size_t entry = chain->state.atoms[k];
    if (count_occurrences(state, entry) == 0 && redraw_shape(chain, entry))
      chain->rotated_member[chain->dictionary->atoms[entry].kind] = SIZE_MAX;
  }
  chain->state = *state;
  for (size_t k = 0; k < state->atom_count; k++)
    if (vi_set_atom(chain->dictionary, state->atoms[k], state->shapes[k]))
      chain->rotated_member[state->shapes[k].kind] = SIZE_MAX;
}

static void invalidate_rotations(vi_atom_chain *chain) {
  for (size_t kind = 0; kind < VI_ATOM_KIND_COUNT; kind++)
    chain->rotated_member[kind] = SIZE_MAX;
}

static vi_status allocate_chain(vi_context *cx, vi_pool *pool, vi_atom_chain *chain) {
  const vi_matrix images = chain->dictionary->images;
  chain->first_atom_odds = FIRST_ATOM_ODDS;
  chain->reference_variance = chain->state.atom_variance;
  chain->max_atom_count =
      vi_min(chain->lattice->problem->matrix.cols / MIN_CELLS_PER_ATOM, VI_MAX_ATOM_COUNT);
  chain->last_kind = VI_ATOM_KIND_COUNT - 1;
  chain->max_member_count = VI_MEMBER_COUNT;
  invalidate_rotations(chain);
  chain->rotated = vi_allocate_matrix(pool, images.rows, images.cols);
  chain->whitened = vi_allocate_matrix(pool, images.rows, images.cols);
  chain->overlaps = vi_allocate_matrix(pool, images.rows, VI_MAX_ATOM_COUNT + 1);
  chain->sparsity = vi_allocate_doubles(pool, images.rows);
  chain->quality = vi_allocate_doubles(pool, images.rows);
  chain->weights = vi_allocate_doubles(pool, images.rows);
  chain->update = vi_allocate_doubles(pool, images.rows);
  chain->rotated_row = vi_allocate_doubles(pool, images.cols);
  chain->covariance = vi_allocate_matrix(pool, VI_MAX_ATOM_COUNT, VI_MAX_ATOM_COUNT);
  return vi_allocate_conditional(cx, pool, images.cols, &chain->conditional);
}

static double update_continuous_parameters(vi_atom_chain *chain) {
  double log_density = update_scales(chain);
  for (size_t k = 0; k < chain->state.atom_count; k++)
    update_shape(chain, k, &log_density);
  return log_density;
}

typedef struct {
  vi_atom_state state;
  double score;
} search_result;

/* Forward selection among some kinds of atom, from `start`. It passes through a few steps that do not gain,
 * since the process adapts to the atoms only gradually. */
static void select_forward(vi_atom_chain *chain, vi_atom_state start, vi_atom_kind first_kind,
                           vi_atom_kind last_kind, search_result *best) {
  vi_atom_state *state = &chain->state;
  double max_score = -INFINITY;
  *state = start;
  chain->first_kind = first_kind;
  chain->last_kind = last_kind;
  for (int failure_count = 0;
       failure_count < MAX_FAILED_SELECTIONS && state->atom_count + 2 <= chain->max_atom_count;) {
    restart_factors(chain);
    for (int k = 0; k < 2; k++)
      add_candidate(chain, weigh_atoms(chain));
    for (size_t k = 0; k < 2 * state->atom_count; k++) {
      remove_atom(chain, vi_draw_index(&chain->random, state->atom_count));
      add_candidate(chain, weigh_atoms(chain));
    }
    update_scales(chain);
    const double score = update_continuous_parameters(chain) + compute_log_atom_prior(chain) +
                         ATOM_ENTROPY * (double)state->atom_count;
    failure_count = score > max_score + 1 ? 0 : failure_count + 1;
    max_score = fmax(max_score, score);
    if (score > best->score) {
      best->score = score;
      best->state = vi_get_atom_state(chain);
    }
  }
}

/* The member, with its best amplitude or less. */
static vi_status prepare_start(vi_context *cx, const vi_atom_chain *chain, size_t member,
                               double max_amplitude, vi_atom_state *start) {
  VI_TRY(vi_prepare_member(cx, chain->lattice, member));
  start->member = member;
  start->amplitude = chain->lattice->members[member]->best_amplitude;
  while (start->amplitude > 0 && vi_get_amplitude(start->amplitude) > max_amplitude)
    start->amplitude--;
  return VI_OK;
}

/* A process that was fitted without atoms is rough enough to explain their features, and would reject each
 * one. So unless it is smooth, each kind of atom is also tried with a smooth process, and steps and kinks
 * with a linear trend. The chain starts at the best result. */
static vi_status initialise_atoms(vi_context *cx, vi_atom_chain *chain) {
  vi_atom_state start = chain->state;
  search_result best = {.state = start,
                        .score = chain->lattice->members[start.member]->log_density[start.amplitude] -
                                 ATOM_MARGIN};
  if (vi_is_smooth_member(start.member))
    return VI_OK;
  const double *target = chain->lattice->problem->target;
  const double squares = vi_dot(target, target, chain->whitened.cols);
  select_forward(chain, start, 0, VI_ATOM_KIND_COUNT - 1, &best);
  VI_TRY(prepare_start(cx, chain, VI_TREND_MEMBER, squares * MAX_INITIAL_SIGNAL_FRACTION, &start));
  for (vi_atom_kind kind = VI_ATOM_STEP; kind <= VI_ATOM_KINK; kind++)
    select_forward(chain, start, kind, kind, &best);
  VI_TRY(prepare_start(cx, chain, VI_SMOOTH_MEMBER, squares * MAX_INITIAL_SIGNAL_FRACTION, &start));
  for (vi_atom_kind kind = VI_ATOM_SPIKE; kind < VI_ATOM_KIND_COUNT; kind++)
    select_forward(chain, start, kind, kind, &best);
  select_forward(chain, start, 0, VI_ATOM_KIND_COUNT - 1, &best);
  vi_set_atom_state(chain, &best.state);
  return VI_OK;
}

vi_status vi_create_atom_chain(vi_context *cx, vi_pool *pool, vi_process_lattice *lattice,
                               const vi_dictionary *dictionary, vi_atom_state start, vi_random random,
                               vi_atom_chain **chain) {
  *chain = VI_NEW(pool, vi_atom_chain, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  **chain = (vi_atom_chain){.lattice = lattice, .dictionary = dictionary, .random = random, .state = start};
  VI_TRY(allocate_chain(cx, pool, *chain));
  return initialise_atoms(cx, *chain);
}

/* A random scan, which unlike a systematic one is reversible. */
static void scan_parameters_at_random(vi_atom_chain *chain) {
  const size_t count = VI_COUNT(AMPLITUDE_STEPS) + chain->state.atom_count;
  double log_density = compute_log_density(chain);
  for (size_t step = 0; step < count; step++) {
    const size_t index = vi_draw_index(&chain->random, count);
    if (index < chain->state.atom_count)
      update_shape(chain, index, &log_density);
    else
      update_scale(chain, AMPLITUDE_STEPS[index - chain->state.atom_count], &log_density);
  }
}

static vi_status update_members(vi_context *cx, vi_atom_chain *chain, double *log_density) {
  for (int k = 0; k < MEMBER_PROPOSAL_COUNT; k++)
    VI_TRY(update_member(cx, chain, log_density));
  return VI_OK;
}

vi_status vi_move_atom_chain(vi_context *cx, vi_atom_chain *chain, vi_atom_move move) {
  if (move == VI_MOVE_MEMBER)
    return update_members(cx, chain, &(double){compute_log_density(chain)});
  if (move == VI_MOVE_PARAMETERS) {
    scan_parameters_at_random(chain);
    return VI_OK;
  }
  restart_factors(chain);
  run_atom_steps(chain, STEPS_PER_ROUND);
  return VI_OK;
}

vi_status vi_run_atom_pilot(vi_context *cx, vi_atom_chain *chain, size_t new_member_count, bool *has_atoms) {
  int empty_count = 0;
  chain->max_member_count = chain->lattice->prepared_count + new_member_count;
  chain->first_atom_odds = FIRST_ATOM_ODDS * PILOT_ODDS_FACTOR;
  for (int round = 1; round <= PILOT_ROUND_COUNT && empty_count < MAX_EMPTY_PILOT_ROUNDS; round++) {
    VI_TRY(vi_move_atom_chain(cx, chain, VI_MOVE_ATOMS));
    empty_count += chain->state.atom_count == 0;
    double log_density = update_continuous_parameters(chain);
    if (round % (PILOT_ROUND_COUNT / 3) == 0)
      VI_TRY(update_members(cx, chain, &log_density));
  }
  chain->first_atom_odds = FIRST_ATOM_ODDS;
  *has_atoms = empty_count < MAX_EMPTY_PILOT_ROUNDS;
  return VI_OK;
}

vi_status vi_extend_atom_sample(vi_context *cx, vi_atom_chain *chain, size_t round_count,
                                vi_atom_sample *sample) {
  invalidate_rotations(chain); /* Draws from earlier states change the dictionary. */
  for (size_t round = 1; round <= round_count; round++) {
    VI_TRY(vi_report_progress(cx, "sampling", (double)round / (double)round_count));
    restart_factors(chain);
    for (int k = 0; k < VI_STATES_PER_ROUND; k++) {
      run_atom_steps(chain, STEPS_PER_ROUND / VI_STATES_PER_ROUND);
      sample->states[sample->count++] = vi_get_atom_state(chain);
    }
    double log_density = update_continuous_parameters(chain);
    for (int k = 0; round % ROUNDS_PER_MEMBER_UPDATE == 0 && k < 2; k++)
      VI_TRY(update_members(cx, chain, &log_density));
    log_density += compute_log_atom_prior(chain);
    if (log_density > sample->max_log_density) {
      sample->max_log_density = log_density;
      sample->best = vi_get_atom_state(chain);
    }
  }
  return VI_OK;
}
