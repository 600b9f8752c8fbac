/* Matern processes in their Hilbert-space form: g(t) = sum_f xi_f sin(omega_f (s(t) + margin)), where xi_f
 * has the variance (2 nu / length^2 + omega_f^2)^-(nu + 1/2). A margin makes the process nearly stationary,
 * none holds it at zero at both ends, and a logarithmic s(t) makes its length grow from one end to the other.
 * Frequencies far beyond the rank of B are replaced by white noise of the same variance. */
#include "infer/adaptive/process.h"

#include "base/factorisation.h"
#include "base/vector_math.h"

static constexpr size_t TREND_COUNT = 2;
static constexpr double MAX_LENGTH = 2;
static constexpr double WARP_STRETCH = 15; /* the ratio of the lengths at the two ends, less 1 */

/* As a fraction of the sines' domain. A longer process would be a single sine, so it gets more trend instead.
 */
static constexpr double MAX_SINE_LENGTH = 0.4;

/* The search expands the members within this of the highest log density. */
static constexpr double SEARCH_RANGE = 2;
static constexpr double MIN_LOG_AMPLITUDE = -3;
static constexpr double LOG_AMPLITUDE_STEP = 0.25;

/* Rounding can make T slightly indefinite, whereas each exact pivot of I + amplitude T is at least 1. */
static constexpr double MIN_PIVOT = 1;

/* The product of this many pivots cannot overflow. */
static constexpr size_t PIVOTS_PER_LOG = 16;

/* The log prior odds of a process that is not zero at the ends, where the kernel holds x at zero there. */
static constexpr double FREE_ENDS_LOG_ODDS = -20;

static double get_margin(size_t kind) { return kind == VI_ZERO_ENDS ? 0 : 0.5; }

double vi_get_amplitude(size_t index) { return exp(MIN_LOG_AMPLITUDE + LOG_AMPLITUDE_STEP * (double)index); }

static double warp_position(size_t kind, double t) {
  if (kind != VI_FINE_START && kind != VI_FINE_END)
    return t;
  return log1p(WARP_STRETCH * (kind == VI_FINE_START ? t : 1 - t)) / log1p(WARP_STRETCH);
}

/* The number of sines up to the Nyquist frequency of `size` cells. */
static size_t count_frequencies(size_t kind, size_t size) {
  return (size_t)((1 + 2 * get_margin(kind)) * (double)size);
}

/* The first columns are a constant and a line. The sines follow from Chebyshev's recurrence. */
static vi_status prepare_basis(vi_context *cx, vi_process_lattice *lattice, size_t kind) {
  VI_SCRATCH(scratch);
  const vi_matrix matrix = lattice->problem->matrix;
  const size_t size = matrix.cols;
  const size_t count = TREND_COUNT + count_frequencies(kind, vi_max(vi_min(size, 2 * matrix.rows + 16), 2));
  const vi_matrix functions = vi_allocate_matrix(lattice->pool, size, count);
  const vi_matrix images = vi_allocate_matrix(lattice->pool, matrix.rows, count);
  double *twice_cosine = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, lattice->pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  const double margin = get_margin(kind);
  const double inset = lattice->problem->has_zero_ends ? 0 : 0.5;
  for (size_t j = 0; j < size; j++) {
    const double s =
        warp_position(kind, (lattice->problem->position[j] + inset) / ((double)size - 1 + 2 * inset));
    const double phase = M_PI * (s + margin) / (1 + 2 * margin);
    twice_cosine[j] = 2 * cos(phase);
    VI_AT(functions, j, 0) = 1;
    VI_AT(functions, j, 1) = 2 * s - 1;
    VI_AT(functions, j, TREND_COUNT) = M_SQRT2 * sin(phase);
    VI_AT(functions, j, TREND_COUNT + 1) = M_SQRT2 * sin(2 * phase);
  }
  for (size_t f = TREND_COUNT + 2; f < count; f++)
    for (size_t j = 0; j < size; j++)
      vi_get_column(functions, f)[j] =
          twice_cosine[j] * vi_get_column(functions, f - 1)[j] - vi_get_column(functions, f - 2)[j];
  vi_gemm(1, matrix, functions, 0, images);
  lattice->bases[kind] = (vi_process_basis){.functions = functions, .images = images};
  return VI_OK;
}

