/* Bidiagonalisation through a Gram matrix: Householder tridiagonalisation A'A = W T W', and then the Cholesky
 * factorisation T + shift I = B'B. A wide A uses A A' = U T U' and T + ridge I = B B'. */
#include "engine/spectral/reduction.h"

#include "engine/spectral/factorisation_cache.h"
#include <float.h>
#include <math.h>

static constexpr int PANEL_WIDTH = 128;
static constexpr int ACCELERATOR_PANEL_WIDTH = 2048;

/* The smallest eta at which a Gram matrix is accurate, relative to its largest eigenvalue. */
static constexpr double MIN_RELATIVE_GRAM_ETA = 1e-11;

/* The Gram matrix, an equal workspace for tridiagonalisation, and a panel. */
double vi_count_reduction_doubles(size_t col_count, size_t size) {
  return 2 * vi_square((double)size) + (double)col_count * (double)vi_min(ACCELERATOR_PANEL_WIDTH, size);
}

static vi_status select_backend(vi_context *cx, const vi_standard_form *form, size_t size,
                                const vi_backend **backend) {
  return vi_select_backend(cx, form->device, vi_count_reduction_doubles(form->cols, size),
                           "the reduction of H", backend);
}

static size_t get_panel_width(const vi_standard_form *form) {
  return form->device.accelerator ? ACCELERATOR_PANEL_WIDTH : PANEL_WIDTH;
}

typedef struct {
  size_t size;
  double *diagonal, *subdiagonal;
} tridiagonal;

static tridiagonal allocate_tridiagonal(vi_pool *pool, size_t size) {
  return (tridiagonal){
      .size = size, .diagonal = vi_allocate_doubles(pool, size), .subdiagonal = VI_NEW(pool, double, size)};
}

static double compute_norm_bound(tridiagonal t) {
  double bound = DBL_MIN / DBL_EPSILON;
  for (size_t j = 0; j < t.size; j++)
    bound = fmax(bound, t.diagonal[j] + fabs(t.subdiagonal[j]) + (j ? fabs(t.subdiagonal[j - 1]) : 0));
  return bound;
}

/* B'B = T + shift, or `from_bottom` B B' = T + shift. Returns false if that is not positive definite. */
static bool factor_shifted(tridiagonal t, double shift, bool from_bottom, const vi_bidiagonal *core) {
  double off_diagonal = 0;
  for (size_t step = 0; step < t.size; step++) {
    const size_t j = from_bottom ? t.size - 1 - step : step;
    const size_t off_diagonal_index = from_bottom ? j - 1 : j;
    const double pivot = t.diagonal[j] + shift - off_diagonal * off_diagonal;
    if (!(pivot > 0))
      return false;
    core->diagonal[j] = sqrt(pivot);
    if (step + 1 < t.size) {
      off_diagonal = t.subdiagonal[off_diagonal_index] / core->diagonal[j];
      core->superdiagonal[off_diagonal_index] = off_diagonal;
    }
  }
  return true;
}

/* Both thresholds are relative to the norm. The shift is 0 if every eigenvalue exceeds the first. Otherwise
 * it doubles from the second until half of it makes the matrix positive definite. */
static vi_status factor_core(vi_context *cx, tridiagonal t, bool from_bottom, double min_unshifted_eigenvalue,
                             double initial_shift, const vi_bidiagonal *core, double *shift) {
  const double norm = compute_norm_bound(t);
  *shift = factor_shifted(t, -min_unshifted_eigenvalue * norm, from_bottom, core) ? 0 : initial_shift * norm;
  while (*shift > 0 && *shift < norm && !factor_shifted(t, *shift / 2, from_bottom, core))
    *shift *= 2;
  if (!factor_shifted(t, *shift, from_bottom, core))
    return VI_FAIL(cx, VI_ERROR_NUMERIC, "the Gram matrix overflowed (norm = %g); rescale H or L", norm);
  return VI_OK;
}

