/* The basis of a bidiagonalisation A V = U B, and the prior covariance of V's orthogonal complement. With the
 * back-transformation S of the standard form, the basis is [N, S V] and that covariance is S (I - V V') S'.
 */
#include "engine/spectral/bidiagonalisation.h"

#include <float.h>
#include <math.h>

static constexpr int PANEL_WIDTH = 64;

vi_status vi_create_bidiagonalisation(vi_context *cx, vi_pool *owner, const vi_standard_form *form,
                                      size_t size, vi_bidiagonalisation **spectrum) {
  vi_pool *pool = vi_create_pool(owner);
  vi_bidiagonalisation *result = VI_NEW(pool, vi_bidiagonalisation, 1);
  double *entries = VI_NEW(pool, double, 2 * size);
  const size_t nullity = form->null_basis.cols;
  /* A column stride with a large power of two in it would thrash the cache. */
  const vi_matrix padded =
      vi_allocate_matrix(pool, form->unknown_count + (form->unknown_count % 256 ? 0 : 8), nullity + size);
  VI_TRY(vi_check_allocation(cx, pool));
  *result =
      (vi_bidiagonalisation){.pool = pool,
                             .form = form,
                             .core = {.size = size, .diagonal = entries, .superdiagonal = entries + size},
                             .basis = vi_view_rows(padded, 0, form->unknown_count)};
  vi_copy_matrix(form->null_basis, vi_view_columns(result->basis, 0, nullity));
  *spectrum = result;
  return VI_OK;
}

vi_matrix vi_view_penalised_basis(const vi_bidiagonalisation *spectrum) {
  return vi_view_columns(spectrum->basis, spectrum->form->null_basis.cols, spectrum->core.size);
}

vi_matrix vi_view_right_vectors(const vi_bidiagonalisation *spectrum) {
  return vi_view_rows(vi_view_penalised_basis(spectrum), 0, spectrum->form->cols);
}

void vi_set_eigenvalue_range(vi_bidiagonalisation *spectrum) {
  vi_compute_extreme_eigenvalues(&spectrum->core, &spectrum->min_eigenvalue, &spectrum->max_eigenvalue);
  const double before_projection = spectrum->max_eigenvalue + vi_sum_squares(spectrum->form->coupling);
  spectrum->rounding_eta = vi_square(16 * DBL_EPSILON) * before_projection;
  if (spectrum->min_eigenvalue < 100 * fmax(spectrum->rounding_eta, spectrum->core.shift + spectrum->ridge))
    spectrum->min_eigenvalue = 0;
}

/* Each functional's weights on y; if V is stored, projected on its orthogonal complement. */
static vi_status transform_functionals(vi_context *cx, vi_pool *pool, const vi_bidiagonalisation *spectrum,
                                       vi_matrix weights, vi_matrix *y) {
  const vi_standard_form *form = spectrum->form;
  const vi_matrix coefficients = vi_allocate_matrix(pool, spectrum->basis.cols, weights.cols);
  *y = vi_allocate_matrix(pool, form->cols, weights.cols);
  VI_TRY(vi_check_allocation(cx, pool));
  vi_apply_back_transform_adjoint(form, weights, *y, vi_view_rows(coefficients, 0, form->null_basis.cols));
  if (spectrum->directions.values)
    vi_project_out(spectrum->directions, *y, vi_view_rows(coefficients, 0, spectrum->core.size));
  return VI_OK;
}

/* The squared norms of those weights. If V is stored, they are the complement's variances without
 * cancellation. */
static vi_status compute_projected_norms(vi_context *cx, const vi_bidiagonalisation *spectrum,
                                         vi_matrix weights, double *complement_variances) {
  VI_SCRATCH(scratch);
  vi_matrix y;
  VI_TRY(transform_functionals(cx, &scratch, spectrum, weights, &y));
  for (size_t c = 0; c < y.cols; c++)
    complement_variances[c] = vi_sum_squares(vi_view_columns(y, c, 1));
  return VI_OK;
}

/* Recomputes the complement's variances that the subtraction in vi_finish_basis left without accurate digits.
 */
static vi_status recompute_cancelled_variances(vi_context *cx, vi_bidiagonalisation *spectrum,
                                               const double *magnitude) {
  const size_t unknown_count = spectrum->form->unknown_count;
  for (size_t next = 0; next < unknown_count;) {
    size_t cancelled_indices[PANEL_WIDTH], count = 0;
    for (; next < unknown_count && count < PANEL_WIDTH; next++)
      if (spectrum->complement_variance[next] < 1e-11 * magnitude[next])
        cancelled_indices[count++] = next;
    VI_SCRATCH(scratch);
    const vi_matrix unit_vectors = vi_allocate_zero_matrix(&scratch, unknown_count, count);
    VI_TRY(vi_check_allocation(cx, &scratch));
    double exact[PANEL_WIDTH];
    for (size_t c = 0; c < count; c++)
      VI_AT(unit_vectors, cancelled_indices[c], c) = 1;
    VI_TRY(compute_projected_norms(cx, spectrum, unit_vectors, exact));
    for (size_t c = 0; c < count; c++)
      spectrum->complement_variance[cancelled_indices[c]] = exact[c];
  }
  return VI_OK;
}

