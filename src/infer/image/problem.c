#include "infer/image/problem.h"

#include "stats/order_statistics.h"
#include "stats/random.h"

/* The exterior pixels that keep the opposite edges of the image from constraining each other. */
static constexpr size_t EDGE_SEPARATION = 6;

/* The fraction of the psf's mass that may wrap around the lattice. */
static constexpr double MAX_WRAPPED_MASS = 1e-3;

static constexpr vi_units UNIT_SCALE = {.scale = 1};

/* The span of the psf along an axis, without its negligible tails. */
static size_t measure_psf_span(vi_filter psf, size_t axis, double mass) {
  const vi_axis_view view = vi_view_along_axis(psf.extents, axis);
  size_t span = view.length;
  for (size_t side = 0; side < 2; side++) {
    double tail = 0;
    for (size_t k = 0; k < view.length / 2 && tail <= MAX_WRAPPED_MASS * mass; k++) {
      const size_t index = side ? view.length - 1 - k : k;
      for (size_t slab = 0; slab < view.slab_count; slab++)
        for (size_t i = 0; i < view.stride; i++)
          tail += fabs(psf.taps[(slab * view.length + index) * view.stride + i]);
      span -= tail <= MAX_WRAPPED_MASS * mass;
    }
  }
  return vi_max(span, 1);
}

vi_extents vi_choose_margin(vi_extents image, vi_filter psf) {
  vi_extents margin = {};
  for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
    const size_t reach = psf.taps ? measure_psf_span(psf, axis, vi_sum_filter(psf).mass) - 1 : 0;
    margin.length[axis] = reach + (image.length[axis] > 1 ? EDGE_SEPARATION : 0);
  }
  return margin;
}

vi_status vi_create_transfer_function(vi_context *cx, vi_pool *pool, vi_image_problem *problem) {
  const vi_real_fft *fft = &problem->lattice.fft;
  const size_t *shape = problem->psf.extents.length, *length = fft->extents.length;
  float *transfer = problem->transfer = vi_allocate_field(pool, &problem->lattice);
  problem->power = vi_allocate_multiplier(pool, &problem->lattice);
  VI_TRY(vi_check_allocation(cx, pool));
  problem->row_count = vi_count_elements(problem->lattice.image);
  problem->data_size = fft->size;
  problem->mean_power =
      vi_dot(problem->psf.taps, problem->psf.taps, vi_count_elements(problem->psf.extents)) /
      vi_square(problem->map_norm);
  for (size_t tap = 0; tap < vi_count_elements(problem->psf.extents); tap++) {
    size_t index[] = {tap / shape[2] / shape[1], tap / shape[2] % shape[1], tap % shape[2]};
    for (size_t axis = 0; axis < VI_MAX_AXES; axis++)
      index[axis] = vi_wrap_index((ptrdiff_t)index[axis] - (ptrdiff_t)(shape[axis] / 2), length[axis], true);
    transfer[(index[0] * length[1] + index[1]) * fft->stride + index[2]] +=
        (float)(problem->psf.taps[tap] / problem->map_norm);
  }
  vi_apply_real_fft(fft, transfer);
  VI_FOR_EACH(k, fft->size / 2,
              problem->power[k] =
                  transfer[2 * k] * transfer[2 * k] + transfer[2 * k + 1] * transfer[2 * k + 1]);
  return VI_OK;
}

/* Moves the centre of `response` to the origin of a field, under a triangular window. */
static void window_impulse_response(const vi_lattice *lattice, const double *response, double factor,
                                    float *field) {
  const size_t *shape = lattice->image.length, *length = lattice->fft.extents.length;
  for (size_t pixel = 0; pixel < vi_count_elements(lattice->image); pixel++) {
    size_t index[] = {pixel / shape[2] / shape[1], pixel / shape[2] % shape[1], pixel % shape[2]};
    double window = factor;
    for (size_t axis = 0; axis < VI_MAX_AXES; axis++) {
      const ptrdiff_t lag = (ptrdiff_t)index[axis] - (ptrdiff_t)(shape[axis] / 2);
      window *= 1 - 2 * fabs((double)lag) / (double)shape[axis];
      index[axis] = vi_wrap_index(lag, length[axis], true);
    }
    field[(index[0] * length[1] + index[1]) * lattice->fft.stride + index[2]] =
        (float)(window * response[pixel]);
  }
}

