/* Every threshold that switches a method, a model or a warning, with its reason. Block sizes and the
 * tolerances of iterations stay beside their algorithms. */
#ifndef VI_BASE_POLICY_H
#define VI_BASE_POLICY_H

#include <stddef.h>

/* ---- Engine selection. Costs are in floating-point operations. ---- */

/* The implicit engines approximate more than the dense ones, and are charged at least this much for it: about
 * half a second. */
constexpr double VI_APPROXIMATION_COST = 5e9;

/* The sizes at which a default dense fit, with its noise screens, costs VI_APPROXIMATION_COST. */
constexpr double VI_DENSE_BREAK_EVEN_UNKNOWNS = 600;
constexpr double VI_DENSE_BREAK_EVEN_ENTRIES = 2e7;

/* Up to these sizes an operator is converted to a dense matrix when only a dense engine has a required
 * capability: 1.6 GB, and about a minute. */
constexpr double VI_MAX_CONVERTED_UNKNOWNS = 5000;
constexpr double VI_MAX_CONVERTED_ENTRIES = 2e8;

/* The cost of conjugate gradients with sampled variances, in units of one sparse factorisation: a minimum,
 * and for each entry of H. */
constexpr double VI_MIN_KRYLOV_COST = 5e9;
constexpr double VI_KRYLOV_COST_PER_ENTRY = 1e4;

/* Above this size the Fourier engine, where it is exact, is faster than a dense one. */
constexpr double VI_MIN_FOURIER_UNKNOWNS = 100;

/* The cost up to which a user's L is factored to find its rank on an implicit engine. */
constexpr double VI_MAX_PENALTY_FACTOR_COST = 3e8;

/* The fraction of the usual iterations that an implicit engine spends when a dense one can take over. */
constexpr double VI_EFFORT_WITH_FALLBACK = 0.15;

/* ---- Selection of the noise model ---- */

/* The difference in log evidence that rejects a model: a Bayes factor of 100. */
constexpr double VI_DECISIVE_LOG_EVIDENCE = 4.6;

/* A simpler noise model is kept within this log evidence of the best. It is small, because the evidence
 * already charges for parameters, and too rich a noise model costs less accuracy than too simple a one. */
constexpr double VI_NOISE_EVIDENCE_MARGIN = 1.5;

/* Fewer residual degrees of freedom than this say nothing of the noise distribution. */
constexpr int VI_MIN_SCREENED_ROWS = 8;

/* Above this ratio of degrees of freedom to data, the residuals reflect the prior and not the noise. */
constexpr double VI_MAX_SCREENED_DOF_FRACTION = 0.9;

/* Heavy tails are fitted if the normality test's p-value is below the second value; or below the first,
 * unless a fit to the residuals shows that they cannot win. That fit is reliable from the stated number of
 * rows, and up to the stated ratio of degrees of freedom to rows. */
constexpr double VI_SUSPECT_NORMALITY = 0.02;
constexpr double VI_REJECTED_NORMALITY = 1e-4;
constexpr int VI_MIN_HISTOGRAM_ROWS = 500;
constexpr double VI_MAX_HISTOGRAM_DOF_FRACTION = 0.25;

/* A row has high leverage if its leave-one-out variance is this many noise variances. An outlier there lowers
 * lambda until it looks ordinary, but such rows then hold more than the stated fraction of the penalty. */
constexpr double VI_HIGH_LEVERAGE_VARIANCE = 10;
constexpr double VI_HIGH_LEVERAGE_PENALTY_FRACTION = 0.3;

/* Without an evidence, a richer family must gain this much log likelihood on the residuals, in all and for
 * each row. Enough data reject any distribution; Student-t noise passes below about 15 degrees of freedom.
 * One z-score that exceeds the outlier threshold by the last value also suffices. */
constexpr double VI_MIN_RESIDUAL_GAIN = VI_DECISIVE_LOG_EVIDENCE + 2;
constexpr double VI_MIN_RESIDUAL_GAIN_PER_ROW = 0.003;
constexpr double VI_GROSS_OUTLIER_MARGIN = 3;

/* AR(1) noise is scanned above this z-score of the residuals' lag-1 correlation. A fit that uses more than
 * the stated fraction of the data can absorb correlation, so it is scanned too, up to the stated cost. */
constexpr double VI_SERIAL_Z_SCORE = 2.5;
constexpr double VI_ABSORBING_DOF_FRACTION = 0.1;
constexpr double VI_MAX_SPECULATIVE_SCAN_COST = 3e7;

/* Moment matching treats the truncations of correlated rows as independent. It underestimates sds by more
 * than 15% once about this many rows lie within the stated number of sds of the end of their support.
 * Rows of lower leverage than the last value have no effect. */
