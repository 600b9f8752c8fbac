#include "infer/image/system.h"

#include <string.h>

vi_status vi_create_image_system(vi_context *cx, vi_pool *pool, const vi_image_problem *problem,
                                 bool is_iterative, vi_image_system *system) {
  const vi_lattice *lattice = &problem->lattice;
  *system = (vi_image_system){.problem = problem, .inverse_diagonal = vi_allocate_multiplier(pool, lattice)};
  if (problem->map.ops) {
    system->map_workspace = vi_allocate_map_workspace(pool, problem);
    system->field = vi_allocate_field(pool, lattice);
  }
  /* The arrays that only a solve uses are not initialised, so they take no memory until then. */
  if (is_iterative || problem->map.ops) {
    system->direction = vi_allocate(pool, lattice->fft.size, sizeof(float));
    system->product = vi_allocate_field(pool, lattice);
    system->rows = VI_NEW(pool, float, vi_max(problem->data_size, lattice->fft.size));
  }
  for (size_t component = 0; is_iterative && component < lattice->axis_count; component++)
    system->gradient[component] = vi_allocate(pool, lattice->fft.size, sizeof(float));
  return vi_check_allocation(cx, pool);
}

typedef struct {
  const vi_image_system *system;
  const float *data_gain;
} diagonal_pass;

VI_VECTORISED static void update_diagonal_line(const void *state, size_t line, double *sums) {
  const diagonal_pass *pass = state;
  const vi_image_system *system = pass->system;
  const vi_lattice *lattice = &system->problem->lattice;
  const size_t width = lattice->fft.stride / 2, first = line * width;
  const float *power = system->problem->power, *laplacian = lattice->laplacian;
  const float *gain = pass->data_gain, *filter = system->filter[VI_GRADIENT_BLOCK];
  const float *multiplicity = lattice->multiplicity;
  const float data_precision = (float)system->precision[VI_DATA_BLOCK];
  const float gradient_precision = (float)system->precision[VI_GRADIENT_BLOCK];
  const float pixel_precision = (float)system->precision[VI_PIXEL_BLOCK];
  float *out = system->inverse_diagonal;
  float data_sum = 0, gradient_sum = 0, pixel_sum = 0;
#pragma omp simd reduction(+ : data_sum, gradient_sum, pixel_sum)
  for (size_t k = first; k < first + width; k++) {
    const float attenuation = gain ? gain[k] : 1;
    const float roughness = laplacian[k] * (filter ? filter[k] * filter[k] : 1);
    const float diagonal =
        data_precision * attenuation * power[k] + gradient_precision * roughness + pixel_precision;
    out[k] = 1 / vi_maxf(diagonal, 1e-20F);
    const float variance = multiplicity[k - first] * out[k];
    data_sum += variance * attenuation * attenuation * power[k];
    gradient_sum += variance * roughness;
    pixel_sum += variance;
  }
  sums[VI_DATA_BLOCK] += data_sum;
  sums[VI_GRADIENT_BLOCK] += gradient_sum;
  sums[VI_PIXEL_BLOCK] += pixel_sum;
}

void vi_update_image_diagonal(vi_image_system *system, const float *data_gain) {
  const vi_image_problem *problem = system->problem;
  const vi_lattice *lattice = &problem->lattice;
  const diagonal_pass pass = {.system = system, .data_gain = data_gain};
  const vi_sums sums = vi_run_pass(update_diagonal_line, &pass, lattice->fft.line_count, lattice->fft.stride);
  const double unknowns_per_row = (double)vi_count_elements(lattice->image) / (double)problem->row_count;
  system->variance[VI_DATA_BLOCK] = sums.values[VI_DATA_BLOCK] * unknowns_per_row;
  system->variance[VI_GRADIENT_BLOCK] = sums.values[VI_GRADIENT_BLOCK] / (double)lattice->axis_count;
  system->variance[VI_PIXEL_BLOCK] = sums.values[VI_PIXEL_BLOCK];
}

