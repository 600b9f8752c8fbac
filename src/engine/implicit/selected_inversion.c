/* Supernodal selected inversion by the Takahashi equations. For A = L L' and Z = A^-1, let 1 denote the
 * columns of a supernode, and 2 its rows below them. With Y = L21 L11^-1,
 *
 *   Z21 = -Z22 Y,   Z11 = (L11 L11')^-1 - Y' Z21.
 *
 * Z22 belongs to the supernode's ancestors, so the elimination tree is traversed from the root. */
#include "engine/implicit/selected_inversion.h"

#include "base/factorisation.h"
#include <math.h>

/* A supernode with at most this many rows is too small for multithreaded BLAS. */
static constexpr int MAX_SERIAL_ROWS = 300;

/* The tree is cut into parallel tasks of at most 1 / MIN_SUBTREE_COUNT of the supernodes. */
static constexpr int MIN_SUBTREE_COUNT = 16;

/* Consecutive columns of the factor that have the same row pattern. */
typedef struct {
  const vi_cholmod_index *rows; /* ascending; they start with the supernode's own columns */
  vi_matrix values;
} supernode;

static supernode get_supernode(const cholmod_factor *factor, vi_cholmod_index k) {
  const vi_cholmod_index *first_column = factor->super;
  const vi_cholmod_index *pattern_start = factor->pi;
  const vi_cholmod_index *value_start = factor->px;
  const size_t row_count = (size_t)(pattern_start[k + 1] - pattern_start[k]);
  const size_t column_count = (size_t)(first_column[k + 1] - first_column[k]);
  return (supernode){.rows = (const vi_cholmod_index *)factor->s + pattern_start[k],
                     .values = vi_as_matrix((double *)factor->x + value_start[k], row_count, column_count)};
}

vi_status vi_create_selected_inverse(vi_context *cx, vi_pool *pool, const cholmod_factor *factor,
                                     vi_selected_inverse *inverse) {
  *inverse = (vi_selected_inverse){.factor = factor,
                                   .permuted_index = VI_NEW(pool, vi_cholmod_index, factor->n),
                                   .supernode_index = VI_NEW(pool, vi_cholmod_index, factor->n)};
  VI_TRY(vi_check_allocation(cx, pool));
  const vi_cholmod_index *first_column = factor->super;
  const vi_cholmod_index *permutation = factor->Perm;
  vi_cholmod_index node_index = 0;
  for (vi_cholmod_index column = 0; column < (vi_cholmod_index)factor->n; column++) {
    if (column == first_column[node_index + 1])
      node_index++;
    inverse->supernode_index[column] = node_index;
    inverse->permuted_index[permutation[column]] = column;
  }
  return VI_OK;
}

double vi_compute_supernodal_log_det(const cholmod_factor *factor) {
  double sum = 0;
  for (vi_cholmod_index k = 0; k < (vi_cholmod_index)factor->nsuper; k++) {
    const vi_matrix values = get_supernode(factor, k).values;
    for (size_t j = 0; j < values.cols; j++)
      sum += 2 * log(VI_AT(values, j, j));
  }
  return sum;
}

/* Returns the position of `row` in the supernode's pattern, at or after `position`. It is usually close, so
 * this is an exponential search. */
static size_t find_row_position(supernode node, size_t position, vi_cholmod_index row) {
  size_t step = 1;
  while (position + step < node.values.rows && node.rows[position + step] <= row) {
    position += step;
    step *= 2;
  }
  for (step /= 2; step > 0; step /= 2)
    position += position + step < node.values.rows && node.rows[position + step] <= row ? step : 0;
  return position;
}

void vi_gather_inverse_entries(const vi_selected_inverse *inverse, const vi_cholmod_index *indices,
                               vi_matrix out) {
  /* Columns `first` to end - 1 of the output come from the same supernode. */
  for (size_t first = 0, end = 0; first < out.cols; first = end) {
    const vi_cholmod_index node_index = inverse->supernode_index[indices[first]];
    const supernode node = get_supernode(inverse->factor, node_index);
    while (end < out.cols && inverse->supernode_index[indices[end]] == node_index)
      end++;
    size_t position = 0;
    for (size_t i = first; i < out.rows;) {
      position = find_row_position(node, position, indices[i]);
      size_t length = 1; /* of the run of rows that are contiguous in the supernode */
      while (i + length < out.rows && position + length < node.values.rows &&
             node.rows[position + length] == indices[i + length])
        length++;
      for (size_t j = first; j < end; j++) {
        const double *source = vi_get_column(node.values, (size_t)(indices[j] - node.rows[0])) + position;
        double *destination = vi_get_column(out, j) + i;
        for (size_t k = 0; k < length; k++)
          destination[k] = source[k];
      }
      i += length;
    }
  }
}

