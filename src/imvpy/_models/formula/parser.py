"""Parse a formula, resolve its column names, and reject terms that would not mean what they say."""

import ast
import keyword
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import product

lazy import formulaic
lazy from formulaic.parser import DefaultFormulaParser
lazy from formulaic.parser.types import ASTNode
lazy from formulaic.parser.types import Factor as ParsedFactor
lazy from formulaic.parser.types import Term as ParsedTerm
lazy from formulaic.transforms import TRANSFORMS

from imvpy._models.formula.random_terms import split_random_terms
from imvpy._models.matrix.table_encoding import convert_to_float
from imvpy._types import Label
from imvpy._validation.errors import InputError, format_value, make_unknown_name_error
from imvpy._validation.features import Features, make_target_leakage_error

# A column in backticks or in Q(), a string literal to skip, or a bare name. A bare name's suffix is
# the "(" of a call or the "=" of a keyword argument.
_NAME = re.compile(
    r"""`(?P<backticked>[^`]+)`|Q\(["'](?P<quoted>[^"']+)["']\)|"[^"]*"|'[^']*'"""
    r"""|(?<![\w.])(?P<bare>[^\W\d][\w.]*)(?P<suffix>\s*(\(|=(?!=)))?"""
)
_LEFT_HAND_SIDE = re.compile(r"\s*(?:`(?P<backticked>[^`]*)`|(?P<bare>[\w.]*(?:\(.*\))?))\s*~")
_DOT_TERM = re.compile(r"(^|\s)\.(\s|$)")
_MISSING_VALUE_CALL = re.compile(
    r"\b(is(na|nan|null|finite)|not(na|null)|fillna|[bf]fill|interpolate|combine_first|nan_to_num)\("
)
_STRING_OR_SPACE = re.compile(r"""("[^"]*"|'[^']*')| """)
_OFFSET_CALL = re.compile(r"(?<![\w.])offset\(")
# Columns get aliases, since many names are not Python identifiers: class, Sepal.Length.
_ALIAS = re.compile(r"column_(\d+)_")
_R_FUNCTIONS = {"factor": "C", "as.factor": "C"}
# The default knots of rms::rcs for four knots.
_RCS_REMEDY = (
    "For rcs(x, 4), write cr(x, knots=x.quantile([0.35, 0.65]), lower_bound=x.quantile(0.05), "
    "upper_bound=x.quantile(0.95)), with your column as x."
)
_PYTHON_NAMES = frozenset([*keyword.kwlist, "int", "float"])
_POWER_OPERATORS = ("**", "^")
_SYNTAX_REMEDY = (
    "Write it as 'sex + C(site) + I(age > 65)', with backticks around non-identifier names."
)


def find_column_names(text: str) -> list[str]:
    """Return the names on the right-hand side of the formula `text` that could be columns."""
    left_hand_side = _LEFT_HAND_SIDE.match(text)
    start = left_hand_side.end() if left_hand_side else 0
    names = []
    for match in _NAME.finditer(text, start):
        name = _get_matched_name(match)
        if name and match["suffix"]:
            # In age.mean() the column is age, and in log(age) it is not log.
            name = name.rpartition(".")[0]
        if name:
            names.append(name)
    return names


def has_offset(text: str) -> bool:
    """Return whether the formula `text` calls offset()."""
    return any(match["bare"] == "offset" and match["suffix"] for match in _NAME.finditer(text))


def replace_value_labels[Code](
    text: str, value_labels: Mapping[str, Mapping[Code, str] | None]
) -> str:
    """Replace the value labels that follow a labelled column, as in sex == "Male", by their codes.

    `value_labels` maps each column's name to its labels by code, or to None if it has none.
    """
    code_by_label: dict[str, Code] = {}

    def replace_label(match: re.Match[str]) -> str:
        nonlocal code_by_label
        token = match[0]
        names = find_column_names(token)
        if names and names[0] in value_labels:
            column_labels = value_labels[names[0]] or {}
            code_by_label = {label: code for code, label in column_labels.items()}
        if token.startswith(('"', "'")) and token[1:-1] in code_by_label:
            return repr(code_by_label[token[1:-1]])
        return token

    return _NAME.sub(replace_label, text)


