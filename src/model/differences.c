#include "model/differences.h"

#include <math.h>

static bool is_periodic(const vi_differences *differences) {
  return differences->boundary_conditions[0] == VI_PERIODIC;
}

/* A reflected ghost node adds only a zero row to first differences, so they omit it. */
static bool has_ghost_node(const vi_differences *differences, size_t end) {
  if (differences->boundary_conditions[end] == VI_REFLECTING)
    return differences->order == 2;
  return differences->boundary_conditions[end] == VI_ZERO && !differences->grid->position &&
         differences->order > 0;
}

size_t vi_count_line_rows(const vi_differences *differences, size_t length) {
  const size_t padded_length = length + has_ghost_node(differences, 0) + has_ghost_node(differences, 1);
  return is_periodic(differences) ? length : padded_length - vi_min(differences->order, padded_length);
}

size_t vi_get_tap_node(const vi_differences *differences, size_t length, size_t row, size_t tap) {
  const size_t lower_padding = has_ghost_node(differences, 0);
  const size_t padded_index = row + tap;
  const bool is_below = padded_index < lower_padding;
  if (is_periodic(differences) || (!is_below && padded_index - lower_padding < length))
    return (padded_index - lower_padding) % length;
  if (differences->boundary_conditions[is_below ? 0 : 1] != VI_REFLECTING)
    return length;
  return is_below ? 0 : length - 1;
}

static bool is_fixed_at_zero(const vi_differences *differences, size_t j) {
  return differences->grid->position &&
         ((j == 0 && differences->boundary_conditions[0] == VI_ZERO) ||
          (j + 1 == differences->grid->size && differences->boundary_conditions[1] == VI_ZERO));
}

/* Returns the spacing after node i, divided by the mean spacing. The interval that closes a period has the
 * mean. */
static double get_relative_spacing(const vi_differences *differences, size_t i) {
  const vi_grid *grid = differences->grid;
  if (!grid->position || differences->ignores_spacing || i + 1 >= grid->size)
    return 1;
  const double *x = grid->coordinate;
  const double ratio = (x[i + 1] - x[i]) * (double)(grid->size - 1) / (x[grid->size - 1] - x[0]);
  return fabs(ratio - 1) < 1e-10 ? 1 : ratio;
}

/* Total variation weights a jump by the area of its face, which is the same power as a first derivative's. */
double vi_get_axis_scale(const vi_differences *differences, size_t axis) {
  return pow(vi_get_relative_cell_size(differences->grid, axis), -(double)differences->order);
}

/* The coefficients of the divided difference from node i, times the square root of its quadrature weight. */
static void compute_coefficients(const vi_differences *differences, size_t i, bool is_reflected,
                                 double *coefficients) {
  const double left = get_relative_spacing(differences, i);
  if (differences->order == 0) {
    coefficients[0] = 1;
  } else if (differences->order == 1) {
    coefficients[0] = -1 / sqrt(left);
    coefficients[1] = -coefficients[0];
  } else {
    const double right =
        is_reflected ? left : get_relative_spacing(differences, (i + 1) % differences->grid->size);
    const double scale = sqrt(2 / (left + right));
    coefficients[0] = scale / left;
    coefficients[2] = scale / right;
    coefficients[1] = -coefficients[0] - coefficients[2];
  }
}

/* Appends the rows for the line of `extent` unknowns that starts at index `origin`. */
static void append_line(const vi_differences *differences, size_t origin, size_t stride, size_t extent,
                        double scale, vi_csr_matrix *matrix) {
  for (size_t row = 0; row < vi_count_line_rows(differences, extent); row++) {
    const size_t first = vi_get_tap_node(differences, extent, row, 0);
    const size_t second = vi_get_tap_node(differences, extent, row, 1);
    double coefficients[3] = {};
    compute_coefficients(differences, differences->grid->position ? first : row, first == second,
                         coefficients);
    for (size_t tap = 0; tap <= differences->order && tap < VI_COUNT(coefficients); tap++) {
      const size_t node = vi_get_tap_node(differences, extent, row, tap);
      if (node < extent)
        vi_append_csr_entry(matrix, origin + node * stride, scale * coefficients[tap]);
    }
    vi_finish_csr_row(matrix);
  }
}

/* An axis of extent 1 is ignored, so a 1x50 grid is one-dimensional. */
static bool is_singleton_axis(const vi_grid *grid, size_t axis) {
  return grid->shape[axis] == 1 && grid->axis_count > 1;
}

vi_status vi_build_axis_differences(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                    size_t selected_axis, vi_csr_matrix *matrix) {
  const vi_grid *grid = differences->grid;
  const size_t axis_count = differences->order == 0 ? 1 : grid->axis_count;
  const size_t max_rows = axis_count * (grid->size + grid->size / 2 + 2);
  VI_TRY(vi_create_csr_matrix(cx, pool, max_rows, grid->size, max_rows * (differences->order + 1), matrix));
  for (size_t axis = 0; axis < axis_count; axis++) {
    const bool is_selected = selected_axis == VI_MAX_AXES || selected_axis == axis;
    if (differences->order > 0 && (is_singleton_axis(grid, axis) || !is_selected))
      continue;
    const size_t stride = vi_get_axis_stride(grid, axis);
    const size_t extent = grid->shape[axis];
    const double scale = vi_get_axis_scale(differences, axis);
    for (size_t plane = 0; plane < grid->size; plane += stride * extent)
      for (size_t offset = 0; offset < stride; offset++)
        append_line(differences, plane + offset, stride, extent, scale, matrix);
  }
  return VI_OK;
}

