/* x as a sum of parametric peaks. */
#ifndef VI_INFER_ADAPTIVE_PEAKS_H
#define VI_INFER_ADAPTIVE_PEAKS_H

#include "infer/adaptive/gauss_newton.h"

/* The parameters of one peak. A Gaussian peak has the first three. */
enum { VI_PEAK_LOG_SUM, VI_PEAK_CENTRE, VI_PEAK_LOG_WIDTH, VI_PEAK_LOG_POWER, VI_PEAK_SKEW };
constexpr size_t VI_GAUSSIAN_PEAK_SIZE = 3;
constexpr size_t VI_SHAPED_PEAK_SIZE = 5;
constexpr size_t VI_MAX_PEAK_COUNT = 8;
constexpr size_t VI_MAX_PEAK_PARAMETERS = VI_MAX_PEAK_COUNT * VI_SHAPED_PEAK_SIZE;

/* The centre and the width are in this fraction of the grid's length. */
constexpr double VI_PEAK_LENGTH_UNIT = 0.05;

/* `derivative` receives dx / dtheta if `needs_derivative`, and is otherwise a workspace. */
void vi_evaluate_peaks(const vi_compressed_problem *problem, const vi_positive_model *model,
                       const double *theta, double *x, vi_matrix derivative, bool needs_derivative);

#endif