/* step = U' remainder, as B'^-1 V'A' remainder. *is_accurate is false if cancellation spoils a residual. */
static vi_status project_once(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix remainder,
                              vi_matrix step, double *residual, bool *is_accurate) {
  VI_SCRATCH(scratch);
  const vi_matrix adjoint_product = vi_allocate_matrix(&scratch, spectrum->coordinates.rows, remainder.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_whitened_adjoint(cx, &spectrum->image, remainder, adjoint_product));
  vi_gemm(1, vi_view_transpose(spectrum->coordinates), adjoint_product, 0, step);
  vi_solve_bidiagonal(&spectrum->core, true, step);
  const double rounding =
      spectrum->core.shift > 0 ? 0 : DBL_EPSILON * spectrum->max_eigenvalue / spectrum->min_eigenvalue;
  *is_accurate = true;
  for (size_t c = 0; c < step.cols; c++) {
    const double fitted = vi_sum_squares(vi_view_columns(step, c, 1));
    residual[c] = fmax(vi_sum_squares(vi_view_columns(remainder, c, 1)) - fitted, 0);
    *is_accurate = *is_accurate && rounding * fitted <= 1e-9 * residual[c];
  }
  return VI_OK;
}

/* remainder -= A V B^-1 step, which destroys the step. */
static vi_status subtract_fit(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix step,
                              vi_matrix remainder) {
  VI_SCRATCH(scratch);
  const vi_matrix x = vi_allocate_matrix(&scratch, spectrum->coordinates.rows, step.cols);
  const vi_matrix fit = vi_allocate_matrix(&scratch, remainder.rows, step.cols);
  const vi_matrix null_coefficients =
      vi_allocate_matrix(&scratch, spectrum->form->null_image.cols, step.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_solve_bidiagonal(&spectrum->core, false, step);
  vi_gemm(1, spectrum->coordinates, step, 0, x);
  VI_TRY(vi_apply_whitened_matrix(cx, &spectrum->image, x, fit));
  vi_axpy(-1, fit, remainder);
  vi_project_out(spectrum->form->null_image, remainder, null_coefficients);
  return VI_OK;
}

/* The residual is a difference of squares. Where that cancels, iterative refinement subtracts the fit and
 * projects the remainder. A shifted core is not used at noise that small, and skips it. */
static vi_status project_panel(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix data,
                               vi_matrix rotated, double *residual) {
  bool is_accurate;
  VI_TRY(project_once(cx, spectrum, data, rotated, residual, &is_accurate));
  if (is_accurate)
    return VI_OK;
  VI_SCRATCH(scratch);
  const vi_matrix remainder = vi_clone_matrix(&scratch, data), step = vi_clone_matrix(&scratch, rotated);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (int pass = 0; pass < 3 && !is_accurate; pass++) {
    VI_TRY(subtract_fit(cx, spectrum, step, remainder));
    VI_TRY(project_once(cx, spectrum, remainder, step, residual, &is_accurate));
    vi_axpy(1, step, rotated);
  }
  return VI_OK;
}

static vi_status project_tall(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix data,
                              vi_projection *out) {
  for (size_t first = 0; first < data.cols; first += PANEL_WIDTH)
    VI_TRY(project_panel(cx, spectrum, vi_view_panel(data, first, PANEL_WIDTH),
                         vi_view_panel(out->rotated_data, first, PANEL_WIDTH),
                         out->squared_residuals + first));
  return VI_OK;
}

/* The lower triangle of A'A, from panels of A's rows. */
static vi_status form_column_gram(vi_context *cx, const vi_standard_form *form, vi_resident_matrix gram) {
  VI_SCRATCH(scratch);
  const vi_matrix buffer =
      vi_allocate_matrix(&scratch, form->cols, vi_min(get_panel_width(form), form->rows));
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_matrix mirror;
  VI_TRY(vi_allocate_mirror(cx, &scratch, gram.backend, buffer, &mirror));
  for (size_t first = 0; first < form->rows; first += buffer.cols) {
    const vi_matrix rows = vi_view_panel(buffer, 0, form->rows - first);
    const vi_matrix resident_rows = vi_view_columns(mirror, 0, rows.cols);
    VI_TRY(vi_copy_form_rows(cx, form, first, rows));
    VI_TRY(vi_upload_matrix(cx, gram.backend, rows, resident_rows, false));
    VI_TRY(gram.backend->syrk(cx, vi_view_transpose(resident_rows), first > 0, gram.matrix));
    VI_TRY(vi_report_progress(cx, "factoring", 0.4 * (double)first / (double)form->rows));
  }
  return VI_OK;
}

/* The lower triangle of M'M, or with `is_transposed` of M M', for M = `matrix` in host memory. */
static vi_status form_explicit_gram(vi_context *cx, const vi_standard_form *form, vi_matrix matrix,
                                    bool is_transposed, vi_resident_matrix gram) {
  VI_SCRATCH(scratch);
  vi_matrix mirror = form->resident.matrix;
  if (form->resident.backend != gram.backend || matrix.values != form->whitened_matrix.matrix.values)
    VI_TRY(vi_create_mirror(cx, &scratch, gram.backend, matrix, &mirror));
  return gram.backend->syrk(cx, is_transposed ? vi_view_transpose(mirror) : mirror, 0, gram.matrix);
}

/* Allocates the back end's counterpart of a Gram matrix. Its upper triangle is defined, for transfers. */
static vi_status allocate_gram(vi_context *cx, vi_pool *pool, const vi_standard_form *form,
                               vi_matrix host_gram, vi_resident_matrix *gram) {
  VI_TRY(select_backend(cx, form, host_gram.cols, &gram->backend));
  VI_TRY(vi_allocate_mirror(cx, pool, gram->backend, host_gram, &gram->matrix));
  return gram->backend->uses_host_memory ? VI_OK : gram->backend->set_zero(cx, gram->matrix);
}

vi_status vi_reduce_tall_gram(vi_context *cx, vi_bidiagonalisation *spectrum, vi_matrix matrix,
                              vi_matrix rotation) {
  VI_SCRATCH(scratch);
  const tridiagonal t = allocate_tridiagonal(&scratch, rotation.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_resident_matrix gram;
  VI_TRY(allocate_gram(cx, &scratch, spectrum->form, rotation, &gram));
  if (matrix.values)
    VI_TRY(form_explicit_gram(cx, spectrum->form, matrix, false, gram));
  else
    VI_TRY(form_column_gram(cx, spectrum->form, gram));
  VI_TRY(vi_report_progress(cx, "factoring", 0.4));
  VI_TRY(gram.backend->tridiagonalise(cx, gram.matrix, t.diagonal, t.subdiagonal, nullptr));
  VI_TRY(vi_download_matrix(cx, gram.backend, gram.matrix, rotation));
  VI_TRY(
      factor_core(cx, t, false, 1e-9, MIN_RELATIVE_GRAM_ETA / 100, &spectrum->core, &spectrum->core.shift));
  vi_set_eigenvalue_range(spectrum);
  spectrum->min_gram_eta = fmax(MIN_RELATIVE_GRAM_ETA * spectrum->max_eigenvalue, 30 * spectrum->core.shift);
  spectrum->min_accurate_eta = spectrum->core.shift > 0 ? spectrum->min_gram_eta : 0;
  spectrum->project = project_tall;
  return VI_OK;
}

vi_status vi_compute_complement_coordinates(vi_context *cx, const vi_standard_form *form, vi_matrix data,
                                            vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix rotated = vi_clone_matrix(&scratch, data);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_householder(cx, form->complement, true, rotated));
  vi_copy_matrix(vi_view_rows(rotated, form->null_image.cols, out.rows), out);
  return VI_OK;
}

static vi_status project_wide(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix data,
                              vi_projection *out) {
  VI_TRY(vi_compute_complement_coordinates(cx, spectrum->form, data, out->rotated_data));
  vi_apply_packed_householder(spectrum->packed_u, true, out->rotated_data);
  return VI_OK;
}

/* The lower triangle of A A', rotated so that its first rows and columns belong to the null image. */
static vi_status form_row_gram(vi_context *cx, const vi_standard_form *form, vi_matrix gram) {
  VI_SCRATCH(scratch);
  const vi_matrix buffer =
      vi_allocate_matrix(&scratch, form->cols, vi_min(get_panel_width(form), form->rows));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < form->rows; first += buffer.cols) {
    const vi_matrix out = vi_view_rows(vi_view_panel(gram, first, buffer.cols), first, form->rows - first);
    const vi_matrix rows = vi_view_columns(buffer, 0, out.cols);
    VI_TRY(vi_copy_form_rows(cx, form, first, rows));
    VI_TRY(vi_apply_form(cx, form, rows, out));
  }
  vi_symmetrise_from_lower(gram);
  VI_TRY(vi_apply_householder(cx, form->complement, true, gram));
  return vi_apply_householder(cx, form->complement, true, vi_view_transpose(gram));
}

