/* The model average for a positive x. Its members are x = exp(u), with a Gaussian prior on the second or
 * third differences of u at a ladder of weights, and sums of parametric peaks. Each is weighted by its
 * tempered Laplace evidence. The draws are modes of randomly perturbed problems (randomised maximum
 * likelihood). */
#include "infer/adaptive/log_smooth.h"

#include "base/text.h"
#include "infer/adaptive/peaks.h"
#include "stats/psis.h"
#include <string.h>

static constexpr size_t MAX_WEIGHT_COUNT = 12;
static constexpr size_t MAX_MODEL_COUNT = 2 * MAX_WEIGHT_COUNT + 2 * VI_MAX_PEAK_COUNT;
static constexpr size_t DEFAULT_DRAW_COUNT = 256;
static constexpr size_t TRIAL_DRAW_COUNT = 64;
static constexpr int MAX_SIGMA_ITERATIONS = 6;

/* A ladder ends when its log evidence has fallen this far below its maximum. */
static constexpr double EVIDENCE_RANGE = 6;

/* The weights are tempered by this power. No member is the true model, and untempered weights give a
 * parametric one that nearly fits so much weight that the intervals are too narrow. */
static constexpr double EVIDENCE_POWER = 0.5;

static constexpr double SENSITIVITY_POWER = 3;
static constexpr double MIN_SENSITIVITY = 0.01;

static constexpr double GAUSSIAN_PEAK_LOG_PRIOR = -1;
static constexpr double SHAPED_PEAK_LOG_PRIOR = -4;
static constexpr double PEAK_COUNT_PENALTY = 2.5; /* in the log prior, for each further peak */

typedef struct {
  vi_context *cx;
  vi_pool *pool;
  const vi_compressed_problem *problem;
  vi_gauss_newton *solver;
  double sigma;
  double level; /* the constant x that fits best */
  vi_positive_model *models;
  size_t model_count;
  double *sensitivity; /* each column's norm over the mean of those norms */
  double *x, *residual;
  vi_matrix gain;
} model_search;

static vi_positive_model *find_best_model(model_search *search) {
  vi_positive_model *best = search->models;
  for (size_t index = 1; index < search->model_count; index++)
    if (search->models[index].log_evidence > best->log_evidence)
      best = &search->models[index];
  return best;
}

/* The prior has the factor prod_j sensitivity_j^(SENSITIVITY_POWER x_j / sum x), taken at the mode. Otherwise
 * a large component that the data hardly see would explain any one noisy datum. */
static void find_mode(model_search *search, vi_positive_model *model) {
  vi_find_positive_mode(search->solver, model);
  vi_evaluate_positive_mode(search->solver, model, search->x, search->residual);
  double sum = 0, weighted_sum = 0;
  for (size_t j = 0; j < search->problem->matrix.cols; j++) {
    sum += search->x[j];
    weighted_sum += search->x[j] * log(fmax(fmin(search->sensitivity[j], 1), MIN_SENSITIVITY));
  }
  if (isfinite(model->log_evidence))
    model->log_evidence += SENSITIVITY_POWER * weighted_sum / sum;
}

/* Divided differences times order!, each weighted by the root of its mean cell width. */
static void fill_stencil(const double *position, vi_matrix stencil) {
  const size_t order = stencil.rows - 1;
  for (size_t i = 0; i < stencil.cols; i++)
    for (size_t j = 0; j <= order; j++) {
      double value = tgamma((double)order + 1) * sqrt((position[i + order] - position[i]) / (double)order);
      for (size_t other = 0; other <= order; other++)
        value /= other == j ? 1 : position[i + j] - position[i + other];
      VI_AT(stencil, j, i) = value;
    }
}

