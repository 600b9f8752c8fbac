/* The conformance suite of vi_backend, against plain loops. It runs on the CPU, and on CUDA if that can be
 * opened. With the argument "cuda", a missing CUDA back end is a failure. */
#include "support.h"

#include "backend/device.h"
#include "base/factorisation.h"
#include <stdio.h>
#include <string.h>

static const vi_backend *backend;

/* A view with padding, so that its leading dimension exceeds its extent. */
static vi_matrix create_random_view(vi_pool *pool, size_t rows, size_t cols, bool is_row_major,
                                    uint64_t seed) {
  if (is_row_major)
    return vi_view_transpose(create_random_view(pool, cols, rows, false, seed));
  return vi_view_rows(random_matrix(pool, rows + 3, cols, seed), 1, rows);
}

/* A copy in the back end's memory, also on the CPU. */
static vi_matrix upload_copy(vi_pool *pool, vi_matrix host_matrix) {
  const bool is_row_major = !vi_has_column_order(host_matrix);
  const vi_matrix source = is_row_major ? vi_view_transpose(host_matrix) : host_matrix;
  vi_matrix padded;
  assert_ok(vi_allocate_on_backend(&test_context, pool, backend, source.rows + 2, source.cols, &padded));
  const vi_matrix copy = vi_view_rows(padded, 0, source.rows);
  assert_ok(vi_upload_matrix(&test_context, backend, source, copy, false));
  return is_row_major ? vi_view_transpose(copy) : copy;
}

static vi_matrix download_copy(vi_pool *pool, vi_matrix a) {
  vi_matrix copy;
  assert_ok(vi_copy_to_host(&test_context, pool, (vi_resident_matrix){backend, a}, &copy));
  return copy;
}

static vi_matrix multiply_naively(vi_pool *pool, vi_matrix a, vi_matrix b) {
  const vi_matrix product = vi_allocate_zero_matrix(pool, a.rows, b.cols);
  for (size_t j = 0; j < b.cols; j++)
    for (size_t k = 0; k < a.cols; k++)
      for (size_t i = 0; i < a.rows; i++)
        VI_AT(product, i, j) += VI_AT(a, i, k) * VI_AT(b, k, j);
  return product;
}

static void assert_matrices_near(vi_matrix actual, vi_matrix expected, double tolerance) {
  assert_int_equal(actual.rows, expected.rows);
  assert_int_equal(actual.cols, expected.cols);
  for (size_t j = 0; j < actual.cols; j++)
    for (size_t i = 0; i < actual.rows; i++)
      assert_near(VI_AT(actual, i, j), VI_AT(expected, i, j), tolerance);
}

static void clear_upper_triangle(vi_matrix a) {
  for (size_t j = 1; j < a.cols; j++)
    vi_fill_matrix(vi_view_rows(vi_view_columns(a, j, 1), 0, j), 0);
}

static vi_matrix create_positive_definite(vi_pool *pool, size_t size) {
  const vi_matrix a = random_matrix(pool, 2 * size + 1, size, 7);
  return multiply_naively(pool, vi_view_transpose(a), a);
}

/* The last two shapes need several staging buffers, for their columns and for their rows. */
static void test_transfers_preserve_values(void **) {
  const size_t shapes[][2] = {{1, 1}, {1, 9}, {9, 1}, {37, 21}, {3000, 2300}, {2200000, 2}};
  for (size_t k = 0; k < 2 * VI_COUNT(shapes); k++) {
    VI_SCRATCH(pool);
    if (k % 2 == 1 && shapes[k / 2][0] > 100)
      continue;
    const vi_matrix a = create_random_view(&pool, shapes[k / 2][0], shapes[k / 2][1], k % 2, k);
    assert_matrices_near(download_copy(&pool, upload_copy(&pool, a)), a, 0);
  }
}

static void test_gemm_accepts_every_storage_order(void **) {
  const size_t extents[][3] = {{13, 7, 5}, {13, 7, 1}, {1, 7, 5}, {13, 1, 5}};
  for (unsigned k = 0; k < 8 * VI_COUNT(extents); k++) {
    VI_SCRATCH(pool);
    const size_t *extent = extents[k / 8];
    const vi_matrix a = create_random_view(&pool, extent[0], extent[1], k & 1, 1);
    const vi_matrix b = create_random_view(&pool, extent[1], extent[2], k & 2, 2);
    const vi_matrix c = create_random_view(&pool, extent[0], extent[2], k & 4, 3);
    const vi_matrix expected = multiply_naively(&pool, a, b);
    for (size_t j = 0; j < c.cols; j++)
      for (size_t i = 0; i < c.rows; i++)
        VI_AT(expected, i, j) = 2 * VI_AT(expected, i, j) - 3 * VI_AT(c, i, j);
    const vi_resident_matrix resident = {backend, upload_copy(&pool, a)};
    assert_ok(vi_multiply_resident(&test_context, 2, resident, b, -3, c));
    assert_matrices_near(c, expected, 1e-12);
  }
}

