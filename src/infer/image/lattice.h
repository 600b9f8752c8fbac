/* The periodic grid of the image solver. The image occupies the low indices of each axis, and the rest is its
 * exterior. A field is a float array in the layout of vi_real_fft, and a multiplier has one float for each
 * complex coefficient of a field. */
#ifndef VI_INFER_IMAGE_LATTICE_H
#define VI_INFER_IMAGE_LATTICE_H

#include "base/vector_math.h"
#include "operator/real_fft.h"

typedef struct {
  vi_real_fft fft;
  vi_extents image;
  size_t axis_count, axes[VI_MAX_AXES]; /* the axes that are longer than 1 */
  const float *laplacian;               /* a multiplier: the eigenvalues of D'D, for the gradient D */
  const float *multiplicity; /* for each coefficient of a line, its weight in a mean over all frequencies */
} vi_lattice;

/* `margin` is the least length of the exterior along each axis. */
vi_status vi_create_lattice(vi_context *cx, vi_pool *pool, vi_extents image, vi_extents margin,
                            vi_lattice *lattice);

/* Each is filled with zeros. */
float *vi_allocate_field(vi_pool *pool, const vi_lattice *lattice);
float *vi_allocate_multiplier(vi_pool *pool, const vi_lattice *lattice);

static inline size_t vi_count_image_lines(const vi_lattice *lattice) {
  return lattice->image.length[0] * lattice->image.length[1];
}

/* The lattice's index of the image's line `image_line`. */
static inline size_t vi_get_lattice_line(const vi_lattice *lattice, size_t image_line) {
  const size_t length = lattice->image.length[1];
  return image_line / length * lattice->fft.extents.length[1] + image_line % length;
}

/* The line one step forwards or backwards along `axis`, which is not the last. */
size_t vi_get_adjacent_line(const vi_lattice *lattice, size_t line, size_t axis, bool is_forward);

/* The signed angular frequency of coefficient k along an axis. */
double vi_get_lattice_frequency(const vi_lattice *lattice, size_t axis, size_t k);

/* The sum of the squared frequencies along all axes but the last. */
double vi_get_squared_line_frequency(const vi_lattice *lattice, size_t line);

/* The map from a field's values to the user's units: offset + scale * value. */
typedef struct {
  double offset, scale;
} vi_units;

/* Between a field and the row-major image. The first fills the exterior with `exterior`. */
void vi_embed_image(const vi_lattice *lattice, const double *image, vi_units units, float exterior,
                    float *field);
void vi_extract_image(const vi_lattice *lattice, const float *field, vi_units units, double *image);

/* out = D_axis field on `count` samples of a line, from `first` on. */
void vi_load_differences(const vi_lattice *lattice, const float *field, size_t axis, size_t line,
                         size_t first, size_t count, float *out);

/* field = D' gradient, whose components are lattice->axis_count fields. */
void vi_apply_gradient_adjoint(const vi_lattice *lattice, float *const *gradient, float *field);

/* Pointwise passes work on at most this many values at a time. */
constexpr size_t VI_CHUNK_SIZE = 256;

typedef struct {
  double values[8];
} vi_sums;

/* Processes one line or chunk, and adds to `sums`. */
typedef void vi_pass_kernel(const void *state, size_t index, double *sums);

/* Runs the kernel on `count` items of `item_size` values in parallel. The order of the sums does not depend
 * on the thread count. */
vi_sums vi_run_pass(vi_pass_kernel *kernel, const void *state, size_t count, size_t item_size);

/* The same, on a fixed, evenly spread subset of the items that is large enough for their averages. */
vi_sums vi_run_sampled_pass(vi_pass_kernel *kernel, const void *state, size_t count, size_t item_size);

/* Unlike fmaxf and fminf, these are single instructions. Each returns `b` if either argument is NaN. */
VI_INLINE float vi_maxf(float a, float b) { return a > b ? a : b; }
VI_INLINE float vi_minf(float a, float b) { return a < b ? a : b; }

#endif
