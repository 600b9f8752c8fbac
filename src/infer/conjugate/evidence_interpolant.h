/* Interpolation of the Tikhonov terms of a large problem in log eta. Each node costs a solve, so the nodes
 * are coarse and are added only where a method needs them. The terms are analytic within pi of the real axis,
 * so piecewise Lagrange interpolation converges quickly. */
#ifndef VI_INFER_CONJUGATE_EVIDENCE_INTERPOLANT_H
#define VI_INFER_CONJUGATE_EVIDENCE_INTERPOLANT_H

#include "engine/implicit/tikhonov_terms.h"
#include "infer/conjugate/conjugate_model.h"

/* Runs settings->method. The fit's posterior is then a mixture over eta alone, without x. Its pool owns
 * `*model`. */
vi_status vi_fit_interpolated_evidence(vi_context *cx, vi_implicit_tikhonov *white,
                                       const vi_hyperpriors *hyper, double log_scale,
                                       const vi_settings *settings, const vi_conjugate_model **model,
                                       vi_fit *fit);

#endif
