/* The registry of kernels, and the assembly of H from a kernel or a formula. */
#include "kernels/kernel.h"

#include "base/formula.h"
#include "base/simd.h"
#include "base/text.h"
#include "stats/order_statistics.h"
#include <math.h>
#include <string.h>
#include <strings.h>

static const vi_kernel *const KERNELS[] = {&vi_decay_kernel, &vi_recovery_kernel, &vi_laplace_kernel,
                                           &vi_drt_kernel,   &vi_saxs_kernel,     &vi_abel_kernel,
                                           &vi_blur_kernel,  &vi_dls_kernel,      &vi_deer_kernel,
                                           &vi_t1t2_kernel,  &vi_t2t2_kernel,     &vi_dt2_kernel};

static const vi_kernel FORMULA_KERNEL = {.name = "formula", .add_quantities = vi_add_area};

static constexpr size_t FORMULA_BATCH_SIZE = 1 << 16;

/* `text` starts with the kernel's name. */
static vi_status parse_parameter(vi_context *cx, const vi_kernel *kernel, const char *text,
                                 double *parameter) {
  const char *suffix = text + strlen(kernel->name);
  if (!kernel->parameter_name)
    return *suffix ? VI_INPUT_ERROR(cx, "the kernel %s takes no parameter", kernel->name) : VI_OK;
  if (!*suffix || !vi_parse_number(suffix + 1, parameter) || *parameter <= 0)
    return VI_INPUT_ERROR(cx, "write the kernel as %s:%s with a positive number, not '%s'", kernel->name,
                          kernel->parameter_name, text);
  return VI_OK;
}

vi_status vi_parse_kernel(vi_context *cx, const char *text, vi_kernel_spec *choice) {
  char names[200] = "";
  const size_t name_length = strcspn(text, ":");
  for (size_t i = 0; i < VI_COUNT(KERNELS); i++) {
    const vi_kernel *kernel = KERNELS[i];
    if (strlen(kernel->name) == name_length && strncasecmp(kernel->name, text, name_length) == 0) {
      *choice = (vi_kernel_spec){.kernel = kernel, .constant = 1, .t_factor = 1};
      return parse_parameter(cx, kernel, text, &choice->constant);
    }
    vi_append_formatted(names, sizeof names, "%s%s", i ? ", " : "", kernel->name);
    if (kernel->parameter_name)
      vi_append_formatted(names, sizeof names, ":%s", kernel->parameter_name);
  }
  *choice = (vi_kernel_spec){.kernel = &FORMULA_KERNEL, .formula = text};
  if (!strpbrk(text, "()+-*/^<>")) /* Text without an operator is a misspelt name, not a formula. */
    return VI_INPUT_ERROR(cx, "there is no kernel '%s'; the kernels are %s, or a formula in t and x", text,
                          names);
  return VI_OK;
}

vi_data_coordinates vi_scan_coordinates(const double *t, size_t count) {
  vi_data_coordinates points = {.t = t, .count = count, .min = INFINITY, .max = -INFINITY};
  for (size_t i = 0; i < count; i++) {
    points.min = fmin(points.min, t[i]);
    points.max = fmax(points.max, t[i]);
  }
  return points;
}

vi_status vi_sort_data(vi_context *cx, vi_pool *pool, vi_data_coordinates points, const double *data,
                       vi_matrix *sorted) {
  VI_SCRATCH(scratch);
  uint32_t *order = VI_NEW(&scratch, uint32_t, points.count);
  *sorted = vi_allocate_matrix(pool, points.count, 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_argsort(cx, points.t, points.count, order));
  sorted->rows = 0;
  for (size_t k = 0; k < points.count; k++) {
    if (isnan(data[order[k]]))
      continue;
    VI_AT(*sorted, sorted->rows, 0) = points.t[order[k]];
    VI_AT(*sorted, sorted->rows, 1) = data[order[k]];
    sorted->rows++;
  }
  return VI_OK;
}

typedef struct {
  const vi_kernel_spec *spec;
  vi_matrix variables; /* the columns t and x */
} formula_scope;

static vi_status resolve_variable(vi_context *cx, const void *user, const char *name, const double **values,
                                  size_t *stride) {
  const formula_scope *scope = user;
  for (size_t k = 0; k < VI_MAX_KERNEL_PARAMETERS; k++) {
    const vi_kernel_parameter *parameter = &scope->spec->parameters[k];
    if (parameter->name && strcmp(parameter->name, name) == 0) {
      *values = &parameter->value;
      *stride = 0;
      return VI_OK;
    }
  }
  const int column = vi_find_choice("t|x", name);
  if (column < 0)
    return VI_INPUT_ERROR(cx, "a kernel's formula may use t, x and the parameters of --start, but not '%s'",
                          name);
  *values = vi_get_column(scope->variables, (size_t)column);
  *stride = 1;
  return VI_OK;
}