/* `first` and `count` are in floats. */
VI_VECTORISED static void multiply_chunk(const vi_spectral_product *product, size_t first, size_t count) {
  float terms[2 * VI_CHUNK_SIZE];
  const float *in = product->in + first;
  float *out = product->out + first;
  if (product->transfer) {
    const float *transfer = product->transfer + first;
    const float sign = product->is_conjugated ? -1 : 1;
    for (size_t i = 0; i < count; i += 2) {
      terms[i] = transfer[i] * in[i] - sign * transfer[i + 1] * in[i + 1];
      terms[i + 1] = transfer[i] * in[i + 1] + sign * transfer[i + 1] * in[i];
    }
    in = terms;
  }
  if (product->multiplier) {
    const float *multiplier = product->multiplier + first / 2;
#pragma omp simd
    for (size_t k = 0; k < count / 2; k++) {
      terms[2 * k] = multiplier[k] * in[2 * k];
      terms[2 * k + 1] = multiplier[k] * in[2 * k + 1];
    }
    in = terms;
  }
  const float factor = product->factor;
  const bool is_added = product->is_added;
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    out[i] = is_added ? out[i] + factor * in[i] : factor * in[i];
}

void vi_multiply_spectrum(const vi_lattice *lattice, vi_spectral_product product) {
  const size_t size = lattice->fft.size;
  VI_PARALLEL_FOR(size / 2, first, size, 2 * VI_CHUNK_SIZE,
                  multiply_chunk(&product, first, vi_min(2 * VI_CHUNK_SIZE, size - first)));
}

typedef struct {
  const vi_lattice *lattice;
  const float *a, *b;
} dot_pass;

VI_VECTORISED static void add_line_dot(const void *state, size_t line, double *sums) {
  const dot_pass *pass = state;
  const size_t stride = pass->lattice->fft.stride;
  const float *a = pass->a + line * stride, *b = pass->b + line * stride;
  const float *multiplicity = pass->lattice->multiplicity;
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t k = 0; k < stride / 2; k++)
    sum += (double)(multiplicity[k] * a[2 * k]) * b[2 * k] +
           (double)(multiplicity[k] * a[2 * k + 1]) * b[2 * k + 1];
  *sums += sum;
}

double vi_dot_spectra(const vi_lattice *lattice, const float *a, const float *b) {
  const dot_pass pass = {.lattice = lattice, .a = a, .b = b};
  return vi_run_pass(add_line_dot, &pass, lattice->fft.line_count, lattice->fft.stride).values[0];
}

static vi_spectral_product describe_block(const vi_image_system *system, vi_image_block block) {
  const vi_image_problem *problem = system->problem;
  return (vi_spectral_product){.transfer =
                                   block == VI_DATA_BLOCK && !problem->map.ops ? problem->transfer : nullptr,
                               .multiplier = system->filter[block],
                               .factor = 1};
}

vi_status vi_project_spectrum(vi_context *cx, const vi_image_system *system, vi_image_block block,
                              const float *spectrum, bool is_added, float *rows) {
  const vi_image_problem *problem = system->problem;
  const bool uses_map = block == VI_DATA_BLOCK && problem->map.ops;
  vi_spectral_product product = describe_block(system, block);
  product.in = spectrum;
  product.out = uses_map ? system->field : rows;
  product.is_added = is_added;
  vi_multiply_spectrum(&problem->lattice, product);
  vi_apply_inverse_real_fft(&problem->lattice.fft, product.out);
  return uses_map ? vi_apply_image_map(cx, problem, &system->map_workspace, product.out, rows) : VI_OK;
}

vi_status vi_back_project_rows(vi_context *cx, const vi_image_system *system, vi_image_block block,
                               float *rows, bool is_added, float *spectrum) {
  const vi_image_problem *problem = system->problem;
  const bool uses_map = block == VI_DATA_BLOCK && problem->map.ops;
  float *field = uses_map ? system->field : rows;
  if (uses_map)
    VI_TRY(vi_apply_image_map_adjoint(cx, problem, &system->map_workspace, rows, field));
  vi_apply_real_fft(&problem->lattice.fft, field);
  vi_spectral_product product = describe_block(system, block);
  product.in = field;
  product.out = spectrum;
  product.is_conjugated = true;
  product.is_added = is_added;
  vi_multiply_spectrum(&problem->lattice, product);
  return VI_OK;
}

static void weight_gradient_line(const vi_image_system *system, size_t line, float factor) {
  const vi_lattice *lattice = &system->problem->lattice;
  const size_t length = lattice->fft.extents.length[2], first = line * lattice->fft.stride;
  const float *precision = system->row_precision[VI_GRADIENT_BLOCK] + first;
  for (size_t component = 0; component < lattice->axis_count; component++) {
    float *gradient = system->gradient[component] + first;
    vi_load_differences(lattice, system->rows, lattice->axes[component], line, 0, length, gradient);
    for (size_t i = 0; i < length; i++)
      gradient[i] *= factor * precision[i];
  }
}

