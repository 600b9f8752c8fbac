/* Results as NumPy's .npy files. */
#include "io/write.h"

#include "api/result.h"
#include "base/text.h"
#include <string.h>

/* The header is padded so that the numbers start at a multiple of 64 bytes. */
static void write_header(const size_t *shape, size_t rank, bool is_complex, FILE *stream) {
  char header[200] = "";
  vi_append_formatted(header, sizeof header, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                      __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>', is_complex ? "c16" : "f8");
  for (size_t axis = 0; axis < rank; axis++)
    vi_append_formatted(header, sizeof header, "%zu,", shape[axis]);
  vi_append_formatted(header, sizeof header, ")}");
  const int length = (int)(strlen(header) + 10 + 64) / 64 * 64 - 10;
  fprintf(stream, "\x93NUMPY\x01%c%c%c%-*s\n", 0, length, 0, length - 1, header);
}

bool vi_have_equal_lengths(const vi_output *output, vi_result_role role) {
  for (size_t k = 1; k < output->count; k++)
    if (vi_get_vector_length(&output->reports[k], role) != vi_get_vector_length(output->reports, role) ||
        (role >= VI_FITTED && output->reports[k].part->is_stacked != output->reports->part->is_stacked))
      return false;
  return true;
}

vi_status vi_write_npy(vi_context *, const vi_output *output, FILE *stream) {
  const vi_result_role role = (vi_result_role)output->file->set;
  const vi_result_report *first = output->reports;
  const bool is_complex = role >= VI_FITTED && first->part->is_stacked;
  const bool has_grid_shape =
      role < VI_PLACES || (role >= VI_FITTED && first->result->solution.model->convolved);
  const bool has_set_axis = output->count > 1;
  const size_t length = vi_get_vector_length(first, role) / (is_complex ? 2 : 1);
  size_t shape[VI_MAX_AXES + 1] = {output->count, length};
  if (has_grid_shape)
    memcpy(shape + 1, first->info->shape, sizeof first->info->shape);
  write_header(shape + !has_set_axis, has_set_axis + (has_grid_shape ? first->info->axes : 1), is_complex,
               stream);
  for (const vi_result_report *report = first; report < first + output->count; report++) {
    const double *values = report->vectors[role];
    for (size_t i = 0; is_complex && i < length; i++)
      fwrite((double[]){values[i], values[length + i]}, sizeof(double), 2, stream);
    fwrite(values, sizeof(double), is_complex ? 0 : length, stream);
  }
  return VI_OK;
}
