/* The standard-form matrix A = R H T - Q C', with the coupling C = (R H T)' Q, applied without being formed.
 * The back-transformation is T - N C', where N is the null basis. */
#include "engine/spectral/standard_form.h"

#include "engine/spectral/null_space.h"

static vi_status factor_null_image(vi_context *cx, vi_pool *pool, vi_standard_form *form) {
  form->complement = (vi_householder_product){.vectors = vi_clone_matrix(pool, form->null_image),
                                              .tau = vi_allocate_doubles(pool, form->null_image.cols)};
  VI_TRY(vi_check_allocation(cx, pool));
  return vi_factorise_qr(cx, form->complement);
}

vi_status vi_create_standard_form(vi_context *cx, vi_pool *pool, vi_whitened_matrix op, vi_matrix extra,
                                  const vi_penalty *penalty, vi_standard_form *form) {
  *form = (vi_standard_form){.whitened_matrix = op,
                             .extra = extra,
                             .penalty = penalty,
                             .rows = op.whitening.rows,
                             .cols = penalty->rank,
                             .unknown_count = penalty->size + extra.cols};
  VI_TRY(vi_factor_unpenalised(cx, pool, form));
  const size_t nullity = form->null_image.cols;
  form->coupling = vi_allocate_matrix(pool, form->cols, nullity);
  VI_TRY(vi_check_allocation(cx, pool));
  if (nullity == 0 || form->cols == 0)
    return VI_OK;
  VI_SCRATCH(scratch);
  const vi_matrix adjoint_product = vi_allocate_matrix(&scratch, penalty->size, nullity);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_whitened_adjoint(cx, &op, form->null_image, adjoint_product));
  vi_apply_penalty_inverse_adjoint(penalty, adjoint_product, form->coupling);
  return vi_count_free_rows(form) < form->cols ? factor_null_image(cx, pool, form) : VI_OK;
}

vi_status vi_upload_form(vi_context *cx, vi_pool *pool, vi_device device, vi_standard_form *form) {
  constexpr size_t PANEL_WIDTH = 1024;
  const vi_backend *backend = device.accelerator;
  form->device = device;
  if (!backend || form->cols == 0)
    return VI_OK;
  form->resident.backend = backend;
  if (vi_is_identity_whitening(&form->whitened_matrix.whitening))
    return vi_create_mirror(cx, pool, backend, form->whitened_matrix.matrix, &form->resident.matrix);
  VI_SCRATCH(scratch);
  const vi_matrix buffer =
      vi_allocate_matrix(&scratch, form->whitened_matrix.matrix.cols, vi_min(PANEL_WIDTH, form->rows));
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_matrix transpose;
  VI_TRY(vi_allocate_on_backend(cx, pool, backend, buffer.rows, form->rows, &transpose));
  form->resident.matrix = vi_view_transpose(transpose);
  for (size_t first = 0; first < form->rows; first += PANEL_WIDTH) {
    const vi_matrix panel = vi_view_panel(buffer, 0, form->rows - first);
    vi_copy_whitened_rows(&form->whitened_matrix, first, vi_view_transpose(panel));
    VI_TRY(vi_upload_matrix(cx, backend, panel, vi_view_panel(transpose, first, PANEL_WIDTH), false));
    VI_TRY(vi_report_progress(cx, "factoring", 0));
  }
  return VI_OK;
}

/* out = the last out.rows rows of R H x. */
static vi_status apply_whitened_matrix(vi_context *cx, const vi_standard_form *form, vi_matrix x,
                                       vi_matrix out) {
  vi_resident_matrix rows = form->resident;
  if (!rows.matrix.values)
    return vi_apply_whitened_matrix(cx, &form->whitened_matrix, x, out);
  rows.matrix = vi_view_rows(rows.matrix, form->rows - out.rows, out.rows);
  return vi_multiply_resident(cx, 1, rows, x, 0, out);
}

/* out = (R H)' b. */
static vi_status apply_whitened_adjoint(vi_context *cx, const vi_standard_form *form, vi_matrix b,
                                        vi_matrix out) {
  if (!form->resident.matrix.values)
    return vi_apply_whitened_adjoint(cx, &form->whitened_matrix, b, out);
  return vi_multiply_resident(cx, 1, vi_transpose_resident(form->resident), b, 0, out);
}

static bool has_identity_penalty(const vi_standard_form *form) {
  return !vi_has_penalty_inverse(form->penalty) && form->cols > 0;
}

vi_matrix vi_view_form_matrix(const vi_standard_form *form) {
  const bool equals_h = has_identity_penalty(form) && form->null_image.cols == 0 &&
                        vi_is_identity_whitening(&form->whitened_matrix.whitening);
  return equals_h ? form->whitened_matrix.matrix : (vi_matrix){};
}

/* x = T y, which leaves y as it is. */
static vi_status apply_penalty_inverse(vi_context *cx, const vi_standard_form *form, vi_matrix y,
                                       vi_matrix x) {
  if (has_identity_penalty(form)) {
    vi_copy_matrix(y, x);
    return VI_OK;
  }
  VI_SCRATCH(scratch);
  const vi_matrix y_copy = vi_clone_matrix(&scratch, y);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_apply_penalty_inverse(form->penalty, y_copy, x);
  return VI_OK;
}

