/* Follows peaks through a series. A track is a peak's identity across the sets. Each set's peaks are aligned
 * with the tracks by dynamic programming, which keeps their order and minimises the total displacement. */
#include "command/batch.h"

#include "io/write.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* As fractions of the grid's range: the displacement beyond which a peak starts a new track, and the extra
 * cost of resuming a track that the previous set lacks. */
static constexpr double MAX_DISPLACEMENT = 0.125;
static constexpr double RESUMPTION_COST = 0.04;
/* A track whose peaks have a lower mean probability is numbered after the others. */
static constexpr double MIN_MEAN_PROBABILITY = 0.9;
static constexpr size_t NO_TRACK = SIZE_MAX;

typedef struct {
  size_t id, last_set, peak_count;
  double position;                      /* the latest */
  double position_sum, probability_sum; /* over the sets */
} peak_track;

typedef struct {
  size_t number; /* in its own set */
  double position, probability;
  size_t track_id;
} set_peak;

typedef struct {
  vi_pool *pool;
  peak_track *tracks;
  size_t track_count, solved_count;
  set_peak *peaks; /* set after set */
  size_t peak_count;
} peak_tracker;

/* Maps the grid's range to [0, 1]. */
static double normalise_position(const vi_grid *grid, double position) {
  const double coordinate = grid->is_logarithmic ? log(position) : position;
  const double first = grid->coordinate ? grid->coordinate[0] : 1;
  const double last = grid->coordinate ? grid->coordinate[grid->size - 1] : (double)grid->size;
  const double fraction = (coordinate - first) / (last - first);
  return isfinite(fraction) ? fraction : 0;
}

static double get_peak_probability(const vi_result *result, size_t number) {
  for (size_t k = 0; k < result->derived_count; k++) {
    const char *suffix;
    if (vi_parse_peak_number(result->derived[k].name, &suffix) == number &&
        strcmp(suffix, "_probability") == 0)
      return result->derived[k].mean;
  }
  return 1;
}

static vi_status append_peaks(vi_context *cx, peak_tracker *tracker, const vi_grid *grid,
                              const vi_result *result) {
  for (size_t k = 0; k < result->derived_count; k++) {
    const char *suffix;
    const size_t number = vi_parse_peak_number(result->derived[k].name, &suffix);
    if (number == 0 || strcmp(suffix, "_position") != 0)
      continue;
    tracker->peaks =
        vi_reserve_capacity(tracker->pool, tracker->peaks, tracker->peak_count + 1, sizeof(set_peak));
    VI_TRY(vi_check_allocation(cx, tracker->pool));
    tracker->peaks[tracker->peak_count++] =
        (set_peak){.number = number,
                   .position = normalise_position(grid, result->derived[k].mean),
                   .probability = get_peak_probability(result, number),
                   .track_id = NO_TRACK};
  }
  return VI_OK;
}

static int compare_tracks(const void *first, const void *second) {
  const peak_track *a = first, *b = second;
  if (a->position != b->position)
    return a->position < b->position ? -1 : 1;
  return a->id < b->id ? -1 : 1;
}

static double get_match_gain(const peak_tracker *tracker, const set_peak *peak, const peak_track *track) {
  const double resumption_cost = track->last_set + 1 == tracker->solved_count ? 0 : RESUMPTION_COST;
  return MAX_DISPLACEMENT - fabs(peak->position - track->position) - resumption_cost;
}

static void extend_track(const peak_tracker *tracker, set_peak *peak, peak_track *track) {
  peak->track_id = track->id;
  track->position = peak->position;
  track->position_sum += peak->position;
  track->probability_sum += peak->probability;
  track->peak_count++;
  track->last_set = tracker->solved_count;
}

