# Fit glmer without fold 0, and predict that fold. Prints the processor seconds of both.
# Rscript mixed_models.R FORMULA IN.csv OUT.csv default|strict
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
formula <- as.formula(paste("y ~", arguments[1]))
rows <- read.csv(arguments[2], stringsAsFactors = TRUE)
train <- rows[rows$fold != 0, ]
test <- rows[rows$fold == 0, ]
control <- glmerControl()
if (arguments[4] == "strict") {
  control <- glmerControl("bobyqa", tolPwrss = 1e-12, optCtrl = list(maxfun = 1e5))
}

# The first fit in a process loads code, so it is not timed.
invisible(glmer(cbind(incidence, size - incidence) ~ (1 | herd), cbpp, binomial))
timing <- system.time({
  fit <- glmer(formula, train, binomial, control)
  probability <- predict(fit, test, type = "response", allow.new.levels = TRUE)
})
# lme4 sets a new group's effect to zero, so only known groups are comparable.
for (grouping in names(getME(fit, "flist"))) {
  columns <- all.vars(str2lang(grouping))
  is_known <- do.call(paste, test[columns]) %in% do.call(paste, train[columns])
  probability[!is_known] <- NA
}
write.csv(data.frame(probability), arguments[3], row.names = FALSE)
cat(timing[["user.self"]] + timing[["sys.self"]])
