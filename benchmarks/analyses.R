# Five folds of each formula in each imputed copy, by glm. Prints the processor seconds.
# Rscript analyses.R IN.csv OUT.csv FORMULA...
arguments <- commandArgs(TRUE)
rows <- read.csv(arguments[1], stringsAsFactors = TRUE)
formulas <- arguments[-(1:2)]
probabilities <- matrix(NA, nrow(rows), length(formulas))

timing <- system.time(
  for (copy in unique(rows$copy)) for (fold in unique(rows$fold)) {
    train <- rows[rows$copy == copy & rows$fold != fold, ]
    is_test <- rows$copy == copy & rows$fold == fold
    for (index in seq_along(formulas)) {
      fit <- glm(as.formula(paste("y ~", formulas[index])), binomial, train)
      probabilities[is_test, index] <- predict(fit, rows[is_test, ], type = "response")
    }
  }
)
write.csv(probabilities, arguments[2], row.names = FALSE)
cat(timing[["user.self"]] + timing[["sys.self"]])
