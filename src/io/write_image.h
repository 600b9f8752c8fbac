/* The output files that are particular to images. */
#ifndef VI_IO_WRITE_IMAGE_H
#define VI_IO_WRITE_IMAGE_H

#include "io/write.h"

/* True if the output is one result whose unknowns have two or three axes. */
bool vi_is_image_output(const vi_output *output);

/* True if saved CSV and JSON files leave out the values of each pixel. */
bool vi_omits_pixel_tables(const vi_output *output);

/* Of the role that is the file's `set`. */
vi_writer vi_write_tiff;

#endif
