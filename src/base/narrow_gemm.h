/* Matrix products with very few columns, for which dgemm spends more time on packing than on arithmetic. */
#ifndef VI_BASE_NARROW_GEMM_H
#define VI_BASE_NARROW_GEMM_H

#include "base/matrix.h"

constexpr int VI_MAX_NARROW_COLUMNS = 4;

/* c += alpha a b, in one pass over a. b and c are column-major, with at most VI_MAX_NARROW_COLUMNS columns.
 */
void vi_gemm_narrow(double alpha, vi_matrix a, vi_matrix b, vi_matrix c);

#endif
