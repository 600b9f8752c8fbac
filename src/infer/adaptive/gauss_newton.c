/* The Levenberg-Marquardt method. Each factorisation of J'J + P + damping I serves several chord iterations,
 * which follow the curved valleys that exp makes. The Cholesky factor is stored by its envelope, so unknowns
 * whose x is negligible cost only the band of the prior precision P. */
#include "infer/adaptive/gauss_newton.h"

#include "base/vector_math.h"
#include "infer/adaptive/envelope.h"
#include "infer/adaptive/peaks.h"
#include "stats/metropolis.h"
#include <string.h>

static constexpr double MAX_EXPONENT = 60;
static constexpr double MIN_EXPONENT = -200;

/* A column of J with a smaller norm is left out of J'J. */
static constexpr double NEGLIGIBLE_SENSITIVITY = 1e-3;
static constexpr size_t MAX_STENCIL_SIZE = 4;
static constexpr double INITIAL_DAMPING = 1e-3;
static constexpr double MAX_DAMPING = 1e12;
static constexpr double DAMPING_INCREASE = 10;
static constexpr double DAMPING_DECREASE = 5;
static constexpr int MAX_CHORD_ITERATIONS = 4;

/* A trajectory whose energy rises by this has diverged. */
static constexpr double MAX_ENERGY_ERROR = 1000;

typedef struct {
  int max_iterations;
  double tolerance; /* on the decrease of the cost */
} stopping_rule;

static const stopping_rule MODE_RULE = {.max_iterations = 40, .tolerance = 0.02};
static const stopping_rule DRAW_RULE = {.max_iterations = 7, .tolerance = 0.5};

typedef struct {
  double *theta, *x;
  double *residual;       /* (B x - b) / sigma */
  double *prior_gradient; /* half the gradient of the prior's terms */
  double misfit, cost;
} iterate;

typedef struct {
  vi_matrix jacobian; /* of B x with respect to the parameters of peaks */
  double *slope;      /* dx / dtheta, without peaks */
  double *curvature;  /* the positive part of the Hessian's second-order term */
  vi_envelope factor;
} linearisation;

struct vi_gauss_newton {
  const vi_compressed_problem *problem;
  const vi_positive_model *model;
  double sigma;
  vi_matrix gram;     /* B'B, with rows of zeros up to a multiple of VI_LANES */
  size_t *gram_first; /* the first row of each column of B'B that is not negligible */
  vi_matrix band;     /* column k holds the subdiagonal k of D'D */
  const double *band_stencil;
  vi_matrix derivative;  /* of x with respect to the parameters of peaks */
  linearisation *linear; /* the one in use */
  linearisation latest, at_mode;
  const vi_positive_model *mode_model; /* whose draws start from at_mode; or nullptr */
  double *target, *difference_target, *mean;
  double *noise, *step, *sensitivity, *differences;
  iterate current, trial, best;
};

static linearisation allocate_linearisation(vi_pool *pool, size_t rank, size_t capacity) {
  return (linearisation){.jacobian = vi_allocate_matrix(pool, rank, VI_MAX_PEAK_PARAMETERS),
                         .slope = vi_allocate_doubles(pool, capacity),
                         .curvature = vi_allocate_doubles(pool, capacity),
                         .factor = vi_allocate_envelope(pool, capacity)};
}

static iterate allocate_iterate(vi_pool *pool, vi_matrix matrix, size_t capacity) {
  return (iterate){.theta = vi_allocate_doubles(pool, capacity),
                   .x = vi_allocate_doubles(pool, matrix.cols),
                   .residual = vi_allocate_doubles(pool, matrix.rows),
                   .prior_gradient = vi_allocate_doubles(pool, capacity)};
}

static void swap_iterates(iterate *a, iterate *b) {
  const iterate saved = *a;
  *a = *b;
  *b = saved;
}

