/* The conditional posterior is sampled by pathwise conditioning (Matheron's rule):
 * g = g0 + amplitude K B' C^-1 (b - B A beta - B g0 - e0), where g0 and e0 are draws of the prior and the
 * noise. */
#include "infer/adaptive/matern_model.h"

#include <string.h>

static constexpr double MIN_LOG_WEIGHT = -20;

vi_status vi_allocate_deviations(vi_context *cx, vi_pool *pool, size_t deviation_count,
                                 vi_matern_model *model) {
  const size_t width = 1 + deviation_count;
  const vi_matrix matrix = model->lattice.problem->matrix;
  size_t function_count = 0;
  for (size_t kind = 0; kind < VI_PROCESS_KIND_COUNT; kind++)
    function_count = vi_max(function_count, model->lattice.bases[kind].functions.cols);
  model->coefficients = vi_allocate_matrix(pool, VI_MAX_ATOM_COUNT, width);
  model->spectral = vi_allocate_matrix(pool, function_count, width);
  model->spectral_update = vi_allocate_matrix(pool, function_count, width);
  model->residual = vi_allocate_matrix(pool, matrix.rows, width);
  model->rotated = vi_allocate_matrix(pool, matrix.rows, width);
  model->x = vi_allocate_matrix(pool, matrix.cols, width);
  model->pivots = vi_allocate_doubles(pool, matrix.rows);
  model->atoms = vi_allocate_matrix(pool, matrix.cols, VI_MAX_ATOM_COUNT);
  return vi_allocate_conditional(cx, pool, matrix.rows, &model->conditional);
}

static void select_state(vi_matern_model *model, const vi_atom_state *state) {
  for (size_t k = 0; k < state->atom_count; k++)
    vi_set_atom(&model->dictionary, state->atoms[k], state->shapes[k]);
  vi_condition_on_state(&model->lattice, &model->dictionary, state, &model->conditional);
}

size_t vi_count_deviates(const vi_matern_model *model) {
  return model->spectral.rows + model->residual.rows + model->x.rows + model->coefficients.rows;
}

/* Zeros in the first column, and normal numbers in the others. Stored ones are read from `offset` on. */
static void fill_deviates(vi_deviate_source source, size_t offset, vi_matrix a) {
  vi_fill_matrix(vi_view_columns(a, 0, 1), 0);
  for (size_t column = 1; column < a.cols; column++)
    if (source.random)
      vi_draw_normals(source.random, vi_get_column(a, column), a.rows);
    else if (source.values)
      memcpy(vi_get_column(a, column), source.values + offset, a.rows * sizeof *a.values);
}

/* Subtracts the images of the atoms, with model->coefficients times R^-T, from model->rotated, and adds them
 * to model->x.
 */
static void add_atoms(vi_matern_model *model, const vi_atom_state *state) {
  const size_t count = state->atom_count;
  const vi_matrix coefficients = vi_view_rows(model->coefficients, 0, count);
  const vi_matrix atoms = vi_view_columns(model->atoms, 0, count);
  if (count == 0)
    return;
  vi_solve_triangular(vi_view_transpose(model->conditional.root), false, coefficients);
  vi_gemm(-1, vi_view_transpose(vi_view_rows(model->conditional.rotated, 0, count)), coefficients, 1,
          model->rotated);
  vi_fill_matrix(atoms, 0);
  for (size_t k = 0; k < count; k++)
    vi_evaluate_atom(model->lattice.problem, state->shapes[k], vi_get_column(atoms, k));
  vi_gemm(1, atoms, coefficients, 1, model->x);
}

/* Adds to model->x the sines with model->spectral, and the process's conditional mean given the residuals
 * whose rotations are in model->rotated. */
static void add_process(vi_matern_model *model, const vi_atom_state *state) {
  const vi_process_member *member = model->lattice.members[state->member];
  const vi_matrix spectral = vi_view_rows(model->spectral, 0, member->function_count);
  const vi_matrix update = vi_view_rows(model->spectral_update, 0, spectral.rows);
  vi_solve_rows(member, state->amplitude, model->pivots, vi_view_transpose(model->rotated));
  vi_gemm(vi_get_amplitude(state->amplitude), member->rotation, model->rotated, 0, model->residual);
  vi_gemm(1, vi_view_transpose(vi_view_columns(member->basis->images, 0, spectral.rows)), model->residual, 0,
          update);
  for (size_t column = 0; column < spectral.cols; column++)
    for (size_t f = 0; f < spectral.rows; f++)
      vi_get_column(spectral, column)[f] += member->variance[f] * vi_get_column(update, column)[f];
  vi_gemm(1, vi_view_columns(member->basis->functions, 0, spectral.rows), spectral, 1, model->x);
  if (member->nugget > 0)
    vi_gemm(member->nugget, vi_view_transpose(model->lattice.problem->matrix), model->residual, 1, model->x);
}

