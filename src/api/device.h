/* The choice of a device, and of the cholesky engine, for a problem that is being built. */
#ifndef VI_API_DEVICE_H
#define VI_API_DEVICE_H

#include "api/builder.h"

/* H as vi_set_device_matrix gave it; or nullptr. */
const vi_resident_matrix *vi_get_device_matrix(const vi_problem *problem);

/* Follows vi_build_matrices. It sets model->device, and may set b->large and b->uses_cholesky. */
vi_status vi_choose_device(vi_context *cx, vi_builder *b, size_t data_set_count);

/* For vi_build_system, if b->uses_cholesky is set. */
vi_status vi_build_cholesky_engine(vi_context *cx, const vi_builder *b, vi_implicit_system *system);

#endif
