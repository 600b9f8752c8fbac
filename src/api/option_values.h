/* Parsers for the option values that describe a grid, a shape or a parameter's prior. */
#ifndef VI_API_OPTION_VALUES_H
#define VI_API_OPTION_VALUES_H

#include "model/grid.h"
#include "model/nonlinear/parameter_prior.h"

/* Returns true if `text` has the form A:B:N or log:A:B:N, and so is not a file name. */
bool vi_is_grid_range(const char *text);

vi_status vi_parse_grid(vi_context *cx, vi_pool *pool, const char *text, vi_grid *grid);

/* Parses "20x100" into at most VI_MAX_AXES extents. Returns their number, or 0 for invalid text. */
size_t vi_parse_shape(const char *text, size_t *shape);
vi_status vi_reshape_grid(vi_context *cx, const char *shape, vi_grid *grid);

/* Parses text such as "gamma(15,100)". */
vi_status vi_parse_parameter_prior(vi_context *cx, const char *text, vi_parameter_prior *prior);

#endif