/* H'H is nearly shift-invariant in tomography, so its response to a central impulse gives its spectrum.
 * Scales H so that the mean of that Gram matrix's diagonal is 1. */
static vi_status estimate_power_spectrum(vi_context *cx, vi_pool *pool, vi_image_problem *problem) {
  VI_SCRATCH(scratch);
  const vi_lattice *lattice = &problem->lattice;
  const vi_operator *map = &problem->map;
  const size_t *shape = lattice->image.length;
  const vi_map_workspace work = vi_allocate_map_workspace(&scratch, problem);
  float *field = vi_allocate_field(&scratch, lattice);
  VI_TRY(vi_check_allocation(cx, &scratch));
  problem->power = vi_allocate_multiplier(pool, lattice);
  VI_TRY(vi_check_allocation(cx, pool));
  problem->row_count = problem->data_size = map->rows;
  vi_draw_rademacher((vi_random){.family = VI_STREAM_PROBES}, 0, work.unknowns.values, map->cols);
  VI_TRY(map->ops->apply(cx, map, work.unknowns, work.rows, work.operator_workspace));
  const double mean_diagonal = vi_dot(work.rows.values, work.rows.values, map->rows) / (double)map->cols;
  if (!(mean_diagonal > 0))
    return VI_INPUT_ERROR(cx, "H is all zeros");
  problem->map_norm = sqrt(mean_diagonal);
  problem->mean_power = 1;
  const size_t centre = (shape[0] / 2 * shape[1] + shape[1] / 2) * shape[2] + shape[2] / 2;
  vi_fill_matrix(work.unknowns, 0);
  work.unknowns.values[centre] = 1;
  VI_TRY(map->ops->apply(cx, map, work.unknowns, work.rows, work.operator_workspace));
  work.unknowns.values[centre] = 0;
  VI_TRY(map->ops->add_adjoint_product(cx, map, 1, work.rows, work.unknowns, work.operator_workspace));
  work.unknowns.values[centre] = fmax(work.unknowns.values[centre], mean_diagonal / 2);
  window_impulse_response(lattice, work.unknowns.values, 1 / mean_diagonal, field);
  vi_apply_real_fft(&lattice->fft, field);
  VI_FOR_EACH(k, lattice->fft.size / 2, problem->power[k] = vi_maxf(fabsf(field[2 * k]), 1e-4F));
  return VI_OK;
}

void vi_embed_rows(const vi_image_problem *problem, const double *values, vi_units units, float exterior,
                   float *rows) {
  if (problem->transfer)
    vi_embed_image(&problem->lattice, values, units, exterior, rows);
  else
    VI_FOR_EACH(i, problem->row_count, rows[i] = (float)((values[i] - units.offset) / units.scale));
}

void vi_extract_rows(const vi_image_problem *problem, const float *rows, vi_units units, double *values) {
  if (problem->transfer)
    vi_extract_image(&problem->lattice, rows, units, values);
  else
    VI_FOR_EACH(i, problem->row_count, values[i] = units.offset + units.scale * rows[i]);
}

/* `values` holds `count` consecutive items of `width` floats, in a cycle. An item is missing if its first
 * value is NaN. */
