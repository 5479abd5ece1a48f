# Times one model in an R package, and prints the result as JSON.
# Usage: Rscript peer.R PACKAGE DATA.csv MODEL_JSON CORES [OUTCOMES]
# MODEL_JSON holds the arguments of hurdlemix.fit. With OUTCOMES, the model is fitted to that many
# columns y0, y1... by a loop spread over the cores.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
required_packages <- c(package, "jsonlite", "reformulas")
if (!all(vapply(required_packages, requireNamespace, logical(1), quietly = TRUE))) {
  cat('{"absent": true}\n')
  quit()
}
table <- read.csv(arguments[2], stringsAsFactors = TRUE)
for (name in intersect(c("g", "top", "item"), names(table))) table[[name]] <- as.factor(table[[name]])
model <- jsonlite::fromJSON(arguments[3])
get_option <- function(name, default) if (is.null(model[[name]])) default else model[[name]]
cores <- as.integer(arguments[4])
zero_side <- as.formula(get_option("occurrence", "~ 0"))

fitters <- list(
  glmmTMB = function(formula, threads) {
    parent <- sub("nb", "nbinom", get_option("family", "nb2"))
    if (get_option("zeros", "hurdle") == "hurdle") parent <- paste0("truncated_", parent)
    glmmTMB::glmmTMB(formula, data = table, ziformula = zero_side, family = getExportedValue("glmmTMB", parent)(),
                     control = glmmTMB::glmmTMBControl(parallel = threads))
  },
  pscl = function(formula, threads) {
    formula[[3]] <- call("|", formula[[3]], zero_side[[2]])
    pscl::hurdle(formula, data = table, dist = "negbin")
  },
  GLMMadaptive = function(formula, threads) {
    bar <- function(side) reformulate(deparse(reformulas::findbars(side)[[1]]))
    GLMMadaptive::mixed_model(fixed = reformulas::nobars(formula), random = bar(formula),
                              zi_fixed = reformulas::nobars(zero_side), zi_random = bar(zero_side),
                              data = table, family = GLMMadaptive::hurdle.negative.binomial(), n_phis = 1)
  }
)
loglik <- function(formula, threads) as.numeric(logLik(fitters[[package]](as.formula(formula), threads)))

run_fits <- function() list(loglik = loglik(model$formula, cores))
if (length(arguments) == 5) {
  formulas <- paste0("y", seq_len(as.integer(arguments[5])) - 1, model$formula)
  run_fits <- function() list(logliks = unlist(parallel::mclapply(formulas, loglik, threads = 1, mc.cores = cores)))
}

times <- c()
while (length(times) < 25 && sum(times) < 10) {
  times <- c(times, system.time(result <- run_fits())[["elapsed"]])
}
result$seconds <- median(times)
result$version <- as.character(packageVersion(package))
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA, na = "null"), "\n", sep = "")
