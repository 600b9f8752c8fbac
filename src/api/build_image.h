/* The steps of a builder that concern psfs and the image solver. */
#ifndef VI_API_BUILD_IMAGE_H
#define VI_API_BUILD_IMAGE_H

#include "api/builder.h"
#include "model/image_model.h"

/* Validates the problem's psf, centres it if it is in FFT order, and normalises it if that is requested. */
vi_status vi_prepare_psf(vi_context *cx, const vi_builder *builder, vi_filter *psf);

/* Sets the extents and the channels of `image`. */
vi_status vi_describe_channels(vi_context *cx, const vi_builder *builder, vi_image_model *image);

/* The option that only the image solver supports; or nullptr. */
const char *vi_find_image_option(const vi_options *options);

/* Sets model->image to a copy of `image` if the image solver is to be used. builder->map is H, unless it is
 * dense or a convolution. */
vi_status vi_choose_image_solver(vi_context *cx, vi_builder *builder, vi_image_model image);

/* Appends to model->extra the columns of a 1-D convolution's extended boundary, if it has one. */
vi_status vi_append_exterior_columns(vi_context *cx, const vi_builder *builder);

#endif
