/* The state of one call into the library: the error record, the progress monitor and the MPI reduction. */
#ifndef VI_BASE_CONTEXT_H
#define VI_BASE_CONTEXT_H

#include <locale.h>
#include <varinv/varinv.h>

typedef struct {
  vi_error *error;
  size_t max_threads; /* the limit for this call */
  vi_monitor monitor;
  void *monitor_user;
  /* Replaces `values` by their sum, or their maximum, over all ranks. nullptr on a single rank. */
  void (*allreduce)(void *user, double *values, size_t count, bool is_maximum);
  void *allreduce_user;
  size_t first_row; /* the global index of this rank's first data row, for messages */
} vi_context;

/* Returns the status of `call` from the enclosing function, unless it is VI_OK. */
#define VI_TRY(call)                                                                                         \
  do {                                                                                                       \
    const vi_status try_status_ = (call);                                                                    \
    if (try_status_ != VI_OK)                                                                                \
      return try_status_;                                                                                    \
  } while (0)

#define VI_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define VI_COUNT(array) (sizeof(array) / sizeof((array)[0]))

void vi_record_error(vi_context *cx, vi_status status, const char *format, ...) VI_PRINTF(3);

/* Each records a printf-style message in the context, and evaluates to the status. */
#define VI_FAIL(cx, status, ...) (vi_record_error(cx, status, __VA_ARGS__), (vi_status)(status))
#define VI_INPUT_ERROR(cx, ...) VI_FAIL(cx, VI_ERROR_INPUT, __VA_ARGS__)

/* If `status` is an error, prepends the formatted prefix and ": " to its message. Returns `status`. */
vi_status vi_prefix_error(vi_context *cx, vi_status status, const char *format, ...) VI_PRINTF(3);

/* Calls the monitor with the completed fraction of `stage`. Returns VI_CANCELLED if the monitor cancels. */
vi_status vi_report_progress(vi_context *cx, const char *stage, double fraction);

/* Collective operations over all ranks. Every sum over data rows or unknowns must go through one. */
void vi_allreduce_sum(const vi_context *cx, double *values, size_t count);
double vi_allreduce_max(const vi_context *cx, double value);
double vi_allreduce_dot(const vi_context *cx, const double *a, const double *b, size_t count);

/* Runs `count` independent tasks in parallel. If some fail, returns the error with the lowest index. */
typedef vi_status (*vi_task)(vi_context *cx, void *state, size_t index);
vi_status vi_run_parallel_tasks(vi_context *cx, size_t count, vi_task task, void *state);

/* Scope guards: each sets the calling thread's state, and restores it at the end of the enclosing block. */
#define VI_USE_THREADS(count)                                                                                \
  [[gnu::cleanup(vi_restore_thread_count), maybe_unused]] const int saved_threads_ =                         \
      vi_exchange_thread_count(count)
#define VI_USE_C_LOCALE()                                                                                    \
  [[gnu::cleanup(vi_restore_locale), maybe_unused]] const locale_t saved_locale_ = vi_enter_c_locale()

int vi_exchange_thread_count(size_t count);
void vi_restore_thread_count(const int *saved);
locale_t vi_enter_c_locale();
void vi_restore_locale(const locale_t *saved);

static inline size_t vi_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t vi_max(size_t a, size_t b) { return a > b ? a : b; }
static inline double vi_square(double x) { return x * x; }

#endif
