"""Infers a distribution of relaxation times from a noisy decay with four outliers, and writes a report."""

import numpy as np
import varinv

# Two log-normal peaks, at 0.01 s and 0.3 s, as a density per unit ln T2.
relaxation_times = np.geomspace(1e-4, 10, 300)
fast_peak = np.exp(-(np.log(relaxation_times / 0.01) ** 2) / 0.6)
slow_peak = 1.5 * np.exp(-(np.log(relaxation_times / 0.3) ** 2) / 0.4)
log_spacing = np.log(relaxation_times[1] / relaxation_times[0])

t = np.geomspace(5e-4, 3, 400)
signal = np.exp(-t[:, None] / relaxation_times) @ (fast_peak + slow_peak) * log_spacing
d = signal + np.random.default_rng(1).normal(0, 0.01, t.size)
d[[40, 150, 151, 300]] += [-0.5, 0.7, 0.4, 0.6]

result = varinv.solve(kernel="decay", t=t, d=d)
print("noise:", result.noise, "outliers:", result.outliers)
for name in ("peak1_position", "peak2_position"):
    print(f"{name}: {result.derived[name].lower:.3g} to {result.derived[name].upper:.3g} s")
result.report("relaxation.html", x_label="T₂ (s)", t_label="time (s)")