static void interpolate_items(float *values, size_t count, size_t width) {
  size_t start = 0;
  while (start < count && isnan(values[start * width]))
    start++;
  size_t previous = start;
  for (size_t next = start + 1; start < count && next <= start + count; next++) {
    const float *right = values + (next < count ? next : next - count) * width;
    if (isnan(*right))
      continue;
    for (size_t item = previous + 1; item < next; item++) {
      const float *left = values + previous % count * width;
      const float fraction = (float)(item - previous) / (float)(next - previous);
      float *out = values + item % count * width;
      for (size_t i = 0; i < width; i++)
        out[i] = left[i] + fraction * (right[i] - left[i]);
    }
    previous = next;
  }
}

static void interpolate_line(const vi_image_problem *problem, size_t line) {
  const vi_real_fft *fft = &problem->lattice.fft;
  float *data = problem->data + line * fft->stride;
  const float *weight = problem->weight + line * fft->stride;
  for (size_t i = 0; i < fft->extents.length[2]; i++)
    data[i] = weight[i] > 0 ? data[i] : NAN;
  interpolate_items(data, fft->extents.length[2], 1);
}

void vi_interpolate_missing_rows(const vi_image_problem *problem) {
  const vi_real_fft *fft = &problem->lattice.fft;
  const size_t *length = fft->extents.length;
  const size_t plane_size = length[1] * fft->stride;
  VI_PARALLEL_FOR(fft->size, line, fft->line_count, 1, interpolate_line(problem, line));
  for (size_t plane = 0; plane < length[0]; plane++)
    interpolate_items(problem->data + plane * plane_size, length[1], fft->stride);
  interpolate_items(problem->data, length[0], plane_size);
}

/* The mid-range is subtracted where H maps constants to constants, so that a pedestal costs no precision. */
static void choose_units(vi_image_arrays arrays, double constant_gain, vi_image_problem *problem) {
  double low = INFINITY, high = -INFINITY;
  size_t count = 0;
  for (size_t i = 0; i < problem->row_count; i++) {
    const double value = arrays.data[i];
    low = value < low ? value : low;
    high = value > high ? value : high;
    count += isnan(value) ? 0 : 1;
  }
  const double offset = constant_gain != 0 ? low / 2 + high / 2 : arrays.background;
  const double radius = fmax(high - offset, offset - low);
  const double fallback = offset != 0 ? fabs(offset) : 1e-100;
  problem->observed_count = count;
  problem->data_units = (vi_units){.offset = offset, .scale = radius > 0 ? radius : fallback};
  problem->units = (vi_units){.offset = constant_gain != 0 ? (offset - arrays.background) / constant_gain : 0,
                              .scale = problem->data_units.scale / problem->map_norm};
}

static double estimate_median(const vi_image_problem *problem) {
  double sample[1024];
  const size_t step = problem->observed_count / VI_COUNT(sample) + 1;
  size_t count = 0;
  for (size_t i = 0; i < problem->data_size && count < VI_COUNT(sample);
       i += problem->weight[i] > 0 ? step : 1)
    if (problem->weight[i] > 0)
      sample[count++] = problem->data[i];
  return vi_select_median(sample, count);
}

/* The weights of declared sigmas are relative to the data's scale. */
static vi_status load_rows(vi_context *cx, vi_pool *pool, vi_image_arrays arrays, vi_image_problem *problem) {
  float *data = problem->data = VI_NEW(pool, float, problem->data_size);
  float *weight = problem->weight = VI_NEW(pool, float, problem->data_size);
  VI_TRY(vi_check_allocation(cx, pool));
  const size_t stride = problem->transfer ? problem->lattice.fft.stride : problem->data_size;
  const size_t length = problem->transfer ? problem->lattice.fft.extents.length[2] : problem->row_count;
  vi_embed_rows(problem, arrays.data, problem->data_units, NAN, data);
  if (arrays.sigmas)
    vi_embed_rows(problem, arrays.sigmas, (vi_units){.scale = problem->data_units.scale}, 1, weight);
  for (size_t first = 0; first < problem->data_size; first += stride)
    for (size_t i = first; i < first + length; i++) {
      const float precision = arrays.sigmas ? 1 / (weight[i] * weight[i]) : 1;
      weight[i] = isnan(data[i]) ? 0 : precision;
      data[i] = isnan(data[i]) ? 0 : data[i];
    }
  problem->observed = data;
  problem->median = estimate_median(problem);
  if (problem->transfer)
    vi_interpolate_missing_rows(problem);
  return VI_OK;
}

