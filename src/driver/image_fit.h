/* Runs the image solver on data sets, and describes what it chose. */
#ifndef VI_DRIVER_IMAGE_FIT_H
#define VI_DRIVER_IMAGE_FIT_H

#include "driver/fit.h"

/* As vi_fit_data_sets, for a model that has an `image`. */
vi_status vi_fit_images(vi_context *cx, const vi_model *model, const vi_settings *settings, vi_matrix data,
                        vi_solution *const *solutions);

#endif
