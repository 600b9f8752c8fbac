/* Quickselect with a branchless partition, and an indirect radix sort. */
#include "stats/order_statistics.h"

#include <math.h>
#include <stdlib.h>

/* Lomuto's partition without branches: moves the values below `pivot` to the front, and returns their count.
 */
static size_t partition_values(double *values, size_t count, double pivot) {
  size_t below_count = 0;
  for (size_t i = 0; i < count; i++) {
    const double value = values[i];
    values[i] = values[below_count];
    values[below_count] = value;
    below_count += value < pivot;
  }
  return below_count;
}

/* A linear congruential generator chooses the pivots, so that sorted or periodic input is not a worst case.
 * For a rank in a tail, the most extreme of several values leaves few for the next pass. */
static double choose_pivot(const double *values, size_t count, size_t rank, uint64_t *lcg_state) {
  const bool is_low = rank < count / 16, is_high = count - rank < count / 16;
  double pivot = 0;
  for (int k = 0; k < (is_low || is_high ? 6 : 1); k++) {
    const double value = values[(*lcg_state >> 16) % count];
    *lcg_state = *lcg_state * 6364136223846793005 + 1;
    pivot = k == 0 || (value < pivot) == is_low ? value : pivot;
  }
  return pivot;
}

double vi_select_order_statistic(double *values, size_t count, size_t rank) {
  for (uint64_t lcg_state = count;;) {
    const double pivot = choose_pivot(values, count, rank, &lcg_state);
    size_t left_count = partition_values(values, count, pivot);
    if (rank < left_count) {
      count = left_count;
      continue;
    }
    if (left_count == 0) /* The pivot is the minimum, so separate its ties instead. */
      left_count = partition_values(values, count, nextafter(pivot, INFINITY));
    if (rank < left_count || left_count == 0)
      return pivot;
    values += left_count;
    count -= left_count;
    rank -= left_count;
  }
}

double vi_compute_quantile(double *values, size_t count, double probability) {
  const double position = probability * (double)(count - 1);
  const size_t rank = (size_t)position;
  const double lower = vi_select_order_statistic(values, count, rank);
  double upper = values[count - 1];
#pragma omp simd reduction(min : upper)
  for (size_t i = rank + 1; i < count; i++)
    upper = values[i] < upper ? values[i] : upper;
  return lower + (position - (double)rank) * (upper - lower);
}

static int compare_indexed_values(const void *a, const void *b, void *user) {
  const double *values = user;
  const double x = values[*(const uint32_t *)a];
  const double y = values[*(const uint32_t *)b];
  return (x > y) - (x < y);
}

static constexpr int RADIX_BITS = 11;
static constexpr int RADIX = 1 << RADIX_BITS;

/* One stable counting-sort pass on the digit of `keys` that starts at bit `shift`. */
static void sort_by_digit(const uint32_t *keys, int shift, const uint32_t *order, uint32_t *new_order,
                          size_t count) {
  uint32_t bucket_start[RADIX + 1] = {};
  for (size_t i = 0; i < count; i++)
    bucket_start[1 + (keys[i] >> shift) % RADIX]++;
  for (size_t digit = 1; digit < RADIX; digit++)
    bucket_start[digit] += bucket_start[digit - 1];
  for (size_t i = 0; i < count; i++) {
    const uint32_t digit = (keys[order[i]] >> shift) % RADIX;
    new_order[bucket_start[digit]++] = order[i];
  }
}

/* Radix-sorts the values quantised to two digits, and calls qsort only within runs of equal keys. qsort alone
 * would take longer than sampling the chains. */
vi_status vi_argsort(vi_context *cx, const double *values, size_t count, uint32_t *order) {
  VI_SCRATCH(scratch);
  uint32_t *keys = vi_allocate(&scratch, count, sizeof *keys);
  uint32_t *buffer = vi_allocate(&scratch, count, sizeof *buffer);
  VI_TRY(vi_check_allocation(cx, &scratch));
  double minimum = INFINITY, maximum = -INFINITY;
  for (size_t i = 0; i < count; i++) {
    minimum = values[i] < minimum ? values[i] : minimum;
    maximum = values[i] > maximum ? values[i] : maximum;
  }
  const double key_scale = (RADIX * RADIX - 1) / (maximum - minimum);
  for (size_t i = 0; i < count; i++) {
    keys[i] = isnormal(key_scale) ? (uint32_t)((values[i] - minimum) * key_scale) : 0;
    order[i] = (uint32_t)i;
  }
  sort_by_digit(keys, 0, order, buffer, count);
  sort_by_digit(keys, RADIX_BITS, buffer, order, count);
  for (size_t first = 0, end = 0; first < count; first = end) {
    bool is_constant = true;
    for (; end < count && keys[order[end]] == keys[order[first]]; end++)
      is_constant = is_constant && values[order[end]] == values[order[first]];
    if (!is_constant)
      qsort_r(order + first, end - first, sizeof *order, compare_indexed_values, (void *)values);
  }
  return VI_OK;
}
