/* Conformance of every engine with VI_ROW_WEIGHTS to vi_solver_ops. Each solves the same weighted problems,
 * whose residuals are r = c + B x. With the site precisions W and shifts s,
 *
 *   A = B' W B + ridge L'L,   mean = A^-1 B' (s - W c),   variance of row b = b A^-1 b',
 *
 * and the reference computes them by a long double Cholesky factorisation. L is the first difference, or
 * the identity for an engine that takes no other prior. */
#include "support.h"

#include "api/setup.h"
#include "engine/dense_problem.h"
#include "engine/implicit_problem.h"
#include "engine/registry.h"
#include "reference.h"
#include "stats/random.h"
#include <stdio.h>

static constexpr size_t SOURCE_ROW_COUNT = 701; /* enough for the krylov engine to sample its variances */
static constexpr size_t DATA_COUNT = SOURCE_ROW_COUNT - 1;
static constexpr size_t MISSING_ROW = 7;
static constexpr size_t SIZE = 40;
static constexpr double RIDGE = 30;
static constexpr size_t SWEEP_COUNT = 30; /* over which sampled variances are averaged */
static constexpr size_t MAX_CASE_COUNT = 64;

typedef struct {
  const char *name;
  bool has_bounds, has_prior_block, has_exact_prior_sites;
  unsigned capabilities; /* that the layout requires, besides VI_ROW_WEIGHTS */
} block_layout;

static const block_layout LAYOUTS[] = {
    {.name = "ridge"},
    {.name = "ridge and bounds", .has_bounds = true},
    {.name = "exact prior sites", .has_prior_block = true, .has_exact_prior_sites = true},
    {.name = "prior sites and bounds", .has_bounds = true, .has_prior_block = true},
    {.name = "negative sites", .has_bounds = true, .capabilities = VI_NEGATIVE_SITES}};

typedef struct {
  char name[64];
  vi_engine_choice choice;
  const vi_engine_entry *engine;
  const block_layout *layout;
} test_case;

typedef struct {
  const test_case *test;
  vi_pool pool;
  vi_problem *problem;
  const vi_model *model;
  size_t rank;    /* of L, and the number of its rows */
  vi_matrix data; /* with the missing row */
  vi_whitening whitening;
  vi_factorisation_cache factorisation;
  vi_dense_operators dense;
  vi_weighted_problem *weighted;

  /* The reference. B has the rows of all three blocks, present or not, and c is 0 outside the data. */
  vi_matrix rows[VI_ROW_GROUPS];
  double whitened_data[DATA_COUNT];
  long double covariance[SIZE][SIZE], mean[SIZE], log_det;
} fixture;

/* ---- The problem, as each kind of engine describes it ---- */

static void create_model(fixture *f) {
  const bool is_identity = f->test->choice == VI_ENGINE_CHOLESKY;
  f->rank = is_identity ? SIZE : SIZE - 1;
  const vi_matrix matrix = blur_matrix(&f->pool, SOURCE_ROW_COUNT, SIZE, 0.1);
  const vi_matrix sigmas = vi_allocate_matrix(&f->pool, SOURCE_ROW_COUNT, 1);
  const vi_setup *setup;
  f->data = bump_data(&f->pool, matrix, 0.05, 1);
  f->data.values[MISSING_ROW] = NAN;
  for (size_t i = 0; i < SOURCE_ROW_COUNT; i++)
    sigmas.values[i] = 0.05 * exp(sin((double)i));
  f->problem = problem_with(matrix, "prior", is_identity ? "identity" : "diff1", "engine",
                            f->test->engine->name, nullptr);
  assert_ok(vi_create_setup(&test_context, &f->pool, f->problem, f->data, (vi_pilot_estimate){}, &setup));
  assert_ok(
      vi_create_whitening(&test_context, &f->pool, f->data, sigmas.values, (vi_matrix){}, &f->whitening));
  f->model = &setup->model;

  f->rows[VI_DATA_ROWS] = vi_allocate_matrix(&f->pool, DATA_COUNT, SIZE);
  f->rows[VI_PRIOR_ROWS] = vi_allocate_zero_matrix(&f->pool, f->rank, SIZE);
  f->rows[VI_OWN_ROWS] = vi_allocate_matrix(&f->pool, SIZE, SIZE);
  for (size_t i = 0; i < DATA_COUNT; i++) {
    const size_t source = i < MISSING_ROW ? i : i + 1;
    f->whitened_data[i] = f->data.values[source] / sigmas.values[source];
    for (size_t j = 0; j < SIZE; j++)
      VI_AT(f->rows[VI_DATA_ROWS], i, j) = -VI_AT(matrix, source, j) / sigmas.values[source];
  }
  for (size_t i = 0; i < f->rank; i++) {
    VI_AT(f->rows[VI_PRIOR_ROWS], i, i) = -1;
    VI_AT(f->rows[VI_PRIOR_ROWS], i, is_identity ? i : i + 1) = 1;
  }
  vi_set_identity(f->rows[VI_OWN_ROWS]);
}

