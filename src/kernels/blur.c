/* A Gaussian blur of unit area, whose sd is the parameter WIDTH:
 *
 *   k(t, x) = exp(-(x - t)^2 / (2 WIDTH^2)) / (WIDTH sqrt(2 pi)).
 *
 * It is discretised by the trapezoid rule on a grid that resolves it, and otherwise integrated exactly
 * against a piecewise linear f (product integration). */
#include "kernels/kernel.h"

#include "base/policy.h"
#include <math.h>

/* Returns zero in the far tails, where subnormal numbers would slow every product with H. */
static double evaluate_normal_density(double z) {
  return fabs(z) < 12 ? exp(-z * z / 2) / sqrt(2 * M_PI) : 0;
}

static bool is_resolved(const vi_grid *grid, double width) {
  for (size_t j = 0; j + 1 < grid->size; j++)
    if (grid->position[j + 1] - grid->position[j] > VI_BLUR_MAX_TRAPEZOID_SPACING * width)
      return false;
  return true;
}

static void fill_row_by_product_integration(double t, double width, const vi_grid *grid, double *row) {
  vi_fill_matrix(vi_as_column(row, grid->size), 0);
  for (size_t j = 0; j + 1 < grid->size; j++) {
    const double z_left = (grid->position[j] - t) / width;
    const double z_right = (grid->position[j + 1] - t) / width;
    if (z_left > 8 || z_right < -8)
      continue;
    const double mass = (erfc(-z_right * M_SQRT1_2) - erfc(-z_left * M_SQRT1_2)) / 2;
    const double first_moment = evaluate_normal_density(z_left) - evaluate_normal_density(z_right);
    const double right_weight = (first_moment - z_left * mass) / (z_right - z_left);
    row[j] += mass - right_weight;
    row[j + 1] += right_weight;
  }
  vi_convert_row_to_grid_density(grid, row);
}

static void fill_row(const vi_kernel_spec *spec, double t, const vi_grid *grid, double *row) {
  const double width = spec->constant;
  if (!is_resolved(grid, width)) {
    fill_row_by_product_integration(t, width, grid, row);
    return;
  }
  for (size_t j = 0; j < grid->size; j++)
    row[j] = grid->width[j] * evaluate_normal_density((grid->position[j] - t) / width) / width;
}

/* The data depend on f up to about three widths beyond their range. The grid has three points to a width, but
 * at most two for each datum. */
static vi_status choose_default_grid(vi_context *, const vi_kernel_spec *spec, vi_data_coordinates points,
                                     double *first, double *last, size_t *size) {
  const double width = spec->constant;
  *first = points.min - 3 * width;
  *last = points.max + 3 * width;
  const double target_size = fmin(3 * (*last - *first) / width, 2 * (double)points.count);
  *size = (size_t)fmin(fmax(round(target_size), 50), 4000);
  return VI_OK;
}

const vi_kernel vi_blur_kernel = {.name = "blur",
                                  .equation = "d(t) = ∫ f(x) exp(−(x − t)² / (2 w²)) / (w √(2π)) dx",
                                  .parameter_name = "WIDTH",
                                  .fill_row = fill_row,
                                  .choose_default_grid = choose_default_grid,
                                  .add_quantities = vi_add_area};