/* The smoothness index stands for nu = 1/2, 3/2, 5/2 and infinity. */
static double evaluate_spectrum(size_t smoothness, double scaled_frequency) {
  const double square = vi_square(scaled_frequency);
  if (smoothness == VI_SMOOTHNESS_COUNT - 1)
    return square < 200 ? exp(-square / 2) : 0;
  const double factor = 1 / (1 + square / (double)(2 * smoothness + 1));
  return factor * (smoothness > 0 ? factor : 1) * (smoothness > 1 ? factor : 1);
}

static void fill_spectrum(const vi_matrix matrix, size_t index, vi_process_member *member) {
  const size_t kind = index / VI_MEMBERS_PER_KIND;
  const size_t smoothness = index % VI_MEMBERS_PER_KIND / VI_LENGTH_COUNT;
  const double min_length = 1 / (double)vi_max(vi_min(matrix.cols, 4 * matrix.rows), 8);
  const double length =
      min_length * pow(MAX_LENGTH / min_length, (double)(index % VI_LENGTH_COUNT) / (VI_LENGTH_COUNT - 1));
  const size_t count = member->basis->functions.cols - TREND_COUNT;
  const double step =
      M_PI / (1 + 2 * get_margin(kind)) * fmin(length, MAX_SINE_LENGTH * (1 + 2 * get_margin(kind)));
  double sum = 0;
  for (size_t f = 0; f < vi_max(count, count_frequencies(kind, matrix.cols)); f++) {
    const double variance = evaluate_spectrum(smoothness, step * (double)(f + 1));
    sum += variance;
    *(f < count ? &member->variance[TREND_COUNT + f] : &member->nugget) += variance;
  }
  if (kind == VI_ZERO_ENDS)
    return;
  member->variance[0] = sum * (1 + vi_square(length * length));
  member->variance[1] = sum * vi_square(length) * (1 + vi_square(length));
}

/* Severely ill-posed data cannot choose among the members, so the prior favours smooth and long ones. */
static double compute_unnormalised_log_prior(const vi_process_lattice *lattice, size_t index) {
  if (index == VI_WHITE_MEMBER)
    return lattice->white_log_odds;
  const double of_kind[] = {0, -1, -3, -3};
  const size_t kind = index / VI_MEMBERS_PER_KIND;
  const double of_ends = lattice->problem->has_zero_ends && kind != VI_ZERO_ENDS ? FREE_ENDS_LOG_ODDS : 0;
  const size_t roughness = VI_SMOOTHNESS_COUNT - 1 - index % VI_MEMBERS_PER_KIND / VI_LENGTH_COUNT;
  const double shortness = fmax(7 - (double)(index % VI_LENGTH_COUNT), 0);
  return of_kind[kind] + of_ends - (double)roughness - 0.7 * shortness;
}

/* The prior is flat in the log amplitude, times sqrt(1 - dof / row_count) if sigma is free. Otherwise the
 * amplitudes at which the process interpolates the data, all of which have one likelihood, would drive sigma
 * to zero. */
static double compute_log_amplitude_prior(const vi_compressed_problem *problem,
                                          const vi_process_member *member, size_t a) {
  const size_t upper = vi_max(a, 1);
  const double dof = (member->log_det[upper] - member->log_det[upper - 1]) / LOG_AMPLITUDE_STEP;
  return problem->sigma_is_fixed ? 0 : log(fmax(1 - dof / problem->row_count, 1e-8)) / 2;
}