vi_status vi_finish_basis(vi_context *cx, vi_bidiagonalisation *spectrum) {
  const vi_standard_form *form = spectrum->form;
  const vi_matrix penalised = vi_view_penalised_basis(spectrum),
                  right_vectors = vi_view_right_vectors(spectrum);
  for (size_t first = 0; first < right_vectors.cols; first += PANEL_WIDTH)
    VI_TRY(vi_back_transform(cx, form, vi_view_panel(right_vectors, first, PANEL_WIDTH),
                             vi_view_panel(penalised, first, PANEL_WIDTH)));
  if (right_vectors.cols == form->cols)
    return VI_OK;
  VI_SCRATCH(scratch);
  double *magnitude = vi_allocate_doubles(&scratch, form->unknown_count);
  spectrum->complement_variance = vi_allocate_doubles(spectrum->pool, form->unknown_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, spectrum->pool));
  VI_TRY(vi_compute_prior_variances(cx, form, spectrum->complement_variance, magnitude));
  vi_add_row_squares(penalised, -1, spectrum->complement_variance);
  return spectrum->directions.values ? recompute_cancelled_variances(cx, spectrum, magnitude) : VI_OK;
}

vi_status vi_upload_basis(vi_context *cx, vi_bidiagonalisation *spectrum) {
  const vi_device optional = {.accelerator = spectrum->form->device.accelerator};
  const vi_matrix basis = spectrum->basis;
  const vi_backend *backend;
  /* The factor leaves memory for the other operands of a product. */
  VI_TRY(
      vi_select_backend(cx, optional, 1.5 * (double)basis.rows * (double)basis.cols, "the basis", &backend));
  if (backend->uses_host_memory)
    return VI_OK;
  spectrum->resident_basis.backend = backend;
  return vi_create_mirror(cx, spectrum->pool, backend, basis, &spectrum->resident_basis.matrix);
}

/* out = `rows` times the block of the basis whose first row is 0 and whose first column is `first_column`. */
static vi_status multiply_by_basis_block(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix rows,
                                         size_t first_column, vi_matrix out) {
  vi_resident_matrix block = spectrum->resident_basis;
  if (!block.matrix.values)
    block = (vi_resident_matrix){.backend = &vi_cpu_backend, .matrix = spectrum->basis};
  block.matrix = vi_view_rows(vi_view_columns(block.matrix, first_column, out.cols), 0, rows.cols);
  return vi_multiply_by_resident(cx, rows, block, out);
}

vi_status vi_multiply_by_basis(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix rows,
                               vi_matrix out) {
  return multiply_by_basis_block(cx, spectrum, rows, 0, out);
}

vi_status vi_allocate_projection(vi_context *cx, const vi_bidiagonalisation *spectrum,
                                 vi_projection *projection) {
  projection->spectrum = spectrum;
  projection->rotated_data =
      vi_allocate_matrix(projection->pool, spectrum->core.size, projection->null_coefficients.cols);
  projection->squared_residuals = VI_NEW(projection->pool, double, projection->null_coefficients.cols);
  return vi_check_allocation(cx, projection->pool);
}

vi_reduced_problem vi_get_reduced_problem(const vi_projection *projection, size_t set) {
  return (vi_reduced_problem){.core = &projection->spectrum->core,
                              .nullity = projection->null_coefficients.rows,
                              .null_coefficients = vi_get_column(projection->null_coefficients, set),
                              .rotated_data = vi_get_column(projection->rotated_data, set),
                              .squared_residual = projection->squared_residuals[set]};
}

