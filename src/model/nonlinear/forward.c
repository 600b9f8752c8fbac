#include "model/nonlinear/forward.h"

#include "base/vector_math.h"
#include <omp.h>

/* A shorter task does not amortise the cost of scheduling it. */
static constexpr double MIN_TASK_SECONDS = 5e-5;

static bool is_row_required(const vi_evaluator *evaluator, size_t row) {
  return evaluator->data && !isnan(evaluator->data[row]);
}

bool vi_has_evaluation_failed(const vi_evaluator *evaluator, const double *values) {
  for (size_t i = 0; i < evaluator->rows; i++)
    if (!isnan(values[i]))
      return false;
  return true;
}

VI_VECTORISED static void apply_log(double *values, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    values[i] = log(values[i]);
}

/* Applies the log transform and replaces invalid values by NaN. An invalid value in a required row fails the
 * column. */
static void postprocess_values(const vi_evaluator *evaluator, bool has_failed, double *values) {
  if (evaluator->is_logarithmic)
    apply_log(values, evaluator->rows);
  if (!has_failed && vi_compute_max_abs(vi_as_column(values, evaluator->rows)) < VI_MAX_MODEL_VALUE)
    return;
  for (size_t i = 0; i < evaluator->rows; i++) {
    if (fabs(values[i]) < VI_MAX_MODEL_VALUE)
      continue;
    values[i] = NAN;
    has_failed = has_failed || is_row_required(evaluator, i);
  }
  if (has_failed)
    vi_fill_matrix(vi_as_column(values, evaluator->rows), NAN);
}

/* A block that fails as a whole is retried one point at a time. */
static vi_status evaluate_block(vi_context *cx, const vi_evaluator *evaluator, vi_matrix x,
                                vi_matrix values) {
  const int status = evaluator->forward.evaluate(evaluator->forward.user, x.cols, x.values, values.values);
  if (evaluator->evaluation_count)
    atomic_fetch_add_explicit(evaluator->evaluation_count, x.cols, memory_order_relaxed);
  if (status < VI_FORWARD_DONE)
    return VI_FAIL(cx, VI_CANCELLED, "the model's callback asked to stop");
  for (size_t j = 0; j < x.cols; j++)
    if (status != VI_FORWARD_DONE && x.cols > 1)
      VI_TRY(evaluate_block(cx, evaluator, vi_view_columns(x, j, 1), vi_view_columns(values, j, 1)));
    else
      postprocess_values(evaluator, status != VI_FORWARD_DONE, vi_get_column(values, j));
  return VI_OK;
}

typedef struct {
  const vi_evaluator *evaluator;
  vi_matrix x, values;
  size_t block_size;
} evaluation_batch;

static vi_status evaluate_task(vi_context *cx, void *state, size_t task) {
  const evaluation_batch *batch = state;
  return evaluate_block(cx, batch->evaluator,
                        vi_view_panel(batch->x, task * batch->block_size, batch->block_size),
                        vi_view_panel(batch->values, task * batch->block_size, batch->block_size));
}

/* The columns are evaluated in batches of about 0.1 s, with a call to the monitor before each. */
vi_status vi_evaluate_model(vi_context *cx, const vi_evaluator *evaluator, vi_matrix x, vi_matrix values) {
  if (x.cols == 1)
    return evaluate_block(cx, evaluator, x, values);
  const size_t thread_count =
      evaluator->forward.thread_safe && !omp_in_parallel() ? vi_max(cx->max_threads, 1) : 1;
  const size_t batch_size = thread_count * (1 + (size_t)fmin(0.1 / evaluator->forward.seconds, 1e6));
  const size_t min_block_size = (size_t)fmin(MIN_TASK_SECONDS / evaluator->forward.seconds, 1e6);
  VI_USE_THREADS(thread_count);
  for (size_t first = 0; first < x.cols; first += batch_size) {
    evaluation_batch batch = {.evaluator = evaluator,
                              .x = vi_view_panel(x, first, batch_size),
                              .values = vi_view_panel(values, first, batch_size),
                              .block_size = batch_size};
    if (thread_count > 1)
      batch.block_size = 1 + vi_max(min_block_size, batch.x.cols / (4 * thread_count));
    const size_t task_count = (batch.x.cols + batch.block_size - 1) / batch.block_size;
    VI_TRY(vi_report_progress(cx, "running the model", (double)first / (double)x.cols));
    VI_TRY(vi_run_parallel_tasks(cx, task_count, evaluate_task, &batch));
  }
  return VI_OK;
}

int vi_evaluate_each_point(int (*evaluate)(void *user, const double *x, double *values), void *user,
                           vi_matrix x, vi_matrix values) {
  for (size_t j = 0; j < x.cols; j++)
    if (evaluate(user, vi_get_column(x, j), vi_get_column(values, j)) != VI_FORWARD_DONE)
      vi_fill_matrix(vi_view_columns(values, j, 1), NAN);
  return VI_FORWARD_DONE;
}
