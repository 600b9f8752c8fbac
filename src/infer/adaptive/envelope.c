/* The left-looking factorisation. The rows of a panel are the lanes of a SIMD vector, so that no step needs a
 * horizontal sum. */
#include "infer/adaptive/envelope.h"

#include <math.h>
#include <string.h>

/* The number of columns whose sums stay in registers. */
static constexpr size_t STRIP_WIDTH = 4;
static constexpr double MIN_RELATIVE_PIVOT = 1e-15;

vi_envelope vi_allocate_envelope(vi_pool *pool, size_t capacity) {
  const size_t panel_count = vi_round_to_lanes(capacity) / VI_LANES;
  return (vi_envelope){
      .columns = vi_allocate(pool, panel_count * (panel_count + 1) / 2 * VI_LANES, sizeof(vi_lanes)),
      .first = VI_NEW(pool, size_t, panel_count),
      .inverse = vi_allocate(pool, panel_count * VI_LANES, sizeof(vi_lanes))};
}

/* The tile of `panel` at column `end` -= its columns from `first` to `end`, times those of `other`'. */
VI_INLINE void subtract_products(vi_lanes *panel, const vi_lanes *other, size_t first, size_t end) {
  for (size_t strip = 0; first < end && strip < VI_LANES; strip += STRIP_WIDTH) {
    vi_lanes sums[STRIP_WIDTH] = {};
    for (size_t k = first; k < end; k++) {
#pragma GCC unroll 4
      for (size_t c = 0; c < STRIP_WIDTH; c++)
        VI_EACH_LANE(lane)
          sums[c][lane] += panel[k][lane] * other[k][strip + c];
    }
#pragma GCC unroll 4
    for (size_t c = 0; c < STRIP_WIDTH; c++)
      VI_EACH_LANE(lane)
        panel[end + strip + c][lane] -= sums[c][lane];
  }
}

/* tile = tile L^-T, for the diagonal tile L, whose diagonal is inverted. */
VI_INLINE void divide_tile(vi_lanes *restrict tile, const vi_lanes *restrict diagonal) {
#pragma GCC unroll 8
  for (size_t j = 0; j < VI_LANES; j++) {
#pragma GCC unroll 8
    for (size_t k = 0; k < j; k++)
      VI_EACH_LANE(lane)
        tile[j][lane] -= tile[k][lane] * diagonal[k][j];
    VI_EACH_LANE(lane)
      tile[j][lane] *= diagonal[j][j];
  }
}

/* Factorises the first `count` columns, and leaves the diagonal inverted. The others become zero, as do their
 * rows and columns in `inverse`. */
VI_INLINE void factorise_tile(vi_lanes *restrict tile, size_t count, const double *min_pivot,
                              vi_lanes *restrict inverse) {
  double inverse_root[VI_LANES] = {};
  for (size_t j = 0; j < count; j++) {
    const double pivot = tile[j][j] > min_pivot[j] ? tile[j][j] : min_pivot[j];
    const double inverse_pivot = 1 / pivot;
    inverse_root[j] = sqrt(inverse_pivot);
    for (size_t k = j + 1; k < count; k++) {
      const double multiplier = tile[j][k] * inverse_pivot;
      VI_EACH_LANE(lane)
        tile[k][lane] -= multiplier * tile[j][lane];
    }
  }
  vi_lanes transposed[VI_LANES] = {};
  for (size_t j = 0; j < VI_LANES; j++) {
    VI_EACH_LANE(lane)
      tile[j][lane] = lane > j ? tile[j][lane] * inverse_root[j] : 0;
    tile[j][j] = inverse_root[j];
    transposed[j][j] = 1;
  }
  divide_tile(transposed, tile);
  for (size_t j = 0; j < VI_LANES; j++)
    for (size_t i = 0; i < VI_LANES; i++)
      inverse[j][i] = transposed[i][j];
}

