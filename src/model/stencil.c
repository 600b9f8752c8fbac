/* Along one axis, the rows of L apply the stencil (-1, 1) or (1, -2, 1). L'L is the Kronecker sum of the
 * axes' matrices, so each of its eigenvalues is a sum of one eigenvalue for each axis. */
#include "model/stencil.h"

#include "base/banded_cholesky.h"
#include "base/simd.h"
#include <math.h>

static constexpr int BLOCK_SIZE = 4096;

/* Three taps, each with one interior segment and up to four boundary segments. */
static constexpr int MAX_SEGMENTS = 15;

/* A constant diagonal of L within a slab: L[row + i][node + i] = coefficient for i < length. */
typedef struct {
  double coefficient;
  size_t row, node, length;
} diagonal_segment;

typedef struct {
  vi_axis_view view;
  size_t rows; /* of L in one slab */
  diagonal_segment segments[MAX_SEGMENTS];
  size_t segment_count;
} axis_plan;

static vi_extents get_extents(const vi_differences *differences) {
  return vi_make_extents(differences->grid->axis_count, differences->grid->shape);
}

/* An axis of extent 1 has no rows, unless it is the only axis. */
static bool has_rows(const vi_differences *differences, size_t axis) {
  return get_extents(differences).length[axis] > 1 ||
         (differences->grid->axis_count == 1 && axis + 1 == VI_MAX_AXES);
}

/* `axis` counts among the padded extents. */
static double get_padded_axis_scale(const vi_differences *differences, size_t axis) {
  const size_t padding = VI_MAX_AXES - differences->grid->axis_count;
  return axis < padding ? 1 : vi_get_axis_scale(differences, axis - padding);
}

/* For each tap, the interior rows form one segment, and each of the two rows at either end has its own. */
static axis_plan plan_axis(const vi_differences *differences, size_t axis) {
  static const double COEFFICIENTS[][3] = {{-1, 1}, {1, -2, 1}};
  axis_plan plan = {.view = vi_view_along_axis(get_extents(differences), axis)};
  const size_t length = plan.view.length;
  const size_t stride = plan.view.stride;
  const size_t row_count = has_rows(differences, axis) ? vi_count_line_rows(differences, length) : 0;
  const double scale = get_padded_axis_scale(differences, axis);
  plan.rows = row_count * stride;
  for (size_t tap = 0; tap <= differences->order && tap < 3; tap++)
    for (size_t row = 0; row < row_count;) {
      const size_t node = vi_get_tap_node(differences, length, row, tap);
      const bool is_interior = row >= 2 && row + 3 < row_count;
      const size_t span = is_interior ? row_count - 2 - row : 1;
      if (node < length)
        plan.segments[plan.segment_count++] =
            (diagonal_segment){.coefficient = scale * COEFFICIENTS[differences->order == 2][tap],
                               .row = row * stride,
                               .node = node * stride,
                               .length = span * stride};
      row += span;
    }
  return plan;
}

/* Computes one block of a slab of output = factor L input, or of output += factor L' input. */
VI_VECTORISED static void apply_block(const axis_plan *plan, bool is_adjoint, double factor, size_t block,
                                      const double *input, double *output) {
  const size_t node_count = plan->view.length * plan->view.stride;
  const size_t input_size = is_adjoint ? plan->rows : node_count;
  const size_t output_size = is_adjoint ? node_count : plan->rows;
  const size_t blocks_per_slab = (output_size + BLOCK_SIZE - 1) / BLOCK_SIZE;
  const size_t slab = block / blocks_per_slab;
  const size_t first = block % blocks_per_slab * BLOCK_SIZE;
  const size_t end = vi_min(first + BLOCK_SIZE, output_size);
  const double *restrict source = input + slab * input_size;
  double *restrict destination = output + slab * output_size;
  for (size_t i = first; !is_adjoint && i < end; i++)
    destination[i] = 0;
  for (size_t k = 0; k < plan->segment_count; k++) {
    const diagonal_segment *segment = &plan->segments[k];
    const size_t output_start = is_adjoint ? segment->node : segment->row;
    const size_t input_start = is_adjoint ? segment->row : segment->node;
    const size_t shift = input_start - output_start; /* It may wrap around. */
    const size_t segment_end = vi_min(end, output_start + segment->length);
    const double coefficient = factor * segment->coefficient;
    for (size_t i = vi_max(first, output_start); i < segment_end; i++)
      destination[i] += coefficient * source[i + shift];
  }
}