vi_status vi_build_difference_matrix(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                     vi_csr_matrix *matrix) {
  return vi_build_axis_differences(cx, pool, differences, VI_MAX_AXES, matrix);
}

size_t vi_get_axis_nullity(const vi_differences *differences, size_t axis) {
  const size_t dirichlet_count = (size_t)(differences->boundary_conditions[0] == VI_ZERO) +
                                 (differences->boundary_conditions[1] == VI_ZERO);
  if (is_singleton_axis(differences->grid, axis) || is_periodic(differences))
    return differences->order > 0;
  const bool has_reflecting_end = differences->boundary_conditions[0] == VI_REFLECTING ||
                                  differences->boundary_conditions[1] == VI_REFLECTING;
  const size_t dimension = has_reflecting_end ? vi_min(differences->order, 1) : differences->order;
  return vi_min(dimension - vi_min(dirichlet_count, dimension), differences->grid->shape[axis]);
}

/* Evaluates an axis's constant (0) or linear (1) null-space polynomial at node i. */
static double evaluate_null_polynomial(const vi_differences *differences, size_t axis, size_t polynomial,
                                       size_t i) {
  const double *x = differences->grid->coordinate;
  const size_t extent = differences->grid->shape[axis];
  const double from_start = x ? x[i] - x[0] : (double)i + 1;
  const double to_end = x ? x[extent - 1] - x[i] : (double)(extent - i);
  if (differences->boundary_conditions[0] == VI_ZERO || differences->boundary_conditions[1] == VI_ZERO)
    return differences->boundary_conditions[0] == VI_ZERO ? from_start : to_end;
  return polynomial == 0 ? 1 : from_start - to_end;
}

/* The null space of L is spanned by tensor products of the axes' polynomials. */
static vi_matrix create_null_basis(vi_pool *pool, const vi_differences *differences) {
  const vi_grid *grid = differences->grid;
  size_t count = 1;
  for (size_t axis = 0; axis < grid->axis_count; axis++)
    count *= vi_get_axis_nullity(differences, axis);
  const vi_matrix vectors = vi_allocate_matrix(pool, grid->size, count);
  if (!vectors.values || count == 0)
    return vectors;
  vi_fill_matrix(vectors, 1);
  size_t column_stride = 1;
  for (size_t axis = 0; axis < grid->axis_count; axis++) {
    const size_t stride = vi_get_axis_stride(grid, axis);
    const size_t nullity = vi_get_axis_nullity(differences, axis);
    const bool is_constant = nullity == 1 && differences->boundary_conditions[0] != VI_ZERO &&
                             differences->boundary_conditions[1] != VI_ZERO;
    for (size_t column = 0; !is_constant && column < count; column++) {
      const size_t polynomial = column / column_stride % nullity;
      for (size_t j = 0; j < grid->size; j++)
        VI_AT(vectors, j, column) *=
            evaluate_null_polynomial(differences, axis, polynomial, j / stride % grid->shape[axis]);
    }
    column_stride *= nullity;
  }
  return vectors;
}

/* Returns the k-th unknown in an ordering of small bandwidth: the longest axis varies slowest, and a periodic
 * axis is interleaved from both ends. */
static size_t get_banded_index(const vi_differences *differences, size_t longest_axis, size_t k) {
  const vi_grid *grid = differences->grid;
  size_t unknown = 0;
  for (size_t position = 1; position <= grid->axis_count; position++) {
    const size_t axis = (longest_axis + position) % grid->axis_count;
    const size_t extent = grid->shape[axis];
    const size_t digit = k % extent;
    const size_t interleaved = digit % 2 ? extent - 1 - digit / 2 : digit / 2;
    unknown += (is_periodic(differences) ? interleaved : digit) * vi_get_axis_stride(grid, axis);
    k /= extent;
  }
  return unknown;
}

vi_status vi_factorise_grid_penalty(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                    const vi_csr_matrix *matrix, vi_matrix null_vectors,
                                    vi_penalty *penalty) {
  VI_SCRATCH(scratch);
  const vi_grid *grid = differences->grid;
  size_t *permutation = VI_NEW(&scratch, size_t, grid->size);
  size_t count = 0, longest_axis = 0;
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t axis = 1; axis < grid->axis_count; axis++)
    if (grid->shape[axis] > grid->shape[longest_axis])
      longest_axis = axis;
  for (size_t k = 0; k < grid->size; k++) {
    const size_t unknown = get_banded_index(differences, longest_axis, k);
    if (!is_fixed_at_zero(differences, unknown))
      permutation[count++] = unknown;
  }
  if (count == 0)
    return VI_INPUT_ERROR(cx, "both points of the grid are held at zero; it needs more points");
  return vi_create_penalty(cx, pool, matrix, permutation, count, null_vectors, penalty);
}

vi_status vi_build_difference_penalty(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                      vi_penalty *penalty) {
  VI_SCRATCH(scratch);
  vi_csr_matrix matrix;
  VI_TRY(vi_build_difference_matrix(cx, &scratch, differences, &matrix));
  const vi_matrix vectors = create_null_basis(pool, differences);
  VI_TRY(vi_check_allocation(cx, pool));
  return vi_factorise_grid_penalty(cx, pool, differences, &matrix, vectors, penalty);
}

vi_status vi_build_difference_null_space(vi_context *cx, vi_pool *pool, const vi_differences *differences,
                                         vi_penalty *penalty) {
  const vi_matrix vectors = create_null_basis(pool, differences);
  *penalty = (vi_penalty){differences->grid->size, differences->grid->size - vectors.cols, vectors.cols,
                          vectors, .log_det = NAN};
  return vi_check_allocation(cx, pool);
}
