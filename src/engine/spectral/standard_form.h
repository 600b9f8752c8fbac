/* Transformation to standard form: b = R H x + R E z + white noise, with the penalty |L x|^2, becomes
 * b = A y + white noise, with the penalty |y|^2.
 *
 * "All unknowns" are x followed by the extra coefficients z. The unpenalised directions, L's null space and
 * z, are fitted exactly and projected out: A = (I - Q Q') R H T, where Q spans their image. */
#ifndef VI_ENGINE_SPECTRAL_STANDARD_FORM_H
#define VI_ENGINE_SPECTRAL_STANDARD_FORM_H

#include "backend/device.h"
#include "base/factorisation.h"
#include "operator/penalty.h"
#include "operator/whitened_matrix.h"

typedef struct {
  vi_whitened_matrix whitened_matrix; /* R H */
  vi_matrix extra;                    /* R E */
  const vi_penalty *penalty;
  size_t rows, cols;      /* of A */
  size_t unknown_count;   /* the number of all unknowns */
  vi_matrix null_image;   /* Q */
  vi_matrix null_basis;   /* the unknowns whose image is Q */
  vi_matrix coupling;     /* (R H T)' Q */
  double null_log_det;    /* of the map from the unpenalised unknowns to Q's coordinates */
  size_t rank_deficiency; /* the number of unpenalised directions with a zero image; null_basis is orthogonal
                             to them */
  vi_householder_product complement; /* where A is wide: a rotation whose first columns span Q */
  vi_device device;
  vi_resident_matrix resident; /* R H on the accelerator; or without values */
} vi_standard_form;

vi_status vi_create_standard_form(vi_context *cx, vi_pool *pool, vi_whitened_matrix op, vi_matrix extra,
                                  const vi_penalty *penalty, vi_standard_form *form);

/* Copies R H to the device's accelerator, if it has one, where products with A then run. */
vi_status vi_upload_form(vi_context *cx, vi_pool *pool, vi_device device, vi_standard_form *form);

/* The dimension of the data that remain once Q is projected out. */
static inline size_t vi_count_free_rows(const vi_standard_form *form) {
  return form->rows - form->null_image.cols;
}

/* A as a view, where it is H itself; otherwise a matrix without values. */
vi_matrix vi_view_form_matrix(const vi_standard_form *form);

/* out = the last out.rows rows of A y. */
vi_status vi_apply_form(vi_context *cx, const vi_standard_form *form, vi_matrix y, vi_matrix out);

/* out = A' b. */
vi_status vi_apply_form_adjoint(vi_context *cx, const vi_standard_form *form, vi_matrix b, vi_matrix out);

/* Column j of out = row first + j of A. */
vi_status vi_copy_form_rows(vi_context *cx, const vi_standard_form *form, size_t first, vi_matrix out);

/* The back-transformation from y to all unknowns, with the unpenalised ones refitted; and its adjoint.
 * y and x may share memory. */
vi_status vi_back_transform(vi_context *cx, const vi_standard_form *form, vi_matrix y, vi_matrix x);
void vi_apply_back_transform_adjoint(const vi_standard_form *form, vi_matrix x, vi_matrix y,
                                     vi_matrix null_part);

/* The variance of each back-transformed unknown for a standard normal y, and the magnitude of the terms that
 * were summed for it, which bounds its rounding error. */
vi_status vi_compute_prior_variances(vi_context *cx, const vi_standard_form *form, double *variance,
                                     double *magnitude);

/* The whitened data that x predicts, with its extra columns' coefficients last. */
vi_status vi_compute_whitened_fit(vi_context *cx, const vi_standard_form *form, vi_matrix x, vi_matrix out);

#endif
