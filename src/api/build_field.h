/* The steps of a build that concern priors on fields, after vi_build_field_options. */
#ifndef VI_API_BUILD_FIELD_H
#define VI_API_BUILD_FIELD_H

#include "api/builder.h"

/* The first such option that only a dense engine takes; or nullptr. */
const char *vi_find_dense_field_feature(const vi_builder *builder);

/* Gives the model the placeholder of driver/field_prior.h, if that prior applies. */
vi_status vi_build_field_prior(vi_context *cx, const vi_builder *builder);

#endif