/* Runs the LDL' recurrence for all amplitudes side by side. */
VI_VECTORISED static void scan_amplitudes(const vi_compressed_problem *problem, double log_prior,
                                          vi_process_member *member) {
  double amplitude[VI_AMPLITUDE_COUNT], inverse_pivot[VI_AMPLITUDE_COUNT] = {},
                                        solved[VI_AMPLITUDE_COUNT] = {};
  double misfit[VI_AMPLITUDE_COUNT] = {}, product[VI_AMPLITUDE_COUNT];
  for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++) {
    amplitude[a] = a > 0 ? amplitude[a - 1] * exp(LOG_AMPLITUDE_STEP) : vi_get_amplitude(0);
    product[a] = 1;
  }
  for (size_t i = 0; i < problem->matrix.rows; i++) {
    const double subdiagonal = i > 0 ? member->subdiagonal[i - 1] : 0;
    const double diagonal = member->diagonal[i];
    const double target = member->target[i];
#pragma omp simd
    for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++) {
      const double multiplier = amplitude[a] * subdiagonal * inverse_pivot[a];
      const double unclipped = 1 + amplitude[a] * (diagonal - multiplier * subdiagonal);
      const double pivot = unclipped > MIN_PIVOT ? unclipped : MIN_PIVOT;
      inverse_pivot[a] = 1 / pivot;
      solved[a] = target - multiplier * solved[a];
      misfit[a] += solved[a] * solved[a] * inverse_pivot[a];
      product[a] *= pivot;
    }
    if (i % PIVOTS_PER_LOG != 0 && i + 1 < problem->matrix.rows)
      continue;
#pragma omp simd
    for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++) {
      member->log_det[a] += log(product[a]);
      product[a] = 1;
    }
  }
  for (size_t a = 0; a < VI_AMPLITUDE_COUNT; a++) {
    member->log_prior[a] = log_prior + compute_log_amplitude_prior(problem, member, a);
    member->log_density[a] = member->log_prior[a] - member->log_det[a] / 2 +
                             vi_evaluate_misfit_term(problem, problem->residual + misfit[a]);
    if (member->log_density[a] > member->log_density[member->best_amplitude])
      member->best_amplitude = a;
  }
}

/* Sets member->rotation to B K B', and scales K to give that unit trace. */
static vi_status compute_covariance(vi_context *cx, const vi_process_lattice *lattice,
                                    vi_process_member *member) {
  VI_SCRATCH(scratch);
  const vi_matrix images = member->basis->images;
  size_t count = images.cols;
  while (count > 0 && member->variance[count - 1] == 0)
    count--;
  member->function_count = count;
  const vi_matrix scaled = vi_clone_matrix(&scratch, vi_view_columns(images, 0, count));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t f = 0; f < count; f++)
    vi_scale_matrix(vi_view_columns(scaled, f, 1), sqrt(member->variance[f]));
  const double trace = fmax(member->nugget + vi_sum_squares(scaled), 1e-30);
  member->nugget /= trace;
  vi_scale_matrix(vi_as_column(member->variance, count), 1 / trace);
  vi_axpy(member->nugget, lattice->gram, member->rotation);
  if (count > 0)
    vi_syrk(1 / trace, vi_view_transpose(scaled), 1, member->rotation);
  return VI_OK;
}