constexpr double VI_MIN_TRUNCATED_ROWS = 5;
constexpr double VI_TRUNCATED_ROW_SDS = 2.5;
constexpr double VI_MIN_TRUNCATED_ROW_LEVERAGE = 0.01;

/* The limit on the magnitude of an AR(1) correlation. At 1 the process has no stationary variance. */
constexpr double VI_MAX_RHO = 0.995;

/* The scan's few values of rho underestimate the gain, so under Gaussian noise this gain suffices. */
constexpr double VI_MIN_AR1_SCAN_GAIN = 2.6;

/* An engine without AR(1) noise reports correlation if the signs of neighbouring residuals agree more often
 * than they differ by this fraction of the rows, plus this many standard errors. */
constexpr double VI_SIGN_AGREEMENT_FRACTION = 0.1;
constexpr double VI_SIGN_AGREEMENT_Z_SCORE = 4;

/* A heavy-tailed fit with sigma at its floor has locked onto tied data if this fraction of the residuals
 * exceed this many sigmas. */
constexpr double VI_TIED_FIT_FRACTION = 0.4;
constexpr double VI_TIED_FIT_SIGMAS = 100;

/* Heavy tails are ruled out if this fraction of the rows lie in runs of outliers that begin or end within
 * this multiple of the outlier threshold. */
constexpr double VI_MAX_MISFIT_OUTLIER_FRACTION = 0.12;
constexpr double VI_MAX_GRADUAL_ONSET = 2;

/* A heavy-tailed AR(1) fit has read a drift as one decaying innovation if the first residual exceeds this
 * many sigmas, and this fraction of the others have its sign. */
constexpr double VI_DRIFT_FIT_SIGMAS = 4;
constexpr double VI_DRIFT_FIT_FRACTION = 0.9;

/* Each unknown on a bound costs about one degree of freedom, so a mostly zero solution inflates sigma even in
 * the exact posterior. Above this multiple of a reference value, sigma is fixed at that value, which needs
 * the stated residual degrees of freedom. */
constexpr double VI_MAX_SIGMA_INFLATION = 2;
constexpr double VI_MIN_REFERENCE_SIGMA_DOF = 5;

/* ---- Selection of the scale model ---- */

/* With fewer rows, neither a varying scale nor the variance of counts can be told from a constant. */
constexpr double VI_MIN_SCALED_ROWS = 12;

/* A fit with a constant scale blurs the scale's variation, so this gain in log evidence admits a candidate.
 */
constexpr double VI_SUSPECT_SCALE_GAIN = 2;

/* Below these scan statistics of the errors, a scale model does not reach that gain. */
constexpr double VI_FITTED_SCAN_Z_SCORE = 2.5;
constexpr double VI_SMOOTH_SCAN_Z_SCORE = 3.5;

/* The evidence counts at most this many rows, so that an rms variation below about 10% is ignored. */
constexpr double VI_MAX_SCALE_SAMPLE_SIZE = 1500;

/* Larger errors in at most this many consecutive rows, or this fraction of all, are a burst of outliers and
 * not a change of scale. */
constexpr double VI_MAX_BURST_ROWS = 8;
constexpr double VI_MAX_BURST_FRACTION = 0.06;

/* A scale model has absorbed signal if its errors have this lag-1 correlation, beyond one standard error, and
 * this multiple of the squares of a constant scale's errors. */
constexpr double VI_LOST_SIGNAL_CORRELATION = 0.2;
constexpr double VI_LOST_SIGNAL_MISFIT_RATIO = 1.5;

/* Integers are Poisson counts if their sd is within this factor of the counts', and their correlation below
 * the second value, each beyond the stated number of standard errors; and up to this fraction are outliers.
 */
constexpr double VI_MAX_COUNT_DISPERSION = 1.1;
constexpr double VI_MAX_COUNT_CORRELATION = 0.05;
constexpr double VI_DISPERSION_Z_SCORE = 2.8;
constexpr double VI_MAX_COUNT_OUTLIER_FRACTION = 0.25;

/* Integers above this rate whose largest fitted value is within this factor of the smallest are not tried as
 * counts: their variance can equal their mean by coincidence, and a constant one fits as well. */
constexpr double VI_MAX_LOW_COUNT_RATE = 30;
constexpr double VI_MIN_COUNT_RATE_RATIO = 1.5;

/* Two thirds of the errors of counts are within one sd. Below this fraction, counts are not tried. */
constexpr double VI_MIN_SMALL_COUNT_ERROR_FRACTION = 0.25;

/* ---- Expectation propagation and the integral over the hyperparameters ---- */

/* Fractional updates halve their power down to this, after this many failed points in a search for the mode,
 * or if this fraction of the cubature points fail. */
constexpr double VI_MIN_EP_POWER = 0.25;
constexpr int VI_MAX_EP_FAILURES = 8;
constexpr double VI_MAX_FAILED_CUBATURE_FRACTION = 0.1;