/* Returns the matrix that maps a dense engine's coefficients to x. */
static vi_matrix compute_dense_basis(fixture *f) {
  const vi_matrix basis = vi_allocate_matrix(&f->pool, SIZE, f->dense.basis->rotation.cols);
  vi_gemm(1, f->dense.basis->spectrum->basis, f->dense.basis->rotation, 0, basis);
  return basis;
}

/* As in a fit, factors on the unknowns take the complete basis of the dense factorisation. */
static void create_dense_problem(fixture *f) {
  constexpr double ETA =
      1e-6 * RIDGE; /* The columns that the basis drops have a norm proportional to this. */
  const block_layout *layout = f->test->layout;
  const bool is_constrained = layout->has_bounds || layout->has_prior_block;
  vi_standard_form *form = VI_NEW(&f->pool, vi_standard_form, 1);
  vi_pool *owner = vi_create_pool(&f->pool);
  vi_whitened_matrix whitened;
  assert_ok(vi_create_whitened_matrix(&test_context, owner, f->model->matrix, &f->whitening, &whitened));
  assert_ok(vi_create_standard_form(&test_context, owner, whitened, vi_allocate_matrix(owner, DATA_COUNT, 0),
                                    &f->model->prior.penalty, form));
  f->factorisation =
      vi_create_factorisation_cache(owner, form, is_constrained ? VI_ENGINE_DENSE : f->test->choice);
  f->factorisation.needs_square_basis = is_constrained;
  while (!f->factorisation.spectrum || ETA < f->factorisation.spectrum->min_accurate_eta)
    assert_ok(vi_project_data(&test_context, &f->pool, &f->factorisation, ETA,
                              vi_as_column(f->whitened_data, DATA_COUNT), &(vi_projection){}));
  assert_ok(
      vi_create_reduced_basis(&test_context, &f->pool, f->factorisation.spectrum, ETA, &f->dense.basis));
  f->dense.design = f->dense.basis->matrix;
  f->dense.data = f->whitened_data;
  f->dense.bound_count = layout->has_bounds ? SIZE : 0;
  f->dense.has_prior_block = layout->has_prior_block;
  if (is_constrained) {
    const size_t first_prior_row = f->dense.bound_count;
    const vi_matrix basis = compute_dense_basis(f);
    const vi_matrix rows = vi_allocate_matrix(&f->pool, first_prior_row + f->rank, basis.cols);
    if (layout->has_bounds)
      vi_gemm(-1, f->rows[VI_OWN_ROWS], basis, 0, vi_view_rows(rows, 0, SIZE));
    vi_gemm(-1, f->rows[VI_PRIOR_ROWS], basis, 0, vi_view_rows(rows, first_prior_row, f->rank));
    f->dense.constraint_rows = layout->has_prior_block ? rows : vi_view_rows(rows, 0, first_prior_row);
  }
  assert_ok(f->test->engine->solver->create(&test_context, &f->pool, &f->dense, &f->weighted));
}

/* The first solve starts from x = 0, where the residuals are the data. */
static void create_implicit_problem(fixture *f) {
  const block_layout *layout = f->test->layout;
  const vi_matrix data = vi_clone_matrix(&f->pool, f->data);
  data.values[MISSING_ROW] = 0;
  const vi_implicit_operators operators = {.system = f->model->system,
                                           .whitening = &f->whitening,
                                           .data = data.values,
                                           .seed = 1,
                                           .result_pool = &f->pool};
  assert_ptr_equal(f->model->system->engine, f->test->engine->implicit);
  assert_ok(f->test->engine->solver->create(&test_context, &f->pool, &operators, &f->weighted));
  vi_implicit_problem *problem = (vi_implicit_problem *)f->weighted;
  if (layout->has_bounds)
    assert_ok(vi_add_implicit_block(&test_context, problem, VI_OWN_ROWS, 0, false));
  if (layout->has_prior_block)
    assert_ok(vi_add_implicit_block(&test_context, problem, VI_PRIOR_ROWS, 0, layout->has_exact_prior_sites));
  vi_fill_matrix(problem->mean, 0);
  vi_copy_matrix(vi_as_column(f->whitened_data, DATA_COUNT),
                 vi_as_column(f->weighted->blocks[VI_DATA_ROWS].sites.residual, DATA_COUNT));
}