static void apply_all_axes(const vi_differences *differences, bool is_adjoint, double factor, vi_matrix x,
                           vi_matrix rows) {
  size_t first_row = 0;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const axis_plan plan = plan_axis(differences, axis);
    const size_t output_size = is_adjoint && plan.rows ? plan.view.length * plan.view.stride : plan.rows;
    const size_t block_count = plan.view.slab_count * ((output_size + BLOCK_SIZE - 1) / BLOCK_SIZE);
    for (size_t j = 0; j < x.cols; j++) {
      double *axis_rows = vi_get_column(rows, j) + first_row;
      const double *input = is_adjoint ? axis_rows : vi_get_column(x, j);
      double *output = is_adjoint ? vi_get_column(x, j) : axis_rows;
      VI_PARALLEL_FOR(2 * x.rows, block, block_count, 1,
                      apply_block(&plan, is_adjoint, factor, block, input, output));
    }
    first_row += plan.view.slab_count * plan.rows;
  }
}

static vi_status apply_forward(vi_context *, const vi_operator *map, vi_matrix x, vi_matrix output,
                               double *) {
  apply_all_axes(map->state, false, 1, x, output);
  return VI_OK;
}

static vi_status add_adjoint_product(vi_context *, const vi_operator *map, double factor, vi_matrix y,
                                     vi_matrix output, double *) {
  apply_all_axes(map->state, true, factor, output, y);
  return VI_OK;
}

/* The rows are in the operator's order. */
static vi_status convert_to_sparse(vi_context *cx, vi_pool *pool, const vi_operator *map,
                                   vi_csr_matrix *entries) {
  VI_TRY(vi_create_csr_matrix(cx, pool, map->rows, map->cols, 3 * map->rows, entries));
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const axis_plan plan = plan_axis(map->state, axis);
    for (size_t k = 0; k < plan.view.slab_count * plan.rows; k++) {
      const size_t row = k % plan.rows;
      const size_t slab_start = k / plan.rows * plan.view.length * plan.view.stride;
      for (size_t index = 0; index < plan.segment_count; index++) {
        const diagonal_segment *segment = &plan.segments[index];
        if (row >= segment->row && row - segment->row < segment->length)
          vi_append_csr_entry(entries, slab_start + segment->node + row - segment->row, segment->coefficient);
      }
      vi_finish_csr_row(entries);
    }
  }
  return VI_OK;
}

bool vi_is_stencil_diagonal(const vi_differences *differences, const vi_transform *basis) {
  if (differences->order == 0)
    return true;
  if (vi_is_periodic_transform(basis))
    return differences->boundary_conditions[0] == VI_PERIODIC;
  for (size_t end = 0; end < 2; end++)
    if (differences->boundary_conditions[end] != VI_REFLECTING &&
        (differences->boundary_conditions[end] != VI_FREE || differences->order == 2))
      return false;
  return basis->kind == VI_TRANSFORM_COSINE;
}

/* The eigenvalue of one axis's L'L at this angular frequency. */
static double compute_symbol(const vi_differences *differences, double angle) {
  return pow(2 * sin(angle / 2), 2 * (double)differences->order);
}

/* Fills the eigenvalues of L'L for one line along the last axis. */
static void sum_axis_eigenvalues(vi_extents extents, size_t line, double *const *axis_eigenvalues,
                                 double *sums) {
  const size_t middle_extent = vi_max(extents.length[1], 1);
  const double outer_sum =
      axis_eigenvalues[0][line / middle_extent] + axis_eigenvalues[1][line % middle_extent];
  for (size_t k = 0; k < extents.length[2]; k++)
    sums[k] = outer_sum + axis_eigenvalues[2][k];
}

/* The diagonal of L'L in the basis, which holds its eigenvalues if the basis matches the boundary
 * conditions. */
vi_status vi_compute_stencil_diagonal(vi_context *cx, const vi_differences *differences, size_t selected_axis,
                                      const vi_transform *basis, double *diagonal) {
  VI_SCRATCH(scratch);
  /* Each Dirichlet end adds the square of its end node to the penalty. */
  const double dirichlet_count =
      (differences->boundary_conditions[0] == VI_ZERO) + (differences->boundary_conditions[1] == VI_ZERO);
  const vi_extents extents = basis->extents;
  double *axis_eigenvalues[VI_MAX_AXES];
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    axis_eigenvalues[axis] = VI_NEW(&scratch, double, extents.length[axis]);
    VI_TRY(vi_check_allocation(cx, &scratch));
    const bool is_selected =
        selected_axis == VI_MAX_AXES || axis + differences->grid->axis_count == selected_axis + VI_MAX_AXES;
    const double squared_scale = vi_square(get_padded_axis_scale(differences, axis));
    for (size_t k = 0; is_selected && k < extents.length[axis] && extents.length[axis] > 1; k++) {
      const double angle = vi_get_angular_frequency(basis, axis, k);
      const double boundary_term =
          dirichlet_count * (k ? 2 : 1) * vi_square(cos(angle / 2)) / (double)extents.length[axis];
      axis_eigenvalues[axis][k] = squared_scale * (compute_symbol(differences, angle) + boundary_term);
    }
  }
  VI_PARALLEL_FOR(basis->size, line, extents.length[0] * extents.length[1], 1,
                  sum_axis_eigenvalues(extents, line, axis_eigenvalues, diagonal + line * extents.length[2]));
  return VI_OK;
}