/* Above these costs of one sweep, the cubature takes half its points, or two on each axis. The posterior of
 * theta is narrow in problems of that size. */
constexpr double VI_HALF_CUBATURE_COST = 2e7;
constexpr double VI_AXIAL_CUBATURE_COST = 2e8;

/* Below this nu, a row whose cavity is wider than this many sigmas gives the posterior distant modes, which
 * expectation propagation can miss even where it converges. */
constexpr double VI_MULTIMODAL_NU = 2;
constexpr double VI_MULTIMODAL_CAVITY_SIGMAS = 8;

/* Sampled cavities of the data are accurate enough for moment matching with this many probes, or below this
 * ratio of degrees of freedom to data. Otherwise the data keep variational sites. */
constexpr int VI_MIN_CAVITY_PROBES = 32;
constexpr double VI_MAX_CAVITY_DOF_FRACTION = 0.15;

/* An engine without a log determinant integrates over the prior's weights if the log of one has at least this
 * sd, and there are at most this many unknowns. Each lattice node costs several sweeps. */
constexpr double VI_MIN_INTEGRATED_WEIGHT_SD = 0.3;
constexpr int VI_MAX_INTEGRATED_UNKNOWNS = 1024;

/* The log prior odds of a Matern order against the next, under auto: too smooth a prior misses edges with
 * narrow error bars, and turns them into outliers. */
constexpr double VI_ORDER_PENALTY = 3;

/* Column norms weight the prior if their 90th percentile is above this many times their 10th. Norms below the
 * given fraction of the largest are raised to it. */
constexpr double VI_MIN_SENSITIVITY_RATIO = 2;
constexpr double VI_MIN_RELATIVE_SENSITIVITY = 1e-4;

/* The focused prior's weights are fitted to the data, so its log evidence is reduced by this for each degree
 * of freedom. That exceeds what they gain on stationary fields. Its log odds are then halved, because the
 * correction is rough. */
constexpr double VI_FOCUSING_PENALTY = 0.8;

/* A flat prior on the log of one of several weights is improper. It is cut off where the penalty's precision
 * is this factor below that of the solution's size, or above the data's. */
constexpr double VI_WEIGHT_LIMIT_MARGIN = 100;

/* A sum of penalties without a Kronecker structure is factorised twice for each weight in each sweep. Above
 * this many operations for one factor, a large problem would take hours, and is rejected. */
constexpr double VI_MAX_PENALTY_SUM_FACTOR_COST = 1e10;

/* ---- MCMC ---- */

/* Chains that reach their budget replace the approximation below this R-hat; and below the second, the
 * linearisation of a nonlinear model. */
constexpr double VI_USABLE_R_HAT = 1.05;
constexpr double VI_USABLE_NONLINEAR_R_HAT = 1.15;

/* The noise's hyperparameters need collapsed moves above this ratio of degrees of freedom to data. */
constexpr double VI_COLLAPSED_NOISE_DOF_FRACTION = 0.25;

/* A row is a candidate for the outlier-switching move, and is moved, if its cavity is wider than these many
 * sigmas in the approximation, and in the chain's state. */
constexpr double VI_SWITCH_CANDIDATE_SIGMAS = 0.7;
constexpr double VI_SWITCH_SIGMAS = 1.4;

/* Transport-map steps replace most trajectories if they tune to an angle above this. */
constexpr double VI_MIN_TRANSPORT_ANGLE = 0.6;

/* A nonlinear model's own gradient drives some trajectories if it takes fewer seconds than this. */
constexpr double VI_MAX_EXACT_GRADIENT_SECONDS = 4e-3;

/* Trajectories reflect off the limits of a likelihood's support that lie within this many sds. */
constexpr double VI_REFLECTED_SUPPORT_SDS = 5;

/* ---- Warnings of a linear fit ---- */

/* The data are reported as free of noise below this ratio of the noise's energy to theirs; and as fitted by
 * the unpenalised unknowns below the second. */
constexpr double VI_NOISE_FREE_RATIO = 1e-24;
constexpr double VI_EXACT_NULL_FIT_RATIO = 1e-29;

/* Sigma is reported at its floor, and eta at the lowest value that an iterative engine reaches, within these
 * distances of their logs. */
constexpr double VI_SIGMA_FLOOR_MARGIN = 0.05;
constexpr double VI_REACHABLE_ETA_MARGIN = 0.2;

/* Lambda stops rising, and no signal is reported, below these degrees of freedom. */
constexpr double VI_SITE_NO_SIGNAL_DOF = 1e-3;

/* A heavy-tailed fit interpolates a row whose leverage is above 1 less this, so the row is no outlier. */
constexpr double VI_INTERPOLATED_ROW_MARGIN = 0.1;

/* Whether --device auto may move an H in host memory to the GPU. It stays false until `make test-gpu` has
 * passed on a real device: the CUDA module has run only on the tests' mock. */
