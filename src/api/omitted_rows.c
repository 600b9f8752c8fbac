#include "api/omitted_rows.h"

#include "api/arrays.h"
#include "base/policy.h"
#include "base/text.h"
#include "driver/steps.h"
#include "infer/method.h"
#include "stats/order_statistics.h"
#include "stats/random.h"
#include "stats/sample_statistics.h"
#include <stdio.h>
#include <stdlib.h>

static constexpr size_t MAX_LISTED_ROWS = 10;
static constexpr size_t SCREENED_COLUMN_COUNT = 8;

/* Equal rows may differ by rounding in a matrix product. */
static constexpr double ROW_HASH_TOLERANCE = 1e-11;

typedef struct {
  double *hash;      /* the product of each row with a random vector */
  uint32_t *classes; /* equal rows share a class */
  size_t class_count;
  bool has_zero;
} row_classes;

static bool is_noise_open(const vi_settings *settings) {
  return vi_get_noise_family(settings) == VI_NOISE_AUTO && vi_get_method(settings)->sites;
}

static bool has_row_hashes(const vi_problem *problem) {
  const vi_model *model = &problem->setup->model;
  if (model->nonlinear)
    return problem->options.model && problem->arrays[VI_VARIABLES].values;
  return !model->convolved && !model->device.accelerator;
}

/* Hashes about `max_count` evenly spaced columns. */
static void hash_columns(vi_matrix a, size_t max_count, vi_matrix hash) {
  vi_random random = {.family = VI_STREAM_SKETCH};
  vi_fill_matrix(hash, 0);
  for (size_t j = 0; j < a.cols; j += vi_max(a.cols / max_count, 1)) {
    const double weight = vi_draw_normal(&random);
    for (size_t i = 0; i < hash.rows; i++)
      hash.values[i] += isfinite(VI_AT(a, i, j)) ? weight * VI_AT(a, i, j) : 0;
  }
}

static vi_status classify_hashes(vi_context *cx, size_t row_count, row_classes *rows) {
  VI_SCRATCH(scratch);
  uint32_t *order = VI_NEW(&scratch, uint32_t, row_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_argsort(cx, rows->hash, row_count, order));
  rows->class_count = 0;
  rows->has_zero = false;
  for (size_t k = 0; k < row_count; k++) {
    const double hash = rows->hash[order[k]];
    if (k == 0 || !(hash - rows->hash[order[k - 1]] <= ROW_HASH_TOLERANCE * fabs(hash)))
      rows->class_count++;
    rows->classes[order[k]] = (uint32_t)rows->class_count - 1;
    rows->has_zero = rows->has_zero || hash == 0;
  }
  return VI_OK;
}

/* A few columns of a dense H usually show that its rows are distinct and not zero, which saves a pass over
 * it.
 */
static vi_status classify_rows(vi_context *cx, vi_pool *pool, const vi_problem *problem, size_t row_count,
                               row_classes *rows) {
  const vi_model *model = &problem->setup->model;
  const vi_matrix hash = vi_allocate_matrix(pool, row_count, 1);
  const vi_matrix columns =
      model->nonlinear ? vi_borrow_matrix(pool, problem->arrays[VI_VARIABLES]) : model->matrix;
  *rows = (row_classes){.hash = hash.values, .classes = VI_NEW(pool, uint32_t, row_count)};
  VI_TRY(vi_check_allocation(cx, pool));
  if (columns.values && !cx->allreduce) {
    hash_columns(columns, model->nonlinear ? columns.cols : SCREENED_COLUMN_COUNT, hash);
    VI_TRY(classify_hashes(cx, row_count, rows));
    if (model->nonlinear || (rows->class_count == row_count && !rows->has_zero))
      return VI_OK;
  }
  VI_TRY(vi_compute_random_image(cx, model, hash));
  return classify_hashes(cx, row_count, rows);
}

/* The data of one set that are not missing. */
typedef struct {
  double *values;
  size_t *rows, count;
} observed_data;

static vi_status gather_observed(vi_context *cx, vi_pool *pool, vi_matrix data, observed_data *observed) {
  *observed = (observed_data){.values = vi_allocate_doubles(pool, data.rows),
                              .rows = vi_allocate(pool, data.rows, sizeof(size_t))};
  VI_TRY(vi_check_allocation(cx, pool));
  for (size_t i = 0; i < data.rows; i++)
    if (!isnan(data.values[i])) {
      observed->values[observed->count] = data.values[i];
      observed->rows[observed->count++] = i;
    }
  return VI_OK;
}

static size_t omit_zero_rows(const vi_context *cx, const row_classes *rows, vi_matrix data) {
  double informative_count = 0;
  for (size_t i = 0; i < data.rows; i++)
    informative_count += rows->hash[i] != 0 && !isnan(data.values[i]);
  vi_allreduce_sum(cx, &informative_count, 1);
  double zero_count = 0;
  for (size_t i = 0; informative_count >= VI_MIN_SCREENED_ROWS && i < data.rows; i++)
    if (rows->hash[i] == 0 && data.values[i] == 0) {
      data.values[i] = NAN;
      zero_count++;
    }
  vi_allreduce_sum(cx, &zero_count, 1);
  return (size_t)zero_count;
}