/* Follows the mode from the largest weight down. A weak ridge makes the prior proper. */
static vi_status add_difference_models(model_search *search, size_t order) {
  const size_t size = search->problem->matrix.cols;
  const vi_matrix stencil =
      vi_view_transpose(vi_allocate_matrix(search->pool, size - vi_min(size, order), order + 1));
  const vi_matrix prior = vi_allocate_matrix(search->pool, size, 2);
  const vi_matrix modes = vi_allocate_matrix(search->pool, size, MAX_WEIGHT_COUNT);
  VI_TRY(vi_check_allocation(search->cx, search->pool));
  fill_stencil(search->problem->position, stencil);
  const double log_sd = order == 2 ? 30 : 60;
  vi_fill_matrix(vi_view_columns(prior, 0, 1), log(search->level));
  vi_fill_matrix(vi_view_columns(prior, 1, 1), 1 / ((double)size * vi_square(log_sd)));
  const double max_log_weight =
      fmin((order == 2 ? 3.5 : 6) + (double)(2 * order - 1) * log10((double)size / 100), 7);
  const double min_log_weight = order == 2 ? -1 : -0.5;
  const double step = fmax(max_log_weight - min_log_weight, 2) / (MAX_WEIGHT_COUNT - 1);
  double max_log_evidence = -INFINITY;
  vi_fill_matrix(vi_view_columns(modes, 0, 1), log(search->level));
  for (size_t index = 0; index < MAX_WEIGHT_COUNT; index++) {
    VI_TRY(vi_report_progress(search->cx, "averaging priors", 0));
    vi_positive_model *model = &search->models[search->model_count++];
    *model =
        (vi_positive_model){.size = size,
                            .stencil = stencil,
                            .weight = pow(10, min_log_weight + step * (double)(MAX_WEIGHT_COUNT - 1 - index)),
                            .mean = vi_get_column(prior, 0),
                            .ridge = vi_get_column(prior, 1),
                            .mode = vi_get_column(modes, index),
                            .sigma = search->sigma};
    if (index > 0)
      vi_copy_matrix(vi_view_columns(modes, index - 1, 1), vi_view_columns(modes, index, 1));
    model->log_prior = vi_compute_prior_normaliser(search->solver, model) - log(2 * MAX_WEIGHT_COUNT);
    find_mode(search, model);
    max_log_evidence = fmax(max_log_evidence, model->log_evidence);
    if (model->log_evidence < max_log_evidence - EVIDENCE_RANGE && model->weight < 1e3)
      break;
  }
  return VI_OK;
}

/* Fits the difference models, and again while the best of them implies another sigma. */
static vi_status fit_difference_models(model_search *search) {
  for (int iteration = 0; iteration < MAX_SIGMA_ITERATIONS; iteration++) {
    search->model_count = 0;
    VI_TRY(add_difference_models(search, 2));
    VI_TRY(add_difference_models(search, 3));
    const double sigma = vi_compute_positive_gain(search->solver, find_best_model(search), search->gain);
    const double log_ratio = fabs(log(sigma / search->sigma));
    if (search->problem->sigma_is_fixed || !isfinite(log_ratio) || log_ratio < 0.05)
      break;
    if (iteration + 1 < MAX_SIGMA_ITERATIONS)
      search->sigma = sigma;
  }
  return VI_OK;
}

/* Peaks that match the moments of `count` intervals of x. The intervals meet at the deepest minima of x, or
 * else halve the interval with the largest sum of squares about its centre. */
static void initialise_from_segments(const vi_compressed_problem *problem, const double *x, size_t count,
                                     size_t peak_size, double *theta) {
  const size_t size = problem->matrix.cols;
  const double unit = VI_PEAK_LENGTH_UNIT * (double)size;
  size_t edges[VI_MAX_PEAK_COUNT + 1] = {0, size};
  for (size_t known = 1;; known++) {
    size_t best_edge = 0;
    double best_score = -1;
    for (size_t peak = 0; peak < known; peak++) {
      double sum = 1e-300, first_moment = 0, second_moment = 0;
      for (size_t j = edges[peak]; j < edges[peak + 1]; j++) {
        sum += x[j];
        first_moment += x[j] * problem->position[j];
        second_moment += x[j] * vi_square(problem->position[j]);
      }
      const double centre = first_moment / sum;
      double *parameters = theta + peak * peak_size;
      memset(parameters, 0, peak_size * sizeof *parameters);
      parameters[VI_PEAK_LOG_SUM] = log(sum);
      parameters[VI_PEAK_CENTRE] = centre / unit;
      parameters[VI_PEAK_LOG_WIDTH] = log(sqrt(fmax(second_moment / sum - centre * centre, 0.1)) / unit);
      double left_sum = 0;
      for (size_t j = edges[peak] + 1; j < edges[peak + 1]; j++) {
        left_sum += x[j - 1];
        const bool is_minimum = x[j] <= x[j - 1] && j + 1 < size && x[j] < x[j + 1];
        const double score = fmin(left_sum, sum - left_sum) * (is_minimum ? 30 : 1);
        if (score > best_score) {
          best_score = score;
          best_edge = j;
        }
      }
    }
    if (known == count)
      return;
    size_t index = known + 1;
    for (; edges[index - 1] > best_edge; index--)
      edges[index] = edges[index - 1];
    edges[index] = best_edge;
  }
}