vi_status vi_prepare_member(vi_context *cx, vi_process_lattice *lattice, size_t index) {
  if (lattice->members[index])
    return VI_OK;
  VI_TRY(vi_report_progress(cx, "averaging priors", 0));
  const vi_compressed_problem *problem = lattice->problem;
  const size_t rank = problem->matrix.rows;
  const size_t kind = index / VI_MEMBERS_PER_KIND;
  vi_pool *pool = lattice->pool;
  if (index != VI_WHITE_MEMBER && !lattice->bases[kind].functions.values)
    VI_TRY(prepare_basis(cx, lattice, kind));
  vi_process_member *member = VI_NEW(pool, vi_process_member, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *member = (vi_process_member){.basis = &lattice->bases[kind],
                                .variance = VI_NEW(pool, double, lattice->bases[kind].functions.cols),
                                .nugget = index == VI_WHITE_MEMBER,
                                .rotation = vi_allocate_zero_matrix(pool, rank, rank),
                                .diagonal = vi_allocate_doubles(pool, rank),
                                .subdiagonal = vi_allocate_doubles(pool, rank),
                                .target = vi_allocate_doubles(pool, rank)};
  VI_TRY(vi_check_allocation(cx, pool));
  if (index != VI_WHITE_MEMBER)
    fill_spectrum(problem->matrix, index, member);
  VI_TRY(compute_covariance(cx, lattice, member));
  VI_TRY(vi_tridiagonalise(cx, member->rotation, member->diagonal, member->subdiagonal, nullptr));
  vi_gemm(1, vi_view_transpose(member->rotation), vi_as_column(problem->target, rank), 0,
          vi_as_column(member->target, rank));
  scan_amplitudes(problem, compute_unnormalised_log_prior(lattice, index) - lattice->log_normaliser, member);
  lattice->members[index] = member;
  lattice->prepared_count++;
  return VI_OK;
}

vi_status vi_create_process_lattice(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                    vi_process_lattice *lattice) {
  const vi_matrix matrix = problem->matrix;
  *lattice = (vi_process_lattice){
      .pool = pool, .problem = problem, .gram = vi_allocate_zero_matrix(pool, matrix.rows, matrix.rows)};
  VI_TRY(vi_check_allocation(cx, pool));
  vi_syrk(1, vi_view_transpose(matrix), 0, lattice->gram);
  lattice->bases[VI_PROCESS_KIND_COUNT] = (vi_process_basis){
      .functions = vi_as_matrix(nullptr, matrix.cols, 0), .images = vi_as_matrix(nullptr, matrix.rows, 0)};
  /* The less adjacent columns are correlated, the likelier it is that they have no order. */
  double correlation = 0;
  for (size_t j = 1; j < matrix.cols; j++)
    correlation += vi_dot(vi_get_column(matrix, j - 1), vi_get_column(matrix, j), matrix.rows);
  lattice->white_log_odds = 3.5 - 4.5 * vi_square(correlation);
  double sum = 0;
  for (size_t index = 0; index < VI_MEMBER_COUNT; index++)
    sum += exp(compute_unnormalised_log_prior(lattice, index));
  lattice->log_normaliser = log(sum * VI_AMPLITUDE_COUNT);
  return VI_OK;
}

size_t vi_list_neighbours(size_t index, size_t *neighbours) {
  size_t count = 0;
  if (index == VI_WHITE_MEMBER) {
    for (size_t smoothness = 0; smoothness < VI_SMOOTHNESS_COUNT; smoothness++)
      neighbours[count++] = smoothness * VI_LENGTH_COUNT;
    return count;
  }
  const size_t kind = index / VI_MEMBERS_PER_KIND;
  const size_t smoothness = index % VI_MEMBERS_PER_KIND / VI_LENGTH_COUNT;
  const size_t length = index % VI_LENGTH_COUNT;
  /* A rougher process fits the same data with a greater length. */
  static const int STEPS[][2] = {{0, 1}, {0, -1}, {1, 0}, {-1, 0}, {1, -1}, {-1, 1}};
  for (size_t step = 0; step < VI_COUNT(STEPS); step++) {
    const size_t next_smoothness = smoothness + (size_t)STEPS[step][0];
    const size_t next_length = length + (size_t)STEPS[step][1];
    if (next_smoothness < VI_SMOOTHNESS_COUNT && next_length < VI_LENGTH_COUNT)
      neighbours[count++] = kind * VI_MEMBERS_PER_KIND + next_smoothness * VI_LENGTH_COUNT + next_length;
  }
  for (size_t other = 0; other < VI_PROCESS_KIND_COUNT; other++)
    if (other != kind && (other == VI_STATIONARY || kind == VI_STATIONARY))
      neighbours[count++] = other * VI_MEMBERS_PER_KIND + index % VI_MEMBERS_PER_KIND;
  if (kind == VI_STATIONARY && length == 0)
    neighbours[count++] = VI_WHITE_MEMBER;
  return count;
}

static double get_max_log_density(const vi_process_member *member) {
  return member->log_density[member->best_amplitude];
}

/* Best-first search, from one member of each kind and the white one. */
vi_status vi_explore_lattice(vi_context *cx, vi_process_lattice *lattice, size_t *best) {
  vi_process_member *const *members = lattice->members;
  bool is_expanded[VI_MEMBER_COUNT] = {};
  VI_TRY(vi_prepare_member(cx, lattice, *best = VI_WHITE_MEMBER));
  for (size_t kind = 0; kind < VI_PROCESS_KIND_COUNT; kind++)
    VI_TRY(vi_prepare_member(cx, lattice,
                             kind * VI_MEMBERS_PER_KIND + 2 * VI_LENGTH_COUNT + VI_LENGTH_COUNT / 2));
  for (;;) {
    size_t next = SIZE_MAX;
    for (size_t index = 0; index < VI_MEMBER_COUNT; index++) {
      if (!members[index])
        continue;
      const double log_density = get_max_log_density(members[index]);
      if (log_density > get_max_log_density(members[*best]))
        *best = index;
      if (!is_expanded[index] && (next == SIZE_MAX || log_density > get_max_log_density(members[next])))
        next = index;
    }
    if (next == SIZE_MAX ||
        get_max_log_density(members[next]) < get_max_log_density(members[*best]) - SEARCH_RANGE)
      return VI_OK;
    is_expanded[next] = true;
    size_t neighbours[VI_MAX_NEIGHBOUR_COUNT];
    const size_t count = vi_list_neighbours(next, neighbours);
    for (size_t k = 0; k < count; k++)
      VI_TRY(vi_prepare_member(cx, lattice, neighbours[k]));
  }
}

VI_VECTORISED void vi_whiten_rows(const vi_process_member *member, size_t amplitude, vi_matrix rows,
                                  vi_matrix out) {
  const double scale = vi_get_amplitude(amplitude);
  double inverse_root = 0;
  for (size_t i = 0; i < rows.cols; i++) {
    const double below = i > 0 ? scale * member->subdiagonal[i - 1] * inverse_root : 0;
    inverse_root = 1 / sqrt(fmax(1 + scale * member->diagonal[i] - below * below, MIN_PIVOT));
    const double *source = vi_get_column(rows, i);
    const double *previous = i > 0 ? vi_get_column(out, i - 1) : source;
    double *column = vi_get_column(out, i);
#pragma omp simd
    for (size_t j = 0; j < rows.rows; j++)
      column[j] = (source[j] - below * previous[j]) * inverse_root;
  }
}

void vi_solve_rows(const vi_process_member *member, size_t amplitude, double *pivots, vi_matrix rows) {
  const double scale = vi_get_amplitude(amplitude);
  for (size_t i = 0; i < rows.cols; i++) {
    const double below = i > 0 ? scale * member->subdiagonal[i - 1] : 0;
    const double multiplier = i > 0 ? below / pivots[i - 1] : 0;
    pivots[i] = fmax(1 + scale * member->diagonal[i] - multiplier * below, MIN_PIVOT);
    for (size_t j = 0; i > 0 && j < rows.rows; j++)
      VI_AT(rows, j, i) -= multiplier * VI_AT(rows, j, i - 1);
  }
  for (size_t i = rows.cols; i-- > 0;) {
    const double inverse = 1 / pivots[i];
    const bool is_last = i + 1 == rows.cols;
    const double below = is_last ? 0 : scale * member->subdiagonal[i];
    for (size_t j = 0; j < rows.rows; j++)
      VI_AT(rows, j, i) = (VI_AT(rows, j, i) - below * VI_AT(rows, j, i + !is_last)) * inverse;
  }
}