static vi_status compute_transform_diagonal(vi_context *cx, const vi_operator *map, const vi_transform *basis,
                                            double *diagonal) {
  return vi_compute_stencil_diagonal(cx, map->state, VI_MAX_AXES, basis, diagonal);
}

vi_operator vi_make_stencil_operator(const vi_differences *differences) {
  static const vi_operator_ops OPS = {apply_forward, add_adjoint_product, convert_to_sparse,
                                      compute_transform_diagonal};
  vi_operator map = {.ops = &OPS, .cols = differences->grid->size, .state = differences};
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const axis_plan plan = plan_axis(differences, axis);
    map.rows += plan.view.slab_count * plan.rows;
  }
  return map;
}

bool vi_has_fourier_modes(const vi_differences *differences) {
  for (size_t end = 0; end < 2; end++)
    if (differences->boundary_conditions[end] == VI_ZERO ||
        (differences->boundary_conditions[end] == VI_FREE && differences->order == 2))
      return false;
  return true;
}

vi_status vi_compute_line_eigenvalues(vi_context *cx, const vi_differences *differences, size_t length,
                                      double *values) {
  VI_SCRATCH(scratch);
  const vi_grid line = vi_make_index_grid(length);
  vi_differences line_differences = *differences;
  vi_csr_matrix rows;
  line_differences.grid = &line;
  const double max_angle = differences->boundary_conditions[0] == VI_PERIODIC ? 2 * M_PI : M_PI;
  for (size_t k = 0; k < length; k++)
    values[k] = compute_symbol(differences, max_angle * (double)k / (double)length);
  if (vi_has_fourier_modes(differences))
    return VI_OK;
  const vi_matrix band = vi_create_banded_matrix(&scratch, length, differences->order);
  VI_TRY(vi_build_difference_matrix(cx, &scratch, &line_differences, &rows));
  for (size_t i = 0; i < rows.rows; i++)
    for (size_t a = rows.row_start[i]; a < rows.row_start[i + 1]; a++)
      for (size_t b = rows.row_start[i]; b < rows.row_start[i + 1]; b++)
        if (rows.column[a] >= rows.column[b])
          VI_AT(band, rows.column[a] - rows.column[b], rows.column[b]) += rows.value[a] * rows.value[b];
  VI_TRY(vi_compute_banded_eigenvalues(cx, band, values));
  vi_fill_matrix(vi_as_column(values, vi_get_axis_nullity(&line_differences, 0)), 0);
  return VI_OK;
}

vi_status vi_compute_stencil_log_det(vi_context *cx, const vi_differences *differences, double *log_det) {
  VI_SCRATCH(scratch);
  const vi_extents extents = get_extents(differences);
  if (vi_max(extents.length[0], vi_max(extents.length[1], extents.length[2])) ==
      differences->grid->size) { /* In 1-D the banded factorisation is cheap. */
    vi_penalty penalty;
    VI_TRY(vi_build_difference_penalty(cx, &scratch, differences, &penalty));
    *log_det = penalty.log_det;
    return VI_OK;
  }
  double *axis_eigenvalues[VI_MAX_AXES];
  double *sums = vi_allocate_doubles(&scratch, extents.length[2]);
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    axis_eigenvalues[axis] = VI_NEW(&scratch, double, extents.length[axis]);
    VI_TRY(vi_check_allocation(cx, &scratch));
    if (extents.length[axis] > 1)
      VI_TRY(vi_compute_line_eigenvalues(cx, differences, extents.length[axis], axis_eigenvalues[axis]));
    vi_scale_matrix(vi_as_column(axis_eigenvalues[axis], extents.length[axis]),
                    vi_square(get_padded_axis_scale(differences, axis)));
  }
  *log_det = 0;
  for (size_t line = 0; line < extents.length[0] * extents.length[1]; line++) {
    sum_axis_eigenvalues(extents, line, axis_eigenvalues, sums);
    for (size_t k = 0; k < extents.length[2]; k++)
      *log_det += sums[k] > 0 ? log(sums[k]) / 2 : 0;
  }
  return VI_OK;
}