/* Fills the row-major `entries` of H by the trapezoid rule. */
static vi_status fill_from_formula(vi_context *cx, const vi_kernel_spec *spec, vi_data_coordinates points,
                                   const vi_grid *grid, double *entries) {
  VI_SCRATCH(scratch);
  const size_t entry_count = points.count * grid->size;
  const vi_matrix variables = vi_allocate_matrix(&scratch, vi_min(entry_count, FORMULA_BATCH_SIZE), 2);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const formula_scope scope = {.spec = spec, .variables = variables};
  double *t = vi_get_column(variables, 0), *x = vi_get_column(variables, 1);
  for (size_t first = 0; first < entry_count; first += variables.rows) {
    const size_t count = vi_min(variables.rows, entry_count - first);
    for (size_t k = 0; k < count; k++) {
      t[k] = points.t[(first + k) / grid->size];
      x[k] = grid->position[(first + k) % grid->size];
    }
    VI_TRY(vi_evaluate_formula_text(cx, spec->formula, resolve_variable, &scope, count, entries + first));
    for (size_t k = 0; k < count; k++) {
      if (!isfinite(entries[first + k]))
        return VI_INPUT_ERROR(cx, "the kernel '%s' is not finite at t = %g, x = %g", spec->formula, t[k],
                              x[k]);
      entries[first + k] *= grid->width[(first + k) % grid->size];
    }
  }
  return VI_OK;
}

static vi_status check_domain(vi_context *cx, const vi_kernel *kernel, vi_data_coordinates points,
                              const vi_grid *grid) {
  if (kernel->requires_nonnegative_x && grid->position[0] < 0)
    return VI_INPUT_ERROR(cx, "the %s kernel needs a grid that is not negative, but it starts at %g",
                          kernel->name, grid->position[0]);
  if (kernel->requires_nonnegative_t && points.min < 0)
    return VI_INPUT_ERROR(
        cx, "the %s kernel needs t that is not negative, but one is %g; leave such rows out with --where",
        kernel->name, points.min);
  const size_t half = points.count / 2;
  if (kernel->fill_imaginary_row &&
      (points.count % 2 || memcmp(points.t, points.t + half, half * sizeof *points.t) != 0))
    return VI_INPUT_ERROR(
        cx, "the %s kernel takes the real parts and then the imaginary parts, with the same t for both",
        kernel->name);
  return VI_OK;
}

vi_status vi_build_kernel_matrix(vi_context *cx, vi_pool *pool, const vi_kernel_spec *spec,
                                 vi_data_coordinates points, const vi_grid *grid, vi_matrix *matrix) {
  const vi_kernel *kernel = spec->kernel;
  VI_TRY(check_domain(cx, kernel, points, grid));
  VI_TRY(vi_require_memory(cx, (double)points.count * (double)grid->size, "the kernel's matrix"));
  const vi_matrix transpose = vi_allocate_matrix(pool, grid->size, points.count);
  VI_TRY(vi_check_allocation(cx, pool));
  *matrix = vi_view_transpose(transpose);
  if (spec->formula)
    return fill_from_formula(cx, spec, points, grid, transpose.values);
  if (kernel->fill_matrix)
    return kernel->fill_matrix(cx, spec, points, grid, transpose);
  const size_t real_row_count = kernel->fill_imaginary_row ? points.count / 2 : points.count;
#pragma omp parallel for schedule(dynamic,                                                                   \
                                      16) if (transpose.rows * transpose.cols > VI_MIN_PARALLEL_WORK / 10)
  for (size_t i = 0; i < points.count; i++) {
    vi_kernel_row_function *fill_row = i < real_row_count ? kernel->fill_row : kernel->fill_imaginary_row;
    fill_row(spec, points.t[i], grid, vi_get_column(transpose, i));
  }
  return VI_OK;
}

vi_status vi_add_area(vi_context *cx, const vi_kernel_spec *, const vi_grid *grid, vi_quantity_list *list) {
  double *weights;
  VI_TRY(vi_add_sum(cx, list, "area", &weights));
  memcpy(weights, grid->width, grid->size * sizeof *weights);
  return VI_OK;
}

vi_status vi_add_mean(vi_context *cx, const vi_grid *grid, vi_quantity_list *list) {
  double *numerator, *denominator;
  VI_TRY(vi_add_ratio(cx, list, "mean", nullptr, &numerator, &denominator));
  for (size_t j = 0; j < grid->size; j++) {
    denominator[j] = grid->width[j];
    numerator[j] = grid->width[j] * grid->position[j];
  }
  return VI_OK;
}

double vi_normalise_area(const vi_grid *grid, const double *unknowns, vi_kernel_spec *spec) {
  const double area = vi_dot(grid->width, unknowns, grid->size);
  if (!(area > 0))
    return 1;
  spec->constant *= area;
  return 1 / area;
}

double vi_evaluate_constant_column(const vi_kernel_spec *, double, bool imaginary) {
  return imaginary ? 0 : 1;
}

void vi_convert_row_to_grid_density(const vi_grid *grid, double *row) {
  if (!grid->is_logarithmic)
    return;
  for (size_t j = 0; j < grid->size; j++)
    row[j] /= grid->position[j];
}