void vi_draw_conditional(vi_matern_model *model, const vi_atom_state *state, vi_deviate_source source) {
  const vi_matrix matrix = model->lattice.problem->matrix;
  const vi_process_member *member = model->lattice.members[state->member];
  const double amplitude = vi_get_amplitude(state->amplitude);
  const vi_matrix spectral = vi_view_rows(model->spectral, 0, member->function_count);
  const vi_matrix coefficients = vi_view_rows(model->coefficients, 0, state->atom_count);
  select_state(model, state);
  fill_deviates(source, 0, spectral);
  for (size_t f = 0; f < spectral.rows; f++) {
    const double sd = sqrt(amplitude * member->variance[f]);
    for (size_t column = 1; column < spectral.cols; column++)
      VI_AT(spectral, f, column) *= sd;
  }
  fill_deviates(source, model->spectral.rows, model->residual);
  vi_copy_matrix(vi_as_column(model->lattice.problem->target, matrix.rows),
                 vi_view_columns(model->residual, 0, 1));
  vi_gemm(-1, vi_view_columns(member->basis->images, 0, spectral.rows), spectral, 1, model->residual);
  vi_fill_matrix(model->x, 0);
  if (member->nugget > 0) {
    fill_deviates(source, model->spectral.rows + matrix.rows, model->x);
    vi_scale_matrix(model->x, sqrt(amplitude * member->nugget));
    vi_gemm(-1, matrix, model->x, 1, model->residual);
  }
  vi_gemm(1, vi_view_transpose(member->rotation), model->residual, 0, model->rotated);
  fill_deviates(source, vi_count_deviates(model) - model->coefficients.rows, coefficients);
  vi_copy_matrix(vi_as_column(model->conditional.scores, coefficients.rows),
                 vi_view_columns(coefficients, 0, 1));
  add_atoms(model, state);
  add_process(model, state);
}

/* Column i is the mean for the target e_i. */
vi_status vi_compute_matern_gain(vi_context *cx, vi_pool *pool, vi_matern_model *model,
                                 const vi_atom_state *state, vi_matrix *gain) {
  const vi_process_member *member = model->lattice.members[state->member];
  VI_TRY(vi_allocate_deviations(cx, pool, member->rotation.rows - 1, model));
  const vi_matrix coefficients = vi_view_rows(model->coefficients, 0, state->atom_count);
  select_state(model, state);
  vi_whiten_rows(member, state->amplitude, member->rotation, model->residual);
  vi_gemm(1, vi_view_rows(model->conditional.whitened, 0, coefficients.rows),
          vi_view_transpose(model->residual), 0, coefficients);
  vi_solve_triangular(model->conditional.root, true, coefficients);
  vi_copy_matrix(vi_view_transpose(member->rotation), model->rotated);
  vi_fill_matrix(model->x, 0);
  vi_fill_matrix(model->spectral, 0);
  add_atoms(model, state);
  add_process(model, state);
  *gain = model->x;
  return VI_OK;
}

double vi_tabulate_states(const vi_matern_model *model, vi_matrix weights) {
  vi_process_member *const *members = model->lattice.members;
  const double max_log_density = members[model->start.member]->log_density[model->start.amplitude];
  double total = 0;
  vi_fill_matrix(weights, 0);
  for (size_t member = 0; member < weights.cols; member++)
    for (size_t a = 0; members[member] && a < weights.rows; a++) {
      const double log_ratio = members[member]->log_density[a] - max_log_density;
      VI_AT(weights, a, member) = log_ratio > MIN_LOG_WEIGHT ? exp(log_ratio) : 0;
      total += VI_AT(weights, a, member);
    }
  vi_scale_matrix(weights, 1 / total);
  return max_log_density + log(total);
}

/* The three terms are the passes over the atoms' weights, those over their images, and the rotations. */
double vi_count_round_operations(const vi_matern_model *model) {
  const double rank = (double)model->dictionary.images.cols;
  return (double)model->dictionary.images.rows * (3000 + 50 * rank + rank * rank / 4);
}

vi_status vi_create_matern_model(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                                 vi_matern_model *model) {
  *model = (vi_matern_model){};
  VI_TRY(vi_create_process_lattice(cx, pool, problem, &model->lattice));
  VI_TRY(vi_explore_lattice(cx, &model->lattice, &model->start.member));
  VI_TRY(vi_create_dictionary(cx, pool, problem, &model->dictionary));
  VI_TRY(vi_allocate_deviations(cx, pool, 0, model));
  model->start.amplitude = model->lattice.members[model->start.member]->best_amplitude;
  vi_draw_conditional(model, &model->start, (vi_deviate_source){});
  const double noise_variance = problem->sigma_is_fixed ? 1 : model->conditional.misfit / problem->row_count;
  /* At the lower limit a spike of average sensitivity moves the data by about 3 sigmas. */
  model->start.atom_variance =
      fmax(vi_square(vi_compute_max_abs(model->x)) / noise_variance, 10 * (double)problem->matrix.cols);
  return VI_OK;
}
