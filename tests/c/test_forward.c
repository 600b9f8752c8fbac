/* Nonlinear models as callbacks. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

static constexpr int ROW_COUNT = 30;

/* The model a exp(-b t), with injected faults: a scaled Jacobian, and failure for b > max_rate. */
typedef struct {
  double jacobian_scale, max_rate;
  int outcome; /* returned for b > max_rate, where the values are also NaN */
  pthread_t calling_thread;
  atomic_size_t call_count, other_thread_call_count, failure_count;
} decay_model;

static double get_time(size_t i) { return (double)i / 10; }

static int evaluate_decay(void *user, size_t count, const double *x, double *values) {
  decay_model *model = user;
  int outcome = VI_FORWARD_DONE;
  model->call_count += count;
  model->other_thread_call_count += !pthread_equal(model->calling_thread, pthread_self());
  for (; count > 0; count--, x += 2) {
    const bool fails = model->max_rate > 0 && x[1] > model->max_rate;
    for (size_t i = 0; i < ROW_COUNT; i++)
      *values++ = fails ? NAN : x[0] * exp(-x[1] * get_time(i));
    model->failure_count += fails;
    outcome = fails ? model->outcome : outcome;
  }
  return outcome;
}

static int compute_jacobian(void *user, const double *x, double *jacobian) {
  for (size_t i = 0; i < ROW_COUNT; i++) {
    jacobian[2 * i] = exp(-x[1] * get_time(i));
    jacobian[2 * i + 1] = -((decay_model *)user)->jacobian_scale * x[0] * get_time(i) * jacobian[2 * i];
  }
  return VI_FORWARD_DONE;
}

static vi_forward make_forward(decay_model *model) {
  model->calling_thread = pthread_self();
  return (vi_forward){2, evaluate_decay, model->jacobian_scale != 0 ? compute_jacobian : nullptr, model,
                      .seconds = 1e-6};
}

static vi_status fit_decay(vi_forward forward, const char *method, double noise, vi_result **result) {
  VI_SCRATCH(pool);
  const vi_matrix data = random_matrix(&pool, ROW_COUNT, 1, 5);
  for (size_t i = 0; i < ROW_COUNT; i++)
    data.values[i] = 3 * exp(-1.5 * get_time(i)) + noise * data.values[i];
  const double start[] = {1, 0.7};
  vi_problem *problem = vi_problem_create();
  vi_set_forward(problem, forward);
  assert_ok(vi_set_array(problem, VI_START, vi_vector(start, 2), &test_error));
  assert_ok(vi_set(problem, "method", method, &test_error));
  assert_ok(vi_set(problem, "noise", "gaussian", &test_error));
  const vi_status status = vi_solve(problem, vi_vector(data.values, ROW_COUNT), result, &test_error);
  vi_problem_free(problem);
  return status;
}

static void assert_recovers_truth(decay_model *model) {
  vi_result *result;
  assert_ok(fit_decay(make_forward(model), "lsq", 0, &result));
  assert_near(vi_result_mean(result)[0], 3, 1e-9);
  assert_near(vi_result_mean(result)[1], 1.5, 1e-9);
  assert_int_equal(vi_result_info(result)->forward_solves, model->call_count);
  vi_result_free(result);
}

static void test_jacobian_reduces_evaluation_count(void **) {
  decay_model finite_difference = {}, analytic = {.jacobian_scale = 1};
  assert_recovers_truth(&finite_difference);
  assert_recovers_truth(&analytic);
  assert_true(analytic.call_count < finite_difference.call_count);
}

static void test_failed_evaluation_shortens_the_step(void **) {
  for (int outcome = VI_FORWARD_DONE; outcome <= VI_FORWARD_FAILED; outcome++) {
    decay_model model = {.max_rate = 1.500001, .outcome = outcome};
    assert_recovers_truth(&model);
    assert_true(model.failure_count > 0);
  }
}