/* A dense problem may have only the leading coefficients of its basis. */
static vi_matrix compute_mean(fixture *f) {
  if (f->test->engine->implicit)
    return ((vi_implicit_problem *)f->weighted)->mean;
  const vi_matrix mean = vi_allocate_matrix(&f->pool, SIZE, 1);
  const vi_matrix coefficients = vi_get_coefficients((vi_dense_problem *)f->weighted);
  vi_gemm(1, vi_view_columns(compute_dense_basis(f), 0, coefficients.rows), coefficients, 0, mean);
  return mean;
}

/* The precisions span a factor of 100. Every fifth site of the data and the bounds is flat, or negative. */
static void draw_sites(fixture *f, uint64_t seed) {
  vi_random random = {.seed = seed, .family = VI_STREAM_NOISE};
  const double flat_factor = f->test->layout->capabilities & VI_NEGATIVE_SITES ? -0.05 : 0;
  for (size_t kind = 0; kind < VI_ROW_GROUPS; kind++) {
    const vi_site_block block = f->weighted->blocks[kind];
    for (size_t i = 0; i < block.row_count; i++) {
      const double precision = (kind == VI_DATA_ROWS ? 1 : RIDGE) * pow(10, 2 * vi_draw_uniform(&random) - 1);
      block.sites.precision[i] = kind != VI_PRIOR_ROWS && i % 5 == 2 ? flat_factor * precision : precision;
      block.sites.shift[i] = sqrt(precision) * vi_draw_normal(&random);
    }
  }
}

static int create_fixture(void **state) {
  fixture *f = test_calloc(1, sizeof *f);
  f->test = *state;
  *state = f;
  create_model(f);
  if (f->test->engine->implicit)
    create_implicit_problem(f);
  else
    create_dense_problem(f);
  return 0;
}

static int destroy_fixture(void **state) {
  fixture *f = *state;
  vi_clear_factorisation_cache(&f->factorisation);
  vi_clear_pool(&f->pool);
  vi_problem_free(f->problem);
  test_free(f);
  return 0;
}

/* ---- The reference ---- */

static long double get_offset(const fixture *f, size_t kind, size_t row) {
  return kind == VI_DATA_ROWS ? f->whitened_data[row] : 0;
}

static void compute_reference(fixture *f) {
  long double precision[SIZE * SIZE] = {};
  for (size_t j = 0; j < SIZE; j++)
    f->mean[j] = 0;
  for (size_t kind = 0; kind < VI_ROW_GROUPS; kind++) {
    const vi_site_block block = f->weighted->blocks[kind];
    const bool is_ridge = kind == VI_PRIOR_ROWS && !f->test->layout->has_prior_block;
    for (size_t i = 0; i < (is_ridge ? f->rank : block.row_count); i++) {
      const long double weight = is_ridge ? f->weighted->ridge : block.sites.precision[i];
      const long double slope = is_ridge ? 0 : block.sites.shift[i] - weight * get_offset(f, kind, i);
      for (size_t j = 0; j < SIZE; j++) {
        f->mean[j] += slope * VI_AT(f->rows[kind], i, j);
        for (size_t k = 0; k <= j; k++)
          precision[j * SIZE + k] += weight * VI_AT(f->rows[kind], i, j) * VI_AT(f->rows[kind], i, k);
      }
    }
  }
  f->log_det = invert_positive_definite(SIZE, precision, (long double *)f->covariance);
  solve_cholesky(SIZE, precision, f->mean);
}

static double compute_residual(const fixture *f, size_t kind, size_t row) {
  long double residual = get_offset(f, kind, row);
  for (size_t j = 0; j < SIZE; j++)
    residual += VI_AT(f->rows[kind], row, j) * f->mean[j];
  return (double)residual;
}

static double compute_covariance(const fixture *f, size_t kind, size_t row, size_t other_row) {
  long double covariance = 0;
  for (size_t j = 0; j < SIZE; j++)
    for (size_t k = 0; k < SIZE; k++)
      covariance += VI_AT(f->rows[kind], row, j) * f->covariance[j][k] * VI_AT(f->rows[kind], other_row, k);
  return (double)covariance;
}

/* ---- The checks ---- */

