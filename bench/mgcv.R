# Fits d = H x with a P-spline ("ps") or an adaptive smooth ("ad") for x, by REML.
# Usage: Rscript mgcv.R DIRECTORY BASIS. It reads H.txt and d.txt, which has a column for each data set, and writes
# mean.txt, sd.txt and seconds.txt.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
H <- as.matrix(read.table("H.txt"))
grid <- (seq_len(ncol(H)) - 0.5) / ncol(H)
X <- matrix(grid, nrow(H), ncol(H), byrow = TRUE)

fit_data_set <- function(d) {
  timing <- system.time(fit <- gam(d ~ s(X, by = H, bs = arguments[2], k = ncol(H)) - 1, method = "REML"))
  basis <- PredictMat(fit$smooth[[1]], data.frame(X = grid, H = 1))
  variance <- rowSums((basis %*% vcov(fit, unconditional = TRUE)) * basis)
  list(mean = drop(basis %*% coef(fit)), sd = sqrt(variance), seconds = timing[["elapsed"]])
}

fits <- lapply(read.table("d.txt"), fit_data_set)
for (name in c("mean", "sd", "seconds")) {
  write.table(t(sapply(fits, `[[`, name)), paste0(name, ".txt"), row.names = FALSE, col.names = FALSE)
}