static void test_posterior_excludes_the_failure_region(void **) {
  const char *const methods[] = {"refined", "mcmc"};
  for (size_t k = 0; k < VI_COUNT(methods); k++) {
    vi_result *result;
    const double *upper;
    assert_ok(fit_decay(make_forward(&(decay_model){.max_rate = 1.6, .outcome = VI_FORWARD_FAILED}),
                        methods[k], 0.2, &result));
    assert_ok(vi_result_vector(result, VI_UPPER, &upper, &test_error));
    assert_near(upper[1], 1.58, 0.02);
    vi_result_free(result);
  }
}

static void test_callback_cancels_solve(void **) {
  vi_result *result;
  assert_int_equal(fit_decay(make_forward(&(decay_model){.max_rate = 1, .outcome = VI_FORWARD_STOP}),
                             "refined", 0.1, &result),
                   VI_CANCELLED);
}

static void test_incorrect_jacobian_is_rejected(void **) {
  const double x[] = {2, 1};
  double relative_error;
  size_t unknown;
  assert_ok(vi_check_jacobian(make_forward(&(decay_model){.jacobian_scale = 1}), ROW_COUNT, x,
                              &relative_error, &unknown, &test_error));
  assert_near(relative_error, 0, 1e-7);
  decay_model incorrect = {.jacobian_scale = -1};
  assert_ok(
      vi_check_jacobian(make_forward(&incorrect), ROW_COUNT, x, &relative_error, &unknown, &test_error));
  assert_true(relative_error > 1 && unknown == 1);
  vi_result *result;
  assert_int_equal(fit_decay(make_forward(&incorrect), "lsq", 0.1, &result), VI_ERROR_INPUT);
  assert_non_null(strstr(test_error.message, "column 2"));
}

/* A declared cost of 1 s per evaluation makes the library evaluate in parallel. */
static void test_result_is_independent_of_threads(void **) {
  vi_result *results[2];
  for (int is_thread_safe = 0; is_thread_safe < 2; is_thread_safe++) {
    decay_model model = {};
    vi_forward forward = make_forward(&model);
    forward.thread_safe = is_thread_safe;
    forward.seconds = 1;
    assert_ok(fit_decay(forward, "refined", 0.3, &results[is_thread_safe]));
    assert_true(model.call_count < 2000);
    assert_true(is_thread_safe || model.other_thread_call_count == 0);
  }
  assert_memory_equal(vi_result_mean(results[0]), vi_result_mean(results[1]), 2 * sizeof(double));
  assert_memory_equal(vi_result_sd(results[0]), vi_result_sd(results[1]), 2 * sizeof(double));
  vi_result_free(results[0]);
  vi_result_free(results[1]);
}

static void test_expensive_model_matches_mcmc(void **) {
  for (int tenths = 1; tenths <= 7; tenths += 3) {
    decay_model model = {};
    vi_forward forward = make_forward(&model);
    vi_result *exact, *approximate;
    assert_ok(fit_decay(forward, "mcmc", 0.1 * tenths, &exact));
    forward.seconds = 1;
    assert_ok(fit_decay(forward, "refined", 0.1 * tenths, &approximate));
    for (size_t j = 0; j < 2; j++) {
      assert_near(vi_result_mean(approximate)[j], vi_result_mean(exact)[j], 0.2 * vi_result_sd(exact)[j]);
      assert_near(vi_result_sd(approximate)[j] / vi_result_sd(exact)[j], 1, 0.2);
    }
    vi_result_free(exact);
    vi_result_free(approximate);
  }
}

int main() {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_jacobian_reduces_evaluation_count),
                                     cmocka_unit_test(test_failed_evaluation_shortens_the_step),
                                     cmocka_unit_test(test_posterior_excludes_the_failure_region),
                                     cmocka_unit_test(test_callback_cancels_solve),
                                     cmocka_unit_test(test_incorrect_jacobian_is_rejected),
                                     cmocka_unit_test(test_result_is_independent_of_threads),
                                     cmocka_unit_test(test_expensive_model_matches_mcmc)};
  return cmocka_run_group_tests(tests, nullptr, nullptr);
}
