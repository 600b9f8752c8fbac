#include "api/device.h"

#include "api/build_field.h"
#include "base/factorisation.h"
#include "base/policy.h"
#include "driver/adaptive_prior.h"
#include "engine/implicit/cholesky.h"
#include "engine/spectral/factorisation_cache.h"
#include "infer/method.h"
#include <math.h>

/* What the choices below depend on. */
typedef struct {
  const vi_resident_matrix *device_matrix; /* or nullptr */
  size_t rows, cols;
  bool is_expensive; /* a dense reduction is worth a GPU */
  bool is_low_rank;  /* false if that was not tested */
} matrix_traits;

static bool has_automatic_prior(const vi_options *options) {
  return vi_parse_prior_choice(options->prior) == VI_PRIOR_AUTO;
}

/* Under --prior auto, this tests the single penalty. */
static bool has_identity_prior(const vi_builder *b) {
  const vi_options *options = b->options;
  if (vi_is_unpenalised(&options->settings) || options->penalties.count > 0 || b->model->cell_weights ||
      vi_find_dense_field_feature(b) || vi_count_matrices(b->problem, VI_PRIOR_MATRIX, nullptr, nullptr) > 0)
    return false;
  return vi_equals_ignoring_case(has_automatic_prior(options) ? vi_get_default_prior(b) : options->prior,
                                 "identity");
}

/* Tests evenly spaced rows for linear dependence, by a Cholesky factorisation of their shifted Gram matrix.
 */
static vi_status test_low_rank(vi_context *cx, vi_matrix h, bool *is_low_rank) {
  VI_SCRATCH(scratch);
  vi_matrix sample = vi_view_rows(h, 0, vi_min(VI_RANK_TEST_ROW_COUNT, vi_min(h.rows, h.cols)));
  sample.row_stride *= h.rows / vi_max(sample.rows, 1);
  const vi_matrix columns = vi_clone_matrix(&scratch, vi_view_transpose(sample));
  const vi_matrix gram = vi_allocate_matrix(&scratch, sample.rows, sample.rows);
  VI_TRY(vi_check_allocation(cx, &scratch));
  vi_syrk(1, columns, 0, gram);
  double trace = 0;
  for (size_t i = 0; i < gram.rows; i++)
    trace += VI_AT(gram, i, i);
  /* Rank decides only among rows that are not zero. */
  const double mean_eigenvalue = trace / (double)gram.rows;
  for (size_t i = 0; i < gram.rows; i++)
    VI_AT(gram, i, i) += VI_AT(gram, i, i) == 0 ? mean_eigenvalue : -VI_RANK_TEST_TOLERANCE * mean_eigenvalue;
  *is_low_rank = vi_factorise_cholesky(gram) != 0;
  return VI_OK;
}

/* The engine is exact for white Gaussian noise, and is then faster than dense for one data set. An H in GPU
 * memory also takes it at any size and under --noise auto, since it needs no copy. */
static bool prefers_cholesky(const vi_builder *b, matrix_traits h, size_t data_set_count) {
  const vi_options *options = b->options;
  const vi_noise_choice family = vi_get_noise_family(&options->settings);
  const bool is_suitable_size = h.device_matrix || (h.is_expensive && !h.is_low_rank);
  const bool is_suitable_noise = family == VI_NOISE_GAUSSIAN || (h.device_matrix && family == VI_NOISE_AUTO);
  const bool is_white = (!options->correlation || vi_equals_ignoring_case(options->correlation, "none")) &&
                        !b->problem->arrays[VI_NOISE_GROUPS].values;
  if (options->settings.engine != VI_ENGINE_AUTO || b->problem->forces_dense || data_set_count > 1 ||
      h.rows < h.cols)
    return false;
  /* Tikhonov's rules scan a wide range of eta. */
  if (!is_suitable_size || !is_suitable_noise || !is_white || !vi_get_method(&options->settings)->bayesian)
    return false;
  /* The engine has no adaptive priors, and the answer must not depend on the device. */
  if (has_automatic_prior(options) && !vi_find_single_penalty_setting(&options->settings))
    return false;
  if (!has_identity_prior(b) || b->model->extra.cols > 0 || vi_has_bounds(b))
    return false;
  vi_options forced_options = *options;
  forced_options.settings.engine = VI_ENGINE_CHOLESKY;
  vi_builder trial = *b;
  trial.options = &forced_options;
  return vi_select_engine_family(&(vi_context){}, &trial) == VI_OK;
}

static double count_device_doubles(const vi_builder *b, matrix_traits h) {
  const double entry_count = (double)h.rows * (double)h.cols;
  if (b->uses_cholesky)
    return (h.device_matrix ? 0 : entry_count) + vi_count_cholesky_doubles(h.cols);
  const int engine = b->options->settings.engine;
  const bool is_reduced = engine == VI_ENGINE_DENSE || (engine == VI_ENGINE_AUTO && !h.is_low_rank);
  return entry_count + (is_reduced ? vi_count_reduction_doubles(h.cols, vi_min(h.rows, h.cols)) : 0);
}

/* Why the problem has no work for a GPU; or nullptr. */
static const char *find_cpu_only_feature(const vi_builder *b) {
  const vi_options *options = b->options;
  if (b->model->nonlinear)
    return "nonlinear models";
  if (b->is_implicit && options->settings.engine != VI_ENGINE_CHOLESKY)
    return "the fourier, sparse and krylov engines";
  if (vi_is_unpenalised(&options->settings) || vi_equals_ignoring_case(options->prior, "none"))
    return "problems without a prior";
  return nullptr;
}

