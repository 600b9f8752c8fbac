/* P spans the images of cosine modes whose frequencies are log-uniform along each axis, so that the sketch
 * measures the spectrum of x at every scale. */
#include "infer/field/sketch.h"

#include "base/factorisation.h"
#include "model/prior/matern.h"
#include "stats/random.h"

static constexpr size_t PANEL_WIDTH = 16;
static constexpr size_t MAX_ATTEMPTS_PER_MODE = 50;

static double draw_frequency(vi_random *random, double mode_count) {
  return fmin(floor(pow(mode_count + 1, vi_draw_uniform(random))), mode_count) - 1;
}

/* Leaves the remaining columns zero if the grid has too few modes. */
static vi_status fill_grid_modes(vi_context *cx, const vi_grid *grid, vi_matrix modes) {
  VI_SCRATCH(scratch);
  bool *is_used = VI_NEW(&scratch, bool, grid->size);
  vi_transform transform;
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_create_transform(cx, &scratch, VI_TRANSFORM_COSINE,
                             vi_make_extents(grid->axis_count, grid->shape), &transform));
  vi_random random = {.family = VI_STREAM_SKETCH};
  size_t count = 0;
  for (size_t attempt = 0; attempt < MAX_ATTEMPTS_PER_MODE * modes.cols && count < modes.cols; attempt++) {
    size_t index = 0;
    for (size_t axis = 0; axis < grid->axis_count; axis++)
      index = index * grid->shape[axis] + (size_t)draw_frequency(&random, (double)grid->shape[axis]);
    if (is_used[index])
      continue;
    is_used[index] = true;
    double *mode = vi_get_column(modes, count++);
    mode[index] = 1;
    VI_TRY(vi_apply_transform(cx, &transform, true, mode, mode));
  }
  return VI_OK;
}

/* Plane waves with random directions and phases. */
static void fill_node_modes(vi_matrix nodes, vi_matrix modes) {
  vi_random random = {.family = VI_STREAM_SKETCH};
  const double diameter = vi_compute_node_diameter(nodes);
  const double mode_count = pow((double)nodes.rows, 1 / (double)nodes.cols);
  for (size_t k = 0; k < modes.cols; k++) {
    const double wavenumber = M_PI * pow(mode_count, vi_draw_uniform(&random)) / diameter;
    const double phase = 2 * M_PI * vi_draw_uniform(&random);
    double direction[VI_MAX_AXES];
    vi_draw_normals(&random, direction, nodes.cols);
    for (size_t j = 0; j < nodes.rows; j++) {
      double distance = 0;
      for (size_t axis = 0; axis < nodes.cols; axis++)
        distance += direction[axis] * (VI_AT(nodes, j, axis) - VI_AT(nodes, 0, axis));
      VI_AT(modes, j, k) = cos(phase + wavenumber * distance);
    }
  }
}

static void weight_rows(const vi_field_problem *problem, vi_matrix rows, vi_matrix out) {
  vi_whiten_ar1(problem->correlation, rows, out);
  vi_scale_rows(out, problem->row_scale);
}

static vi_status apply_forward(vi_context *cx, const vi_field_problem *problem, vi_matrix x, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_matrix image = vi_allocate_matrix(&scratch, problem->map.rows, x.cols);
  const vi_matrix whitened = vi_allocate_matrix(&scratch, out.rows, x.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_apply_operator(cx, &problem->map, x, image));
  vi_whiten(&problem->whitening, image, 0, whitened);
  weight_rows(problem, whitened, out);
  return VI_OK;
}

/* It overwrites y. */
static vi_status apply_adjoint(vi_context *cx, const vi_field_problem *problem, vi_matrix y, vi_matrix out) {
  VI_SCRATCH(scratch);
  const vi_operator *map = &problem->map;
  const vi_matrix rows = vi_allocate_matrix(&scratch, map->rows, y.cols);
  double *workspace = vi_allocate_doubles(&scratch, map->workspace_size * y.cols);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_scale_rows(y, problem->row_scale);
  vi_whiten_ar1_adjoint(problem->correlation, y);
  vi_whiten_adjoint(&problem->whitening, y, rows);
  vi_fill_matrix(out, 0);
  return map->ops->add_adjoint_product(cx, map, 1, rows, out, workspace);
}

/* `modes` is a workspace of zeros. */
static vi_status fill_mode_images(vi_context *cx, const vi_field_problem *problem, vi_matrix modes,
                                  vi_matrix images) {
  if (problem->grid->nodes.values)
    fill_node_modes(problem->grid->nodes, modes);
  else
    VI_TRY(fill_grid_modes(cx, problem->grid, modes));
  for (size_t first = 0; first < modes.cols; first += PANEL_WIDTH)
    VI_TRY(apply_forward(cx, problem, vi_view_panel(modes, first, PANEL_WIDTH),
                         vi_view_panel(images, first, PANEL_WIDTH)));
  return VI_OK;
}

vi_status vi_create_field_sketch(vi_context *cx, vi_pool *pool, const vi_field_problem *problem,
                                 size_t max_direction_count, vi_field_sketch *sketch) {
  VI_SCRATCH(scratch);
  const size_t row_count = problem->whitening.rows;
  const size_t extra_count = vi_min(problem->extra.cols, row_count);
  const size_t count = vi_min(row_count - extra_count, max_direction_count);
  const vi_matrix basis = vi_allocate_zero_matrix(&scratch, row_count, extra_count + count);
  const vi_matrix weighted_data = vi_allocate_matrix(&scratch, row_count, 1);
  const vi_matrix adjoint = vi_allocate_zero_matrix(pool, problem->map.cols, count);
  double *data = vi_allocate_doubles(pool, count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  *sketch = (vi_field_sketch){.adjoint = adjoint, .data = data};
  const vi_matrix directions = vi_view_columns(basis, extra_count, count);
  weight_rows(problem, vi_view_columns(problem->extra, 0, extra_count),
              vi_view_columns(basis, 0, extra_count));
  /* Householder's QR completes columns of zeros to an orthonormal basis. */
  if (basis.cols < row_count)
    VI_TRY(fill_mode_images(cx, problem, adjoint, directions));
  VI_TRY(vi_orthonormalise(cx, basis, (vi_matrix){}));
  weight_rows(problem, vi_as_column(problem->data, row_count), weighted_data);
  if (problem->row_shift)
    vi_axpy(-1, vi_as_column(problem->row_shift, row_count), weighted_data);
  vi_gemm(1, vi_view_transpose(directions), weighted_data, 0, vi_as_column(data, count));
  for (size_t first = 0; first < count; first += PANEL_WIDTH)
    VI_TRY(apply_adjoint(cx, problem, vi_view_panel(directions, first, PANEL_WIDTH),
                         vi_view_panel(adjoint, first, PANEL_WIDTH)));
  return VI_OK;
}