typedef struct {
  double mean;                    /* in posterior sds */
  double variance, mean_variance; /* relative: of one row, and of the mean over a block */
} tolerance_set;

static tolerance_set get_tolerances(const fixture *f) {
  if (f->weighted->probe_count > 0) /* Conjugate gradients stop early, and the variances are sampled. */
    return (tolerance_set){.mean = 5e-4, .variance = 0.18, .mean_variance = 0.025};
  if (!f->test->engine->implicit) /* The design omits the columns that are negligible at ETA. */
    return (tolerance_set){.mean = 5e-4, .variance = 4e-5, .mean_variance = 3e-7};
  return (tolerance_set){.mean = 1e-10, .variance = 1e-11, .mean_variance = 1e-12}; /* rounding */
}

static void check_mean(fixture *f) {
  const vi_matrix mean = compute_mean(f);
  for (size_t j = 0; j < SIZE; j++)
    assert_near(mean.values[j], (double)f->mean[j],
                get_tolerances(f).mean * (double)sqrtl(f->covariance[j][j]));
}

static void check_block(const fixture *f, size_t kind) {
  const vi_site_block block = f->weighted->blocks[kind];
  const tolerance_set tolerances = get_tolerances(f);
  double mean_ratio = 0;
  for (size_t i = 0; i < block.row_count; i++) {
    const double expected = compute_covariance(f, kind, i, i);
    double variance = block.sites.variance[i];
    if (block.holds_cavity_variance)
      variance /= 1 + block.sites.precision[i] * variance;
    assert_near(block.sites.residual[i], compute_residual(f, kind, i), tolerances.mean * sqrt(expected));
    assert_near(variance, expected, tolerances.variance * expected);
    mean_ratio += variance / expected / (double)block.row_count;
  }
  if (block.row_count > 0)
    assert_near(mean_ratio, 1, tolerances.mean_variance);
}

static double compute_penalty(const fixture *f) {
  double penalty = 0;
  for (size_t i = 0; i < f->rank; i++)
    penalty += vi_square(compute_residual(f, VI_PRIOR_ROWS, i));
  return penalty;
}

/* Each direction outside a reduced basis keeps its prior, and is in neither the rank nor the trace. */
static void check_ridge_terms(const fixture *f) {
  const vi_weighted_problem *weighted = f->weighted;
  const tolerance_set tolerances = get_tolerances(f);
  if (f->test->layout->has_prior_block) {
    assert_near(weighted->ridge_rank + weighted->penalty + weighted->covariance_trace, 0, 0);
    return;
  }
  double trace = 0;
  for (size_t i = 0; i < f->rank; i++)
    trace += compute_covariance(f, VI_PRIOR_ROWS, i, i);
  const double dof = (double)f->rank - weighted->ridge * trace;
  const double omitted_trace = ((double)f->rank - weighted->ridge_rank) / weighted->ridge;
  assert_near(weighted->penalty, compute_penalty(f), tolerances.mean * compute_penalty(f));
  assert_near(weighted->penalised_dof, dof, tolerances.variance * dof);
  assert_near(weighted->covariance_trace + omitted_trace, trace, tolerances.variance * trace);
}

/* The engine integrates over L x and the coefficient of the unit vector along the image of L's null space.
 * As pdet(L'L) = SIZE, the Jacobian from x to those coordinates is the norm of the image of a vector of ones.
 */
static void check_log_integral(const fixture *f) {
  assert_int_equal(f->rank, SIZE - 1);
  long double squared_jacobian = 0;
  for (size_t i = 0; i < DATA_COUNT; i++) {
    long double row_sum = 0;
    for (size_t j = 0; j < SIZE; j++)
      row_sum += VI_AT(f->rows[VI_DATA_ROWS], i, j);
    squared_jacobian += row_sum * row_sum;
  }
  const long double ridge = f->weighted->ridge;
  long double expected = (SIZE * logl(2 * M_PIl) - f->log_det + logl(squared_jacobian)) / 2;
  if (!f->test->layout->has_prior_block)
    expected += ((f->rank) * logl(ridge / (2 * M_PIl)) - ridge * compute_penalty(f)) / 2;
  assert_near(f->weighted->log_integral, (double)expected, get_tolerances(f).mean);
}

static void check_row_covariance(fixture *f, size_t kind) {
  constexpr size_t FIRST = 3;
  constexpr size_t COUNT = 5;
  const vi_matrix covariance = vi_allocate_matrix(&f->pool, COUNT, COUNT);
  f->weighted->ops->compute_row_covariance(f->weighted, kind, FIRST, covariance);
  for (size_t i = 0; i < COUNT; i++)
    for (size_t j = 0; j <= i; j++)
      assert_near(VI_AT(covariance, i, j), compute_covariance(f, kind, FIRST + i, FIRST + j),
                  get_tolerances(f).variance * VI_AT(covariance, i, i));
}