/* Appends to `previous` a narrow peak where it lowers the misfit most. */
static void initialise_from_residual(model_search *search, const vi_positive_model *previous, double *theta) {
  const vi_matrix matrix = search->problem->matrix;
  vi_evaluate_positive_mode(search->solver, previous, search->x, search->residual);
  memcpy(theta, previous->mode, previous->size * sizeof *theta);
  double *added = theta + previous->size;
  memcpy(added, previous->mean, previous->peak_size * sizeof *added);
  double best_score = 0;
  for (size_t j = 0; j < matrix.cols; j++) {
    const double *column = vi_get_column(matrix, j);
    const double norm = sqrt(vi_dot(column, column, matrix.rows));
    const double score = vi_dot(column, search->residual, matrix.rows) / norm;
    if (!(score > best_score))
      continue;
    best_score = score;
    added[VI_PEAK_LOG_SUM] = fmin(log(3 * score / norm), previous->mean[VI_PEAK_LOG_SUM]);
    added[VI_PEAK_CENTRE] = search->problem->position[j] / (VI_PEAK_LENGTH_UNIT * (double)matrix.cols);
  }
}

static void fill_peak_prior(size_t peak_size, double total, vi_matrix prior) {
  const double mean[] = {log(total) - 1, 0.5 / VI_PEAK_LENGTH_UNIT, -0.7, 0, 0};
  const double sd[] = {1.5, 0.3 / VI_PEAK_LENGTH_UNIT, 1.2, 0.5, 0.4};
  for (size_t j = 0; j < prior.rows; j++) {
    VI_AT(prior, j, 0) = mean[j % peak_size];
    VI_AT(prior, j, 1) = 1 / vi_square(sd[j % peak_size]);
  }
}

/* Adds peaks while the evidence rises. `guide` is x at the mode of the best difference model. */
static vi_status add_peak_models(model_search *search, size_t peak_size, const double *guide) {
  const size_t size = search->problem->matrix.cols;
  const vi_matrix prior = vi_allocate_matrix(search->pool, VI_MAX_PEAK_PARAMETERS, 2);
  const vi_matrix modes = vi_allocate_matrix(search->pool, VI_MAX_PEAK_PARAMETERS, 2 * VI_MAX_PEAK_COUNT);
  VI_TRY(vi_check_allocation(search->cx, search->pool));
  double total = 0;
  for (size_t j = 0; j < size; j++)
    total += guide[j];
  fill_peak_prior(peak_size, total, prior);
  const double family_log_prior =
      peak_size == VI_SHAPED_PEAK_SIZE ? SHAPED_PEAK_LOG_PRIOR : GAUSSIAN_PEAK_LOG_PRIOR;
  double max_log_evidence = -INFINITY;
  for (size_t count = 1; count <= vi_min(VI_MAX_PEAK_COUNT, size / peak_size); count++) {
    VI_TRY(vi_report_progress(search->cx, "averaging priors", 0));
    vi_positive_model *model = &search->models[search->model_count++];
    *model = (vi_positive_model){.size = count * peak_size,
                                 .peak_size = peak_size,
                                 .mean = vi_get_column(prior, 0),
                                 .ridge = vi_get_column(prior, 1),
                                 .mode = vi_get_column(modes, 2 * count - 2),
                                 .sigma = search->sigma};
    initialise_from_segments(search->problem, guide, count, peak_size, model->mode);
    /* The count has a geometric prior, and each mode has count! permutations. */
    model->log_prior = vi_compute_prior_normaliser(search->solver, model) + log(tgamma((double)count + 1)) -
                       PEAK_COUNT_PENALTY * (double)(count - 1) + family_log_prior;
    find_mode(search, model);
    if (count > 1) {
      vi_positive_model alternative = *model;
      alternative.mode = vi_get_column(modes, 2 * count - 1);
      initialise_from_residual(search, model - 1, alternative.mode);
      find_mode(search, &alternative);
      if (alternative.log_evidence > model->log_evidence)
        *model = alternative;
    }
    if (model->log_evidence < max_log_evidence - 1)
      break;
    max_log_evidence = fmax(max_log_evidence, model->log_evidence);
  }
  return VI_OK;
}