constexpr bool VI_AUTO_SELECTS_GPU = false;

/* The value of rows * cols * min(rows, cols) from which --device auto opens the GPU, and from which the
 * cholesky engine replaces the dense engine there. It is an estimate: initialising the CUDA libraries should
 * take about as long as a dense reduction of this size on a multicore CPU. */
constexpr double VI_MIN_GPU_OPERATIONS = 1e11;

/* H is treated as low-rank if this many of its rows are numerically dependent. The lowrank engine then costs
 * a few passes over H, which is about the cost of uploading it, so --device auto stays on the CPU. */
constexpr int VI_RANK_TEST_ROW_COUNT = 256;

/* The rows are dependent if an eigenvalue of their Gram matrix is below this fraction of the mean. */
constexpr double VI_RANK_TEST_TOLERANCE = 1e-10;

/* The largest A_jj (A^-1)_jj that the cholesky engine accepts. The relative rounding error of a variance is
 * about this times 1e-16 times a factor that grows with the size. Beyond it, the dense engine takes over. */
constexpr double VI_MAX_CHOLESKY_CONDITION = 1e10;

/* ---- MCMC diagnostics ---- */

/* Split R-hat and the autocorrelation estimates need at least 5 draws in each half of a chain. */
constexpr int VI_MIN_CHAIN_LENGTH = 10;

/* Chains have converged if R-hat is below this limit and the bulk and tail effective sample sizes reach this
 * minimum. Both are the recommendations of Vehtari et al. (2021). */
constexpr double VI_MAX_R_HAT = 1.01;
constexpr int VI_MIN_ESS = 400;

/* The significance level of the Heidelberger-Welch stationarity test, and the largest half-width of the
 * mean's 95% interval, relative to the mean, that passes its precision test. Both are coda's defaults. */
constexpr double VI_STATIONARITY_TEST_LEVEL = 0.05;
constexpr double VI_MAX_RELATIVE_HALF_WIDTH = 0.1;

/* Up to this many lags, an autocovariance is faster by direct summation than by FFT. */
constexpr int VI_MAX_DIRECT_AUTOCOVARIANCE_LAGS = 256;

/* ---- Importance sampling ---- */

/* Above this Pareto shape k, importance sampling converges too slowly to be used (Vehtari et al., 2024). */
constexpr double VI_MAX_PARETO_K = 0.7;

/* With fewer tail draws than this, the Pareto fit is skipped and k is reported as infinite, as in loo. */
constexpr int VI_MIN_PARETO_TAIL_LENGTH = 5;

/* ---- Tests on residuals and data ---- */

/* Royston's approximation for the Shapiro-Francia test holds for this range of sample sizes. A larger sample
 * takes the asymptotic Jarque-Bera test, and a smaller one is not tested. */
constexpr int VI_MIN_SHAPIRO_FRANCIA_SIZE = 5;
constexpr int VI_MAX_SHAPIRO_FRANCIA_SIZE = 5000;

/* Data count as quantised only if at least one value in this many is a tie, so that the step is comparable to
 * the spacing of the values, and if there are this many distinct levels: any two levels fit some step. */
constexpr int VI_MAX_VALUES_PER_TIE = 10;
constexpr int VI_MIN_QUANTISATION_LEVELS = 3;

/* ---- Integration over the hyperparameters ---- */

/* A point whose log density exceeds the mode's by more than this belongs to another fixed point of the inner
 * iteration, or to none. It would take all the weight, so it is excluded and reported. */
constexpr double VI_MAX_LOG_DENSITY_ABOVE_MODE = 5;

/* Two points on each axis replace importance sampling if the density is close to its Laplace approximation
 * along every axis: the log ratio of the two one-sided scales and the log of the lower scale are small, and
 * so is the standard deviation, which makes functions of the hyperparameters nearly linear over it. */
constexpr double VI_MAX_GAUSSIAN_LOG_ASYMMETRY = 0.2;
constexpr double VI_MAX_GAUSSIAN_LOG_SCALE_ERROR = 0.25;
constexpr double VI_MAX_GAUSSIAN_AXIS_SD = 0.45;

/* The proposal is refitted and sampled again while the effective sample size is below this fraction of the
 * points in one round, because a few points then carry most of the weight. */
constexpr double VI_MIN_CUBATURE_ESS_FRACTION = 0.5;

/* ---- Convolutions ---- */

/* Up to this many taps for each output value, direct summation is faster than a transform. */
constexpr int VI_MAX_DIRECT_CONVOLUTION_TAPS = 250;

/* A cosine transform diagonalises only the axis-symmetric part of H'H. Above this relative asymmetry of the
 * psf's autocorrelation, the preconditioner uses the full Hartley transform instead. */
constexpr double VI_MAX_COSINE_PRECONDITIONER_ASYMMETRY = 0.5;

