# Rscript structured_peer.R PACKAGE DATA.csv [GRID.csv]: prints the seconds of one package's fit as JSON.
# With a grid, it times sdmTMB's yearly totals instead. Fitting the two parts separately is each peer's faster way.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
if (!requireNamespace(package, quietly = TRUE)) {
  cat('{"absent": true}\n')
  quit()
}
suppressPackageStartupMessages(library(package, character.only = TRUE))
table <- read.csv(arguments[2])
core_count <- parallel::detectCores()

time_parts <- function(fit_part, positive_family) {
  parts <- list(subset(table, y > 0), within(table, y <- as.integer(y > 0)))
  system.time(Map(fit_part, parts, list(positive_family, binomial())))
}

timing <- if (package == "glmmTMB") {
  table[c("time", "id")] <- lapply(table[c("time", "id")], factor)
  time_parts(function(rows, family) {
    glmmTMB(y ~ x1 + x2 + ar1(time + 0 | id), rows, family, control = glmmTMBControl(parallel = core_count))
  }, truncated_nbinom2())
} else if (package == "mgcv") {
  time_parts(function(rows, family) {
    bam(y ~ s(x1) + s(x2) + s(x3), family, rows, discrete = TRUE, nthreads = core_count)
  }, Gamma("log"))
} else {
  fit_timing <- system.time({
    mesh <- make_mesh(table, c("X", "Y"), cutoff = 10)
    fit <- sdmTMB(density ~ 0 + factor(year) + depth_scaled + depth_scaled2, table, mesh,
                  time = "year", family = delta_gamma(), spatiotemporal = "iid")
  })
  if (is.na(arguments[3])) fit_timing else {
    cells <- merge(read.csv(arguments[3]), unique(table["year"]))
    system.time(get_index(predict(fit, cells, return_tmb_object = TRUE), bias_correct = TRUE, area = 4))
  }
}
cat(sprintf('\n{"seconds": %f, "version": "%s"}\n', timing[["elapsed"]], packageVersion(package)))