/* Returns the log of the total evidence. */
static double compute_model_weights(model_search *search, double *weights) {
  const double max_log_evidence = find_best_model(search)->log_evidence;
  double sum = 0, evidence = 0;
  for (size_t index = 0; index < search->model_count; index++) {
    const double log_ratio = search->models[index].log_evidence - max_log_evidence;
    weights[index] = exp(EVIDENCE_POWER * log_ratio);
    evidence += exp(log_ratio);
    sum += weights[index];
  }
  vi_scale_matrix(vi_as_column(weights, search->model_count), 1 / sum);
  return max_log_evidence + log(evidence);
}

static const char *describe_weights(vi_pool *pool, const vi_model_average *average) {
  const double *weights = average->weights;
  double totals[4] = {};
  double peak_count = 0;
  for (size_t index = 0; index < average->count; index++) {
    const vi_positive_model *model = &average->models[index];
    totals[model->peak_size ? 2 + (model->peak_size == VI_SHAPED_PEAK_SIZE) : model->stencil.rows - 3] +=
        weights[index];
    peak_count += model->peak_size ? weights[index] * (double)model->size / (double)model->peak_size : 0;
  }
  char count[60] = "";
  if (totals[2] + totals[3] >= 0.005)
    vi_append_formatted(count, sizeof count, " (%.1f peaks on average)",
                        peak_count / (totals[2] + totals[3]));
  return vi_format_string(
      pool,
      "second differences of log x %.0f%%, third differences %.0f%%, Gaussian peaks %.0f%%, shaped "
      "peaks %.0f%%%s",
      100 * totals[0], 100 * totals[1], 100 * totals[2], 100 * totals[3], count);
}

