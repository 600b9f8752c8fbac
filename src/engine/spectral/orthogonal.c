/* Golub-Kahan bidiagonalisation A V = U B by Householder reflections, for an eta that is too small for a Gram
 * matrix. U is as large as H, so it is not stored: the reflections are applied to the data. */
#include "engine/spectral/reduction.h"

static vi_status copy_matrix_rows(vi_context *cx, const vi_standard_form *form, vi_matrix matrix,
                                  size_t first, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix transpose = matrix.values ? vi_view_transpose(vi_view_rows(matrix, first, out.rows))
                                            : vi_allocate_matrix(&scratch, out.cols, out.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (!matrix.values)
    VI_TRY(vi_copy_form_rows(cx, form, first, transpose));
  vi_copy_matrix(vi_view_transpose(transpose), out);
  return VI_OK;
}

/* A QR factorisation a panel of rows at a time, and then the bidiagonal form of its triangle. */
vi_status vi_reduce_tall_orthogonal(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix,
                                    vi_matrix rotation, vi_matrix data, vi_projection *projection) {
  VI_SCRATCH(scratch);
  const size_t panel_height = vi_min(data.rows, 384);
  const vi_matrix row_buffer = vi_allocate_matrix(&scratch, panel_height, rotation.cols);
  const vi_matrix data_buffer = vi_allocate_matrix(&scratch, panel_height, data.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_fill_matrix(rotation, 0);
  vi_fill_matrix(projection->rotated_data, 0);
  for (size_t first = 0; first < data.rows; first += panel_height) {
    const size_t count = vi_min(panel_height, data.rows - first);
    const vi_matrix rows = vi_view_rows(row_buffer, 0, count),
                    data_rows = vi_view_rows(data_buffer, 0, count);
    VI_TRY(copy_matrix_rows(cx, spectrum->form, matrix, first, rows));
    vi_copy_matrix(vi_view_rows(data, first, count), data_rows);
    VI_TRY(vi_append_qr_rows(cx, rotation, rows, projection->rotated_data, data_rows));
    for (size_t c = 0; c < data.cols; c++)
      projection->squared_residuals[c] += vi_sum_squares(vi_view_columns(data_rows, c, 1));
    VI_TRY(vi_report_progress(cx, "factoring", 0.4 * (double)first / (double)data.rows));
  }
  VI_TRY(vi_bidiagonalise(cx, rotation, VI_KEEP_RIGHT, spectrum->core.diagonal, spectrum->core.superdiagonal,
                          projection->rotated_data));
  vi_set_eigenvalue_range(spectrum);
  return VI_OK;
}

static void reverse_columns(vi_matrix a) {
  for (size_t j = 0; j < a.cols / 2; j++)
    for (size_t i = 0; i < a.rows; i++) {
      const double left = VI_AT(a, i, j);
      VI_AT(a, i, j) = VI_AT(a, i, a.cols - 1 - j);
      VI_AT(a, i, a.cols - 1 - j) = left;
    }
}

/* A' = V C U' makes A's core C' lower bidiagonal; numbering the directions backwards makes it upper. */
vi_status vi_reduce_wide_orthogonal(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix data,
                                    vi_projection *projection) {
  constexpr int PANEL_WIDTH = 256;
  const vi_standard_form *form = spectrum->form;
  const vi_bidiagonal *core = &spectrum->core;
  const vi_matrix transpose = vi_view_rows(spectrum->basis, 0, form->cols),
                  right_vectors = vi_view_right_vectors(spectrum);
  for (size_t first = 0; first < form->rows; first += PANEL_WIDTH)
    VI_TRY(vi_copy_form_rows(cx, form, first, vi_view_panel(transpose, first, PANEL_WIDTH)));
  VI_TRY(vi_apply_householder(cx, form->complement, true, vi_view_transpose(transpose)));
  vi_copy_matrix(form->null_basis, vi_view_columns(spectrum->basis, 0, form->null_basis.cols));
  VI_TRY(vi_compute_complement_coordinates(cx, form, data, projection->rotated_data));
  VI_TRY(vi_bidiagonalise(cx, right_vectors, VI_KEEP_LEFT, core->diagonal, core->superdiagonal,
                          projection->rotated_data));
  reverse_columns(right_vectors);
  reverse_columns(vi_view_transpose(projection->rotated_data));
  reverse_columns(vi_view_transpose(vi_as_column(core->diagonal, core->size)));
  reverse_columns(vi_view_transpose(vi_as_column(core->superdiagonal, core->size - 1)));
  /* Without a back-transformation, the basis is V itself. */
  const bool has_back_transform = vi_has_penalty_inverse(form->penalty) || form->null_basis.cols > 0;
  spectrum->directions = has_back_transform ? vi_clone_matrix(spectrum->pool, right_vectors) : right_vectors;
  vi_set_eigenvalue_range(spectrum);
  return vi_check_allocation(cx, spectrum->pool);
}