/* True if the value has too many digits for two measurements to share it by chance. */
static bool has_many_digits(double value) {
  char text[32];
  snprintf(text, sizeof text, "%.*g", VI_MAX_CHANCE_TIE_DIGITS, value);
  return strtod(text, nullptr) != value;
}

/* Sets is_copy[k] for all but the first of the observed data that share their class and their value. */
static vi_status mark_copies(vi_context *cx, const row_classes *rows, observed_data observed, bool *is_copy,
                             bool *has_true_replicates) {
  VI_SCRATCH(scratch);
  uint32_t *order = VI_NEW(&scratch, uint32_t, observed.count);
  size_t *originals = VI_NEW(&scratch, size_t, rows->class_count); /* the last of each class, plus 1 */
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_argsort(cx, observed.values, observed.count, order));
  *has_true_replicates = false;
  for (size_t rank = 0; rank < observed.count; rank++) {
    const size_t k = order[rank];
    size_t *original = &originals[rows->classes[observed.rows[k]]];
    const bool is_tied = *original > 0 && observed.values[*original - 1] == observed.values[k];
    *has_true_replicates = *has_true_replicates || (*original > 0 && !is_tied);
    if (is_tied)
      is_copy[vi_max(k, *original - 1)] = true;
    *original = is_tied ? vi_min(k + 1, *original) : k + 1;
  }
  return VI_OK;
}

/* Replicates that share nearly all their error differ far less than the noise between rows. If they do, marks
 * all but the first of each class, and sets `are_copies`. */