vi_status vi_create_gauss_newton(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_gauss_newton **solver) {
  const vi_matrix matrix = problem->matrix;
  const size_t capacity = vi_round_to_lanes(vi_max(matrix.cols, VI_MAX_PEAK_PARAMETERS));
  const size_t padded_size = vi_round_to_lanes(matrix.cols);
  vi_gauss_newton *s = *solver = VI_NEW(pool, vi_gauss_newton, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  *s = (vi_gauss_newton){.problem = problem,
                         .gram = vi_allocate_zero_matrix(pool, padded_size, padded_size),
                         .gram_first = VI_NEW(pool, size_t, matrix.cols),
                         .band = vi_allocate_matrix(pool, matrix.cols, MAX_STENCIL_SIZE),
                         .derivative = vi_allocate_matrix(pool, matrix.cols, VI_MAX_PEAK_PARAMETERS),
                         .latest = allocate_linearisation(pool, matrix.rows, capacity),
                         .at_mode = allocate_linearisation(pool, matrix.rows, capacity),
                         .target = vi_allocate_doubles(pool, matrix.rows),
                         .difference_target = vi_allocate_doubles(pool, capacity),
                         .mean = vi_allocate_doubles(pool, capacity),
                         .noise = vi_allocate_doubles(pool, matrix.rows + 2 * capacity),
                         .step = vi_allocate_doubles(pool, capacity),
                         .sensitivity = VI_NEW(pool, double, capacity),
                         .differences = vi_allocate_doubles(pool, capacity),
                         .current = allocate_iterate(pool, matrix, capacity),
                         .trial = allocate_iterate(pool, matrix, capacity),
                         .best = allocate_iterate(pool, matrix, capacity)};
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_matrix gram = vi_view_rows(vi_view_columns(s->gram, 0, matrix.cols), 0, matrix.cols);
  vi_syrk(1, matrix, 0, gram);
  vi_symmetrise_from_lower(gram);
  for (size_t j = 0; j < matrix.cols; j++)
    while (s->gram_first[j] < j && fabs(VI_AT(gram, s->gram_first[j], j)) <= problem->negligible_gram)
      s->gram_first[j]++;
  return VI_OK;
}

static void compute_band(vi_gauss_newton *s, vi_matrix stencil) {
  s->band_stencil = stencil.values;
  vi_fill_matrix(s->band, 0);
  for (size_t i = 0; i < stencil.cols; i++)
    for (size_t a = 0; a < stencil.rows; a++)
      for (size_t b = 0; b <= a; b++)
        VI_AT(s->band, i + a, a - b) += VI_AT(stencil, a, i) * VI_AT(stencil, b, i);
}

/* Sets the targets to their values plus `sign` times the standard normal numbers in s->noise. */
VI_VECTORISED static void select_model(vi_gauss_newton *s, const vi_positive_model *model, double sigma,
                                       double sign) {
  const size_t rank = s->problem->matrix.rows;
  s->model = model;
  s->sigma = sigma;
  s->linear = &s->latest;
  if (!model->peak_size && model->stencil.values != s->band_stencil)
    compute_band(s, model->stencil);
  if (sign == 0)
    memset(s->noise, 0, (rank + 2 * model->size) * sizeof *s->noise);
  for (size_t i = 0; i < rank; i++)
    s->target[i] = s->problem->target[i] / sigma + sign * s->noise[i];
  for (size_t j = 0; j < model->size; j++) {
    s->mean[j] = model->mean[j] + sign * s->noise[rank + j] / sqrt(model->ridge[j]);
    s->difference_target[j] = sign * s->noise[rank + model->size + j];
  }
  memcpy(s->current.theta, model->mode, model->size * sizeof *model->mode);
}

VI_VECTORISED static void exponentiate(const double *u, size_t count, double *x) {
  for (size_t j = 0; j < count; j++)
    x[j] = u[j] > MAX_EXPONENT ? MAX_EXPONENT : u[j] < MIN_EXPONENT ? MIN_EXPONENT : u[j];
#pragma omp simd
  for (size_t j = 0; j < count; j++)
    x[j] = exp(x[j]);
}

VI_VECTORISED static double evaluate_prior(const vi_gauss_newton *s, const double *theta, double *gradient) {
  const vi_positive_model *model = s->model;
  const vi_matrix stencil = vi_view_transpose(model->stencil);
  const double root_weight = sqrt(model->weight);
  const double *mean = s->mean, *ridge = model->ridge;
  double *residual = s->differences;
  double cost = 0;
#pragma omp simd reduction(+ : cost)
  for (size_t j = 0; j < model->size; j++) {
    gradient[j] = ridge[j] * (theta[j] - mean[j]);
    cost += gradient[j] * (theta[j] - mean[j]);
  }
  if (model->peak_size)
    return cost;
  for (size_t i = 0; i < stencil.rows; i++)
    residual[i] = -s->difference_target[i];
  for (size_t j = 0; j < stencil.cols; j++)
#pragma omp simd
    for (size_t i = 0; i < stencil.rows; i++)
      residual[i] += root_weight * vi_get_column(stencil, j)[i] * theta[i + j];
  for (size_t j = 0; j < stencil.cols; j++)
#pragma omp simd
    for (size_t i = 0; i < stencil.rows; i++)
      gradient[i + j] += root_weight * vi_get_column(stencil, j)[i] * residual[i];
  return cost + vi_dot(residual, residual, stencil.rows);
}

/* x = x / (1 + (x / cap)^4)^(1/4). */
VI_VECTORISED static void saturate(const double *cap, size_t count, double *x) {
  for (size_t j = 0; j < count; j++)
    x[j] /= sqrt(sqrt(1 + vi_square(vi_square(x[j] / cap[j]))));
}

/* The derivative of the log of a saturated x in the log of its argument. */
static double compute_elasticity(double x, double cap) { return fmax(1 - vi_square(vi_square(x / cap)), 0); }

static void evaluate_iterate(const vi_gauss_newton *s, iterate *point) {
  const vi_matrix matrix = s->problem->matrix;
  if (s->model->peak_size)
    vi_evaluate_peaks(s->problem, s->model, point->theta, point->x, s->derivative, false);
  else
    exponentiate(point->theta, matrix.cols, point->x);
  if (s->problem->cap)
    saturate(s->problem->cap, matrix.cols, point->x);
  memcpy(point->residual, s->target, matrix.rows * sizeof *s->target);
  vi_gemm(1 / s->sigma, matrix, vi_as_column(point->x, matrix.cols), -1,
          vi_as_column(point->residual, matrix.rows));
  point->misfit = vi_dot(point->residual, point->residual, matrix.rows);
  point->cost = point->misfit + evaluate_prior(s, point->theta, point->prior_gradient);
}

/* out = J' residual. */
static void apply_adjoint(const vi_gauss_newton *s, const double *residual, double *out) {
  const vi_matrix matrix = s->problem->matrix;
  const size_t size = s->model->size;
  const vi_matrix left = s->model->peak_size ? vi_view_columns(s->linear->jacobian, 0, size) : matrix;
  vi_gemm(1 / s->sigma, vi_view_transpose(left), vi_as_column(residual, matrix.rows), 0,
          vi_as_column(out, size));
  if (s->model->peak_size)
    return;
  const double *slope = s->linear->slope;
#pragma omp simd
  for (size_t j = 0; j < size; j++)
    out[j] *= slope[j];
}

/* Computes J at the current iterate. */
static void linearise(vi_gauss_newton *s) {
  const size_t size = s->model->size;
  const double *cap = s->problem->cap;
  if (!s->model->peak_size) {
    memcpy(s->linear->slope, s->current.x, size * sizeof *s->current.x);
    for (size_t j = 0; cap && j < size; j++)
      s->linear->slope[j] *= compute_elasticity(s->current.x[j], cap[j]);
    return;
  }
  const vi_matrix derivative = vi_view_columns(s->derivative, 0, size);
  vi_evaluate_peaks(s->problem, s->model, s->current.theta, s->trial.x, derivative, true);
  for (size_t j = 0; cap && j < derivative.rows; j++) {
    const double elasticity = compute_elasticity(s->current.x[j], cap[j]);
    vi_scale_matrix(vi_view_rows(derivative, j, 1), elasticity * sqrt(sqrt(elasticity)));
  }
  vi_gemm(1, s->problem->matrix, derivative, 0, vi_view_columns(s->linear->jacobian, 0, size));
}

/* `data_gradient` is J' residual; or nullptr, for the Gauss-Newton Hessian. */
static void set_curvature(vi_gauss_newton *s, const double *data_gradient) {
  double *curvature = s->linear->curvature;
  memset(curvature, 0, s->model->size * sizeof *curvature);
  if (!data_gradient || s->model->peak_size)
    return;
  for (size_t j = 0; j < s->model->size; j++)
    curvature[j] = data_gradient[j] > 0 ? data_gradient[j] : 0;
}

/* The lower triangle of J'J for x = exp(theta), and its envelope together with that of P. */
VI_VECTORISED static void assemble_exponential_gram(vi_gauss_newton *s) {
  const vi_envelope *hessian = &s->linear->factor;
  const size_t size = s->model->size;
  const double inverse_sigma = 1 / s->sigma;
  double *sensitivity = s->sensitivity;
  size_t first_sensitive = size;
  for (size_t j = 0; j < size; j++) {
    const double scaled = s->linear->slope[j] * inverse_sigma;
    sensitivity[j] = scaled * scaled * VI_AT(s->gram, j, j) > vi_square(NEGLIGIBLE_SENSITIVITY) ? scaled : 0;
    first_sensitive = sensitivity[j] != 0 ? vi_min(first_sensitive, j) : first_sensitive;
  }
  for (size_t row = 0; row < size; row += VI_LANES) {
    size_t first = row - vi_min(row, VI_LANES);
    for (size_t i = row; i < vi_min(row + VI_LANES, size); i++)
      first = sensitivity[i] == 0 ? first : vi_min(first, vi_max(first_sensitive, s->gram_first[i]));
    first = hessian->first[row / VI_LANES] = first / VI_LANES * VI_LANES;
    vi_lanes *panel = vi_get_panel(hessian, row);
    for (size_t j = first; j < row + VI_LANES; j++) {
      const double *gram = vi_get_column(s->gram, j) + row;
      const double factor = sensitivity[j];
      VI_EACH_LANE(lane)
        panel[j][lane] = factor * sensitivity[row + lane] * gram[lane];
    }
  }
}

static void assemble_peak_gram(vi_gauss_newton *s) {
  const vi_envelope *hessian = &s->linear->factor;
  const vi_matrix jacobian = vi_view_columns(s->linear->jacobian, 0, s->model->size);
  for (size_t row = 0; row < jacobian.cols; row += VI_LANES) {
    const vi_matrix left = vi_view_transpose(vi_view_panel(jacobian, row, VI_LANES));
    const vi_matrix right = vi_view_columns(jacobian, 0, row + left.rows);
    const vi_matrix panel = vi_as_matrix(*vi_get_panel(hessian, row), VI_LANES, row + VI_LANES);
    hessian->first[row / VI_LANES] = 0;
    memset(panel.values, 0, panel.cols * sizeof(vi_lanes));
    vi_gemm(1 / vi_square(s->sigma), left, right, 1,
            vi_view_rows(vi_view_columns(panel, 0, right.cols), 0, left.rows));
  }
}

static void factorise_hessian(vi_gauss_newton *s, double damping) {
  const vi_positive_model *model = s->model;
  vi_envelope *hessian = &s->linear->factor;
  hessian->size = model->size;
  (model->peak_size ? assemble_peak_gram : assemble_exponential_gram)(s);
  for (size_t i = 0; i < model->size; i++) {
    vi_lanes *panel = vi_get_panel(hessian, i);
    panel[i][i % VI_LANES] += model->ridge[i] + s->linear->curvature[i] + damping;
    for (size_t k = 0; k < vi_min(model->stencil.rows, i + 1); k++)
      panel[i - k][i % VI_LANES] += model->weight * VI_AT(s->band, i, k);
  }
  vi_factorise_envelope(hessian);
}

static void solve_lower(const vi_gauss_newton *s, double *b) {
  vi_solve_envelope_lower(&s->linear->factor, b);
}
static void solve_upper(const vi_gauss_newton *s, double *b) {
  vi_solve_envelope_upper(&s->linear->factor, b);
}

/* Leaves the lowest iterate in s->best. The iterations stop when they no longer gain `tolerance`. */
VI_VECTORISED static void run_chord_iterations(vi_gauss_newton *s, double damping, double tolerance) {
  const size_t size = s->model->size;
  const iterate *from = &s->current;
  const double *curvature = s->linear->curvature;
  s->best.cost = INFINITY;
  for (int iteration = 0; iteration < MAX_CHORD_ITERATIONS; iteration++) {
    apply_adjoint(s, from->residual, s->step);
    for (size_t j = 0; j < size; j++)
      s->step[j] +=
          from->prior_gradient[j] + (damping + curvature[j]) * (from->theta[j] - s->current.theta[j]);
    solve_lower(s, s->step);
    solve_upper(s, s->step);
    for (size_t j = 0; j < size; j++)
      s->trial.theta[j] = from->theta[j] - s->step[j];
    evaluate_iterate(s, &s->trial);
    if (!(s->trial.cost < s->best.cost))
      return;
    const double change = fabs(from->cost - s->trial.cost);
    swap_iterates(&s->trial, &s->best);
    from = &s->best;
    if (change < tolerance + 0.1 * (s->current.cost - from->cost))
      return;
  }
}

/* The decrease of the cost that the previous factor predicts for a Newton step. s->step holds J' residual. */
static double predict_decrease(vi_gauss_newton *s, const vi_envelope *factor) {
  for (size_t j = 0; j < s->model->size; j++)
    s->step[j] += s->current.prior_gradient[j];
  vi_solve_envelope_lower(factor, s->step);
  return vi_dot(s->step, s->step, s->model->size);
}

/* The current iterate has been evaluated. `factor` is that of the step which reached it, or nullptr. */
static void minimise_cost(vi_gauss_newton *s, stopping_rule rule, const vi_envelope *factor) {
  double damping = INITIAL_DAMPING;
  s->linear = &s->latest;
  for (int iteration = 0; iteration < rule.max_iterations; iteration++) {
    linearise(s);
    apply_adjoint(s, s->current.residual, s->step);
    set_curvature(s, s->step);
    if (factor && damping <= INITIAL_DAMPING && predict_decrease(s, factor) < rule.tolerance)
      return;
    for (;; damping *= DAMPING_INCREASE) {
      if (damping > MAX_DAMPING)
        return;
      factorise_hessian(s, damping);
      run_chord_iterations(s, damping, rule.tolerance);
      if (s->best.cost < s->current.cost + 1e-6)
        break;
    }
    const double decrease = s->current.cost - s->best.cost;
    swap_iterates(&s->current, &s->best);
    if (decrease < rule.tolerance && damping < 1)
      return;
    factor = &s->latest.factor;
    damping /= DAMPING_DECREASE;
  }
}

static void factorise_at_current(vi_gauss_newton *s, bool is_newton, double damping) {
  linearise(s);
  if (is_newton)
    apply_adjoint(s, s->current.residual, s->step);
  set_curvature(s, is_newton ? s->step : nullptr);
  factorise_hessian(s, damping);
}

static void evaluate_mode(vi_gauss_newton *s, const vi_positive_model *model) {
  select_model(s, model, model->sigma, 0);
  evaluate_iterate(s, &s->current);
}

double vi_compute_prior_normaliser(vi_gauss_newton *s, const vi_positive_model *model) {
  select_model(s, model, model->sigma, 0);
  vi_fill_matrix(vi_view_columns(s->linear->jacobian, 0, model->peak_size ? model->size : 0), 0);
  memset(s->linear->slope, 0, model->size * sizeof *s->linear->slope);
  set_curvature(s, nullptr);
  factorise_hessian(s, 0);
  return vi_compute_envelope_log_det(&s->linear->factor);
}

void vi_find_positive_mode(vi_gauss_newton *s, vi_positive_model *model) {
  evaluate_mode(s, model);
  minimise_cost(s, MODE_RULE, nullptr);
  memcpy(model->mode, s->current.theta, model->size * sizeof *model->mode);
  factorise_at_current(s, false, 0);
  const double cost = s->current.cost + s->problem->residual / vi_square(model->sigma);
  model->log_evidence = model->log_prior - vi_compute_envelope_log_det(&s->linear->factor) - cost / 2 -
                        s->problem->row_count * log(model->sigma);
  if (!isfinite(model->log_evidence))
    model->log_evidence = -INFINITY;
}

/* s->step = (J'J + P)^-1 J' e_i, over sigma. Returns entry (i, i) of the influence matrix. */
static double solve_for_row(vi_gauss_newton *s, size_t i) {
  const vi_positive_model *model = s->model;
  for (size_t j = 0; j < model->size; j++)
    s->step[j] = model->peak_size ? VI_AT(s->linear->jacobian, i, j) / s->sigma
                                  : VI_AT(s->problem->matrix, i, j) * s->sensitivity[j];
  solve_lower(s, s->step);
  const double leverage = vi_dot(s->step, s->step, model->size);
  solve_upper(s, s->step);
  return leverage;
}

double vi_compute_positive_gain(vi_gauss_newton *s, vi_positive_model *model, vi_matrix gain) {
  evaluate_mode(s, model);
  factorise_at_current(s, false, 0);
  model->dof = 0;
  for (size_t i = 0; i < gain.cols; i++) {
    model->dof += solve_for_row(s, i);
    for (size_t j = 0; !model->peak_size && j < model->size; j++)
      VI_AT(gain, j, i) = s->step[j] * s->sensitivity[j];
    if (model->peak_size)
      vi_gemm(1 / s->sigma, vi_view_columns(s->derivative, 0, model->size),
              vi_as_column(s->step, model->size), 0, vi_view_columns(gain, i, 1));
  }
  const double misfit = s->current.misfit * vi_square(model->sigma) + s->problem->residual;
  return sqrt(misfit / fmax(s->problem->row_count - model->dof, 1));
}

void vi_evaluate_positive_mode(vi_gauss_newton *s, const vi_positive_model *model, double *x,
                               double *residual) {
  evaluate_mode(s, model);
  memcpy(x, s->current.x, s->problem->matrix.cols * sizeof *x);
  for (size_t i = 0; i < s->problem->matrix.rows; i++)
    residual[i] = -model->sigma * s->current.residual[i];
}

void vi_draw_positive_pair(vi_gauss_newton *s, const vi_positive_model *model, double sigma,
                           vi_random *random, vi_matrix pair) {
  if (s->mode_model != model) {
    evaluate_mode(s, model);
    s->linear = &s->at_mode;
    s->mode_model = model;
    factorise_at_current(s, true, INITIAL_DAMPING);
  }
  vi_draw_normals(random, s->noise, s->problem->matrix.rows + 2 * model->size);
  for (size_t draw = 0; draw < 2; draw++) {
    select_model(s, model, sigma, draw ? -1 : 1);
    evaluate_iterate(s, &s->current);
    s->linear = &s->at_mode;
    run_chord_iterations(s, INITIAL_DAMPING, DRAW_RULE.tolerance);
    const bool has_improved = s->best.cost < s->current.cost;
    if (has_improved)
      swap_iterates(&s->current, &s->best);
    minimise_cost(s, DRAW_RULE, has_improved ? &s->at_mode.factor : nullptr);
    memcpy(vi_get_column(pair, draw), s->current.x, pair.rows * sizeof *pair.values);
  }
}

void vi_prepare_positive_metric(vi_gauss_newton *s, const vi_positive_model *model) {
  evaluate_mode(s, model);
  factorise_at_current(s, true, 0);
}

static double compute_total_misfit(const vi_gauss_newton *s) {
  return s->current.misfit * vi_square(s->sigma) + s->problem->residual;
}

/* Returns the negative log posterior at the current theta. s->step receives L^-1 times its gradient. */
static double evaluate_potential(vi_gauss_newton *s) {
  evaluate_iterate(s, &s->current);
  linearise(s);
  apply_adjoint(s, s->current.residual, s->step);
  const double misfit = compute_total_misfit(s);
  const double precision = s->problem->sigma_is_fixed ? 1 : s->problem->row_count / misfit;
  for (size_t j = 0; j < s->model->size; j++)
    s->step[j] = precision * vi_square(s->sigma) * s->step[j] + s->current.prior_gradient[j];
  solve_lower(s, s->step);
  const double prior_cost = s->current.cost - s->current.misfit;
  return prior_cost / 2 - vi_evaluate_misfit_term(s->problem, misfit);
}

double vi_run_positive_trajectory(vi_gauss_newton *s, vi_trajectory *trajectory, vi_random *random,
                                  double *theta, double *x) {
  const size_t size = s->model->size;
  const vi_matrix momentum = vi_as_column(s->noise, size), step = vi_as_column(s->step, size);
  vi_draw_normals(random, momentum.values, size);
  memcpy(s->current.theta, theta, size * sizeof *theta);
  const double initial_energy = evaluate_potential(s) + vi_sum_squares(momentum) / 2;
  double energy = initial_energy;
  for (int k = 0; k < trajectory->step_count && isfinite(energy); k++) {
    vi_axpy(-trajectory->step_size / 2, step, momentum);
    vi_copy_matrix(momentum, step);
    solve_upper(s, s->step);
    vi_axpy(trajectory->step_size, step, vi_as_column(s->current.theta, size));
    energy = evaluate_potential(s);
    vi_axpy(-trajectory->step_size / 2, step, momentum);
    energy += vi_dot(momentum.values, momentum.values, size) / 2;
    energy = energy < initial_energy + MAX_ENERGY_ERROR ? energy : INFINITY;
  }
  trajectory->acceptance = vi_compute_acceptance_probability(initial_energy - energy);
  if (vi_draw_uniform(random) < trajectory->acceptance) {
    memcpy(theta, s->current.theta, size * sizeof *theta);
  } else {
    memcpy(s->current.theta, theta, size * sizeof *theta);
    evaluate_iterate(s, &s->current);
  }
  memcpy(x, s->current.x, s->problem->matrix.cols * sizeof *x);
  return compute_total_misfit(s);
}
