#include "model/factor/likelihood.h"

static const vi_likelihood AUTOMATIC = {.name = "auto", .has_heavy_tails = true, .is_skewed = true};

static const vi_likelihood *const LIKELIHOODS[] = {[VI_NOISE_AUTO] = &AUTOMATIC,
                                                   [VI_NOISE_GAUSSIAN] = &vi_gaussian_likelihood,
                                                   [VI_NOISE_T] = &vi_student_t_likelihood,
                                                   [VI_NOISE_SKEW_NORMAL] = &vi_skew_normal_likelihood,
                                                   [VI_NOISE_SKEW_T] = &vi_skew_t_likelihood,
                                                   [VI_NOISE_POISSON] = &vi_poisson_likelihood};

const vi_likelihood *vi_get_likelihood(size_t family) {
  return family < VI_COUNT(LIKELIHOODS) ? LIKELIHOODS[family] : nullptr;
}
