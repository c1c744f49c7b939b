# Five-fold predictions from mirt: Rscript against_r.R MODEL IN.csv OUT.csv TOLERANCE
# Prints the elapsed seconds of the fits and predictions.
suppressMessages(library(mirt))
arguments <- commandArgs(TRUE)
model <- arguments[1]
responses <- read.csv(arguments[2])
output_path <- arguments[3]
tolerance <- as.numeric(arguments[4])
n_categories <- length(unique(responses$resp))

# Fit to `train`, and return a (test rows, categories) matrix of probabilities.
predict_item_response <- function(train, test) {
  # Person and item indices start at 0 in the input.
  wide <- matrix(NA, max(responses$id) + 1, max(responses$item) + 1)
  colnames(wide) <- paste0("item", seq_len(ncol(wide)))
  wide[cbind(train$id, train$item) + 1] <- train$resp
  specification <- 1
  if (model == "3PL") {
    # The same prior on the guessing parameter as in imvpy.
    specification <- sprintf("F = 1-%d\nPRIOR = (1-%1$d, g, norm, -1.5, 0.5)", ncol(wide))
  }
  fit <- mirt(wide, specification, model, TOL = tolerance, verbose = FALSE)
  abilities <- fscores(fit)
  probabilities <- matrix(0, nrow(test), n_categories)
  for (item in unique(test$item)) {
    is_item <- test$item == item
    item_abilities <- abilities[test$id[is_item] + 1, , drop = FALSE]
    probabilities[is_item, ] <- probtrace(extract.item(fit, item + 1), item_abilities)
  }
  probabilities
}

probabilities <- matrix(0, nrow(responses), n_categories)
timing <- system.time(for (fold in unique(responses$fold)) {
  is_test <- responses$fold == fold
  probabilities[is_test, ] <- predict_item_response(responses[!is_test, ], responses[is_test, ])
})
write.csv(probabilities, output_path, row.names = FALSE)
cat(timing[["elapsed"]])
