/* Two problems on a phantom image: deconvolution of a Gaussian blur, and parallel-beam tomography with the
 * Radon transform discretised by Joseph's method. */
#include "demos/demo.h"

#include "operator/convolution.h"
#include <math.h>

static constexpr int PSF_RADIUS = 7;
static constexpr int PSF_SIZE = 2 * PSF_RADIUS + 1;
static constexpr double PSF_VARIANCE = 4; /* in square pixels */

static const struct ellipse {
  double centre_u, centre_v, semi_axis_u, semi_axis_v, angle, intensity;
} ELLIPSES[] = {{0, 0, 0.82, 0.9, 0, 0.5},          {-0.3, -0.25, 0.2, 0.4, 0.4, -0.3},
                {0.35, -0.3, 0.22, 0.22, 0, 0.45},  {0.1, 0.45, 0.4, 0.12, -0.25, 0.3},
                {0.45, 0.15, 0.06, 0.06, 0, 0.5},   {-0.45, 0.4, 0.04, 0.04, 0, 0.5},
                {-0.3, -0.3, 0.05, 0.12, 0.4, 0.35}};

/* The phantom on [-1, 1]^2: a Gaussian bump, plus ellipses whose edges are linear ramps of `edge_width`. */
static double evaluate_phantom(double u, double v, double edge_width) {
  double value = 0.1 * exp(-(u * u + v * v) / 0.08);
  for (const struct ellipse *ellipse = ELLIPSES; ellipse < ELLIPSES + VI_COUNT(ELLIPSES); ellipse++) {
    const double du = u - ellipse->centre_u, dv = v - ellipse->centre_v;
    const double cosine = cos(ellipse->angle), sine = sin(ellipse->angle);
    const double radius = hypot((cosine * du + sine * dv) / ellipse->semi_axis_u,
                                (cosine * dv - sine * du) / ellipse->semi_axis_v);
    const double depth = (1 - radius) * fmin(ellipse->semi_axis_u, ellipse->semi_axis_v) / edge_width;
    value += ellipse->intensity * fmin(fmax(depth + 0.5, 0), 1);
  }
  return value;
}

static void fill_truth(vi_demo_problem *instance) {
  const size_t rows = instance->shape[0], cols = instance->shape[1];
  const double edge_width = 3 / (double)vi_min(rows, cols);
  for (size_t i = 0; i < rows; i++)
    for (size_t j = 0; j < cols; j++) {
      const double u = (2 * (double)j + 1) / (double)cols - 1;
      const double v = (2 * (double)i + 1) / (double)rows - 1;
      instance->truth[i * cols + j] = evaluate_phantom(u, v, edge_width);
    }
}

static size_t count_pixels(const size_t *shape) { return shape[0] * shape[1]; }

static vi_status build_deblurring(vi_context *cx, vi_pool *pool, const vi_demo *, vi_demo_problem *instance) {
  const vi_matrix psf = vi_allocate_matrix(pool, PSF_SIZE, PSF_SIZE);
  VI_TRY(vi_check_allocation(cx, pool));
  double sum = 0;
  for (size_t i = 0; i < PSF_SIZE; i++)
    for (size_t j = 0; j < PSF_SIZE; j++) {
      const double squared_radius = vi_square((double)i - PSF_RADIUS) + vi_square((double)j - PSF_RADIUS);
      VI_AT(psf, i, j) = exp(-squared_radius / (2 * PSF_VARIANCE));
      sum += VI_AT(psf, i, j);
    }
  vi_scale_matrix(psf, 1 / sum);
  instance->psf = psf;
  fill_truth(instance);
  const vi_filter filter = {.taps = psf.values, .extents = {{1, PSF_SIZE, PSF_SIZE}}};
  return vi_create_convolution(cx, pool, filter, vi_make_extents(2, instance->shape), instance->boundary,
                               &instance->forward_operator);
}

static size_t count_angles(const size_t *shape) {
  return (size_t)ceil(90.0 / 128 * (double)vi_max(shape[0], shape[1]));
}

static size_t count_detectors(const size_t *shape) {
  return (size_t)ceil(hypot((double)shape[0], (double)shape[1]));
}

static size_t count_rays(const size_t *shape) { return count_angles(shape) * count_detectors(shape); }

/* Appends one ray's row. It steps along the axis that is most nearly parallel to the ray, and interpolates
 * linearly between the two nearest pixels on the other. `offset` is the ray's distance from the centre, in
 * pixels.
 */
static void append_ray(const size_t *shape, double angle, double offset, vi_csr_matrix *matrix) {
  const double normal[] = {sin(angle), cos(angle)};
  const size_t strides[] = {shape[1], 1};
  const double centre[] = {((double)shape[0] - 1) / 2, ((double)shape[1] - 1) / 2};
  const size_t step_axis = fabs(normal[0]) > fabs(normal[1]) ? 1 : 0;
  const size_t cross_axis = 1 - step_axis;
  for (size_t k = 0; k < shape[step_axis]; k++) {
    const double crossing =
        (offset - ((double)k - centre[step_axis]) * normal[step_axis]) / normal[cross_axis] +
        centre[cross_axis];
    for (int neighbour = 0; neighbour < 2; neighbour++) {
      const double pixel = floor(crossing) + neighbour;
      const double weight = 1 - fabs(crossing - pixel);
      if (pixel >= 0 && pixel < (double)shape[cross_axis] && weight > 1e-12)
        vi_append_csr_entry(matrix, k * strides[step_axis] + (size_t)pixel * strides[cross_axis],
                            weight / fabs(normal[cross_axis]));
    }
  }
  vi_finish_csr_row(matrix);
}

static vi_status build_tomography(vi_context *cx, vi_pool *pool, const vi_demo *, vi_demo_problem *instance) {
  const size_t *shape = instance->shape;
  const size_t angle_count = count_angles(shape), detector_count = count_detectors(shape);
  const size_t max_nonzeros = 2 * angle_count * count_pixels(shape);
  vi_csr_matrix *matrix = VI_NEW(pool, vi_csr_matrix, 1);
  VI_TRY(vi_check_allocation(cx, pool));
  VI_TRY(vi_create_csr_matrix(cx, pool, count_rays(shape), count_pixels(shape), max_nonzeros, matrix));
  for (size_t k = 0; k < angle_count; k++) {
    const double angle = M_PI * (double)k / (double)angle_count;
    for (size_t detector = 0; detector < detector_count; detector++)
      append_ray(shape, angle, (double)detector - ((double)detector_count - 1) / 2, matrix);
  }
  instance->forward_operator = vi_make_sparse_operator(matrix);
  fill_truth(instance);
  return VI_OK;
}

const vi_demo vi_deblur_demo = {.name = "deblur",
                                .description = "An image under a Gaussian blur",
                                .prior = "diff1",
                                .build = build_deblurring,
                                .count_image_data = count_pixels};
const vi_demo vi_tomography_demo = {.name = "tomography",
                                    .description = "An image from parallel beams at many angles",
                                    .prior = "diff1",
                                    .build = build_tomography,
                                    .count_image_data = count_rays};