/* rows = factor W rows; for the gradient block, factor D' W D rows. */
static void weight_rows(const vi_image_system *system, vi_image_block block, float factor) {
  const vi_lattice *lattice = &system->problem->lattice;
  const float *precision = system->row_precision[block];
  float *rows = system->rows;
  if (block == VI_GRADIENT_BLOCK) {
    VI_PARALLEL_FOR(lattice->fft.size, line, lattice->fft.line_count, 1,
                    weight_gradient_line(system, line, factor));
    vi_apply_gradient_adjoint(lattice, system->gradient, rows);
    return;
  }
  const float uniform = (float)system->precision[block];
  VI_FOR_EACH(i, block == VI_DATA_BLOCK ? system->problem->data_size : lattice->fft.size,
              rows[i] *= factor * (precision ? precision[i] : uniform));
}

/* A uniform block of the prior is diagonal in the FFT. */
static void add_uniform_product(const vi_image_system *system, vi_image_block block, float factor,
                                const float *spectrum, float *out) {
  const vi_lattice *lattice = &system->problem->lattice;
  for (size_t k = 0; system->filter[block] && k < 2; k++) {
    vi_multiply_spectrum(
        lattice, (vi_spectral_product){
                     .in = spectrum, .out = system->rows, .multiplier = system->filter[block], .factor = 1});
    spectrum = system->rows;
  }
  vi_multiply_spectrum(
      lattice, (vi_spectral_product){.in = spectrum,
                                     .out = out,
                                     .multiplier = block == VI_GRADIENT_BLOCK ? lattice->laplacian : nullptr,
                                     .is_added = true,
                                     .factor = factor * (float)system->precision[block]});
}

vi_status vi_add_precision_product(vi_context *cx, const vi_image_system *system, vi_image_block first_block,
                                   float factor, const float *spectrum, float *out) {
  for (vi_image_block block = first_block; block < VI_IMAGE_BLOCK_COUNT; block++) {
    if (system->precision[block] == 0)
      continue;
    if (block != VI_DATA_BLOCK && !system->row_precision[block]) {
      add_uniform_product(system, block, factor, spectrum, out);
      continue;
    }
    VI_TRY(vi_project_spectrum(cx, system, block, spectrum, false, system->rows));
    weight_rows(system, block, factor);
    VI_TRY(vi_back_project_rows(cx, system, block, system->rows, true, out));
  }
  return VI_OK;
}

static void add_scaled_spectrum(const vi_lattice *lattice, double factor, const float *in, float *out) {
  vi_multiply_spectrum(
      lattice, (vi_spectral_product){.in = in, .out = out, .is_added = true, .factor = (float)factor});
}

vi_status vi_solve_image_system(vi_context *cx, const vi_image_system *system, vi_image_solve_limits limits,
                                float *residual, float *solution) {
  const vi_lattice *lattice = &system->problem->lattice;
  float *direction = system->direction, *product = system->product;
  const vi_spectral_product precondition = {
      .in = residual, .out = product, .multiplier = system->inverse_diagonal, .factor = 1};
  memset(direction, 0, lattice->fft.size * sizeof *direction);
  double initial_norm = 0, previous_norm = INFINITY;
  for (size_t iteration = 0; iteration < limits.max_iterations; iteration++) {
    vi_multiply_spectrum(lattice, precondition);
    const double norm = vi_dot_spectra(lattice, residual, product);
    initial_norm = fmax(initial_norm, norm);
    if (!(norm > limits.tolerance * initial_norm))
      break;
    const float momentum = (float)(norm / previous_norm);
    previous_norm = norm;
    VI_FOR_EACH(i, lattice->fft.size, direction[i] = product[i] + momentum * direction[i]; product[i] = 0);
    VI_TRY(vi_add_precision_product(cx, system, VI_DATA_BLOCK, 1, direction, product));
    const double curvature = vi_dot_spectra(lattice, direction, product);
    if (!(curvature > 0))
      break;
    add_scaled_spectrum(lattice, norm / curvature, direction, solution);
    add_scaled_spectrum(lattice, -norm / curvature, product, residual);
  }
  return VI_OK;
}
