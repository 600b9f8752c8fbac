/* A dictionary of spikes, centred steps, kinks max(t - c, 0) less their linear fit, Gaussian bumps and cusps
 * exp(-|t - c| / width). Steps and narrow atoms also lie between cells. */
#include "infer/adaptive/dictionary.h"

#include "stats/sample_statistics.h"

static constexpr size_t MAX_GROUP_COUNT = 16;
static constexpr size_t WIDTH_COUNT = 4;

/* Atoms of one kind and width, at evenly spaced centres. */
typedef struct {
  vi_atom_box first;
  double spacing;
  size_t count;
  double prior; /* of the whole group */
} atom_group;

static void remove_linear_fit(const double *position, size_t size, double *values) {
  double mean = 0, squares = 0, product = 0;
  vi_subtract_mean(values, size);
  for (size_t j = 0; j < size; j++)
    mean += position[j] / (double)size;
  for (size_t j = 0; j < size; j++) {
    squares += vi_square(position[j] - mean);
    product += (position[j] - mean) * values[j];
  }
  const double slope = product / squares;
  for (size_t j = 0; j < size; j++)
    values[j] -= slope * (position[j] - mean);
}

static vi_atom_support find_support(vi_atom atom, size_t size) {
  if (atom.kind == VI_ATOM_SPIKE)
    return (vi_atom_support){.first = (size_t)atom.centre, .count = 1};
  if (atom.kind != VI_ATOM_BUMP && atom.kind != VI_ATOM_CUSP)
    return (vi_atom_support){.count = size};
  const double radius = atom.width * (atom.kind == VI_ATOM_BUMP ? 5 : 10);
  const size_t first = (size_t)fmax(atom.centre - radius, 0);
  return (vi_atom_support){.first = first, .count = vi_min((size_t)(atom.centre + radius) + 2, size) - first};
}

vi_atom_support vi_evaluate_atom(const vi_compressed_problem *problem, vi_atom atom, double *values) {
  const size_t size = problem->matrix.cols;
  const double *position = problem->position;
  const vi_atom_support support = find_support(atom, size);
  for (size_t j = support.first; j < support.first + support.count; j++) {
    const double offset = (double)j - atom.centre;
    switch (atom.kind) {
    case VI_ATOM_TREND:
      values[j] = atom.centre > 0 ? position[j] - (double)(size - 1) / 2 : 1;
      break;
    case VI_ATOM_STEP:
      values[j] = offset > 0.5 ? 1 : offset < -0.5 ? 0 : offset + 0.5;
      break;
    case VI_ATOM_KINK:
      values[j] = offset > 0 ? position[j] - position[(size_t)atom.centre] : 0;
      break;
    case VI_ATOM_BUMP:
      values[j] = exp(-vi_square(offset / atom.width) / 2);
      break;
    case VI_ATOM_CUSP:
      values[j] = exp(-fabs(offset / atom.width));
      break;
    default:
      values[j] = 1;
    }
  }
  if (atom.kind == VI_ATOM_STEP)
    vi_subtract_mean(values, size);
  if (atom.kind == VI_ATOM_KINK)
    remove_linear_fit(position, size, values);
  const vi_matrix column = vi_as_column(values + support.first, support.count);
  if (atom.kind == VI_ATOM_KINK || atom.kind == VI_ATOM_TREND)
    vi_scale_matrix(column, 1 / vi_compute_max_abs(column));
  return support;
}

static void compute_image(const vi_dictionary *dictionary, size_t index) {
  const vi_atom_support support =
      vi_evaluate_atom(dictionary->problem, dictionary->atoms[index], dictionary->values);
  vi_gemm(1, vi_view_columns(dictionary->problem->matrix, support.first, support.count),
          vi_as_column(dictionary->values + support.first, support.count), 0,
          vi_view_transpose(vi_view_rows(dictionary->images, index, 1)));
}

bool vi_set_atom(const vi_dictionary *dictionary, size_t index, vi_atom atom) {
  vi_atom *entry = &dictionary->atoms[index];
  if (entry->centre == atom.centre && entry->width == atom.width)
    return false;
  *entry = atom;
  compute_image(dictionary, index);
  return true;
}

size_t vi_find_entry(const vi_dictionary *dictionary, vi_atom atom) {
  for (size_t entry = dictionary->kind_start[atom.kind]; entry < dictionary->kind_start[atom.kind + 1];
       entry++) {
    const vi_atom_box *box = &dictionary->boxes[entry];
    if (fabs(atom.centre - box->middle.centre) < box->centre_range / 2 &&
        (box->log_width_range == 0 || fabs(log(atom.width / box->middle.width)) < box->log_width_range / 2))
      return entry;
  }
  return SIZE_MAX;
}

