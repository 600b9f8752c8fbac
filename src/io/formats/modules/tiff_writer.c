/* Writes single-precision TIFF. libtiff reads back what it has written, so it gets a file in memory. */
#include "io/formats/tiff_writer.h"

#include <sys/mman.h>
#include <tiffio.h>
#include <unistd.h>

static void close_tiff(TIFF **tiff) {
  if (*tiff)
    TIFFCleanup(*tiff);
}

static void close_descriptor(const int *descriptor) {
  if (*descriptor >= 0)
    close(*descriptor);
}

static bool write_page(TIFF *tiff, vi_tiff_image image, size_t page, float *line) {
  static const uint16_t EXTRA_SAMPLES[VI_MAX_TIFF_SAMPLES] = {};
  const size_t line_size = image.width * image.sample_count;
  const bool is_rgb = image.sample_count == 3;
  TIFFSetField(tiff, TIFFTAG_IMAGEWIDTH, (uint32_t)image.width);
  TIFFSetField(tiff, TIFFTAG_IMAGELENGTH, (uint32_t)image.height);
  TIFFSetField(tiff, TIFFTAG_SAMPLESPERPIXEL, (int)image.sample_count);
  TIFFSetField(tiff, TIFFTAG_BITSPERSAMPLE, 32);
  TIFFSetField(tiff, TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_IEEEFP);
  TIFFSetField(tiff, TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
  TIFFSetField(tiff, TIFFTAG_PHOTOMETRIC, is_rgb ? PHOTOMETRIC_RGB : PHOTOMETRIC_MINISBLACK);
  TIFFSetField(tiff, TIFFTAG_ROWSPERSTRIP, (uint32_t)image.height);
  if (!is_rgb && image.sample_count > 1)
    TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, (int)image.sample_count - 1, EXTRA_SAMPLES);
  for (size_t row = 0; row < image.height; row++) {
    for (size_t i = 0; i < line_size; i++)
      line[i] = (float)image.values[(page * image.height + row) * line_size + i];
    if (TIFFWriteScanline(tiff, line, (uint32_t)row, 0) < 0)
      return false;
  }
  return TIFFWriteDirectory(tiff);
}

vi_status vi_write_module_tiff(vi_context *cx, vi_tiff_image image, FILE *stream) {
  VI_SCRATCH(scratch);
  const size_t line_size = image.width * image.sample_count;
  float *line = VI_NEW(&scratch, float, line_size);
  VI_TRY(vi_check_allocation(cx, &scratch));
  const bool is_big = image.page_count * image.height * line_size > 1'000'000'000;
  [[gnu::cleanup(close_descriptor)]] const int descriptor = memfd_create("tiff", MFD_CLOEXEC);
  [[gnu::cleanup(close_tiff)]] TIFF *tiff =
      descriptor < 0 ? nullptr : TIFFFdOpen(descriptor, "tiff", is_big ? "w8" : "w");
  bool is_written = tiff;
  for (size_t page = 0; is_written && page < image.page_count; page++)
    is_written = write_page(tiff, image, page, line);
  if (!is_written)
    return VI_FAIL(cx, VI_ERROR_SYSTEM, "cannot encode a TIFF file of %zu pages", image.page_count);
  char buffer[1 << 16];
  ssize_t count;
  for (off_t offset = 0; (count = pread(descriptor, buffer, sizeof buffer, offset)) > 0; offset += count)
    fwrite(buffer, 1, (size_t)count, stream);
  return count == 0 ? VI_OK : VI_FAIL(cx, VI_ERROR_SYSTEM, "cannot read back an encoded TIFF file");
}
