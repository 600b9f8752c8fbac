/* Rank-revealing QR factorisation Z D = Q R of the image Z of the unpenalised directions, where D scales each
 * column to about unit norm. The rank is decided after scaling, so it does not depend on the columns' units.
 */
#include "engine/spectral/null_space.h"

#include "stats/random.h"
#include <float.h>
#include <math.h>

/* A null vector's image may be rounding error alone. It is measured against the image of that vector with
 * random signs, which does not cancel. */
static vi_status compute_null_space_image(vi_context *cx, const vi_standard_form *form, vi_matrix image,
                                          double *reference_norm) {
  VI_SCRATCH(scratch);
  const vi_matrix basis = form->penalty->null_basis;
  const vi_matrix basis_and_probe = vi_allocate_matrix(&scratch, basis.rows, basis.cols + 1);
  const vi_matrix images = vi_allocate_matrix(&scratch, image.rows, basis.cols + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const vi_matrix probe = vi_view_columns(basis_and_probe, basis.cols, 1);
  vi_copy_matrix(basis, vi_view_columns(basis_and_probe, 0, basis.cols));
  vi_draw_probe_vectors(VI_STREAM_NULL_SPACE, 0, probe);
  for (size_t i = 0; i < basis.rows; i++)
    probe.values[i] *= sqrt(vi_sum_squares(vi_view_rows(basis, i, 1)) / (double)basis.cols);
  VI_TRY(vi_apply_whitened_matrix(cx, &form->whitened_matrix, basis_and_probe, images));
  vi_copy_matrix(vi_view_columns(images, 0, basis.cols), image);
  *reference_norm = sqrt(vi_sum_squares(vi_view_columns(images, basis.cols, 1)));
  return VI_OK;
}

static vi_status compute_scaled_image(vi_context *cx, const vi_standard_form *form, vi_matrix image,
                                      double *scale) {
  const size_t nullity = form->penalty->nullity;
  double reference_norm = 0;
  if (!form->penalty->null_basis.values)
    vi_copy_whitened_rows(&form->whitened_matrix, 0, vi_view_columns(image, 0, nullity));
  else if (nullity > 0)
    VI_TRY(compute_null_space_image(cx, form, vi_view_columns(image, 0, nullity), &reference_norm));
  vi_copy_matrix(form->extra, vi_view_columns(image, nullity, form->extra.cols));
  for (size_t j = 0; j < image.cols; j++) {
    const double norm = sqrt(vi_sum_squares(vi_view_columns(image, j, 1)));
    const bool is_rounding = norm <= (j < nullity ? 1e-13 * reference_norm : 0);
    scale[j] = is_rounding ? 1 : exp2(-round(log2(norm))); /* A power of two adds no rounding. */
    vi_scale_matrix(vi_view_columns(image, j, 1), is_rounding ? 0 : scale[j]);
  }
  return VI_OK;
}

/* Inverts R into `inverse`. Returns false if its condition number exceeds 1 / tolerance. */
static bool invert_if_well_conditioned(vi_matrix triangle, double tolerance, vi_matrix inverse) {
  vi_copy_matrix(triangle, inverse);
  return vi_invert_triangular(inverse, false) &&
         sqrt(vi_sum_squares(inverse) * vi_sum_squares(triangle)) * tolerance < 1;
}

/* With the SVD R = U S V' cut at its numerical rank, the image Q U has the coordinates D V / S. Projecting
 * out the kernel, the other columns of D V, gives the coordinates of minimum norm. */
static vi_status truncate_rank(vi_context *cx, vi_matrix triangle, const double *scale, double tolerance,
                               vi_matrix *image, vi_matrix *inverse, double *log_det) {
  VI_SCRATCH(scratch);
  const size_t size = triangle.cols;
  const vi_matrix right = vi_allocate_matrix(&scratch, size, size), basis = vi_clone_matrix(&scratch, *image);
  double *singular = vi_allocate_doubles(&scratch, size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_svd(cx, triangle, singular, right));
  size_t rank = 0;
  while (rank < size && singular[rank] > tolerance * singular[0])
    rank++;
  vi_copy_matrix(vi_view_transpose(right), *inverse);
  vi_scale_rows(*inverse, scale);
  const vi_matrix kernel_basis = vi_view_columns(*inverse, rank, size - rank);
  image->cols = rank;
  inverse->cols = rank;
  vi_gemm(1, basis, vi_view_columns(triangle, 0, rank), 0, *image);
  for (size_t j = 0; j < rank; j++) {
    vi_scale_matrix(vi_view_columns(*inverse, j, 1), 1 / singular[j]);
    *log_det += log(singular[j]);
  }
  VI_TRY(vi_orthonormalise(cx, kernel_basis, (vi_matrix){}));
  vi_project_out(kernel_basis, *inverse, vi_view_columns(vi_view_rows(right, 0, size - rank), 0, rank));
  return VI_OK;
}

/* Overwrites the scaled image with Q, and fills `inverse` with the coordinates whose image is Q. */
static vi_status factor_image(vi_context *cx, const double *scale, vi_matrix *image, vi_matrix *inverse,
                              double *log_det) {
  VI_SCRATCH(scratch);
  const vi_matrix triangle = vi_allocate_matrix(&scratch, image->cols, image->cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_orthonormalise(cx, *image, triangle));
  const double tolerance = DBL_EPSILON * (double)vi_min(image->rows + 10, 10000);
  for (size_t j = 0; j < triangle.cols; j++)
    *log_det -= log(scale[j]);
  if (!invert_if_well_conditioned(triangle, tolerance, *inverse))
    return truncate_rank(cx, triangle, scale, tolerance, image, inverse, log_det);
  vi_scale_rows(*inverse, scale);
  for (size_t j = 0; j < triangle.cols; j++)
    *log_det += log(fabs(VI_AT(triangle, j, j)));
  return VI_OK;
}

vi_status vi_factor_unpenalised(vi_context *cx, vi_pool *pool, vi_standard_form *form) {
  const vi_penalty *penalty = form->penalty;
  const size_t count = penalty->nullity + form->extra.cols;
  form->null_image = (vi_matrix){.rows = form->rows};
  form->null_basis = (vi_matrix){.rows = form->unknown_count};
  if (count == 0)
    return VI_OK;
  VI_TRY(vi_require_memory(cx, (double)count * (double)(form->rows + 3 * count), "least squares"));
  VI_SCRATCH(scratch);
  /* Rows of zeros make a wide image square. */
  vi_matrix image = vi_allocate_zero_matrix(pool, vi_max(form->rows, count), count);
  vi_matrix inverse = vi_allocate_matrix(&scratch, count, count);
  double *scale = vi_allocate_doubles(&scratch, count);
  form->null_basis = vi_allocate_matrix(pool, form->unknown_count, count);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_scaled_image(cx, form, vi_view_rows(image, 0, form->rows), scale));
  VI_TRY(factor_image(cx, scale, &image, &inverse, &form->null_log_det));
  form->null_image = vi_view_rows(image, 0, form->rows);
  form->null_basis.cols = image.cols;
  form->rank_deficiency = count - image.cols;
  const vi_matrix null_coordinates = vi_view_rows(inverse, 0, penalty->nullity),
                  x = vi_view_rows(form->null_basis, 0, penalty->size);
  if (penalty->null_basis.values)
    vi_gemm(1, penalty->null_basis, null_coordinates, 0, x);
  else if (penalty->nullity > 0)
    vi_copy_matrix(null_coordinates, x);
  else
    vi_fill_matrix(x, 0);
  vi_copy_matrix(vi_view_rows(inverse, penalty->nullity, form->extra.cols),
                 vi_view_rows(form->null_basis, penalty->size, form->extra.cols));
  return VI_OK;
}