/* Later panels are uploaded with `overlap`. */
static void test_syrk_accumulates_panels(void **) {
  for (int is_row_major = 0; is_row_major <= 1; is_row_major++) {
    VI_SCRATCH(pool);
    const vi_matrix a = create_random_view(&pool, 90, 31, is_row_major, 4);
    const vi_matrix expected = multiply_naively(&pool, vi_view_transpose(a), a);
    vi_matrix mirror, gram;
    assert_ok(vi_allocate_mirror(&test_context, &pool, backend, a, &mirror));
    assert_ok(vi_allocate_on_backend(&test_context, &pool, backend, a.cols, a.cols, &gram));
    assert_ok(backend->set_zero(&test_context, gram));
    for (size_t first = 0; first < a.rows; first += 30) {
      const vi_matrix rows = vi_view_rows(mirror, first, 30);
      assert_ok(vi_upload_matrix(&test_context, backend, vi_view_rows(a, first, 30), rows, first > 0));
      assert_ok(backend->syrk(&test_context, rows, first > 0, gram));
    }
    clear_upper_triangle(expected);
    assert_matrices_near(download_copy(&pool, gram), expected, 1e-11);
  }
}

static void test_column_operations_match_loops(void **) {
  for (int is_row_major = 0; is_row_major <= 1; is_row_major++) {
    VI_SCRATCH(pool);
    const vi_matrix a = create_random_view(&pool, 19, 3, is_row_major, 5);
    const double factors[] = {2, 0, -0.5}, increments[] = {1, 10, 100};
    const vi_matrix out = upload_copy(&pool, random_matrix(&pool, a.rows, a.cols, 6));
    double sums[3];
    assert_ok(backend->scale_columns(&test_context, upload_copy(&pool, a), factors, out));
    assert_ok(backend->add_to_diagonal(&test_context, increments, out));
    assert_ok(backend->sum_column_squares(&test_context, out, sums));
    for (size_t j = 0; j < a.cols; j++) {
      double expected = 0;
      for (size_t i = 0; i < a.rows; i++)
        expected += vi_square(factors[j] * VI_AT(a, i, j) + (i == j ? increments[j] : 0));
      assert_near(sums[j], expected, 1e-10);
    }
  }
}

static void test_cholesky_solves_systems(void **) {
  for (size_t rhs_count = 1; rhs_count <= 4; rhs_count += 3) {
    VI_SCRATCH(pool);
    const vi_matrix a = create_positive_definite(&pool, 150), b = random_matrix(&pool, 150, rhs_count, 8);
    const vi_matrix factor = upload_copy(&pool, random_matrix(&pool, 150, 150, 9)), x = upload_copy(&pool, b);
    bool is_positive_definite = false;
    assert_ok(backend->copy(&test_context, upload_copy(&pool, a), factor));
    assert_ok(backend->factor_cholesky(&test_context, factor, &is_positive_definite));
    assert_true(is_positive_definite);
    assert_ok(backend->trsm(&test_context, factor, true, x));
    assert_ok(backend->trsm(&test_context, vi_view_transpose(factor), false, x));
    assert_matrices_near(multiply_naively(&pool, a, download_copy(&pool, x)), b, 1e-11);
    VI_AT(a, 140, 140) = -1;
    assert_ok(backend->factor_cholesky(&test_context, upload_copy(&pool, a), &is_positive_definite));
    assert_false(is_positive_definite);
  }
}