/* right_vectors = A' U, by panels. The two may share memory. */
static vi_status multiply_by_adjoint(vi_context *cx, const vi_standard_form *form, vi_matrix u,
                                     vi_matrix right_vectors) {
  VI_SCRATCH(scratch);
  const size_t width = get_panel_width(form);
  const vi_matrix buffer = vi_allocate_matrix(&scratch, form->rows, vi_min(width, u.cols));
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t first = 0; first < u.cols; first += width) {
    const vi_matrix panel = vi_view_panel(buffer, 0, u.cols - first);
    vi_fill_matrix(vi_view_rows(panel, 0, form->null_image.cols), 0);
    vi_copy_matrix(vi_view_panel(u, first, width), vi_view_rows(panel, form->null_image.cols, u.rows));
    VI_TRY(vi_apply_householder(cx, form->complement, false, panel));
    VI_TRY(vi_apply_form_adjoint(cx, form, panel, vi_view_panel(right_vectors, first, width)));
    VI_TRY(vi_report_progress(cx, "factoring", 0.6 + 0.4 * (double)first / (double)u.cols));
  }
  return VI_OK;
}

/* A A' = U T U' in the complement of the null image. `u` lies in the basis, and receives U. */
static vi_status tridiagonalise_row_gram(vi_context *cx, const vi_bidiagonalisation *spectrum, vi_matrix u,
                                         tridiagonal t, double *packed) {
  VI_SCRATCH(scratch);
  const vi_standard_form *form = spectrum->form;
  const vi_matrix matrix = vi_view_form_matrix(form);
  vi_resident_matrix gram;
  VI_TRY(allocate_gram(cx, &scratch, form, u, &gram));
  if (matrix.values) {
    VI_TRY(form_explicit_gram(cx, form, matrix, true, gram));
  } else {
    VI_TRY(form_row_gram(cx, form, vi_view_rows(spectrum->basis, 0, form->rows)));
    VI_TRY(vi_upload_matrix(cx, gram.backend, u, gram.matrix, false));
  }
  vi_copy_matrix(form->null_basis, vi_view_columns(spectrum->basis, 0, form->null_image.cols));
  vi_trim_heap((double)form->cols * (double)t.size);
  VI_TRY(gram.backend->tridiagonalise(cx, gram.matrix, t.diagonal, t.subdiagonal, packed));
  return vi_download_matrix(cx, gram.backend, gram.matrix, u);
}