/* ---- The sparse engine ---- */

/* The cost of one pair of entries in a row, in floating-point operations of the factorisation. Assembly and
 * the row variances visit each pair by indirect addressing. It enters the choice of the engine. */
constexpr double VI_SPARSE_ENTRY_PAIR_COST = 100;

/* The product (A^-1)_jj A_jj is a lower bound on the condition number of the equilibrated A. At this value a
 * variance keeps about four digits, and beyond it the solver reports a breakdown. */
constexpr double VI_MAX_VARIANCE_INFLATION = 1e12;

/* ---- The krylov engine ---- */

/* A conjugate-gradient solve that has not converged after this many iterations counts as a breakdown. */
constexpr int VI_MAX_PCG_ITERATIONS = 20000;

/* The iteration count grows without bound as eta falls, and on noise-free data so does the evidence. A solve
 * below the typical eta therefore has a lower limit, which ends the search for eta. It is this budget of
 * iterations times unknowns, clamped to this range, or this multiple of the first solve's count if larger. */
constexpr double VI_LOW_ETA_WORK_BUDGET = 4e7;
constexpr double VI_MIN_LOW_ETA_ITERATIONS = 300;
constexpr double VI_MAX_LOW_ETA_ITERATIONS = 1000;
constexpr double VI_LOW_ETA_ITERATION_GROWTH = 8;

/* Up to this many weighted rows, one unit probe for each row is affordable and gives exact variances. */
constexpr int VI_MAX_EXACT_PROBE_ROWS = 256;

/* Up to this many unknowns, probes are cheap enough to continue until the maximum error of the standard
 * deviations meets the target. Above it, only their root-mean-square error must. */
constexpr int VI_MAX_SIZE_FOR_MAX_ERROR_TARGET = 4096;

/* Over probe solutions x, the mean of x' A x is the number of unknowns. If it is below this fraction of that,
 * by more than this many standard errors, the solves stopped early and the solver reports a breakdown. */
constexpr double VI_MIN_PROBE_ENERGY_FRACTION = 0.98;
constexpr double VI_MAX_PROBE_ENERGY_Z_SCORE = 7;

/* ---- Residual diagnostics ---- */

/* Probability that the largest of n Gaussian z-scores is flagged as an outlier (Bonferroni, two-sided). */
constexpr double VI_OUTLIER_SIGNIFICANCE = 0.01;
/* A run of equal signs that is this much longer than log2(n) occurs by chance about once in 500 data sets. */
constexpr double VI_SIGN_RUN_MARGIN = 8;
/* Skewed noise has more residuals of one sign, so this many signs count as one bit. */
constexpr double VI_SKEWED_SIGN_RUN_FACTOR = 2.5;
/* Declared sigmas are reported as wrong if the fitted scale differs by this factor, which users tolerate,
 * plus this many standard errors of its logarithm. */
constexpr double VI_MAX_SIGMA_RATIO = 1.3;
constexpr double VI_SIGMA_RATIO_Z_SCORE = 3;

/* The significance level of each predictive check. Clean data fail one of them about once in 50 data sets. */
constexpr double VI_CHECK_SIGNIFICANCE = 0.003;
/* A significant effect fails a check only above these sizes, at which it changes error bars by about 40%: the
 * low-frequency power, the ratio of the residuals' scales in two bins, and the variance that a trend
 * explains. */
constexpr double VI_MAX_LOW_FREQUENCY_POWER = 2;
constexpr double VI_MAX_RESIDUAL_SCALE_RATIO = 2;
constexpr double VI_MAX_TREND_VARIANCE_FRACTION = 0.05;
/* A fit fails if its absolute residuals exceed those of a constant by this factor, plus a sampling margin. */
constexpr double VI_MAX_MISFIT_RATIO = 1.1;
/* The checks of the scale and the spectrum skip rows above this leave-one-out variance, in noise variances,
 * and counts whose expectation is below the second value. */
constexpr double VI_MAX_CHECKED_PREDICTION_VARIANCE = 1;
constexpr double VI_MIN_CHECKED_COUNT = 3;
/* Checks against the fitted value need its variance to be this multiple of the noise that the fit absorbs. */
constexpr double VI_MIN_FITTED_VARIANCE_RATIO = 10;
/* Outliers are reported above this fraction of the rows, and in a pattern from this number on. A run of them
 * begins gradually if the neighbouring residual has its sign and this z-score. */
constexpr double VI_MAX_OUTLIER_FRACTION = 0.1;
constexpr int VI_MIN_OUTLIER_RUN = 3;
constexpr double VI_GRADUAL_ONSET_Z_SCORE = 2;

/* ---- Rows that are left out ---- */