/* The exterior of a convolution has the loosest of the image's bounds. */
static float *load_bounds(vi_pool *pool, const vi_image_problem *problem, const double *bounds, double sign) {
  float *field = vi_allocate_field(pool, &problem->lattice);
  double loosest = bounds[0];
  for (size_t j = 0; j < vi_count_elements(problem->lattice.image); j++)
    loosest = sign * bounds[j] > sign * loosest ? bounds[j] : loosest;
  const float exterior = (float)((loosest - problem->units.offset) / problem->units.scale);
  if (field)
    vi_embed_image(&problem->lattice, bounds, problem->units, exterior, field);
  return field;
}

vi_status vi_create_image_problem(vi_context *cx, vi_pool *pool, const vi_image_model *model,
                                  vi_image_arrays arrays, vi_image_problem *problem) {
  const vi_filter psf = model->psf;
  const vi_filter_sums sums = vi_sum_filter(psf);
  const vi_extents margin = model->is_periodic ? (vi_extents){} : vi_choose_margin(model->extents, psf);
  *problem =
      (vi_image_problem){.map = model->map, .map_norm = sums.mass, .psf = psf, .has_sigmas = arrays.sigmas};
  VI_TRY(vi_create_lattice(cx, pool, model->extents, margin, &problem->lattice));
  VI_TRY(psf.taps ? vi_create_transfer_function(cx, pool, problem)
                  : estimate_power_spectrum(cx, pool, problem));
  const bool keeps_constants = !model->map.ops && fabs(sums.sum) > sums.mass / 10;
  choose_units(arrays, keeps_constants ? sums.sum : 0, problem);
  VI_TRY(load_rows(cx, pool, arrays, problem));
  if (arrays.lower) {
    problem->lower = load_bounds(pool, problem, arrays.lower, -1);
    problem->upper = load_bounds(pool, problem, arrays.upper, 1);
  }
  return vi_check_allocation(cx, pool);
}

vi_map_workspace vi_allocate_map_workspace(vi_pool *pool, const vi_image_problem *problem) {
  const vi_operator *map = &problem->map;
  return (vi_map_workspace){.unknowns = vi_allocate_matrix(pool, map->cols, 1),
                            .rows = vi_allocate_matrix(pool, map->rows, 1),
                            .operator_workspace = vi_allocate_doubles(pool, map->workspace_size)};
}

vi_status vi_apply_image_map(vi_context *cx, const vi_image_problem *problem,
                             const vi_map_workspace *workspace, const float *field, float *rows) {
  const vi_operator *map = &problem->map;
  vi_extract_image(&problem->lattice, field, UNIT_SCALE, workspace->unknowns.values);
  VI_TRY(map->ops->apply(cx, map, workspace->unknowns, workspace->rows, workspace->operator_workspace));
  vi_embed_rows(problem, workspace->rows.values, (vi_units){.scale = problem->map_norm}, 0, rows);
  return VI_OK;
}

vi_status vi_apply_image_map_adjoint(vi_context *cx, const vi_image_problem *problem,
                                     const vi_map_workspace *workspace, const float *rows, float *field) {
  const vi_operator *map = &problem->map;
  vi_extract_rows(problem, rows, UNIT_SCALE, workspace->rows.values);
  vi_fill_matrix(workspace->unknowns, 0);
  VI_TRY(map->ops->add_adjoint_product(cx, map, 1, workspace->rows, workspace->unknowns,
                                       workspace->operator_workspace));
  vi_embed_image(&problem->lattice, workspace->unknowns.values, (vi_units){.scale = problem->map_norm}, 0,
                 field);
  return VI_OK;
}