/* Leaves *accelerator nullptr where the CPU is to be used. */
static vi_status open_accelerator(vi_context *cx, const vi_builder *b, matrix_traits *h,
                                  const vi_backend **accelerator) {
  const bool is_required = b->options->device == VI_DEVICE_CUDA;
  const char *cpu_only_feature = find_cpu_only_feature(b);
  if (b->options->device == VI_DEVICE_CPU)
    return VI_OK;
  const vi_backend *cuda = h->device_matrix ? h->device_matrix->backend : nullptr;
  if (is_required)
    VI_TRY(vi_prefix_error(cx, vi_open_cuda_backend(cx, &cuda), "--device cuda"));
  if (is_required && cpu_only_feature)
    vi_append_warning(b->pool, &b->model->notes, "--device cuda has no effect: %s run on the CPU",
                      cpu_only_feature);
  if (cpu_only_feature || !(cuda || (VI_AUTO_SELECTS_GPU && h->is_expensive && vi_has_cuda_driver())))
    return VI_OK;
  if (b->model->matrix.values)
    VI_TRY(test_low_rank(cx, b->model->matrix, &h->is_low_rank));
  const int engine = b->options->settings.engine;
  const bool uses_lowrank = engine == VI_ENGINE_LOWRANK || (engine == VI_ENGINE_AUTO && h->is_low_rank);
  if (!cuda && (uses_lowrank || vi_open_cuda_backend(&(vi_context){}, &cuda) != VI_OK))
    return VI_OK;
  *accelerator = cuda;
  return VI_OK;
}

/* Under --device auto, a problem that does not fit goes to the CPU with a warning. */
static vi_status check_capacity(vi_context *cx, vi_builder *b, matrix_traits h) {
  vi_device *device = &b->model->device;
  vi_error error;
  const char *description =
      vi_format_string(b->pool, "the problem, with an H of %zu by %zu,", h.rows, h.cols);
  VI_TRY(vi_check_allocation(cx, b->pool));
  const vi_status status = vi_require_backend_memory(&(vi_context){.error = &error}, device->accelerator,
                                                     count_device_doubles(b, h), description);
  if (status == VI_OK)
    return VI_OK;
  if (device->is_required)
    return VI_FAIL(cx, status, "--device cuda: %s", error.message);
  vi_append_warning(b->pool, &b->model->notes, "%s; it runs on the CPU", error.message);
  *device = (vi_device){};
  b->uses_cholesky = b->options->settings.engine == VI_ENGINE_CHOLESKY;
  return VI_OK;
}

/* Gives the engine H in the form that it reads. */
static vi_status provide_matrix(vi_context *cx, vi_builder *b, matrix_traits h) {
  vi_model *model = b->model;
  const bool reads_device_memory = b->uses_cholesky ? model->device.accelerator != nullptr : b->is_implicit;
  if (h.device_matrix && !reads_device_memory) {
    VI_TRY(vi_copy_to_host(cx, b->pool, *h.device_matrix, &model->matrix));
    VI_TRY(vi_check_entries(cx, model->matrix, "H", false));
    b->map = (vi_operator){};
  }
  if (!b->uses_cholesky)
    return VI_OK;
  if (!h.device_matrix && !model->matrix.values)
    VI_TRY(vi_convert_operator_to_dense(cx, b->pool, &b->map, &model->matrix));
  b->is_implicit = true;
  if (model->matrix.values)
    b->map = vi_make_dense_operator(&model->matrix);
  return VI_OK;
}

vi_status vi_choose_device(vi_context *cx, vi_builder *b, size_t data_set_count) {
  vi_model *model = b->model;
  matrix_traits h = {.device_matrix = vi_get_device_matrix(b->problem),
                     .rows = model->matrix.rows,
                     .cols = model->matrix.cols};
  h.is_expensive = (double)h.rows * (double)h.cols * (double)vi_min(h.rows, h.cols) >= VI_MIN_GPU_OPERATIONS;
  b->uses_cholesky = b->options->settings.engine == VI_ENGINE_CHOLESKY;
  if (b->uses_cholesky && (!has_identity_prior(b) || model->extra.cols > 0))
    return VI_INPUT_ERROR(
        cx, "the cholesky engine takes only --prior identity, and no extra columns; use --engine dense");
  VI_TRY(open_accelerator(cx, b, &h, &model->device.accelerator));
  if (model->device.accelerator) {
    model->device.is_required = b->options->device == VI_DEVICE_CUDA;
    b->uses_cholesky = b->uses_cholesky || prefers_cholesky(b, h, data_set_count);
    VI_TRY(check_capacity(cx, b, h));
  }
  return provide_matrix(cx, b, h);
}

vi_status vi_build_cholesky_engine(vi_context *cx, const vi_builder *b, vi_implicit_system *system) {
  const vi_model *model = b->model;
  vi_cholesky_settings settings = {.matrix.backend = vi_get_backend(model->device),
                                   .host_matrix = model->matrix,
                                   .expects_row_weights = model->sigmas,
                                   .is_eta_fixed = !isnan(b->options->settings.eta)};
  if (!model->matrix.values)
    settings.matrix = *vi_get_device_matrix(b->problem);
  system->has_fallback = b->options->settings.engine == VI_ENGINE_AUTO;
  return vi_attach_cholesky_engine(cx, b->pool, settings, system);
}