def make_column_alias(column_index: int) -> str:
    """Return the identifier that stands for a column in a parsed formula."""
    return f"column_{column_index}_"


def find_column_indices(expression: ParsedTerm | ParsedFactor) -> list[int]:
    """Return the indices of the distinct columns that a parsed term or factor reads."""
    return list(dict.fromkeys(int(index) for index in _ALIAS.findall(str(expression))))


def _get_matched_name(match: re.Match[str]) -> str | None:
    """Return the name in a match of `_NAME`, or None for a string literal."""
    return match["backticked"] or match["quoted"] or match["bare"]


def _remove_unquoted_spaces(text: str) -> str:
    return _STRING_OR_SPACE.sub(r"\1", text)


def _is_offset_call(factor: ParsedFactor) -> bool:
    call = ast.parse(factor.expr, mode="eval").body
    return isinstance(call, ast.Call) and ast.unparse(call.func) == "offset"


def _count_offset_calls(term: ParsedTerm) -> int:
    return len(_OFFSET_CALL.findall(str(term)))


def _get_nonconstant_terms(operand: ASTNode) -> list[ParsedTerm]:
    return [term for term in operand.to_terms() if term.degree]


def _is_continuous_column(terms: list[ParsedTerm], features: Features) -> bool:
    """Return whether `terms` is a single numeric column with more than two distinct values."""
    if len(terms) != 1:
        return False
    alias = _ALIAS.fullmatch(str(terms[0]))
    if alias is None:
        return False
    column = features.get_column(int(alias[1]))
    return convert_to_float(column) is not None and column.nunique() > 2


