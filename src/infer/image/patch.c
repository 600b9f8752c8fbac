/* A small part of a convolution problem, on which priors are compared. */
#include "infer/image/problem.h"

#include <string.h>

/* The pixels of a patch, unless the psf needs more. */
static constexpr double PATCH_SIZE = 16'384;

static vi_extents choose_patch_extents(const vi_lattice *lattice, vi_extents margin) {
  const double side = pow(PATCH_SIZE, 1 / (double)lattice->axis_count);
  vi_extents extents;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t least = vi_max((size_t)side, 2 * margin.length[axis]);
    const size_t length = vi_find_fast_fft_length(least + margin.length[axis]) - margin.length[axis];
    extents.length[axis] = vi_min(length, lattice->image.length[axis]);
  }
  return extents;
}

/* The offset in a field of line `line` of the patch whose first pixel is `origin`. */
static size_t get_line_offset(const vi_lattice *lattice, const size_t *origin, vi_extents extents,
                              size_t line) {
  const size_t plane = origin[0] + line / extents.length[1], row = origin[1] + line % extents.length[1];
  return (plane * lattice->fft.extents.length[1] + row) * lattice->fft.stride + origin[2];
}

/* The squared differences at a lag of two pixels, on every fifth line. */
static double measure_detail(const vi_image_problem *problem, const size_t *origin, vi_extents extents) {
  double detail = 0;
  for (size_t line = 0; line < extents.length[0] * extents.length[1]; line += 5) {
    const size_t offset = get_line_offset(&problem->lattice, origin, extents, line);
    const float *data = problem->data + offset, *weight = problem->weight + offset;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 2; i < extents.length[2]; i++)
      sum += weight[i] > 0 ? (data[i] - data[i - 2]) * (data[i] - data[i - 2]) + 1e-20F : 0;
    detail += sum;
  }
  return detail;
}

/* The candidates are evenly spaced, and cover the image. */
static void find_detailed_origin(const vi_image_problem *problem, vi_extents extents, size_t *best) {
  const size_t *shape = problem->lattice.image.length;
  vi_extents counts;
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
    counts.length[axis] = (shape[axis] + extents.length[axis] - 1) / extents.length[axis];
  double max_detail = -1;
  for (size_t index = 0; index < vi_count_elements(counts); index++) {
    size_t origin[VI_MAX_AXES];
    for (size_t axis = 0, rest = index; axis < VI_MAX_AXES; rest /= counts.length[axis++])
      origin[axis] = rest % counts.length[axis] * (shape[axis] - extents.length[axis]) /
                     vi_max(counts.length[axis] - 1, 1);
    const double detail = measure_detail(problem, origin, extents);
    if (detail > max_detail)
      memcpy(best, origin, sizeof origin);
    max_detail = fmax(max_detail, detail);
  }
}

static float *crop_field(vi_pool *pool, const vi_lattice *lattice, const size_t *origin, const float *field,
                         float exterior, const vi_lattice *patch) {
  float *cropped = field ? vi_allocate_field(pool, patch) : nullptr;
  for (size_t line = 0; cropped && line < patch->fft.line_count; line++)
    for (size_t i = 0; i < patch->fft.extents.length[2]; i++)
      cropped[line * patch->fft.stride + i] = exterior;
  for (size_t line = 0; cropped && line < vi_count_image_lines(patch); line++)
    memcpy(cropped + vi_get_lattice_line(patch, line) * patch->fft.stride,
           field + get_line_offset(lattice, origin, patch->image, line),
           patch->image.length[2] * sizeof *field);
  return cropped;
}

vi_status vi_crop_detailed_patch(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                 vi_image_problem *patch) {
  const vi_lattice *lattice = &problem->lattice;
  *patch = *problem;
  if (!problem->transfer)
    return VI_OK;
  const vi_extents margin = vi_choose_margin(lattice->image, problem->psf);
  const vi_extents extents = choose_patch_extents(lattice, margin);
  size_t origin[VI_MAX_AXES] = {};
  find_detailed_origin(problem, extents, origin);
  patch->map = (vi_operator){};
  VI_TRY(vi_create_lattice(cx, pool, extents, margin, &patch->lattice));
  VI_TRY(vi_create_transfer_function(cx, pool, patch));
  patch->data = crop_field(pool, lattice, origin, problem->data, 0, &patch->lattice);
  patch->observed = crop_field(pool, lattice, origin, problem->observed, 0, &patch->lattice);
  patch->weight = crop_field(pool, lattice, origin, problem->weight, 0, &patch->lattice);
  patch->lower = crop_field(pool, lattice, origin, problem->lower, -INFINITY, &patch->lattice);
  patch->upper = crop_field(pool, lattice, origin, problem->upper, INFINITY, &patch->lattice);
  VI_TRY(vi_check_allocation(cx, pool));
  size_t observed_count = 0, used_count = 0;
  for (size_t i = 0; i < patch->data_size; i++) {
    observed_count += patch->weight[i] != 0;
    used_count += patch->weight[i] > 0;
  }
  patch->observed_count = observed_count;
  if (used_count > 0)
    vi_interpolate_missing_rows(patch);
  else
    *patch = *problem;
  return VI_OK;
}
