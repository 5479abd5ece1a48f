# Writes mgcv's fits of one smooth at a time, as the fixture of tests/design/smooths.
# Usage, from the project's root: Rscript studies/smooths.R
suppressPackageStartupMessages(library(mgcv))
table <- read.csv("tests/design/data/formula_table.csv", stringsAsFactors = TRUE)
table$y <- with(table, sin(2 * x) * z + cos(2 * z) + (a == "lo") * x^2 + (k == 2) + 0.3 * probe)
table$ordered_a <- as.ordered(table$a)
new_rows <- data.frame(x = c(-4, -1.1, 0, 0.7, 1.9, 5), z = c(0, 1.5, 4.2, 3, 2.2, 7), k = c(0, 1, 2, 2.5, 4, 6),
                       a = c("hi", "lo", "mid", "lo", "hi", "mid"))
new_rows$ordered_a <- as.ordered(new_rows$a)

fit_case <- function(term) {
  fit <- gam(as.formula(paste("y ~", term)), data = table, method = "REML")
  list(
    # The multipliers of the integrated squared second derivative, without mgcv's rescaling of each penalty.
    smoothing_parameters = I(unname(fit$sp) / sapply(fit$smooth, function(smooth) smooth$S.scale)),
    coefficient_count = length(coef(fit)),
    edf = sum(fit$edf),
    intercept = unname(coef(fit)[1]),
    predictions = as.vector(predict(fit, new_rows))
  )
}

terms <- c("s(x)", "s(x, k=20)", "s(x, k=3)", "s(x, bs='cr')", "s(z, bs='cr', k=6)", "s(x, bs='cc')",
           "s(z, bs='cc', k=5)", "s(k, k=4)", "s(k, bs='cr', k=4)", "s(x, by=z)", "s(x, by=a)",
           "s(x, bs='cr', by=ordered_a)", "s(x, z)", "s(x, z, k=70)")
fixture <- list(y = table$y, new_rows = as.list(new_rows), cases = sapply(terms, fit_case, simplify = FALSE))
jsonlite::write_json(fixture, "tests/design/data/mgcv_smooths.json", auto_unbox = TRUE, digits = I(10), pretty = TRUE)