static void test_tridiagonalisation_is_a_similarity(void **) {
  const size_t sizes[] = {1, 2, 3, 140};
  for (size_t k = 0; k < VI_COUNT(sizes); k++) {
    VI_SCRATCH(pool);
    const size_t size = sizes[k];
    const vi_matrix a = create_positive_definite(&pool, size), resident = upload_copy(&pool, a);
    const vi_matrix tridiagonal = vi_allocate_zero_matrix(&pool, size, size),
                    unpacked = vi_allocate_matrix(&pool, size, size);
    double *diagonal = vi_allocate_doubles(&pool, size), *subdiagonal = vi_allocate_doubles(&pool, size);
    double *packed = vi_allocate_doubles(&pool, size * (size + 3) / 2);
    assert_ok(backend->tridiagonalise(&test_context, resident, diagonal, subdiagonal, packed));
    for (size_t j = 0; j < size; j++) {
      VI_AT(tridiagonal, j, j) = diagonal[j];
      if (j + 1 < size)
        VI_AT(tridiagonal, j + 1, j) = VI_AT(tridiagonal, j, j + 1) = subdiagonal[j];
    }
    const vi_matrix w = download_copy(&pool, resident);
    assert_matrices_near(
        multiply_naively(&pool, multiply_naively(&pool, w, tridiagonal), vi_view_transpose(w)), a, 1e-10);
    vi_set_identity(unpacked);
    assert_matrices_near(multiply_naively(&pool, vi_view_transpose(w), w), unpacked, 1e-13);
    vi_apply_packed_householder(packed, false, unpacked);
    assert_matrices_near(unpacked, w, 1e-13);
  }
}

static void test_oversized_requests_fail_cleanly(void **) {
  VI_SCRATCH(pool);
  vi_matrix a;
  assert_int_equal(vi_require_backend_memory(&test_context, backend, 1e14, "the test"), VI_ERROR_TOO_LARGE);
  assert_non_null(strstr(test_error.message, "the test needs 8"));
  assert_int_not_equal(vi_allocate_on_backend(&test_context, &pool, backend, 10000000, 10000000, &a), VI_OK);
  const vi_backend *selected;
  const vi_device optional = {.accelerator = backend};
  assert_ok(vi_select_backend(&test_context, optional, 1e14, "the test", &selected));
  assert_ptr_equal(selected, &vi_cpu_backend);
  assert_ok(vi_select_backend(&test_context, optional, 100, "the test", &selected));
  assert_ptr_equal(selected, backend);
}

/* On CUDA, H is given in device memory. The CPU's dense engine shares no factorisation with cholesky. */
static void test_cholesky_engine_matches_dense(void **) {
  VI_SCRATCH(pool);
  const vi_matrix h = random_matrix(&pool, 120, 50, 10), data = bump_data(&pool, h, 0.05, 11);
  vi_problem *reference =
      problem_with(h, "engine", "dense", "device", "cpu", "prior", "identity", "noise", "gaussian", nullptr);
  vi_problem *problem =
      problem_with(h, "engine", "cholesky", "prior", "identity", "noise", "gaussian", nullptr);
  if (!backend->uses_host_memory) {
    assert_int_equal(vi_set_device_matrix(problem, vi_as_array(h), &test_error), VI_ERROR_INPUT);
    assert_ok(vi_set_array(problem, VI_MATRIX, (vi_array){}, &test_error));
    assert_ok(vi_set_device_matrix(problem, vi_as_array(upload_copy(&pool, h)), &test_error));
  }
  vi_result *expected = solve_problem(reference, data), *actual = solve_problem(problem, data);
  assert_string_equal(vi_result_info(actual)->device, backend->name);
  for (size_t j = 0; j < h.cols; j++) {
    const double sd = vi_result_sd(expected)[j];
    assert_near(vi_result_mean(actual)[j], vi_result_mean(expected)[j], 2e-3 * sd);
    assert_near(vi_result_sd(actual)[j], sd, 2e-3 * sd);
  }
  vi_result_free(expected);
  vi_result_free(actual);
  vi_problem_free(reference);
  vi_problem_free(problem);
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(test_transfers_preserve_values),
                                     cmocka_unit_test(test_gemm_accepts_every_storage_order),
                                     cmocka_unit_test(test_syrk_accumulates_panels),
                                     cmocka_unit_test(test_column_operations_match_loops),
                                     cmocka_unit_test(test_cholesky_solves_systems),
                                     cmocka_unit_test(test_tridiagonalisation_is_a_similarity),
                                     cmocka_unit_test(test_oversized_requests_fail_cleanly),
                                     cmocka_unit_test(test_cholesky_engine_matches_dense)};
  backend = &vi_cpu_backend;
  const int cpu_failure_count = cmocka_run_group_tests_name("cpu", tests, nullptr, nullptr);
  if (vi_open_cuda_backend(&test_context, &backend) == VI_OK)
    return cpu_failure_count + cmocka_run_group_tests_name("cuda", tests, nullptr, nullptr);
  printf("The CUDA back end was not tested: %s\n", test_error.message);
  return cpu_failure_count + (argc > 1 && strcmp(argv[1], "cuda") == 0);
}
