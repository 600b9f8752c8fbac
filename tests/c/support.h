/* Assertions and test problems shared by the C tests. */
#ifndef VI_TESTS_SUPPORT_H
#define VI_TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "base/matrix.h"
#include <cmocka.h>
#include <math.h>

extern vi_error test_error;
extern vi_context test_context;

#define assert_ok(call) check_ok(call, #call)
#define assert_near(actual, expected, tolerance) check_near(actual, expected, tolerance, #actual)
void check_ok(vi_status status, const char *call);
void check_near(double actual, double expected, double tolerance, const char *expression);

vi_matrix random_matrix(vi_pool *pool, size_t rows, size_t cols, uint64_t seed);

/* A Gaussian blur matrix on the unit interval, and its product with a Gaussian bump plus noise of sd `noise`.
 */
vi_matrix blur_matrix(vi_pool *pool, size_t rows, size_t cols, double width);
vi_matrix bump_data(vi_pool *pool, vi_matrix matrix, double noise, uint64_t seed);

/* Creates a problem with this matrix. The variadic arguments are option name and value pairs, then nullptr.
 */
vi_problem *problem_with(vi_matrix matrix, ...);
vi_result *solve_problem(vi_problem *problem, vi_matrix data);

/* The inverse of a positive definite matrix, by Gauss-Jordan elimination in long double. */
vi_matrix naive_inverse(vi_pool *pool, vi_matrix a, double *log_det);

#endif
