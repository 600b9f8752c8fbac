#include "api/demo_options.h"

#include "api/option_values.h"
#include "infer/method.h"

static constexpr double DEFAULT_NOISE_LEVEL = 0.01;

static void apply_defaults(const vi_demo *demo, vi_options *options) {
  const vi_method *method = vi_get_method(&options->settings);
  if (isnan(options->noise_level))
    options->noise_level = demo->noise_level > 0 ? demo->noise_level : DEFAULT_NOISE_LEVEL;
  const bool user_set_prior = options->prior || options->penalties.count ||
                              !isnan(options->settings.lambda) || !isnan(options->settings.eta) ||
                              !isnan(options->settings.lambda_prior.shape) || !isnan(options->settings.adapt);
  if (demo->lambda > 0 && method->bayesian && !user_set_prior)
    options->settings.lambda = demo->lambda;
  if (demo->scale_exponent != 0 && method->sites && !options->scale_model) {
    options->scale_model = "power:t";
    options->settings.scale_model = VI_SCALE_COLUMN;
  }
  options->settings.log_errors = options->settings.log_errors || demo->log_errors;
}

vi_status vi_resolve_demo_options(vi_context *cx, const vi_demo *demo, vi_options *options,
                                  vi_demo_settings *settings) {
  const char *size = options->size;
  if (demo->rows > 0 && size)
    return VI_INPUT_ERROR(cx, "--size %s does not apply: the %s demo has one size, %zux%zu", size, demo->name,
                          demo->rows, demo->cols);
  if (!size)
    size = demo->count_image_data ? "128" : "200x100";
  size_t shape[VI_MAX_AXES];
  const size_t axis_count = vi_parse_shape(size, shape);
  if (axis_count == 0 || axis_count > 2 || shape[0] < 2 || shape[axis_count - 1] < 2)
    return VI_INPUT_ERROR(cx, "--size takes N or NxM, each at least 2, not '%s'", size);
  apply_defaults(demo, options);
  const bool has_counts =
      !demo->nonlinear && (options->settings.noise == VI_NOISE_POISSON || !isnan(options->settings.gain));
  if (has_counts && options->outlier_share > 0)
    return VI_INPUT_ERROR(cx, "--outlier-share does not go with Poisson noise");
  *settings = (vi_demo_settings){.shape = {shape[0], shape[axis_count - 1]},
                                 .boundary = vi_get_boundary(options),
                                 .noise_level = options->noise_level,
                                 .outlier_fraction = isnan(options->outlier_share) ? demo->outlier_fraction
                                                                                   : options->outlier_share,
                                 .seed = (uint64_t)options->settings.seed,
                                 .has_counts = has_counts,
                                 .gain = options->settings.gain,
                                 .read_noise = options->settings.read_noise,
                                 .background = options->settings.background};
  return VI_OK;
}
