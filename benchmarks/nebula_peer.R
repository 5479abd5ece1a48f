# Times NEBULA's plain NB2 mixed model on every column y0, y1... of a table of cells, and prints the result as JSON.
# Usage: Rscript nebula_peer.R DATA.csv CORES
arguments <- commandArgs(trailingOnly = TRUE)
if (!all(vapply(c("nebula", "jsonlite"), requireNamespace, logical(1), quietly = TRUE))) {
  cat('{"absent": true}\n')
  quit()
}
cells <- read.csv(arguments[1])
core_count <- as.integer(arguments[2])
counts <- Matrix::Matrix(t(data.matrix(cells[grep("^y[0-9]+$", names(cells))])), sparse = TRUE)
predictors <- model.matrix(~ case + x, cells)

# Forked workers start faster than those of NEBULA's `ncore`.
fit_genes <- function(indices) {
  nebula::nebula(counts[indices, ], cells$subject, pred = predictors, offset = exp(cells$log_depth),
                 ncore = 1, verbose = FALSE)
}
batches <- parallel::splitIndices(nrow(counts), core_count)
seconds <- system.time(results <- parallel::mclapply(batches, fit_genes, mc.cores = core_count))[["elapsed"]]
stopifnot(!vapply(results, inherits, logical(1), "try-error"))
cat(jsonlite::toJSON(list(seconds = seconds, version = as.character(packageVersion("nebula"))), auto_unbox = TRUE), "\n",
    sep = "")
