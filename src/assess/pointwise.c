/* The pointwise log likelihood log p(d_i | x, theta) over draws, for PSIS-LOO and WAIC; and the means of the
 * rows' latent variables. */
#include "assess/pointwise.h"

#include "stats/order_statistics.h"
#include "stats/psis.h"

static constexpr int PANEL_ROWS = 128;
static constexpr int APPROXIMATE_DRAWS = 200 * VI_DRAWS_PER_COMPONENT;
static constexpr int ROW_DRAWS = 500;

typedef struct row_pass row_pass;
struct row_pass {
  const vi_solution *solution;
  const vi_hyperparameter_values *values;
  size_t count;
  vi_matrix unknowns, errors; /* a column for each draw; one of them has no values */
  /* `residuals` holds the decorrelated residuals of some whitened rows, with a column for each draw. */
  vi_status (*visit)(vi_context *cx, const row_pass *pass, size_t first, vi_matrix residuals);
  void *out;
  const vi_noise_component *noises; /* of each draw from an approximation; else nullptr */
  vi_factor factor;
  const vi_parameters *parameters; /* of each draw */
  const double *data;              /* whitened, with the prior mean's */
};

static vi_status compute_residuals(vi_context *cx, const row_pass *pass, size_t first, vi_matrix errors) {
  VI_SCRATCH(scratch);
  const vi_standard_form *form = pass->solution->fit.posterior.spectrum->form;
  const size_t size = form->whitened_matrix.matrix.cols;
  if (pass->errors.values) {
    vi_copy_matrix(vi_view_rows(pass->errors, first, errors.rows), errors);
    return VI_OK;
  }
  const vi_matrix rows = vi_allocate_matrix(&scratch, errors.rows, form->unknown_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_copy_whitened_rows(&form->whitened_matrix, first, vi_view_columns(rows, 0, size));
  vi_copy_matrix(vi_view_rows(form->extra, first, rows.rows), vi_view_columns(rows, size, form->extra.cols));
  for (size_t draw = 0; draw < errors.cols; draw++)
    vi_copy_matrix(vi_as_column(pass->data + first, errors.rows), vi_view_columns(errors, draw, 1));
  vi_gemm(-1, rows, pass->unknowns, 1, errors);
  return VI_OK;
}

/* A panel starts one row early, because AR(1) whitening needs the previous row. */
static vi_status visit_panel(vi_context *cx, void *state, size_t panel) {
  VI_SCRATCH(scratch);
  VI_USE_THREADS(1);
  const row_pass *pass = state;
  const size_t overlap = panel > 0, first = panel * PANEL_ROWS - overlap;
  const vi_matrix residuals = vi_allocate_matrix(
      &scratch, vi_min(PANEL_ROWS + overlap, pass->solution->whitening->rows - first), pass->count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(compute_residuals(cx, pass, first, residuals));
  for (size_t draw = 0; draw < residuals.cols; draw++) {
    double errors[PANEL_ROWS + 1];
    vi_copy_matrix(vi_view_columns(residuals, draw, 1), vi_as_column(errors, residuals.rows));
    vi_decorrelate_rows(&pass->solution->fit.groups, &pass->values[draw], first, residuals.rows, errors,
                        vi_get_column(residuals, draw));
  }
  return pass->visit(cx, pass, first + overlap, vi_view_rows(residuals, overlap, residuals.rows - overlap));
}

static void use_sample(vi_sample sample, row_pass *pass) {
  pass->values = sample.values;
  pass->count = sample.unknowns.rows;
  pass->unknowns = vi_view_transpose(sample.unknowns);
}

/* Up to `max_count` of the fit's own draws. A nonlinear model's errors are already known. */
static vi_status use_fit_draws(vi_context *cx, vi_pool *pool, size_t max_count, row_pass *pass) {
  const vi_fitted_draws *fitted = pass->solution->fitted;
  vi_sample sample = *pass->solution->fit.sample;
  if (fitted) {
    const size_t stride = (fitted->errors.cols - 1) / max_count + 1;
    pass->errors = fitted->errors;
    pass->errors.col_stride *= stride;
    pass->count = pass->errors.cols /= stride;
    vi_hyperparameter_values *values = VI_NEW(pool, vi_hyperparameter_values, pass->count);
    for (size_t k = 0; values && k < pass->count; k++)
      values[k] = fitted->values[k * stride];
    pass->values = values;
    return vi_check_allocation(cx, pool);
  }
  if (sample.unknowns.rows > max_count)
    VI_TRY(vi_thin_sample(cx, pool, sample, max_count, nullptr, &sample));
  use_sample(sample, pass);
  return VI_OK;
}

static vi_status visit_rows(vi_context *cx, row_pass *pass) {
  VI_SCRATCH(scratch);
  const vi_solution *solution = pass->solution;
  const vi_standard_form *form = solution->fit.posterior.spectrum->form;
  const size_t draws = pass->count;
  const vi_matrix data = vi_allocate_zero_matrix(&scratch, form->rows, 1);
  vi_parameters *parameters = vi_allocate(&scratch, draws, sizeof *parameters);
  pass->parameters = parameters;
  pass->factor = vi_make_likelihood_factor(&solution->fit.noise, &solution->fit.groups);
  pass->data = data.values;
  VI_TRY(vi_check_allocation(cx, &scratch));
  if (solution->offset)
    VI_TRY(vi_compute_whitened_fit(cx, form, vi_as_column(solution->offset, form->unknown_count), data));
  vi_axpy(1, vi_as_column(solution->data, form->rows), data);
#pragma omp parallel for
  for (size_t first = 0; first < draws; first += VI_DRAWS_PER_COMPONENT) {
    vi_parameters current = {}; /* Consecutive draws often share its cache. */
    for (size_t draw = first; draw < vi_min(first + VI_DRAWS_PER_COMPONENT, draws); draw++) {
      vi_set_likelihood_values(&pass->factor, &pass->values[draw], &current);
      parameters[draw] = current;
    }
  }
  return vi_run_parallel_tasks(cx, (form->rows + PANEL_ROWS - 1) / PANEL_ROWS, visit_panel, pass);
}

/* The log Jacobian of the decorrelation. Consecutive rows mostly share it. */
static void compute_log_jacobians(const row_pass *pass, size_t row, double *log_jacobians) {
  for (size_t draw = 0; draw < pass->count; draw++)
    log_jacobians[draw] = vi_compute_ar1_log_diagonal(
        vi_get_row_whitening(&pass->solution->fit.groups, &pass->values[draw], 0), row);
}

/* A Gaussian marginal extends into the short tail of skewed noise, where the likelihood is tiny. So each
 * block of draws is resampled, with the weights that exchange the datum's site for its true factor. */
static void resample_draw_block(const row_pass *pass, size_t row, size_t draw, vi_matrix residuals,
                                double *log_likelihood) {
  const double precision = pass->noises[draw].precision[row], slope = pass->noises[draw].shift[row];
  double weight[VI_DRAWS_PER_COMPONENT], original[VI_DRAWS_PER_COMPONENT];
  for (size_t k = 0; k < VI_DRAWS_PER_COMPONENT; k++) {
    const double error = VI_AT(residuals, 0, k);
    weight[k] = (original[k] = log_likelihood[k]) - error * (slope - precision * error / 2);
  }
  vi_normalise_log_weights(weight, VI_DRAWS_PER_COMPONENT);
  size_t indices[VI_DRAWS_PER_COMPONENT];
  vi_resample_systematic(weight, VI_DRAWS_PER_COMPONENT, VI_DRAWS_PER_COMPONENT, indices);
  for (size_t k = 0; k < VI_DRAWS_PER_COMPONENT; k++)
    log_likelihood[k] = original[indices[k]];
}

static vi_status score_rows(vi_context *cx, const row_pass *pass, size_t first, vi_matrix residuals) {
  VI_SCRATCH(scratch);
  const vi_solution *solution = pass->solution;
  const vi_matrix density = vi_allocate_matrix(&scratch, residuals.rows, residuals.cols),
                  log_likelihoods = vi_allocate_matrix(&scratch, residuals.cols, residuals.rows);
  double *log_jacobians = vi_allocate_doubles(&scratch, residuals.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t draw = 0; draw < residuals.cols; draw++)
    pass->factor.ops->compute_log_density(
        vi_select_batch(&pass->factor, &pass->parameters[draw], first, first + residuals.rows),
        vi_get_column(residuals, draw), nullptr, vi_get_column(density, draw));
  vi_copy_matrix(vi_view_transpose(density), log_likelihoods);
  for (size_t i = 0; i < residuals.rows; i++) {
    if (i == 0 || solution->correlated || solution->fit.groups.covariate)
      compute_log_jacobians(pass, first + i, log_jacobians);
    for (size_t draw = 0; pass->noises && pass->noises->precision && draw < residuals.cols;
         draw += VI_DRAWS_PER_COMPONENT)
      resample_draw_block(pass, first + i, draw,
                          vi_view_columns(vi_view_rows(residuals, i, 1), draw, VI_DRAWS_PER_COMPONENT),
                          &VI_AT(log_likelihoods, draw, i));
    const size_t row = vi_get_source_row(solution->whitening, first + i);
    const double offset = solution->log_likelihood_offsets ? solution->log_likelihood_offsets[first + i] : 0;
    const double whitening = vi_compute_whitening_log_diagonal(solution->whitening, first + i) -
                             (solution->log_data ? solution->log_data[row] : 0);
    for (size_t draw = 0; draw < residuals.cols; draw++)
      VI_AT(log_likelihoods, draw, i) += log_jacobians[draw] + whitening + offset;
    VI_TRY(vi_compute_pointwise_elpd(cx, vi_get_column(log_likelihoods, i), residuals.cols,
                                     (vi_datum_score *)pass->out + row));
  }
  return VI_OK;
}

/* Moving each unknown onto its bounded marginal would spoil the fit, so these draws ignore the bounds. */
static vi_status draw_approximation(vi_context *cx, vi_pool *pool, uint64_t seed, row_pass *pass) {
  vi_sample sample;
  VI_TRY(vi_draw_sample(cx, pool, &pass->solution->fit.posterior, &(vi_bounds){}, pass->solution->offset,
                        seed, APPROXIMATE_DRAWS, &sample, &pass->noises));
  use_sample(sample, pass);
  return VI_OK;
}

vi_status vi_score_data(vi_context *cx, const vi_solution *solution, uint64_t seed, vi_datum_score *scores) {
  VI_SCRATCH(scratch);
  row_pass pass = {solution, .visit = score_rows, .out = scores};
  VI_TRY(solution->fit.sample ? use_fit_draws(cx, &scratch, SIZE_MAX, &pass)
                              : draw_approximation(cx, &scratch, seed, &pass));
  for (size_t k = 0; k < solution->missing_count; k++)
    scores[solution->missing[k]] = (vi_datum_score){NAN, NAN, NAN, NAN};
  return visit_rows(cx, &pass);
}

static vi_status average_rows(vi_context *, const row_pass *pass, size_t first, vi_matrix residuals) {
  const vi_residuals *diagnostics = pass->out;
  const vi_latent_ops *mixture = pass->factor.ops->mixture;
  for (size_t i = 0; i < residuals.rows; i++) {
    double z_scores[ROW_DRAWS], w = 0, z = 0;
    for (size_t draw = 0; draw < residuals.cols; draw++) {
      const vi_factor_rows row = vi_select_row(&pass->factor, &pass->parameters[draw], first + i);
      const double residual = VI_AT(residuals, i, draw);
      const vi_latent_moments latent =
          mixture ? mixture->compute_latent_means(row, residual, 0) : (vi_latent_moments){.w = 1};
      w += latent.w / (double)residuals.cols;
      z += latent.z / (double)residuals.cols;
      z_scores[draw] =
          residual / pass->factor.ops->get_scale(row, residual) - vi_get_mode(&pass->factor, row.parameters);
    }
    diagnostics->latent_w[first + i] = w;
    diagnostics->latent_z[first + i] = diagnostics->is_skewed ? z : NAN;
    if (diagnostics->is_heavy_tailed)
      diagnostics->z_score[first + i] =
          vi_compute_residual_z_score(diagnostics, first + i, vi_select_median(z_scores, residuals.cols));
  }
  return VI_OK;
}

vi_status vi_compute_sampled_row_diagnostics(vi_context *cx, vi_solution *solution) {
  VI_SCRATCH(scratch);
  row_pass pass = {solution, .visit = average_rows, .out = &solution->fit.residuals};
  VI_TRY(use_fit_draws(cx, &scratch, ROW_DRAWS, &pass));
  return visit_rows(cx, &pass);
}
