/* Least squares for the unknowns that no prior constrains. */
#ifndef VI_ENGINE_SPECTRAL_NULL_SPACE_H
#define VI_ENGINE_SPECTRAL_NULL_SPACE_H

#include "engine/spectral/standard_form.h"

/* Fills the form's null image, null basis, their log determinant and the rank deficiency. */
vi_status vi_factor_unpenalised(vi_context *cx, vi_pool *pool, vi_standard_form *form);

#endif
