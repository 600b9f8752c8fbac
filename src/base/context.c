#include "base/context.h"

#include "base/blas_buffers.h"
#include <omp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *vi_version() { return VI_VERSION; }

void vi_record_error(vi_context *cx, vi_status status, const char *format, ...) {
  if (!cx->error)
    return;
  VI_USE_C_LOCALE();
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cx->error->message, sizeof cx->error->message, format, arguments);
  va_end(arguments);
  cx->error->status = status;
}

vi_status vi_prefix_error(vi_context *cx, vi_status status, const char *format, ...) {
  if (status == VI_OK || !cx->error)
    return status;
  const vi_error cause = *cx->error;
  char prefix[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(prefix, sizeof prefix, format, arguments);
  va_end(arguments);
  return VI_FAIL(cx, status, "%s: %s", prefix, cause.message);
}

vi_status vi_report_progress(vi_context *cx, const char *stage, double fraction) {
  if (cx->monitor && !cx->monitor(cx->monitor_user, stage, fraction))
    return VI_FAIL(cx, VI_CANCELLED, "cancelled while %s", stage);
  return VI_OK;
}

void vi_allreduce_sum(const vi_context *cx, double *values, size_t count) {
  if (cx->allreduce)
    cx->allreduce(cx->allreduce_user, values, count, false);
}

double vi_allreduce_max(const vi_context *cx, double value) {
  if (cx->allreduce)
    cx->allreduce(cx->allreduce_user, &value, 1, true);
  return value;
}

double vi_allreduce_dot(const vi_context *cx, const double *a, const double *b, size_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; i++)
    sum += a[i] * b[i];
  vi_allreduce_sum(cx, &sum, 1);
  return sum;
}

vi_status vi_run_parallel_tasks(vi_context *cx, size_t count, vi_task task, void *state) {
  if (count <= 1 || omp_in_parallel() || omp_get_max_threads() == 1) {
    for (size_t index = 0; index < count; index++)
      VI_TRY(task(cx, state, index));
    return VI_OK;
  }
  vi_status first_failure = VI_OK;
  size_t first_failed_index = count;
#pragma omp parallel for schedule(dynamic)
  for (size_t index = 0; index < count; index++) {
    vi_error error;
    vi_context task_context = *cx;
    task_context.error = &error;
    task_context.monitor = nullptr;
    const vi_status status = task(&task_context, state, index);
    if (status == VI_OK)
      continue;
#pragma omp critical(vi_run_parallel_tasks)
    if (index < first_failed_index) {
      first_failed_index = index;
      first_failure = VI_FAIL(cx, status, "%s", error.message);
    }
  }
  return first_failure;
}

/* Sets the OpenMP thread count, unless `count` is 0, and returns the previous one. The OpenMP build of
 * OpenBLAS uses the same setting. The count is capped because OpenMP aborts the process if it cannot start a
 * thread. */
int vi_exchange_thread_count(size_t count) {
  const int saved = omp_get_max_threads();
  const size_t requested = count > 0 ? vi_min(count, 4 * (size_t)omp_get_num_procs()) : (size_t)saved;
  omp_set_num_threads((int)vi_max(vi_reserve_blas_buffers(requested), 1));
  return saved;
}

void vi_restore_thread_count(const int *saved) { omp_set_num_threads(*saved); }

locale_t vi_enter_c_locale() {
  locale_t c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  return c_locale ? uselocale(c_locale) : (locale_t)0;
}

void vi_restore_locale(const locale_t *saved) {
  if (*saved)
    freelocale(uselocale(*saved));
}