/* Two measurements that agree to more significant digits than this are copies. */
constexpr int VI_MAX_CHANCE_TIE_DIGITS = 8;
/* Replicates are copies too if they differ by less than this fraction of the noise between rows. */
constexpr double VI_MAX_COPY_SCATTER = 0.2;
/* Noisy data are clipped if a run of equal values has this length, and a probability below the second value.
 */
constexpr size_t VI_MIN_CLIPPED_RUN = 5;
constexpr double VI_CLIPPING_SIGNIFICANCE = 1e-4;
/* Rounding dominates if the scatter is below this fraction of its step, and the data cross this many levels.
 * Above that scatter, the noise dithers the rounding errors. Runs are thinned from the stated length on. */
constexpr double VI_MAX_ROUNDING_DOMINATED_SD = 0.6;
constexpr int VI_MIN_STAIRCASE_STEPS = 6;
constexpr size_t VI_MIN_PLATEAU_LENGTH = 12;

/* ---- Derived quantities ---- */

/* A ratio is summarised only if its denominator is this many sds from zero, so that its sign is certain. */
constexpr double VI_MIN_DENOMINATOR_Z_SCORE = 4.5;
/* A local minimum separates two peaks if it is below this fraction of the lower one. Shallower ones are
 * ripple. */
constexpr double VI_MAX_VALLEY_RATIO = 0.8;
/* Peaks with less than this fraction of the total area are not reported: noise produces such peaks. */
constexpr double VI_MIN_PEAK_AREA_FRACTION = 0.01;
/* A less probable peak is not reported. */
constexpr double VI_MIN_PEAK_PROBABILITY = 0.25;
/* The grid is reported as too narrow if its outer 1 / VI_GRID_EDGE_DIVISOR holds more of the area than a
 * uniform distribution would. Grids with fewer nodes than the divisor are not tested. */
constexpr size_t VI_GRID_EDGE_DIVISOR = 20;

/* ---- The implicit posterior of a large problem ---- */

/* Typical relative standard error of the sds at which probing stops. It is well below their model error. */
constexpr double VI_TARGET_SD_ERROR = 0.03;
/* Default minimum number of probe vectors, which that error estimate needs. */
constexpr double VI_MIN_PROBE_COUNT = 16;
/* The default maximum is VI_PROBE_BUDGET / unknowns, within these limits, which bounds the run time. */
constexpr double VI_PROBE_BUDGET = 2e6;
constexpr double VI_PROBE_LIMIT_LOW = 64;
constexpr double VI_PROBE_LIMIT_HIGH = 1000;
/* One component suffices below this posterior sd of log eta. Stochastic variances hide a larger error. */
constexpr double VI_SINGLE_COMPONENT_SD_EXACT = 0.007;
constexpr double VI_SINGLE_COMPONENT_SD_STOCHASTIC = 0.03;
/* Otherwise the Gauss quadrature in log eta has VI_COMPONENT_COUNTS[k] nodes, where k is the number of these
 * limits that the sd reaches: a wider posterior needs a higher degree. */
constexpr double VI_COMPONENT_SD_LIMITS[] = {0.05, 0.15, 0.4, 1};
constexpr size_t VI_COMPONENT_COUNTS[] = {2, 3, 6, 10, 16};
/* Each component stores four vectors, so above this number of unknowns their count is limited. */
constexpr size_t VI_MEMORY_LIMITED_UNKNOWNS = 50000;
constexpr size_t VI_MEMORY_LIMITED_COMPONENT_COUNT = 3;

/* ---- The conjugate model ---- */

/* Eta is reported to be at a limit if more than this posterior probability lies within the given factor of
 * it. The evidence is flat towards the upper limit, so that margin is wider. */
constexpr double VI_MAX_MASS_AT_ETA_LIMIT = 0.05;
constexpr double VI_UPPER_ETA_MARGIN = 100;
constexpr double VI_LOWER_ETA_MARGIN = 10;
/* GCV and the L-curve can select a spurious optimum. A warning is given if their eta is this factor below the
 * support of its posterior. */
constexpr double VI_SPURIOUS_ETA_FACTOR = 1000;
/* On a large problem, eta is at its lower limit when the residual degrees of freedom fall below the first
 * value, and at its upper limit when the penalised ones fall below the second. The solution no longer changes
 * beyond them. */
constexpr double VI_EXACT_FIT_RESIDUAL_DOF = 0.01;
constexpr double VI_NO_SIGNAL_DOF = 1e-4;
/* With fewer inliers than this beyond the unpenalised dimensions, the evidence cannot detect correlation. */
constexpr size_t VI_MIN_AR1_INLIERS = 8;

/* ---- Nonlinear models ---- */

/* A model is cheap below this time for one evaluation: MCMC on it then takes seconds. */
constexpr double VI_MAX_CHEAP_MODEL_SECONDS = 2e-4;
/* Limits on the number of linearisations. An expensive model under the refined method gets few, because the
 * correction that follows does not need a converged one. */