/* out = the image's rows from `first` on, for these coordinates and extra coefficients. */
static vi_status compute_penalised_image(vi_context *cx, const vi_bidiagonalisation *spectrum, size_t first,
                                         vi_matrix coordinates, vi_matrix extra, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_whitened_matrix *op = &spectrum->image;
  const bool is_unwhitened = vi_is_identity_whitening(&op->whitening);
  const vi_matrix rows = is_unwhitened ? vi_view_rows(op->matrix, first, out.rows)
                                       : vi_allocate_matrix(&scratch, out.rows, op->matrix.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (!is_unwhitened)
    vi_copy_whitened_rows(op, first, rows);
  if (spectrum->image_is_h && coordinates.values == spectrum->coordinates.values)
    VI_TRY(multiply_by_basis_block(cx, spectrum, rows, spectrum->form->null_basis.cols, out));
  else
    vi_gemm(1, rows, coordinates, 0, out);
  if (spectrum->image_is_h)
    vi_gemm(1, vi_view_rows(spectrum->form->extra, first, out.rows), extra, 1, out);
  return VI_OK;
}

static vi_matrix view_extra_rows(const vi_bidiagonalisation *spectrum) {
  return vi_view_rows(vi_view_penalised_basis(spectrum), spectrum->form->penalty->size,
                      spectrum->form->extra.cols);
}

vi_status vi_compute_basis_image_rows(vi_context *cx, const vi_bidiagonalisation *spectrum, size_t first,
                                      vi_matrix rows) {
  const vi_matrix null_image = vi_view_rows(spectrum->form->null_image, first, rows.rows);
  vi_copy_matrix(null_image, vi_view_columns(rows, 0, null_image.cols));
  return compute_penalised_image(cx, spectrum, first, spectrum->coordinates, view_extra_rows(spectrum),
                                 vi_view_columns(rows, null_image.cols, spectrum->core.size));
}

static vi_matrix apply_rotation(vi_pool *pool, vi_matrix a, vi_matrix rotation) {
  const vi_matrix product = rotation.values ? vi_allocate_matrix(pool, a.rows, rotation.cols) : a;
  if (rotation.values && product.values)
    vi_gemm(1, a, rotation, 0, product);
  return product;
}

vi_status vi_compute_basis_image(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix rotation,
                                 vi_matrix image) {
  constexpr int PANEL_HEIGHT = 2048;
  VI_SCRATCH(scratch);
  const vi_matrix null_image = spectrum->form->null_image,
                  penalised = vi_view_columns(image, null_image.cols, image.cols - null_image.cols);
  const vi_matrix coordinates = apply_rotation(&scratch, spectrum->coordinates, rotation),
                  extra = apply_rotation(&scratch, view_extra_rows(spectrum), rotation);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_matrix(null_image, vi_view_columns(image, 0, null_image.cols));
  for (size_t first = 0; first < image.rows; first += PANEL_HEIGHT)
    VI_TRY(compute_penalised_image(cx, spectrum, first, coordinates, extra,
                                   vi_view_rows(penalised, first, vi_min(PANEL_HEIGHT, image.rows - first))));
  return VI_OK;
}

vi_status vi_transform_functionals(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix weights,
                                   vi_matrix rows, double *complement_variances) {
  vi_gemm(1, vi_view_transpose(weights), spectrum->basis, 0, rows);
  vi_fill_matrix(vi_as_column(complement_variances, weights.cols), 0);
  if (!spectrum->complement_variance)
    return VI_OK;
  VI_TRY(compute_projected_norms(cx, spectrum, weights, complement_variances));
  if (!spectrum->directions.values)
    vi_add_row_squares(vi_view_columns(rows, spectrum->form->null_basis.cols, spectrum->core.size), -1,
                       complement_variances);
  return VI_OK;
}

/* If V is not stored, V' y = B^-1 U' A y. The ridge acts as additional columns of A, with independent noise.
 */
static vi_status compute_basis_coefficients(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix y,
                                            vi_matrix noise) {
  VI_SCRATCH(scratch);
  const vi_matrix image = vi_allocate_matrix(&scratch, spectrum->form->rows, y.cols);
  vi_projection projection = {.pool = &scratch, .null_coefficients.cols = y.cols};
  VI_TRY(vi_allocate_projection(cx, spectrum, &projection));
  VI_TRY(vi_apply_form(cx, spectrum->form, y, image));
  VI_TRY(spectrum->project(cx, spectrum, image, &projection));
  for (size_t c = 0; c < noise.cols; c++)
    for (size_t j = 0; j < noise.rows; j++)
      VI_AT(noise, j, c) = VI_AT(projection.rotated_data, j, c) + sqrt(spectrum->ridge) * VI_AT(noise, j, c);
  vi_solve_bidiagonal(&spectrum->core, false, noise);
  return VI_OK;
}

vi_status vi_draw_complement(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix noise,
                             vi_matrix x) {
  const vi_matrix y = vi_view_rows(noise, 0, spectrum->form->cols),
                  coefficients = vi_view_rows(noise, y.rows, spectrum->core.size);
  if (spectrum->directions.values) {
    vi_project_out(spectrum->directions, y, coefficients);
    return vi_back_transform(cx, spectrum->form, y, x);
  }
  VI_TRY(compute_basis_coefficients(cx, spectrum, y, coefficients));
  VI_TRY(vi_back_transform(cx, spectrum->form, y, x));
  vi_gemm(-1, vi_view_penalised_basis(spectrum), coefficients, 1, x);
  return VI_OK;
}

vi_status vi_add_complement_covariance(vi_context *cx, const vi_bidiagonalisation *spectrum, double factor,
                                       vi_matrix covariance) {
  VI_SCRATCH(scratch);
  const vi_matrix unit_vectors = vi_allocate_matrix(&scratch, spectrum->form->unknown_count, covariance.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_set_identity(unit_vectors);
  vi_matrix y;
  VI_TRY(transform_functionals(cx, &scratch, spectrum, unit_vectors, &y));
  if (!spectrum->directions.values)
    vi_syrk(-factor, vi_view_transpose(vi_view_rows(vi_view_penalised_basis(spectrum), 0, covariance.cols)),
            1, covariance);
  vi_syrk(factor, y, 1, covariance);
  return VI_OK;
}