/* Boxes that start at first.middle.centre, and end as far from the last cell. */
static atom_group make_group(vi_atom_box first, double spacing, size_t size, double prior) {
  const double span = fmax((double)size - 1 - 2 * first.middle.centre, 0);
  return (atom_group){
      .first = first, .spacing = spacing, .count = (size_t)(span / spacing) + 1, .prior = prior};
}

/* Data of low rank cannot locate an atom to a cell, so their atoms are further apart. */
static size_t list_groups(vi_matrix matrix, atom_group *groups) {
  const size_t size = matrix.cols;
  const double stride = ceil((double)size / (8 * (double)matrix.rows));
  const vi_atom_box free_step = {.middle = {.kind = VI_ATOM_STEP, .centre = (1 + stride) / 2},
                                 .centre_range = stride};
  size_t count = 0;
  groups[count++] = (atom_group){.first.middle.kind = VI_ATOM_TREND, .spacing = 1, .count = 2, .prior = 0.04};
  groups[count++] = make_group((vi_atom_box){.middle.kind = VI_ATOM_SPIKE}, stride, size, 0.2);
  groups[count++] =
      make_group((vi_atom_box){.middle = {.kind = VI_ATOM_STEP, .centre = 0.5}}, stride, size, 0.15);
  groups[count++] = make_group(free_step, stride, size, 0.15);
  groups[count++] =
      make_group((vi_atom_box){.middle = {.kind = VI_ATOM_KINK, .centre = 1}}, stride, size, 0.12);
  const double min_width = 0.6 * stride;
  const double log_step = log(fmax((double)size / 25 / min_width, 3)) / (WIDTH_COUNT - 1);
  for (vi_atom_kind kind = VI_ATOM_BUMP; kind <= VI_ATOM_CUSP; kind++)
    for (size_t index = 0; index < WIDTH_COUNT - (kind == VI_ATOM_CUSP); index++) {
      const double width = min_width * exp(log_step * (double)index);
      const double spacing = fmax(stride, width) * (kind == VI_ATOM_CUSP ? 1 : 0.7);
      const vi_atom_box box = {
          .middle = {.kind = kind, .width = width}, .centre_range = spacing, .log_width_range = log_step};
      groups[count++] = make_group(box, spacing, size, kind == VI_ATOM_CUSP ? 0.04 : 0.06);
    }
  return count;
}

vi_status vi_create_dictionary(vi_context *cx, vi_pool *pool, const vi_compressed_problem *problem,
                               vi_dictionary *dictionary) {
  const vi_matrix matrix = problem->matrix;
  atom_group groups[MAX_GROUP_COUNT];
  const size_t group_count = list_groups(matrix, groups);
  size_t atom_count = 0;
  double total_prior = 0;
  *dictionary = (vi_dictionary){.problem = problem};
  for (const atom_group *group = groups; group < groups + group_count; group++) {
    atom_count += group->count;
    total_prior += group->prior;
    dictionary->kind_prior[group->first.middle.kind] += group->prior;
    dictionary->kind_start[group->first.middle.kind + 1] = atom_count;
  }
  vi_atom_box *boxes = VI_NEW(pool, vi_atom_box, atom_count);
  double *prior = vi_allocate_doubles(pool, atom_count);
  dictionary->boxes = boxes;
  dictionary->prior = prior;
  dictionary->atoms = VI_NEW(pool, vi_atom, atom_count);
  dictionary->values = vi_allocate_doubles(pool, matrix.cols);
  dictionary->images = vi_view_transpose(vi_allocate_matrix(pool, matrix.rows, atom_count));
  VI_TRY(vi_check_allocation(cx, pool));
  size_t index = 0;
  for (const atom_group *group = groups; group < groups + group_count; group++)
    for (size_t k = 0; k < group->count; k++, index++) {
      boxes[index] = group->first;
      boxes[index].middle.centre += (double)k * group->spacing;
      prior[index] = group->prior / dictionary->kind_prior[group->first.middle.kind] / (double)group->count;
      dictionary->atoms[index] = boxes[index].middle;
      compute_image(dictionary, index);
    }
  vi_scale_matrix(vi_as_column(dictionary->kind_prior, VI_ATOM_KIND_COUNT), 1 / total_prior);
  return VI_OK;
}
