/* For each rho, the AR(1) whitening W(rho) of the basis's image D gives a small conjugate model,
 *
 *   W(rho) d = W(rho) D y + white noise. */
#include "infer/conjugate/ar1_profile.h"

#include "base/policy.h"
#include "engine/spectral/factorisation_cache.h"
#include "operator/ar1_whitening.h"
#include <math.h>

static constexpr int CANDIDATE_COUNT = 5;

typedef struct {
  const vi_conjugate_model *white_model;
  vi_matrix augmented; /* [D d] */
  const size_t *source_rows;
  double rho[CANDIDATE_COUNT];
  vi_conjugate_mode modes[CANDIDATE_COUNT];
} ar1_profile;

static vi_status fit_candidate(vi_context *cx, void *state, size_t index) {
  VI_SCRATCH(scratch);
  ar1_profile *profile = state;
  const vi_conjugate_model *white_model = profile->white_model;
  const vi_ar1_noise ar1 = {profile->rho[index], profile->source_rows};
  const size_t nullity = white_model->data.nullity;
  const size_t size = white_model->spectrum->core.size;
  const vi_matrix whitened = vi_allocate_matrix(&scratch, profile->augmented.rows, profile->augmented.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_whiten_ar1(ar1, profile->augmented, whitened);
  const vi_matrix data = vi_view_columns(whitened, nullity + size, 1);
  const vi_penalty penalty = vi_make_identity_penalty(size);
  vi_standard_form form;
  VI_TRY(vi_create_standard_form(cx, &scratch,
                                 vi_wrap_unwhitened_matrix(vi_view_columns(whitened, nullity, size)),
                                 vi_view_columns(whitened, 0, nullity), &penalty, &form));
  [[gnu::cleanup(vi_clear_factorisation_cache)]] vi_factorisation_cache solver =
      vi_create_factorisation_cache(nullptr, &form, VI_ENGINE_DENSE);
  vi_hyperpriors hyper = white_model->hyperpriors;
  hyper.lambda_count += (double)size - white_model->rank;
  const double log_scale = white_model->log_scale + vi_compute_ar1_log_det(ar1, whitened.rows);
  /* Refactorises until the factorisation is accurate well below the mode of eta. */
  for (double min_eta = INFINITY; !solver.spectrum || min_eta < solver.spectrum->min_accurate_eta;) {
    vi_projection projection;
    vi_conjugate_model model;
    VI_TRY(vi_project_data(cx, &scratch, &solver, min_eta, data, &projection));
    VI_TRY(vi_create_conjugate_model(cx, &scratch, &projection, 0, &hyper, vi_sum_squares(data), log_scale,
                                     &model));
    VI_TRY(vi_find_conjugate_mode(cx, &model, &profile->modes[index]));
    min_eta = hyper.has_weight ? profile->modes[index].eta / 10 : INFINITY;
  }
  return VI_OK;
}

static void remove_outliers(const vi_residuals *residuals, const vi_whitening *whitening, size_t *source_rows,
                            ar1_profile *profile) {
  const double threshold = vi_get_outlier_threshold(residuals->count);
  size_t inlier_count = 0;
  for (size_t i = 0; i < residuals->count; i++) {
    if (fabs(residuals->z_score[i]) > threshold)
      continue;
    vi_copy_matrix(vi_view_rows(profile->augmented, i, 1), vi_view_rows(profile->augmented, inlier_count, 1));
    source_rows[inlier_count++] = vi_get_source_row(whitening, i);
  }
  profile->augmented.rows = inlier_count;
  profile->source_rows = source_rows;
}

vi_status vi_profile_ar1(vi_context *cx, const vi_conjugate_model *white_model, const double *data,
                         const vi_whitening *whitening, const vi_residuals *residuals, double rho_estimate,
                         vi_ar1_fit *best) {
  VI_SCRATCH(scratch);
  const size_t row_count = whitening->rows;
  const size_t basis_size = white_model->spectrum->basis.cols;
  ar1_profile profile = {.white_model = white_model,
                         .augmented = vi_allocate_matrix(&scratch, row_count, basis_size + 1),
                         .source_rows = whitening->source_row,
                         .rho = {0, fmax(-0.9, fmin(rho_estimate, 0.9)), 0.5, 0.8, 0.95}};
  size_t *source_rows = vi_allocate(&scratch, residuals ? row_count : 0, sizeof *source_rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_compute_basis_image(cx, white_model->spectrum, (vi_matrix){},
                                vi_view_columns(profile.augmented, 0, basis_size)));
  vi_copy_matrix(vi_as_column(data, row_count), vi_view_columns(profile.augmented, basis_size, 1));
  *best = (vi_ar1_fit){};
  if (residuals) {
    remove_outliers(residuals, whitening, source_rows, &profile);
    if (profile.augmented.rows < white_model->data.nullity + VI_MIN_AR1_INLIERS)
      return VI_OK;
  }
  VI_TRY(vi_run_parallel_tasks(cx, CANDIDATE_COUNT, fit_candidate, &profile));
  const vi_conjugate_mode *modes = profile.modes;
  size_t argmax = 0;
  for (size_t k = 1; k < CANDIDATE_COUNT; k++)
    if (modes[k].log_evidence > modes[argmax].log_evidence)
      argmax = k;
  *best = (vi_ar1_fit){.rho = profile.rho[argmax],
                       .mode = modes[argmax],
                       .log_bayes_factor = modes[argmax].log_evidence - modes[0].log_evidence};
  return VI_OK;
}
