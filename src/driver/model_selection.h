/* Selects the noise model, and fits it with the bounds and the prior, on any engine. */
#ifndef VI_DRIVER_MODEL_SELECTION_H
#define VI_DRIVER_MODEL_SELECTION_H

#include "driver/steps.h"

/* Replaces the solution's conjugate fit, unless that is the one selected. */
vi_status vi_select_and_fit_model(vi_context *cx, vi_site_fit *fit, vi_screen screen);

#endif
