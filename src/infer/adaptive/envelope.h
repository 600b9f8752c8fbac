/* The Cholesky factor of a matrix whose rows are zero before their first stored column, in square tiles. */
#ifndef VI_INFER_ADAPTIVE_ENVELOPE_H
#define VI_INFER_ADAPTIVE_ENVELOPE_H

#include "base/matrix.h"
#include "base/simd.h"

/* A panel is VI_LANES consecutive rows. Its columns are contiguous, and it ends with its diagonal tile. */
typedef struct {
  size_t size;
  vi_lanes *columns;
  size_t *first;     /* the first stored column of each panel, a multiple of VI_LANES */
  vi_lanes *inverse; /* of each diagonal tile of the factor, by columns */
} vi_envelope;

/* The length that a right-hand side must have. */
static inline size_t vi_round_to_lanes(size_t size) { return (size + VI_LANES - 1) / VI_LANES * VI_LANES; }

/* The columns of the panel that holds `row`. */
static inline vi_lanes *vi_get_panel(const vi_envelope *a, size_t row) {
  const size_t panel = row / VI_LANES;
  return a->columns + panel * (panel + 1) / 2 * VI_LANES;
}

vi_envelope vi_allocate_envelope(vi_pool *pool, size_t capacity);

/* a = L L', in place. Rows beyond the size must be zero. A pivot that rounding has made too small is raised,
 * so the factor always exists. */
void vi_factorise_envelope(const vi_envelope *a);

/* b = L^-1 b and b = L^-T b. The entries of b beyond the size are overwritten. */
void vi_solve_envelope_lower(const vi_envelope *factor, double *b);
void vi_solve_envelope_upper(const vi_envelope *factor, double *b);

/* log det L. */
double vi_compute_envelope_log_det(const vi_envelope *factor);

#endif