constexpr int VI_MAX_LINEARISATIONS = 30;
constexpr int VI_MAX_EXPENSIVE_LINEARISATIONS = 3;
/* The noise model is fixed after this many linearisations, because two models could otherwise alternate. */
constexpr int VI_NOISE_SELECTION_LINEARISATIONS = 4;
/* Draws that estimate the sd of the log importance ratios, to about 11%. */
constexpr size_t VI_PILOT_DRAWS = 40;
/* That sd bounds the bias of any posterior mean, in sds. Below the first limit the linearisation is accepted.
 * Below the second, importance resampling keeps about half the draws' efficiency. */
constexpr double VI_MAX_LINEARISATION_SD = 0.1;
constexpr double VI_MAX_RESAMPLING_SD = 0.8;
/* Above this sd an expensive model's surrogate is too inaccurate, and statistical linearisation replaces
 * it. */
constexpr double VI_MIN_ENSEMBLE_SD = 1.6;
/* Above this sd, refitting the quadratic surrogate cannot make importance resampling reliable. */
constexpr double VI_MAX_SURROGATE_REFIT_SD = 5;
/* Exact gradients cost one evaluation for each unknown. Above this dimension, the sd up to which HMC
 * proposals use the surrogate grows with the square of the dimension. */
constexpr double VI_SURROGATE_PROPOSAL_DIMENSION = 6;
/* Draws for importance resampling. They give Monte Carlo errors of about 0.02 and 0.04 sd. */
constexpr double VI_CHEAP_IMPORTANCE_DRAWS = 4000;
constexpr double VI_EXPENSIVE_IMPORTANCE_DRAWS = 1000;
constexpr double VI_MIN_IMPORTANCE_DRAWS = 100;
/* Resampling is rejected if the effective sample size is below this fraction of the draws. */
constexpr double VI_MIN_IMPORTANCE_EFFICIENCY = 0.4;
/* The maximum number of model values in memory (160 MB). It limits the draws and the surrogate. */
constexpr double VI_MAX_STORED_MODEL_VALUES = 2e7;
/* A quadratic surrogate with more terms would need more evaluations than it saves. */
constexpr size_t VI_MAX_SURROGATE_TERMS = 1000;
/* A parameter is weakly identified if its profile log likelihood stays within VI_MAX_PLATEAU_DEPTH of its
 * maximum, which a chain can cross, at VI_PROFILE_STEP_COUNT doubling distances from VI_PROFILE_FIRST_STEP
 * sds. */
constexpr double VI_MAX_PLATEAU_DEPTH = 10;
constexpr double VI_PROFILE_FIRST_STEP = 5;
constexpr int VI_PROFILE_STEP_COUNT = 9;
/* A model with at most this many unknowns is a curve fit. A callback that does not declare its cost is then
 * assumed to be cheap, and otherwise expensive. Particles sample at most this many unknowns well. */
constexpr size_t VI_MAX_CURVE_PARAMETERS = 12;
constexpr double VI_ASSUMED_CURVE_SECONDS = 5e-5;
constexpr double VI_ASSUMED_SIMULATOR_SECONDS = 1e-2;
/* The predicted time of the global search after an ordinary fit, and after one that fits badly. */
constexpr double VI_ROUTINE_SEARCH_SECONDS = 0.2;
constexpr double VI_EXTENDED_SEARCH_SECONDS = 5;
/* A fit that explains less than this fraction of the data's variance may be at a wrong local minimum. */
constexpr double VI_MIN_EXPLAINED_VARIANCE = 0.5;
/* Another minimum is a mode if its log likelihood is within the first value of the best (a ratio of 1000),
 * and the midpoint between it and each other mode is lower by the second. It is reported above the weight. */
constexpr double VI_MAX_MODE_DEPTH = 7;
constexpr double VI_MIN_MODE_BARRIER = 2;
constexpr double VI_MIN_MODE_WEIGHT = 0.005;
/* Minima whose fitted values differ by a squared norm of fewer noise variances are copies under a symmetry.
 */
constexpr double VI_EQUIVALENT_FIT_VARIANCES = 0.25;
/* A flat prior decays beyond this many sds from the mode, which makes every posterior proper; and beyond the
 * second value where the profile likelihood levels off. */
constexpr double VI_PRIOR_TAPER_SDS = 30;
constexpr double VI_PLATEAU_TAPER_SDS = 5;
/* Above this many unknowns, a model with Jacobian products is fitted from them, and is not corrected for its
 * nonlinearity: that would take ten times as many runs as unknowns. */
constexpr size_t VI_MAX_CORRECTED_UNKNOWNS = 200;
/* The largest relative error of a user's Jacobian column. It admits an adjoint of the continuous model. */
constexpr double VI_MAX_JACOBIAN_ERROR = 0.05;
/* With more unknowns, the columns are checked only if a check in random directions fails, to save
 * evaluations. */
