# Writes one summary of R's model matrix for each formula, for formulas.py.
# Arguments: the table (CSV), the formulas (one a line), the output file (TSV).
library(splines)
paths <- commandArgs(trailingOnly = TRUE)
table <- read.csv(paths[1], stringsAsFactors = TRUE)

# The residual sum of squares of `probe` identifies a column space.
compute_rss <- function(design) {
  decomposition <- svd(design, nv = 0)
  basis <- decomposition$u[, decomposition$d > 1e-11 * decomposition$d[1], drop = FALSE]
  signif(sum(table$probe^2) - sum(crossprod(basis, table$probe)^2), 10)
}

# Skips a formula with non-finite values or with more columns than rows.
summarize_formula <- function(text) {
  frame <- model.frame(as.formula(paste("~", text)), table, na.action = na.pass)
  design <- model.matrix(terms(frame), frame)
  if (!all(is.finite(c(design, model.offset(frame)))) || ncol(design) > nrow(design)) return(NULL)
  factors <- Filter(function(column) is.factor(column) || is.logical(column), frame)
  indicators <- lapply(factors, function(column) contrasts(column, contrasts = FALSE))
  data.frame(
    formula = text,
    column_count = ncol(design),
    rss = compute_rss(design),
    indicator_rss = compute_rss(model.matrix(terms(frame), frame, if (length(factors)) indicators)),
    column_checksum = signif(sum(crossprod(design, table$probe)^2), 10),
    offset_checksum = signif(sum(model.offset(frame) * table$probe), 10)
  )
}

summaries <- do.call(rbind, lapply(readLines(paths[2]), summarize_formula))
write.table(summaries, paths[3], sep = "\t", quote = FALSE, row.names = FALSE)