/* A buffer for x = T y: y itself, if T is the identity. */
static vi_matrix get_x_buffer(vi_pool *pool, const vi_standard_form *form, vi_matrix y) {
  return has_identity_penalty(form) ? y : vi_allocate_matrix(pool, form->penalty->size, y.cols);
}

vi_status vi_compute_whitened_fit(vi_context *cx, const vi_standard_form *form, vi_matrix x, vi_matrix out) {
  VI_TRY(vi_apply_whitened_matrix(cx, &form->whitened_matrix, vi_view_rows(x, 0, form->penalty->size), out));
  vi_gemm(1, form->extra, vi_view_rows(x, form->penalty->size, form->extra.cols), 1, out);
  return VI_OK;
}

vi_status vi_apply_form(vi_context *cx, const vi_standard_form *form, vi_matrix y, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix x = get_x_buffer(&scratch, form, y);
  const vi_matrix null_part = vi_allocate_matrix(&scratch, form->coupling.cols, y.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(apply_penalty_inverse(cx, form, y, x));
  VI_TRY(apply_whitened_matrix(cx, form, x, out));
  vi_gemm(1, vi_view_transpose(form->coupling), y, 0, null_part);
  vi_gemm(-1, vi_view_rows(form->null_image, form->rows - out.rows, out.rows), null_part, 1, out);
  return VI_OK;
}

vi_status vi_apply_form_adjoint(vi_context *cx, const vi_standard_form *form, vi_matrix b, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix x = get_x_buffer(&scratch, form, out);
  const vi_matrix null_part = vi_allocate_matrix(&scratch, form->coupling.cols, b.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(apply_whitened_adjoint(cx, form, b, x));
  vi_apply_penalty_inverse_adjoint(form->penalty, x, out);
  vi_gemm(1, vi_view_transpose(form->null_image), b, 0, null_part);
  vi_gemm(-1, form->coupling, null_part, 1, out);
  return VI_OK;
}

vi_status vi_copy_form_rows(vi_context *cx, const vi_standard_form *form, size_t first, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix x = get_x_buffer(&scratch, form, out);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_whitened_rows(&form->whitened_matrix, first, vi_view_transpose(x));
  vi_apply_penalty_inverse_adjoint(form->penalty, x, out);
  vi_gemm(-1, form->coupling, vi_view_transpose(vi_view_rows(form->null_image, first, out.cols)), 1, out);
  return VI_OK;
}

vi_status vi_back_transform(vi_context *cx, const vi_standard_form *form, vi_matrix y, vi_matrix x) {
  VI_SCRATCH(scratch);
  const vi_matrix null_part = vi_allocate_matrix(&scratch, form->coupling.cols, y.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_gemm(1, vi_view_transpose(form->coupling), y, 0, null_part);
  VI_TRY(apply_penalty_inverse(cx, form, y, vi_view_rows(x, 0, form->penalty->size)));
  vi_fill_matrix(vi_view_rows(x, form->penalty->size, form->extra.cols), 0);
  vi_gemm(-1, form->null_basis, null_part, 1, x);
  return VI_OK;
}

void vi_apply_back_transform_adjoint(const vi_standard_form *form, vi_matrix x, vi_matrix y,
                                     vi_matrix null_part) {
  vi_apply_penalty_inverse_adjoint(form->penalty, x, y);
  vi_gemm(1, vi_view_transpose(form->null_basis), x, 0, null_part);
  vi_gemm(-1, form->coupling, null_part, 1, y);
}

/* Row j of T - N C' has the squared norm |T_j|^2 - 2 N_j . (T C)_j + N_j (C'C) N_j'. */
vi_status vi_compute_prior_variances(vi_context *cx, const vi_standard_form *form, double *variance,
                                     double *magnitude) {
  VI_SCRATCH(scratch);
  const size_t nullity = form->coupling.cols, size = form->penalty->size;
  const vi_matrix cross = vi_allocate_zero_matrix(&scratch, form->unknown_count, nullity);
  const vi_matrix null_times_gram = vi_allocate_matrix(&scratch, form->unknown_count, nullity);
  const vi_matrix gram = vi_allocate_matrix(&scratch, nullity, nullity);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_penalty_variances(cx, form->penalty, variance));
  VI_TRY(apply_penalty_inverse(cx, form, form->coupling, vi_view_rows(cross, 0, size)));
  vi_gemm(1, vi_view_transpose(form->coupling), form->coupling, 0, gram);
  vi_gemm(1, form->null_basis, gram, 0, null_times_gram);
  for (size_t j = 0; j < form->unknown_count; j++) {
    double cross_term = 0;
    magnitude[j] = j < size ? variance[j] : 0;
    for (size_t c = 0; c < nullity; c++) {
      cross_term += VI_AT(form->null_basis, j, c) * VI_AT(cross, j, c);
      magnitude[j] += VI_AT(form->null_basis, j, c) * VI_AT(null_times_gram, j, c);
    }
    variance[j] = magnitude[j] - 2 * cross_term;
  }
  return VI_OK;
}