static vi_status mark_near_copies(vi_context *cx, const row_classes *rows, observed_data observed,
                                  bool *is_copy, bool *are_copies) {
  VI_SCRATCH(scratch);
  size_t *originals = VI_NEW(&scratch, size_t, rows->class_count); /* the first of each class, plus 1 */
  double *series = vi_allocate_doubles(&scratch, observed.count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  size_t series_count = 0;
  double squares = 0, noise_sd;
  for (size_t k = 0; k < observed.count; k++) {
    size_t *original = &originals[rows->classes[observed.rows[k]]];
    if (*original == 0) {
      *original = k + 1;
      series[series_count++] = observed.values[k];
    }
    squares += vi_square(observed.values[k] - observed.values[*original - 1]);
  }
  VI_TRY(vi_estimate_series_noise(cx, series, series_count, &noise_sd));
  const size_t replicate_count = observed.count - series_count;
  *are_copies = replicate_count >= VI_MIN_SCREENED_ROWS &&
                sqrt(squares / (2 * (double)replicate_count)) < VI_MAX_COPY_SCATTER * noise_sd;
  for (size_t k = 0; *are_copies && k < observed.count; k++)
    is_copy[k] = originals[rows->classes[observed.rows[k]]] != k + 1;
  return VI_OK;
}

/* True replicates tie by chance if they are rounded. A tie is therefore a copy only if no replicates differ,
 * or if the datum is not rounded. Ties at zero alone are no evidence, because counts have many. */
static vi_status omit_duplicates(vi_context *cx, const row_classes *rows, bool seeks_near_copies,
                                 vi_matrix data, size_t *duplicate_count) {
  VI_SCRATCH(scratch);
  observed_data observed;
  VI_TRY(gather_observed(cx, &scratch, data, &observed));
  bool *is_copy = VI_NEW(&scratch, bool, observed.count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  bool has_true_replicates, are_near_copies = false;
  double step;
  VI_TRY(mark_copies(cx, rows, observed, is_copy, &has_true_replicates));
  if (has_true_replicates && seeks_near_copies)
    VI_TRY(mark_near_copies(cx, rows, observed, is_copy, &are_near_copies));
  VI_TRY(vi_detect_quantisation_step(cx, observed.values, observed.count, &step));
  size_t copy_count = 0, nonzero_count = 0;
  for (size_t k = 0; k < observed.count; k++) {
    if (is_copy[k] && has_true_replicates && !are_near_copies)
      is_copy[k] = step == 0 && has_many_digits(observed.values[k]);
    copy_count += is_copy[k];
    nonzero_count += is_copy[k] && observed.values[k] != 0;
  }
  if (nonzero_count == 0 || observed.count < copy_count + VI_MIN_SCREENED_ROWS)
    return VI_OK;
  for (size_t k = 0; k < observed.count; k++)
    if (is_copy[k])
      data.values[observed.rows[k]] = NAN;
  *duplicate_count = copy_count;
  return VI_OK;
}

static vi_status omit_redundant_rows(vi_context *cx, const vi_problem *problem, vi_matrix data,
                                     vi_omitted_rows *omitted) {
  VI_SCRATCH(scratch);
  const vi_settings *settings = &problem->options.settings;
  const vi_model *model = &problem->setup->model;
  row_classes rows;
  VI_TRY(classify_rows(cx, &scratch, problem, data.rows, &rows));
  const bool seeks_zeros = !model->nonlinear && !model->data_offset && settings->background == 0;
  const bool seeks_duplicates =
      rows.class_count < data.rows && vi_get_method(settings)->sites && !cx->allreduce;
  for (size_t set = 0; set < data.cols; set++) {
    const vi_matrix column = vi_view_columns(data, set, 1);
    if (seeks_zeros)
      omitted[set].zero_count = omit_zero_rows(cx, &rows, column);
    if (seeks_duplicates)
      VI_TRY(omit_duplicates(cx, &rows, is_noise_open(settings), column, &omitted[set].duplicate_count));
  }
  return VI_OK;
}

static vi_status omit_tied_runs(vi_context *cx, vi_matrix data, vi_omitted_rows *omitted) {
  VI_SCRATCH(scratch);
  observed_data observed;
  VI_TRY(gather_observed(cx, &scratch, data, &observed));
  VI_TRY(vi_find_tied_runs(cx, observed.values, observed.count, &omitted->runs));
  for (size_t k = 0; k < observed.count; k++) {
    omitted->tied_count += isnan(observed.values[k]) != 0;
    data.values[observed.rows[k]] = observed.values[k];
  }
  return VI_OK;
}

/* Runs are defined only in one whole series. */
static bool seeks_tied_runs(const vi_context *cx, const vi_problem *problem) {
  const vi_model *model = &problem->setup->model;
  const vi_settings *settings = &problem->options.settings;
  const bool is_image = model->convolved && model->grid.axis_count > 1;
  return is_noise_open(settings) && !is_image && settings->engine != VI_ENGINE_FOURIER && !cx->allreduce;
}

vi_status vi_omit_rows(vi_context *cx, const vi_problem *problem, vi_matrix data, vi_omitted_rows *omitted) {
  const vi_settings *settings = &problem->options.settings;
  const bool has_scale = vi_has_free_scale(vi_get_likelihood(vi_get_noise_family(settings)));
  if (!has_scale || vi_has_fixed_sigma(settings) || problem->setup->model.covariance.values)
    return VI_OK;
  if (has_row_hashes(problem))
    VI_TRY(omit_redundant_rows(cx, problem, data, omitted));
  for (size_t set = 0; seeks_tied_runs(cx, problem) && set < data.cols; set++)
    VI_TRY(omit_tied_runs(cx, vi_view_columns(data, set, 1), &omitted[set]));
  return VI_OK;
}

/* Returns true if it appends a warning. */
static bool warn_of_missing_rows(const vi_context *cx, vi_matrix original, const double *fitted,
                                 vi_solution *solution) {
  char row_list[200] = "";
  size_t count = 0;
  for (size_t k = 0; k < solution->missing_count; k++) {
    const size_t row = solution->missing[k];
    const bool is_omitted = isnan(fitted[row]) && !isnan(VI_AT(original, row, 0));
    if (!is_omitted && count++ < MAX_LISTED_ROWS)
      vi_append_formatted(row_list, sizeof row_list, "%s%zu", *row_list ? ", " : "",
                          vi_get_row_number(solution->model, row));
  }
  double global_count = (double)count;
  vi_allreduce_sum(cx, &global_count, 1);
  const bool is_truncated = global_count > (double)vi_min(count, MAX_LISTED_ROWS);
  if (count > 0)
    vi_append_warning(solution->pool, &solution->fit.warnings, "%.0f missing %s %s%s", global_count,
                      global_count == 1 ? "datum was left out: row" : "data were left out: rows", row_list,
                      is_truncated ? ", ..." : "");
  return count > 0;
}

vi_status vi_report_omitted_rows(vi_context *cx, vi_matrix original, const double *fitted,
                                 const vi_omitted_rows *omitted, vi_solution *solution,
                                 bool *has_missing_rows) {
  vi_pool *pool = solution->pool;
  *has_missing_rows = warn_of_missing_rows(cx, original, fitted, solution);
  if (omitted->zero_count > 0)
    vi_append_warning(pool, &solution->reasons,
                      "zero rows of H with zero data say nothing of sigma, and were left out: %zu in all",
                      omitted->zero_count);
  if (omitted->duplicate_count > 0)
    vi_append_warning(pool, &solution->reasons,
                      "copies of a row and its datum are not new measurements, and were left out: %zu "
                      "in all",
                      omitted->duplicate_count);
  if (omitted->runs.rounding_step > 0)
    vi_append_warning(
        pool, &solution->reasons,
        "the data's rounding to a step of %g exceeds their noise, so a long run of equal values "
        "counts as two data: %zu were left out",
        omitted->runs.rounding_step, omitted->tied_count);
  else if (omitted->tied_count > 0)
    vi_append_warning(
        pool, &solution->fit.warnings,
        "%zu data repeat a value exactly (%g), so they are probably clipped or filled in, and were "
        "left out; a named --noise keeps them",
        omitted->tied_count, omitted->runs.clipped_value);
  return vi_check_allocation(cx, pool);
}