constexpr size_t VI_MAX_FULL_JACOBIAN_CHECK = 20;

/* ---- Checks and comparisons of results ---- */

/* The MCMC check warns beyond these errors of the means (in sds) and ratios of the sds, which would change a
 * conclusion. Each is increased by VI_CHECK_Z_SCORE Monte Carlo errors, for the maximum over many
 * unknowns. */
constexpr double VI_MAX_CHECK_MEAN_ERROR = 0.25;
constexpr double VI_MAX_CHECK_SD_RATIO = 1.25;
constexpr double VI_CHECK_Z_SCORE = 4;
/* Models whose expected log predictive densities differ by less predict equally well, so the simpler is
 * chosen. */
constexpr double VI_MIN_ELPD_DIFFERENCE = 4;

/* ---- The variants of a kernel's model, and default grids ---- */

/* A variant is fitted if the log likelihood of bounded least squares gains this much from it. */
constexpr double VI_MIN_BACKGROUND_GAIN = 2;
constexpr double VI_MIN_SIGNED_GAIN = 10;
/* A column of H with a larger cosine to the constant could imitate a background. */
constexpr double VI_MAX_BACKGROUND_COSINE = 0.93;
/* Drift and interparticle repulsion also make a distribution negative, so the evidence for that must be
 * strong. */
constexpr double VI_SIGNED_LOG_PRIOR = -15;
/* A peak in a grid's tail points removes them if it has this fraction of the area. */
constexpr double VI_MIN_UNRESOLVED_FRACTION = 0.05;
/* Scattering data hardly distinguish a positive background from the shortest distances, so it is kept down to
 * a probability of 5%. */
constexpr double VI_EXTENT_BACKGROUND_MARGIN = 3;
/* Longer, expensive grids are skipped if a short one fits within this factor of the declared sigmas, and the
 * log evidence has already fallen by the second value. */
constexpr double VI_EXTENT_MAX_SIGMA_FACTOR = 1.5;
constexpr double VI_EXTENT_STOP_EVIDENCE_DROP = 5;

/* The verdict becomes "use with care" when a sensitivity variant shifts the posterior mean by more than this
 * many sds: the assumptions then contribute more uncertainty than the error bars show. */
constexpr double VI_MAX_SENSITIVITY_SHIFT = 1;

/* The largest grid spacing, in blur sds, at which the blur kernel uses the trapezoid rule. Its relative error
 * on a Gaussian is 2 exp(-2 pi^2 / spacing^2), which is 7e-6 here and grows quickly. Coarser grids are
 * integrated exactly against the piecewise linear solution. */
constexpr double VI_BLUR_MAX_TRAPEZOID_SPACING = 1.25;

/* The drt kernel rejects data in which (rows with Im Z > 0) - (rows with Im Z < 0) exceeds this fraction of
 * the rows. Relaxation makes Im Z negative, and inductance reverses that only at the highest frequencies, so
 * such a column almost certainly holds -Im Z. */
constexpr double VI_DRT_MAX_POSITIVE_EXCESS = 0.5;

/* ---- Adaptive priors ---- */

/* The cost is cubic in the rank, so above this --prior auto keeps a single penalty. */
constexpr size_t VI_MAX_AUTO_RANK = 400;

/* That penalty changes its order for this gain in log evidence. Differences cannot win over the identity if
 * neighbouring entries of its solution are less correlated than the second value. */
constexpr double VI_PENALTY_CHOICE_MARGIN = 3;
constexpr double VI_MIN_ORDERED_CORRELATION = 0.3;

/* Bounds count as inactive if this fraction of the draws of the prior adaptive satisfy them. */
constexpr double VI_MIN_FEASIBLE_FRACTION = 0.75;

/* At active bounds, adaptive is tried if sums of Gaussian peaks have less than this probability under
 * log-smooth. It is chosen, and its draws are clipped, if its log evidence is higher. */
constexpr double VI_MAX_CONTESTED_PEAK_WEIGHT = 0.05;

/* Each estimated hyperparameter lowers the log evidence by about this much (its Occam factor). */
constexpr double VI_PARAMETER_PENALTY = 2;

/* A z-score of the residuals' lag-1 autocorrelation above which AR(1) noise is tried. */
constexpr double VI_ADAPTIVE_SERIAL_Z_SCORE = 2;

/* AR(1) noise has absorbed signal if the mean sign of the errors exceeds this, and their squares are this
 * multiple of those under white noise. */
constexpr double VI_MAX_MEAN_SIGN = 0.7;
constexpr double VI_MAX_AR1_MISFIT_RATIO = 15;

/* A more flexible fit can absorb outliers or correlated noise, and leave normal residuals. */
constexpr double VI_MAX_RIGID_DOF_FRACTION = 0.15;
constexpr double VI_MAX_RIGID_LEVERAGE = 0.9;

#endif
