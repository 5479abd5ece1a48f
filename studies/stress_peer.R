# Prints each problem's seed, and glmmTMB's log-likelihood and dispersion (NA unless it converged), for stress.py.
suppressPackageStartupMessages(library(glmmTMB))
folder <- commandArgs(trailingOnly = TRUE)[1]

loglik_of <- function(seed) {
  spec <- jsonlite::fromJSON(file.path(folder, paste0(seed, ".json")))
  rows <- read.csv(file.path(folder, paste0(seed, ".csv")))
  rows[c("g", "top", "item")] <- lapply(rows[c("g", "top", "item")], factor)
  parents <- list(poisson = poisson, nb2 = nbinom2, nb1 = nbinom1, genpois = genpois)
  truncated <- list(poisson = truncated_poisson, nb2 = truncated_nbinom2, nb1 = truncated_nbinom1,
                    genpois = truncated_genpois, gamma = function() ziGamma("log"), beta = beta_family)
  family <- (if (spec$zeros %in% c("plain", "inflated")) parents else truncated)[[spec$family]]()
  gate <- as.formula(if (is.null(spec$occurrence)) "~ 0" else spec$occurrence)
  fit <- glmmTMB(as.formula(spec$formula), data = rows, family = family, ziformula = gate)
  if (fit$fit$convergence == 0 && fit$sdr$pdHess) c(-fit$fit$objective, c(fixef(fit)$disp, 0)[1]) else c(NA, NA)
}

for (seed in sub("\\.json$", "", list.files(folder, "\\.json$"))) {
  value <- tryCatch(suppressMessages(suppressWarnings(loglik_of(seed))), error = function(e) c(NA, NA))
  cat(seed, format(value, digits = 12), "\n")
}
