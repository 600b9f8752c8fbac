/* The inference methods. */
#ifndef VI_INFER_METHOD_H
#define VI_INFER_METHOD_H

#include "infer/conjugate/conjugate_model.h"
#include "infer/hyperparameter_integration.h"

typedef vi_status vi_gaussian_method(vi_context *cx, const vi_conjugate_model *model,
                                     const vi_settings *settings, vi_fit *fit);

typedef struct {
  const char *name;
  bool bayesian;     /* it uses hyperpriors */
  bool is_iterative; /* it uses coordinate ascent, from any initial value */
  vi_gaussian_method *gaussian;
  vi_site_method *sites; /* for a model that needs sites; or nullptr */
} vi_method;

const vi_method *vi_get_method(const vi_settings *settings);

/* Runs the chosen method, after adapting the prior on lambda if that is asked for. */
vi_status vi_fit_gaussian(vi_context *cx, const vi_conjugate_model *model, const vi_settings *settings,
                          vi_fit *fit);

vi_gaussian_method vi_fit_refined, vi_fit_vb, vi_fit_vb_point, vi_fit_map, vi_fit_tikhonov, vi_fit_lsq;

#endif