/* After a solve. A sampling engine averages its variances over the sweeps of a stationary fit. Those of exact
 * prior sites are unbiased and not averaged, so the test averages them. */
static void check_results(fixture *f) {
  vi_weighted_problem *weighted = f->weighted;
  const vi_site_block prior = weighted->blocks[VI_PRIOR_ROWS];
  const size_t averaged_count = prior.holds_cavity_variance ? 0 : prior.row_count;
  double mean_variance[SIZE] = {};
  size_t sweep = 0;
  do {
    weighted->stationary_sweeps = (double)sweep;
    assert_ok(weighted->ops->compute_variances(&test_context, weighted));
    for (size_t i = 0; i < averaged_count; i++)
      mean_variance[i] += (prior.sites.variance[i] - mean_variance[i]) / (double)(sweep + 1);
  } while (weighted->probe_count > 0 && ++sweep < SWEEP_COUNT);
  for (size_t i = 0; i < averaged_count; i++)
    prior.sites.variance[i] = mean_variance[i];
  compute_reference(f);
  check_mean(f);
  check_ridge_terms(f);
  for (size_t kind = 0; kind < VI_ROW_GROUPS; kind++) {
    check_block(f, kind);
    if (weighted->ops->compute_row_covariance && kind != VI_DATA_ROWS && weighted->blocks[kind].row_count > 0)
      check_row_covariance(f, kind);
  }
  if (vi_has_capability(weighted, VI_LOG_DETERMINANT))
    check_log_integral(f);
}

/* The second solve has new sites, so it detects state that the first has left behind. */
static void test_solution_matches_reference(void **state) {
  fixture *f = *state;
  vi_weighted_problem *weighted = f->weighted;
  assert_int_equal(weighted->ops->capabilities & ~f->test->engine->capabilities, 0);
  assert_int_equal(weighted->blocks[VI_DATA_ROWS].row_count, DATA_COUNT);
  assert_int_equal(weighted->blocks[VI_OWN_ROWS].row_count, f->test->layout->has_bounds ? SIZE : 0);
  assert_int_equal(weighted->blocks[VI_PRIOR_ROWS].row_count, f->test->layout->has_prior_block ? f->rank : 0);
  weighted->ridge = RIDGE;
  for (uint64_t seed = 1; seed <= 2; seed++) {
    bool is_positive_definite = false;
    draw_sites(f, seed);
    assert_ok(weighted->ops->solve(&test_context, weighted, &is_positive_definite));
    assert_true(is_positive_definite);
    check_results(f);
  }
  if (weighted->ops->change_ridge) {
    weighted->ridge = 3 * RIDGE;
    assert_true(weighted->ops->change_ridge(weighted));
    check_results(f);
  }
  if (vi_has_capability(weighted, VI_NEGATIVE_SITES)) {
    bool is_positive_definite = true;
    weighted->blocks[VI_DATA_ROWS].sites.precision[0] = -1e6;
    assert_ok(weighted->ops->solve(&test_context, weighted, &is_positive_definite));
    assert_false(is_positive_definite);
  }
}

int main() {
  VI_USE_THREADS(1);
  test_case cases[MAX_CASE_COUNT];
  struct CMUnitTest tests[MAX_CASE_COUNT];
  size_t case_count = 0;
  const vi_engine_entry *engine;
  for (size_t choice = VI_ENGINE_AUTO + 1; (engine = vi_get_engine(choice)); choice++)
    for (size_t k = 0; k < VI_COUNT(LAYOUTS); k++) {
      if ((LAYOUTS[k].capabilities | VI_ROW_WEIGHTS) & ~engine->capabilities)
        continue;
      test_case *test = &cases[case_count];
      *test = (test_case){.choice = (vi_engine_choice)choice, .engine = engine, .layout = &LAYOUTS[k]};
      snprintf(test->name, sizeof test->name, "%s, %s", engine->name, LAYOUTS[k].name);
      tests[case_count++] = (struct CMUnitTest){.name = test->name,
                                                .test_func = test_solution_matches_reference,
                                                .setup_func = create_fixture,
                                                .teardown_func = destroy_fixture,
                                                .initial_state = test};
    }
  return _cmocka_run_group_tests("engines", tests, case_count, nullptr, nullptr);
}
