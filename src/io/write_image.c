#include "io/write_image.h"

#include "base/module.h"
#include "io/formats/tiff_writer.h"
#include "model/image_model.h"

static constexpr size_t MAX_TABULATED_PIXELS = 1'000'000;

bool vi_is_image_output(const vi_output *output) {
  return output->kind == VI_SOLVING && output->count == 1 && output->reports->info->axes > 1;
}

bool vi_omits_pixel_tables(const vi_output *output) {
  return vi_is_image_output(output) && output->reports->info->unknown_count > MAX_TABULATED_PIXELS &&
         !output->job->problem->options.pixel_tables;
}

/* A few channels along the last axis become the samples of a pixel. */
vi_status vi_write_tiff(vi_context *cx, const vi_output *output, FILE *stream) {
  const vi_result_report *report = output->reports;
  const vi_image_model *model = report->result->solution.model->image;
  const vi_extents extents = vi_make_extents(report->info->axes, report->info->shape);
  const bool has_samples = model && report->info->axes == 3 && model->channel_count > 1 &&
                           model->channel_count <= VI_MAX_TIFF_SAMPLES && model->channel_stride == 1;
  const size_t shape[] = {1, extents.length[0], extents.length[1], extents.length[2], 1};
  const size_t *first = has_samples ? shape : shape + 1;
  const vi_tiff_image image = {.values = report->vectors[output->file->set],
                               .page_count = first[0],
                               .height = first[1],
                               .width = first[2],
                               .sample_count = first[3]};
  vi_tiff_writer *write;
  VI_TRY(vi_load_module_symbol(cx, "tiff", "vi_write_module_tiff", "the TIFF writer", (void **)&write));
  return write(cx, image, stream);
}