static vi_status invert_supernode(vi_context *cx, const vi_selected_inverse *inverse, supernode node) {
  VI_SCRATCH(scratch);
  const size_t column_count = node.values.cols;
  const size_t below_count = node.values.rows - column_count;
  const vi_matrix diagonal_block = vi_view_rows(node.values, 0, column_count);        /* L11, and then Z11 */
  const vi_matrix lower_block = vi_view_rows(node.values, column_count, below_count); /* L21, and then Z21 */
  const vi_matrix z22 = vi_allocate_matrix(&scratch, below_count, below_count);
  const vi_matrix y = vi_allocate_matrix(&scratch, below_count, column_count);
  const vi_matrix l11_inverse = vi_allocate_zero_matrix(&scratch, column_count, column_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t j = 0; j < column_count; j++)
    vi_copy_matrix(vi_as_column(&VI_AT(diagonal_block, j, j), column_count - j),
                   vi_as_column(&VI_AT(l11_inverse, j, j), column_count - j));
  vi_invert_triangular(l11_inverse, true);
  vi_syrk(1, l11_inverse, 0, diagonal_block);
  if (below_count == 0)
    return VI_OK;
  vi_gather_inverse_entries(inverse, node.rows + column_count, z22);
  vi_symmetrise_from_lower(z22);
  vi_gemm(1, lower_block, l11_inverse, 0, y);
  vi_gemm(-1, z22, y, 0, lower_block);
  vi_symmetrise_from_lower(diagonal_block);
  vi_gemm(-1, vi_view_transpose(y), lower_block, 1, diagonal_block);
  return VI_OK;
}

/* The supernodes are in postorder, so the subtree of k is first_descendant[k] to k. */
typedef struct {
  const vi_selected_inverse *inverse;
  const vi_cholmod_index *roots;
  const vi_cholmod_index *first_descendant;
} subtree_task;

static vi_status invert_subtree(vi_context *cx, void *user, size_t index) {
  VI_USE_THREADS(1);
  const subtree_task *task = user;
  const vi_cholmod_index root = task->roots[index];
  for (vi_cholmod_index k = root; k >= task->first_descendant[root]; k--)
    VI_TRY(invert_supernode(cx, task->inverse, get_supernode(task->inverse->factor, k)));
  return VI_OK;
}

static void find_first_descendants(const vi_selected_inverse *inverse, vi_cholmod_index *first_descendant) {
  const vi_cholmod_index node_count = (vi_cholmod_index)inverse->factor->nsuper;
  for (vi_cholmod_index k = 0; k < node_count; k++)
    first_descendant[k] = k;
  for (vi_cholmod_index k = 0; k < node_count; k++) {
    const supernode node = get_supernode(inverse->factor, k);
    const bool is_root = node.values.rows == node.values.cols;
    if (is_root)
      continue;
    const vi_cholmod_index parent = inverse->supernode_index[node.rows[node.values.cols]];
    if (first_descendant[k] < first_descendant[parent])
      first_descendant[parent] = first_descendant[k];
  }
}

/* The supernodes near the root are inverted in sequence with multithreaded BLAS. The subtrees below them are
 * independent, and are inverted in parallel. */
vi_status vi_compute_selected_inverse(vi_context *cx, const vi_selected_inverse *inverse) {
  VI_SCRATCH(scratch);
  const vi_cholmod_index node_count = (vi_cholmod_index)inverse->factor->nsuper;
  vi_cholmod_index *first_descendant = VI_NEW(&scratch, vi_cholmod_index, (size_t)node_count);
  vi_cholmod_index *roots = VI_NEW(&scratch, vi_cholmod_index, (size_t)node_count);
  VI_TRY(vi_check_allocation(cx, &scratch));
  find_first_descendants(inverse, first_descendant);
  size_t subtree_count = 0;
  for (vi_cholmod_index k = node_count - 1; k >= 0; k--) {
    if (k - first_descendant[k] > node_count / MIN_SUBTREE_COUNT) {
      const supernode node = get_supernode(inverse->factor, k);
      VI_USE_THREADS(node.values.rows > MAX_SERIAL_ROWS ? 0 : 1);
      VI_TRY(invert_supernode(cx, inverse, node));
    } else {
      roots[subtree_count++] = k;
      k = first_descendant[k]; /* Skip the subtree. */
    }
  }
  subtree_task task = {.inverse = inverse, .roots = roots, .first_descendant = first_descendant};
  return vi_run_parallel_tasks(cx, subtree_count, invert_subtree, &task);
}
