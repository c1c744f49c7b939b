"""Escape text for pdfLaTeX, using only commands that the LaTeX kernel defines."""

import re
import unicodedata

_TEXT_COMMANDS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # The default roman font has typographic quotation marks at these two code points.
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "\N{FRACTION SLASH}": "/",
    "\N{NON-BREAKING HYPHEN}": "-{}",
    # These exist in the T1 font encoding, but not in the default OT1.
    **{
        character: rf"{{\fontencoding{{T1}}\selectfont {character}}}"
        for character in "ĄąĘęĮįŲųÐðĐđÞþŊŋ«»„\u2039\u203a\u201a"
    },
}
# Each symbol is followed by the name of its math-mode command.
_MATH_SYMBOLS = """
    ≤ leq  ≥ geq  ≦ leq  ≧ geq  ⩽ leq  ⩾ geq  ≠ neq  ≈ approx  ≃ simeq  ≅ cong  ≡ equiv  ≪ ll  ≫ gg
    ± pm  ∓ mp  ÷ div  · cdot  ⋅ cdot  ∘ circ  ⊕ oplus  ⊗ otimes  ∝ propto  ∞ infty  √ surd
    ∑ sum  ∏ prod  ∫ int  ∂ partial  ∇ nabla  ∆ Delta  ∈ in  ∉ notin  ∅ emptyset  ∩ cap  ∪ cup
    ⊂ subset  ⊃ supset  ⊆ subseteq  ⊇ supseteq  ∧ wedge  ∨ vee  ¬ neg  ∀ forall  ∃ exists  ⊥ perp
    ← leftarrow  → rightarrow  ↑ uparrow  ↓ downarrow  ↔ leftrightarrow  ⇐ Leftarrow  ⇒ Rightarrow
    ⇔ Leftrightarrow  × times  ∼ sim  ∗ ast  ℓ ell  ★ star  ✓ surd  µ mu
    α alpha  β beta  γ gamma  δ delta  ε varepsilon  ϵ epsilon  ζ zeta  η eta  θ theta  ϑ vartheta
    ι iota  κ kappa  λ lambda  μ mu  ν nu  ξ xi  π pi  ϖ varpi  ρ rho  ϱ varrho  σ sigma  ς varsigma
    τ tau  υ upsilon  φ varphi  ϕ phi  χ chi  ψ psi  ω omega
    Γ Gamma  Δ Delta  Θ Theta  Λ Lambda  Ξ Xi  Π Pi  Σ Sigma  Υ Upsilon  Φ Phi  Ψ Psi  Ω Omega
"""  # noqa: RUF001
_MATH_COMMANDS = {
    **{symbol: "\\" + name for symbol, name in re.findall(r"(\S) (\w+)", _MATH_SYMBOLS)},
    # TeX has no command for a Greek letter that has the shape of a Latin one.
    **{
        greek: rf"\mathrm{{{latin}}}"
        for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)  # noqa: RUF001
    },
    "\N{GREEK SMALL LETTER OMICRON}": "o",
    "\N{MINUS SIGN}": "-",
    "\N{PRIME}": "{}'",
    "\N{DOUBLE PRIME}": "{}''",
}
_MATH_ACCENTS = {
    "\N{COMBINING ACUTE ACCENT}": r"\acute",
    "\N{COMBINING DIAERESIS}": r"\ddot",
    "\N{COMBINING CIRCUMFLEX ACCENT}": r"\hat",
    "\N{COMBINING MACRON}": r"\bar",
    "\N{COMBINING TILDE}": r"\tilde",
}
# By the tag of a character's Unicode decomposition.
_SCRIPT_COMMANDS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}
# A character and the accents of `_MATH_ACCENTS` that follow it.
_ACCENTED_CHARACTER = re.compile(f".[{''.join(_MATH_ACCENTS)}]*", re.DOTALL)
# The position inside a pair that a font would join into one dash or quotation mark.
_LIGATURE_POSITION = re.compile(r"(?<=[-\u2013])(?=-)|(?<=')(?=')|(?<=,)(?=,)")


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally. Other scripts, such as Cyrillic, are unchanged."""
    characters = _ACCENTED_CHARACTER.findall(unicodedata.normalize("NFC", text))
    return _LIGATURE_POSITION.sub("{}", "".join(map(_escape_character, characters)))


def _escape_character(character: str) -> str:
    """Escape one character, which may be followed by combining accents."""
    if character in _TEXT_COMMANDS:
        return _TEXT_COMMANDS[character]
    if character in _MATH_COMMANDS:
        return rf"\ensuremath{{{_MATH_COMMANDS[character]}}}"

    base, *accents = list(unicodedata.normalize("NFD", character))
    is_accented_variable = len(character) > 1 and base.isascii() and base.isalpha()
    if (base in _MATH_COMMANDS or is_accented_variable) and set(accents) <= _MATH_ACCENTS.keys():
        command = _MATH_COMMANDS.get(base, base)
        for accent in accents:
            command = f"{_MATH_ACCENTS[accent]}{{{command}}}"
        return rf"\ensuremath{{{command}}}"
    if len(character) > 1:
        return _escape_character(character[0]) + character[1:]

    tag = unicodedata.decomposition(character).partition(" ")[0]
    if not tag.startswith("<"):
        return character
    # A compatibility character, such as a superscript, a Roman numeral or a narrow space.
    replacement = escape_latex(unicodedata.normalize("NFKC", character))
    if tag in _SCRIPT_COMMANDS:
        return f"{_SCRIPT_COMMANDS[tag]}{{{replacement}}}"
    if tag == "<fraction>":
        # Without a space, 1½ would read as 11/2.
        return rf"\,{replacement}"
    # A spacing accent decomposes into a combining one, which pdfLaTeX does not define.
    if any(map(unicodedata.combining, replacement)):
        return character
    return replacement