VI_VECTORISED void vi_factorise_envelope(const vi_envelope *a) {
  for (size_t row = 0; row < a->size; row += VI_LANES) {
    vi_lanes *panel = vi_get_panel(a, row);
    const size_t first = a->first[row / VI_LANES];
    double min_pivot[VI_LANES];
    for (size_t j = 0; j < VI_LANES; j++)
      min_pivot[j] = MIN_RELATIVE_PIVOT * panel[row + j][j];
    for (size_t column = first; column < row; column += VI_LANES) {
      const vi_lanes *other = vi_get_panel(a, column);
      subtract_products(panel, other, vi_max(first, a->first[column / VI_LANES]), column);
      divide_tile(panel + column, other + column);
    }
    subtract_products(panel, panel, first, row);
    factorise_tile(panel + row, vi_min(a->size - row, VI_LANES), min_pivot, a->inverse + row);
  }
}

/* sum = the columns times x, for a multiple of STRIP_WIDTH columns. */
VI_INLINE void multiply_columns(const vi_lanes *columns, const double *x, size_t count, vi_lanes sum) {
  vi_lanes sums[STRIP_WIDTH] = {};
  for (size_t k = 0; k < count; k += STRIP_WIDTH)
#pragma GCC unroll 4
    for (size_t c = 0; c < STRIP_WIDTH; c++)
      VI_EACH_LANE(lane)
        sums[c][lane] += columns[k + c][lane] * x[k + c];
  VI_EACH_LANE(lane)
    sum[lane] = (sums[0][lane] + sums[1][lane]) + (sums[2][lane] + sums[3][lane]);
}

static void clear_padding(size_t size, double *b) {
  memset(b + size, 0, (vi_round_to_lanes(size) - size) * sizeof *b);
}

VI_VECTORISED void vi_solve_envelope_lower(const vi_envelope *factor, double *b) {
  clear_padding(factor->size, b);
  for (size_t row = 0; row < factor->size; row += VI_LANES) {
    const size_t first = factor->first[row / VI_LANES];
    vi_lanes remainder;
    multiply_columns(vi_get_panel(factor, row) + first, b + first, row - first, remainder);
    VI_EACH_LANE(lane)
      remainder[lane] = b[row + lane] - remainder[lane];
    multiply_columns(factor->inverse + row, remainder, VI_LANES, b + row);
  }
}

/* out = tile' x. */
VI_INLINE void multiply_transposed(const vi_lanes *restrict tile, const double *restrict x,
                                   double *restrict out) {
  double halves[VI_LANES][VI_LANES / 2];
  for (size_t j = 0; j < VI_LANES; j++)
    for (size_t i = 0; i < VI_LANES / 2; i++)
      halves[j][i] = tile[j][i] * x[i] + tile[j][i + VI_LANES / 2] * x[i + VI_LANES / 2];
  for (size_t j = 0; j < VI_LANES; j++)
    out[j] = (halves[j][0] + halves[j][1]) + (halves[j][2] + halves[j][3]);
}

VI_VECTORISED void vi_solve_envelope_upper(const vi_envelope *factor, double *b) {
  clear_padding(factor->size, b);
  for (size_t row = vi_round_to_lanes(factor->size); row > 0;) {
    row -= VI_LANES;
    const vi_lanes *panel = vi_get_panel(factor, row);
    vi_lanes solved, product;
    multiply_transposed(factor->inverse + row, b + row, solved);
    memcpy(b + row, solved, sizeof solved);
    for (size_t column = factor->first[row / VI_LANES]; column < row; column += VI_LANES) {
      multiply_transposed(panel + column, solved, product);
      VI_EACH_LANE(lane)
        b[column + lane] -= product[lane];
    }
  }
}

double vi_compute_envelope_log_det(const vi_envelope *factor) {
  double sum = 0;
  for (size_t j = 0; j < factor->size; j++)
    sum -= log(vi_get_panel(factor, j)[j][j % VI_LANES]);
  return sum;
}