/* gains(i, j) is the best total for the first i peaks and the first j tracks. */
static vi_status align_peaks(vi_context *cx, peak_tracker *tracker, set_peak *peaks, size_t count) {
  VI_SCRATCH(scratch);
  const vi_matrix gains = vi_allocate_zero_matrix(&scratch, count + 1, tracker->track_count + 1);
  tracker->tracks =
      vi_reserve_capacity(tracker->pool, tracker->tracks, tracker->track_count + count, sizeof(peak_track));
  VI_TRY(vi_check_allocation(cx, &scratch));
  VI_TRY(vi_check_allocation(cx, tracker->pool));
  for (size_t i = 1; i <= count; i++)
    for (size_t j = 1; j <= tracker->track_count; j++) {
      const double matched =
          VI_AT(gains, i - 1, j - 1) + get_match_gain(tracker, &peaks[i - 1], &tracker->tracks[j - 1]);
      VI_AT(gains, i, j) = fmax(matched, fmax(VI_AT(gains, i - 1, j), VI_AT(gains, i, j - 1)));
    }
  for (size_t i = count, j = tracker->track_count; i > 0 && j > 0;)
    if (VI_AT(gains, i, j) == VI_AT(gains, i - 1, j))
      i--;
    else if (VI_AT(gains, i, j) == VI_AT(gains, i, j - 1))
      j--;
    else
      extend_track(tracker, &peaks[--i], &tracker->tracks[--j]);
  for (size_t i = 0; i < count; i++)
    if (peaks[i].track_id == NO_TRACK) {
      tracker->tracks[tracker->track_count] = (peak_track){.id = tracker->track_count};
      extend_track(tracker, &peaks[i], &tracker->tracks[tracker->track_count++]);
    }
  qsort(tracker->tracks, tracker->track_count, sizeof(peak_track), compare_tracks);
  return VI_OK;
}

static vi_status rename_peaks(vi_context *cx, const set_peak *peaks, size_t count,
                              const size_t *track_numbers, vi_result *result) {
  for (size_t k = 0; k < result->derived_count; k++) {
    const char *suffix;
    const size_t number = vi_parse_peak_number(result->derived[k].name, &suffix);
    for (size_t i = 0; number > 0 && i < count; i++) {
      const size_t new_number = track_numbers[peaks[i].track_id];
      if (peaks[i].number != number || new_number == number)
        continue;
      const char *name = vi_format_string(result->pool, "peak%zu%s", new_number, suffix);
      VI_TRY(vi_check_allocation(cx, result->pool));
      result->derived[k].name = name;
    }
  }
  return VI_OK;
}

/* Numbers the tracks in the order of their mean positions, which lie in [0, 1]. */
static size_t *number_tracks(const peak_tracker *tracker) {
  size_t *numbers = VI_NEW(tracker->pool, size_t, tracker->track_count);
  for (peak_track *track = tracker->tracks; track < tracker->tracks + tracker->track_count; track++) {
    const bool is_doubtful = track->probability_sum < MIN_MEAN_PROBABILITY * (double)track->peak_count;
    track->position = track->position_sum / (double)track->peak_count + (is_doubtful ? 2 : 0);
  }
  qsort(tracker->tracks, tracker->track_count, sizeof(peak_track), compare_tracks);
  for (size_t j = 0; numbers && j < tracker->track_count; j++)
    numbers[tracker->tracks[j].id] = j + 1;
  return numbers;
}

static vi_status compute_derived_task(vi_context *cx, void *results, size_t set) {
  return vi_result_derived(((vi_result **)results)[set], &(const vi_summary *){}, &(size_t){}, cx->error);
}

vi_status vi_match_peaks(vi_context *cx, vi_result *const *results, size_t count) {
  VI_SCRATCH(scratch);
  const vi_grid *grid = &results[0]->solution.model->grid;
  if (count == 1 || !results[0]->setup->has_peaks || grid->axis_count > 1)
    return VI_OK;
  VI_USE_THREADS(vi_get_thread_count(&results[0]->options, INFINITY));
  VI_TRY(vi_run_parallel_tasks(cx, count, compute_derived_task, (void *)results));
  peak_tracker tracker = {.pool = &scratch};
  size_t *starts = VI_NEW(&scratch, size_t, count + 1);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t set = 0; set < count; set++) {
    if (!results[set]->failure)
      VI_TRY(append_peaks(cx, &tracker, grid, results[set]));
    starts[set + 1] = tracker.peak_count;
    if (!tracker.peaks || tracker.peak_count == starts[set])
      continue;
    VI_TRY(align_peaks(cx, &tracker, tracker.peaks + starts[set], tracker.peak_count - starts[set]));
    tracker.solved_count++;
  }
  if (!tracker.peaks || !tracker.tracks)
    return VI_OK;
  const size_t *track_numbers = number_tracks(&tracker);
  VI_TRY(vi_check_allocation(cx, &scratch));
  for (size_t set = 0; set < count; set++)
    VI_TRY(rename_peaks(cx, tracker.peaks + starts[set], starts[set + 1] - starts[set], track_numbers,
                        results[set]));
  return VI_OK;
}
