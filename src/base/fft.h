/* FFTW's planner is not thread-safe by default. */
#ifndef VI_BASE_FFT_H
#define VI_BASE_FFT_H

#include <fftw3.h>

/* Must be called before a plan is created. It is idempotent. */
void vi_make_fft_planner_thread_safe();

#endif
