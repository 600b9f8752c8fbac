/* The cholesky engine: a dense H with the identity as L, on any back end. */
#ifndef VI_ENGINE_IMPLICIT_CHOLESKY_H
#define VI_ENGINE_IMPLICIT_CHOLESKY_H

#include "backend/device.h"
#include "engine/implicit/system.h"

extern const vi_implicit_engine vi_cholesky_engine;

typedef struct {
  vi_resident_matrix matrix; /* H in the back end's memory; or only the back end */
  vi_matrix host_matrix;     /* H, if it is still to be uploaded; otherwise without values */
  bool expects_row_weights;  /* the unweighted Gram matrix would not be used */
  bool is_eta_fixed;
} vi_cholesky_settings;

/* The doubles that the engine needs in the back end's memory, not counting H. */
double vi_count_cholesky_doubles(size_t col_count);

/* Makes `system` use the engine, and replaces its H with the one in the back end's memory. */
vi_status vi_attach_cholesky_engine(vi_context *cx, vi_pool *pool, vi_cholesky_settings settings,
                                    vi_implicit_system *system);

#endif
