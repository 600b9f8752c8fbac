/* The options of a demo. */
#ifndef VI_API_DEMO_OPTIONS_H
#define VI_API_DEMO_OPTIONS_H

#include "api/options.h"
#include "demos/demo.h"

/* Gives the options that the user has not set the demo's defaults, and derives the simulation's settings. */
vi_status vi_resolve_demo_options(vi_context *cx, const vi_demo *demo, vi_options *options,
                                  vi_demo_settings *settings);

#endif