class Formula:
    """A parsed formula, and the indices of the columns that its fixed terms and offsets read."""

    def __init__(self, text: str, features: Features) -> None:
        self.argument_name = f"the formula {format_value(text)}"
        self._column_names = features.names
        if not features.is_named:
            raise self.make_error("it needs named columns. Pass X as a table.")
        self.column_index_by_name = {str(name): index for index, name in enumerate(features.names)}

        right_hand_side = self._remove_left_hand_side(text, features.outcome_name)
        fixed_part, self.random_terms = split_random_terms(right_hand_side, self.argument_name)
        all_terms = self._parse_fixed_part(fixed_part, features)
        self.offset_terms = [term for term in all_terms if _count_offset_calls(term)]
        self._check_offset_terms()
        all_terms = [term for term in all_terms if term not in self.offset_terms]
        self.fixed_terms: list[ParsedTerm] = [term for term in all_terms if term.degree]
        self.has_intercept = len(self.fixed_terms) < len(all_terms)
        # The names of the fixed terms, and then of the random ones.
        self.term_names = [self.restore_column_names(term) for term in self.fixed_terms]
        self.term_names += [term.name for term in self.random_terms]
        self._check_missing_value_calls(features)

    @property
    def column_indices(self) -> list[int]:
        terms = self.fixed_terms + self.offset_terms
        indices = [index for term in terms for index in find_column_indices(term)]
        return list(dict.fromkeys(indices))

    @property
    def factors(self) -> list[ParsedFactor]:
        """The distinct factors of the fixed terms."""
        return list(dict.fromkeys(factor for term in self.fixed_terms for factor in term.factors))

    def split_terms(self) -> list[Formula]:
        """Return a formula for any intercept, and one without an intercept for each fixed term."""
        term_lists = [[term] for term in self.fixed_terms]
        if self.has_intercept:
            term_lists.insert(0, [])
        parts = []
        for terms in term_lists:
            part = copy(self)
            part.fixed_terms = terms
            part.has_intercept = not terms
            part.term_names = [self.restore_column_names(term) for term in terms]
            parts.append(part)
        return parts

    def select_offsets(self) -> Formula:
        """Return a formula whose fixed terms are this one's offsets, for evaluating them."""
        offsets = copy(self)
        offsets.fixed_terms = self.offset_terms
        offsets.offset_terms = []
        return offsets

    def match_term_name(self, name: Label) -> Label:
        """Return the term that `name` denotes, since parsing changes the spaces outside quotes."""
        if not isinstance(name, str) or name in self.term_names:
            return name
        compact_name = _remove_unquoted_spaces(name)
        matches = [
            term for term in self.term_names if _remove_unquoted_spaces(term) == compact_name
        ]
        if len(matches) == 1:
            return matches[0]
        return name

    def restore_column_names(self, expression: ParsedTerm | ParsedFactor | str) -> str:
        """Format `expression` with the user's column names in place of their aliases."""
        return _ALIAS.sub(lambda match: str(self._column_names[int(match[1])]), str(expression))

    def make_error(self, problem: str) -> InputError:
        return InputError(self.argument_name, problem)

    @contextmanager
    def wrap_errors(self, remedy: str) -> Iterator[None]:
        """Convert any exception to InputError. A formula is Python code, so it can raise any."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0].rstrip(".")
            raise self.make_error(f"{self.restore_column_names(first_line)}. {remedy}") from None

    def _remove_left_hand_side(self, text: str, outcome_name: Label) -> str:
        """Return the text after any ~, checking that the text before it names the outcome."""
        match = _LEFT_HAND_SIDE.match(text)
        if match is None:
            return text
        name = match["backticked"] or match["bare"]
        if name and (outcome_name is None or name != str(outcome_name)):
            conflict = "y has no name"
            if outcome_name is not None:
                conflict = f"the outcome is {format_value(outcome_name)}"
            raise self.make_error(
                f"it predicts {format_value(name)}, but {conflict}. Give only the right-hand side."
            )
        return text[match.end() :]

    def _parse_fixed_part(self, text: str, features: Features) -> list[ParsedTerm]:
        """Return the terms of `text`, including any intercept, with aliases for column names."""
        if _DOT_TERM.search(text):
            raise self.make_error("a dot is not supported. Name each column.")
        aliased_text = _NAME.sub(lambda match: self._substitute_alias(match, features), text)
        with self.wrap_errors(_SYNTAX_REMEDY):
            parsed = formulaic.Formula(aliased_text)
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise self.make_error(
                "give only one right-hand side, with no ~, and any | as in (1 | site)."
            )
        self._check_operators(DefaultFormulaParser().get_ast(aliased_text), features)
        return list(parsed)

    def _substitute_alias(self, match: re.Match[str], features: Features) -> str:
        """Return the replacement for a match of `_NAME`: an alias for a column, or else its text."""
        name = _get_matched_name(match)
        if name is None:
            return match[0]
        if match["suffix"]:
            return self._translate_call(name, match["suffix"])
        if name in self.column_index_by_name:
            return make_column_alias(self.column_index_by_name[name])
        root = name.partition(".")[0]
        if match["bare"] and (root in TRANSFORMS or root in _PYTHON_NAMES):
            return match[0]
        raise self._make_unknown_column_error(name, features)

    def _translate_call(self, name: str, suffix: str) -> str:
        """Return the replacement for the name of a function, a method or a keyword argument."""
        if name == "rcs":
            raise self.make_error(f"there is no rcs(). {_RCS_REMEDY}")
        if name in _R_FUNCTIONS:
            return _R_FUNCTIONS[name] + suffix
        receiver, dot, method = name.rpartition(".")
        if receiver in self.column_index_by_name and receiver not in TRANSFORMS:
            # A column's method, as in age.mean().
            alias = make_column_alias(self.column_index_by_name[receiver])
            return alias + dot + method + suffix
        return name + suffix

    def _make_unknown_column_error(self, name: str, features: Features) -> InputError:
        """Make the error for a name that is no feature, though another argument may reserve it."""
        for parameter, column in features.reserved_columns.items():
            if str(column) != name:
                continue
            if parameter == "y":
                return make_target_leakage_error(self.argument_name, name)
            return self.make_error(
                f"{format_value(name)} is named as {parameter}, so it is not a feature. To use it "
                f"as both, pass its values as {parameter}, not its name."
            )
        return make_unknown_name_error(
            self.argument_name, name, "column", self.column_index_by_name
        )

    def _check_offset_terms(self) -> None:
        """Reject an offset that is inside an interaction or another expression."""
        for term in self.offset_terms:
            is_single_call = len(term.factors) == 1 and _count_offset_calls(term) == 1
            if not (is_single_call and _is_offset_call(term.factors[0])):
                raise self.make_error(
                    f"{self.restore_column_names(term)} has an offset inside an interaction or an "
                    "expression. Add the offset as a separate term, with any arithmetic inside "
                    "it, as in a + offset(2 * x)."
                )

    def _check_missing_value_calls(self, features: Features) -> None:
        """Reject calls such as x.isna(), since factors are evaluated on observed values only."""
        for factor in self.factors:
            if not _MISSING_VALUE_CALL.search(factor.expr):
                continue
            columns = map(features.get_column, find_column_indices(factor))
            if any(column.isna().any() for column in columns):
                raise self.make_error(
                    "terms are evaluated on observed values only, so "
                    f"{self.restore_column_names(factor)} cannot detect or fill missing values. "
                    "Make it a column of the table."
                )

    def _check_operators(self, tree: ASTNode, features: Features) -> None:
        """Reject formula operators that were evidently meant as arithmetic.

        In a formula, x * x is x, a - b is a, and a / b nests b within a.
        """
        # A breadth-first traversal: the list grows during the loop.
        nodes = [tree]
        for node in nodes:
            if not isinstance(node, ASTNode):
                continue
            nodes += node.args
            symbol = node.operator.symbol
            if symbol == "+":
                continue
            operands = [_get_nonconstant_terms(operand) for operand in node.args]
            left = operands[0] if len(operands) > 1 else []
            right = operands[-1]
            if symbol == "-":
                self._check_removal(left, right)
                continue
            if symbol == "/":
                self._check_nesting(left, right, features)
            self._check_self_interaction(symbol, left, right)

    def _check_removal(self, left: list[ParsedTerm], right: list[ParsedTerm]) -> None:
        """Reject `left - right` if it removes a term that is absent."""
        for term in right:
            if _count_offset_calls(term):
                raise self.make_error("an offset cannot be subtracted. Write + offset(-x).")
            if term not in left:
                name = self.restore_column_names(term)
                raise self.make_error(
                    f"a minus removes a term, and {name} is not there to remove. To subtract, "
                    f"write I(a - {name})."
                )

    def _check_nesting(
        self, left: list[ParsedTerm], right: list[ParsedTerm], features: Features
    ) -> None:
        """Reject `left / right` if both are continuous columns."""
        if _is_continuous_column(left, features) and _is_continuous_column(right, features):
            outer = self.restore_column_names(left[0])
            inner = self.restore_column_names(right[0])
            raise self.make_error(
                f"in a formula, / nests one term in another. To divide, write I({outer} / "
                f"{inner}); to nest, write C({outer}) / {inner} or {outer} + {outer}:{inner}."
            )

    def _check_self_interaction(
        self, symbol: str, left: list[ParsedTerm], right: list[ParsedTerm]
    ) -> None:
        """Reject a power or product that would interact a factor with itself."""
        is_power = symbol in _POWER_OPERATORS
        repeated_factors = []
        if not is_power:
            for first, second in product(left, right):
                repeated_factors += [factor for factor in first.factors if factor in second.factors]
        elif len(left) == 1:
            repeated_factors += left[0].factors
        for factor in repeated_factors:
            if find_column_indices(factor):
                name = self.restore_column_names(factor)
                operand = "2" if is_power else name
                raise self.make_error(
                    f"in a formula, {name} {symbol} {operand} is just {name}, so a term would be "
                    f"lost. For its square, write I({name}**2)."
                )