/* Systematic resampling allots the pairs of draws to the models. */
static vi_status draw_from_models(vi_context *cx, const vi_compressed_problem *problem,
                                  const vi_model_average *average, vi_compressed_posterior *posterior) {
  vi_positive_model *best = average->best;
  const double sigma = vi_compute_positive_gain(average->solver, best, posterior->gain);
  const double shape = fmax(problem->row_count - best->dof, 1) / 2;
  const size_t pair_count = posterior->draws.cols / 2;
  VI_SCRATCH(scratch);
  size_t *indices = VI_NEW(&scratch, size_t, pair_count);
  double *residual = vi_allocate_doubles(&scratch, problem->matrix.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_evaluate_positive_mode(average->solver, best, posterior->mode.values, residual);
  vi_resample_systematic(average->weights, average->count, pair_count, indices);
  for (size_t pair = 0; pair < pair_count; pair++) {
    if (pair % 16 == 0)
      VI_TRY(vi_report_progress(cx, "sampling", (double)pair / (double)pair_count));
    vi_random random = {.seed = problem->seed, .family = VI_STREAM_CHAINS, .stream = pair};
    const double drawn_sigma =
        problem->sigma_is_fixed ? 1 : sigma * sqrt(shape / vi_draw_gamma(&random, shape));
    posterior->sigma[2 * pair] = posterior->sigma[2 * pair + 1] = drawn_sigma;
    vi_draw_positive_pair(average->solver, &average->models[indices[pair]], drawn_sigma, &random,
                          vi_view_columns(posterior->draws, 2 * pair, 2));
  }
  return VI_OK;
}

static void compute_sensitivity(vi_matrix matrix, double *sensitivity) {
  double sum = 0;
  for (size_t j = 0; j < matrix.cols; j++) {
    sensitivity[j] = sqrt(vi_sum_squares(vi_view_columns(matrix, j, 1)));
    sum += sensitivity[j];
  }
  vi_scale_matrix(vi_as_column(sensitivity, matrix.cols), (double)matrix.cols / sum);
}

static double fit_constant(const vi_compressed_problem *problem, double *ones, double *image) {
  const vi_matrix matrix = problem->matrix;
  vi_fill_matrix(vi_as_column(ones, matrix.cols), 1);
  vi_gemm(1, matrix, vi_as_column(ones, matrix.cols), 0, vi_as_column(image, matrix.rows));
  /* The sum of squares is at least the matrix's, which is 1, in case it annihilates constants. */
  const double squares = fmax(vi_dot(image, image, matrix.rows), 1e-2);
  double level = fmax(vi_dot(image, problem->target, matrix.rows), sqrt(squares)) / squares;
  for (size_t j = 0; problem->cap && j < matrix.cols; j++)
    level = fmin(level, 0.7 * problem->cap[j]);
  return level;
}

vi_status vi_fit_model_average(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_model_average *average) {
  const vi_matrix matrix = problem->matrix;
  model_search search = {.cx = cx,
                         .pool = pool,
                         .problem = problem,
                         .sigma = 1,
                         .models = VI_NEW(pool, vi_positive_model, MAX_MODEL_COUNT),
                         .sensitivity = vi_allocate_doubles(pool, matrix.cols),
                         .x = vi_allocate_doubles(pool, matrix.cols),
                         .residual = vi_allocate_doubles(pool, matrix.rows),
                         .gain = vi_allocate_matrix(pool, matrix.cols, matrix.rows)};
  double *guide = vi_allocate_doubles(pool, matrix.cols);
  double *weights = vi_allocate_doubles(pool, MAX_MODEL_COUNT);
  VI_TRY(vi_create_gauss_newton(cx, pool, problem, &search.solver));
  compute_sensitivity(matrix, search.sensitivity);
  search.level = fit_constant(problem, search.x, search.residual);
  VI_TRY(fit_difference_models(&search));
  vi_evaluate_positive_mode(search.solver, find_best_model(&search), guide, search.residual);
  VI_TRY(add_peak_models(&search, VI_GAUSSIAN_PEAK_SIZE, guide));
  VI_TRY(add_peak_models(&search, VI_SHAPED_PEAK_SIZE, guide));
  *average = (vi_model_average){.solver = search.solver,
                                .models = search.models,
                                .best = find_best_model(&search),
                                .weights = weights,
                                .count = search.model_count,
                                .log_evidence = compute_model_weights(&search, weights)};
  if (!isfinite(average->log_evidence))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "no member of the prior log-smooth has a finite evidence");
  return VI_OK;
}

vi_status vi_sample_log_smooth(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_compressed_posterior *posterior) {
  const vi_matrix matrix = problem->matrix;
  const size_t final_draw_count = (vi_max(problem->min_draw_count, DEFAULT_DRAW_COUNT) + 1) / 2 * 2;
  const size_t draw_count = problem->is_trial ? TRIAL_DRAW_COUNT : final_draw_count;
  vi_model_average average;
  VI_TRY(vi_fit_model_average(cx, pool, problem, &average));
  *posterior = (vi_compressed_posterior){.draws = vi_allocate_matrix(pool, matrix.cols, draw_count),
                                         .sigma = vi_allocate_doubles(pool, draw_count),
                                         .gain = vi_allocate_matrix(pool, matrix.cols, matrix.rows),
                                         .mode = vi_allocate_matrix(pool, matrix.cols, 1),
                                         .log_evidence = average.log_evidence,
                                         .description = describe_weights(pool, &average)};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t index = 0; index < average.count; index++)
    posterior->peak_weight +=
        average.models[index].peak_size == VI_GAUSSIAN_PEAK_SIZE ? average.weights[index] : 0;
  return draw_from_models(cx, problem, &average, posterior);
}
