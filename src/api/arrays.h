/* Validation of the caller's arrays. `name` is the array's name in error messages. */
#ifndef VI_API_ARRAYS_H
#define VI_API_ARRAYS_H

#include "base/matrix.h"

/* Fails if an entry is not finite, or if the square of the largest could overflow or underflow.
 * `allows_missing` permits NaN. */
vi_status vi_check_entries(vi_context *cx, vi_matrix matrix, const char *name, bool allows_missing);

/* Returns a validated view with `rows` rows and `cols` columns; 0 accepts any number. */
vi_status vi_validate_matrix(vi_context *cx, vi_pool *pool, vi_array array, const char *name, size_t rows,
                             size_t cols, vi_matrix *matrix);

/* Returns a validated copy of a row or column with `size` entries (0 accepts any), or nullptr if `array` is
 * not set. */
vi_status vi_copy_validated_vector(vi_context *cx, vi_pool *pool, vi_array array, const char *name,
                                   size_t size, bool allows_missing, const double **vector);

/* Fails if the array is empty, or too large for BLAS's int indices. */
vi_status vi_check_extent(vi_context *cx, vi_array array, const char *name);

#endif
