/* Completes a fit with sites on an implicit engine. */
#ifndef VI_INFER_IMPLICIT_FIT_H
#define VI_INFER_IMPLICIT_FIT_H

#include "infer/hyperparameter_integration.h"

/* Iterates the search's start to theta's mode, in place, by the rule of the settings' method. */
vi_status vi_find_implicit_mode(vi_context *cx, const vi_settings *settings, vi_mode_search *search);

/* It runs that search first, unless there is a mode. */
vi_site_method vi_finish_implicit_fit;

#endif
