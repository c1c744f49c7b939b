# Held-out predictions from mirt: Rscript item_models.R MODEL PRIOR IN.csv OUT.csv
# The input has zero-based id, item, dimension, resp and fold. Rows of fold -1 are never held out.
# PRIOR is "fixed" or "none". Prints the processor seconds of the fits and predictions.
suppressMessages(library(mirt))
set.seed(1)
arguments <- commandArgs(TRUE)
model <- arguments[1]
has_prior <- arguments[2] == "fixed"
responses <- read.csv(arguments[3])
n_items <- max(responses$item) + 1
n_categories <- max(responses$resp) + 1
item_dimensions <- responses$dimension[match(seq_len(n_items) - 1, responses$item)] + 1
n_dimensions <- max(item_dimensions)

make_specification <- function() {
  names <- paste0("F", seq_len(n_dimensions))
  members <- tapply(seq_len(n_items), item_dimensions, paste, collapse = ",")
  lines <- paste(names, "=", members)
  if (n_dimensions > 1) lines <- c(lines, paste("COV =", paste(names, collapse = "*")))
  if (has_prior) {
    priors <- sprintf("(1-%d, a1, lnorm, 0, 1)", n_items)
    if (model == "3PL") priors <- sprintf("%s, (1-%d, g, expbeta, 2, 17)", priors, n_items)
    lines <- c(lines, paste("PRIOR =", priors))
  }
  mirt.model(paste(lines, collapse = "\n"))
}

# Fits to `train`, and returns a (test rows, categories) matrix of probabilities.
predict_responses <- function(train, test) {
  persons <- unique(train$id)
  wide <- matrix(NA, length(persons), n_items, dimnames = list(NULL, paste0("item", 1:n_items)))
  wide[cbind(match(train$id, persons), train$item + 1)] <- train$resp
  # mirt recommends stochastic estimation and quasi-Monte Carlo scores above three dimensions.
  is_high_dimensional <- n_dimensions > 3
  method <- if (is_high_dimensional) "MHRM" else "EM"
  fit <- mirt(wide, make_specification(), model, method = method, verbose = FALSE)
  abilities <- fscores(fit, QMC = is_high_dimensional)
  # A person with no training response gets the population average, as in imvpy.
  nodes <- qnorm(ppoints(200), sd = sqrt(coef(fit, simplify = TRUE)$cov[1, 1]))
  probabilities <- matrix(0, nrow(test), n_categories)
  for (item in unique(test$item)) {
    curve <- extract.item(fit, item + 1)
    rows <- which(test$item == item)
    indices <- match(test$id[rows], persons)
    is_seen <- !is.na(indices)
    marginal <- colMeans(probtrace(curve, matrix(nodes, length(nodes), n_dimensions)))
    probabilities[rows, ] <- rep(marginal, each = length(rows))
    if (any(is_seen)) {
      probabilities[rows[is_seen], ] <- probtrace(curve, abilities[indices[is_seen], , drop = FALSE])
    }
  }
  probabilities
}

probabilities <- matrix(NA, nrow(responses), n_categories)
timing <- system.time(for (fold in setdiff(responses$fold, -1)) {
  is_test <- responses$fold == fold
  probabilities[is_test, ] <- suppressWarnings(
    predict_responses(responses[!is_test, ], responses[is_test, ])
  )
})
write.csv(probabilities, arguments[4], row.names = FALSE)
cat(timing[["user.self"]] + timing[["sys.self"]])