/* A A' = U B B' U', and V = A' U B'^-1. The Gram matrix and U both live in the memory of the basis. */
vi_status vi_reduce_wide_gram(vi_context *cx, vi_bidiagonalisation *spectrum) {
  VI_SCRATCH(scratch);
  const vi_standard_form *form = spectrum->form;
  const size_t size = spectrum->core.size, nullity = form->null_image.cols;
  const tridiagonal t = allocate_tridiagonal(&scratch, size);
  double *packed = vi_allocate_doubles(spectrum->pool, size * (size + 3) / 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, spectrum->pool));
  const vi_matrix right_vectors = vi_view_right_vectors(spectrum),
                  u = vi_view_rows(vi_view_penalised_basis(spectrum), nullity, size);
  VI_TRY(tridiagonalise_row_gram(cx, spectrum, u, t, packed));
  VI_TRY(factor_core(cx, t, true, 1e-13, DBL_EPSILON, &spectrum->core, &spectrum->ridge));
  VI_TRY(multiply_by_adjoint(cx, form, u, right_vectors));
  vi_solve_bidiagonal(&spectrum->core, false, vi_view_transpose(right_vectors));
  vi_set_eigenvalue_range(spectrum);
  spectrum->min_gram_eta = fmax(MIN_RELATIVE_GRAM_ETA * spectrum->max_eigenvalue, 1e4 * spectrum->ridge);
  spectrum->min_accurate_eta = spectrum->min_gram_eta;
  spectrum->packed_u = packed;
  spectrum->project = project_wide;
  return VI_OK;
}
