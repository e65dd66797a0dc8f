"""Multiple choice: the reference is one capital letter, or several that must all be chosen."""

import re

from ablation_verifiers.hedges import MIGHT_BE, OR
from ablation_verifiers.marks import find_mark
from ablation_verifiers.notation import MAX_ANSWER_LENGTH, undress, without_fonts
from ablation_verifiers.references import Answers, bare_reference, judge_against, require_accepted
from ablation_verifiers.remarks import offers_another, remark_starts, without_markup, without_preamble
from ablation_verifiers.tags import after_thinking
from ablation_verifiers.verdict import Outcome, Verdict

_MAX_OPTION_WORDS = 2

_REFERENCE = re.compile(r"([A-Z])|\( ?([A-Z]) ?\)|([A-Z])\)")
_OPTION = r"(?i:(?:the )?(?:answer )?(?:option|choice|letter):? )"
_IS_RIGHT = r" (?:is|must be) (?:the )?(?:correct|right|best|answer)\b(?! only)"
_CHOICE = re.compile(
    rf"{_OPTION}?(?:[(\[] ?([A-Za-z]) ?[)\]](?![\^(/]| ?[+*=])"
    r"|([A-Za-z])(?: ?\)|\.?$)"
    r"|([A-Z])(?=[.:,;!](?: |$)|\.\d| ?\N{EM DASH}| - (?:\d|\w\w)| \(| (?:because|since|as|which)\b"
    rf"|{_IS_RIGHT})"
    r"|([B-HJ-Z])(?= (?:\d|[A-Z][a-z])))"
)
# A letter that names an option: the article "A" and the pronoun "I" have a word after them.
_LETTER = rf"{_OPTION}?[(\[]?(?:(?<![\w'])(?![AI] (?!or\b|and\b|is\b)[a-z])[A-Z](?![\w'])|\b[a-z](?=\)))"
_JOINED = re.compile(rf"[\s,;/&(.]*(?:(?i:{OR}|and)[\s,]*)?{_LETTER}(?! (?:is|are|was|would|does|has|and \w are)\b)")
_OFFERED = re.compile(rf"(?:(?i:{OR}|{MIGHT_BE})|\band(?= \(?[A-Z]\)))[\s,]*{_LETTER}")
_ANOTHER_LABEL = re.compile(r"(?:^|[\s,;])\(?[A-Z]\)|[\d,;] [A-Z]\. ")
_DISMISSAL = re.compile(
    r"\b(?:because|since|as|not|both|neither|either|than|while|whereas|never|rul(?:es|ing) out|eliminating"
    r"|excluding)\b|(?:n.t|cannot) be\b|\bisn.t\b"
    r"|(?-i:\(?\b[A-Z]\)? (?:is|was|would|does)\b(?! (?:be )?(?:also|correct|right|true|possible|the)))|(?<! [A-Z])\. ",
    re.IGNORECASE,
)
_UNDECIDED = r"n.t (?:rule out|exclude|eliminate|decide|tell|sure)\b.*?"
_DENIED = re.compile(r" (?:is|are|was|seems) (?!(?:the )?(?:correct|right|best|answer))")
_RULED_OUT = re.compile(r"\b(?:wrong|incorrect|(?:are|were) (?:ruled out|eliminated|excluded))\b")
_NAMES_A_CHOICE = re.compile(
    r"(?i:\b(?:option|choice|one|statement|it|that|this|which) (?:is|must be|would be):?|\bit's"
    r"|\b(?:correct|right|best) (?:option|choice):"
    r"|\b(?:I|we)(?:'ll| will| would)? (?:choose|pick|select|go with)|\b(?:matches|corresponds to)|\b(?:so|thus|hence"
    rf"|therefore),?) |(?<![\w(])(?={_OPTION}?\(?[A-Z]\)?{_IS_RIGHT})"
)
_VALUE_THEN_LETTER = re.compile(rf"-?[\d.,/%]+(?: [a-z]+)? \({_OPTION}?([A-E])\)")
_SELECTED = r"[(\[]?(?:[A-Z]+|[a-z])(?![\w'])[)\]]?"
_SELECTION = re.compile(
    r"(?i:(?:both |only |(?:the )?(?:option|choice|statement)s? )*)(?:\\?\{)?"
    rf"(?P<letters>{_SELECTED}(?:[ ,;&]*(?:and )?{_OPTION}?{_SELECTED})*)(?:\\?\}})?"
    r"(?: only| (?:is|are) (?:the |all |both )?(?:correct|right|true)\b[a-z ]{0,11}$)?"
)
_DOUBT = re.compile(rf"(?:(?i:\b(?:if|whether|not|neither|nor|thought|and)\b|{OR})|n't|\b[A-Z],)[^.,\n]{{0,25}}$")


class ChoiceVerifier:
    """The completion must choose the reference's letter, or all its letters, and no other."""

    def __call__(self, *, completion: str, answer: Answers) -> Verdict:
        return judge_against(answer, lambda reference: self._judge(completion, reference))

    def read_reference(self, answer: str) -> str:
        bare = bare_reference(answer)
        if not (letters := reference_letter(bare) or reference_letters(bare)):
            raise ValueError(
                f"{bare[:60]!r} is not one capital letter, or several as in 'A, D': give the letter of the right "
                "choice, or use verifier=math"
            )
        return ", ".join(letters)

    def check_reference(self, answer: str) -> None:
        letter = self.read_reference(answer)
        require_accepted(self(completion=letter, answer=answer), answer, letter, "write the letter alone")

    def _judge(self, completion: str, answer: str) -> Verdict:
        try:
            expected = self.read_reference(answer)
        except ValueError as error:
            return Verdict(Outcome.ERROR, f"the reference {error}")
        if len(expected) > 1:
            return judge_selection(completion, expected.replace(", ", ""))
        chosen = chosen_letter(completion)
        return Verdict.of(chosen == expected) if chosen else Verdict(Outcome.NO_ANSWER)


def reference_letter(reference: str) -> str | None:
    r"""The C of `C`, `(C)` or `\text{(C)}`."""
    found = _REFERENCE.fullmatch(_plain(reference)) if len(reference) < 30 else None
    return found[found.lastindex or 0] if found else None


def reference_letters(reference: str) -> str | None:
    """The AD of `A, D` or `[D, A]`: several different letters, in the alphabet's order."""
    if "," not in reference:
        return None
    parts = _plain(reference).removeprefix("[").removesuffix("]").split(",")
    letters = [reference_letter(part.strip("' ")) or "" for part in parts]
    return "".join(sorted(letters)) if all(letters) and len(set(letters)) == len(letters) else None


def judge_selection(completion: str, letters: str) -> Verdict:
    """Right if `completion` chooses all of `letters`, in any order, and no other."""
    text = after_thinking(completion)
    mark = find_mark(text, words=True)
    source = mark.text[:MAX_ANSWER_LENGTH] if mark else text[-MAX_ANSWER_LENGTH:]
    lines = [line.removeprefix("- ") for line in map(_plain, source.splitlines()) if line]
    if not mark and not all(map(_SELECTION.fullmatch, lines)):
        lines = lines[-1:]
    chosen = _selected(lines, is_marked=bool(mark)) if lines else ""
    return Verdict.of("".join(sorted(chosen.upper())) == letters) if chosen else Verdict(Outcome.NO_ANSWER)


def _selected(lines: list[str], is_marked: bool) -> str:
    """The letters that the first line chooses, with those of the lines right below it. Empty for a hedge."""
    count = next((index for index, line in enumerate(lines) if not _SELECTION.fullmatch(line)), len(lines))
    if count and any(map(offers_another, lines[count : count + 1])):
        return ""
    line = without_preamble(", ".join(lines[:count]) or lines[0]).replace("'", "")
    lead, _, named = line.replace(": ", " are ").partition(" are ")
    if named and not _SELECTION.match(lead) and {"correct", "right"} & set(lead.lower().split()):
        line = "" if _DOUBT.search(lead) else named.removeprefix("are ")
    if not (found := _SELECTION.match(line)):
        return ""
    rest = line[found.end() :]
    if rest and found.end() not in remark_starts(line):
        return _labels(" ".join(lines)) if is_marked else ""
    names_more = re.search(_LETTER, rest) and not (_RULED_OUT.search(rest) or _DISMISSAL.search(rest.lstrip(". ")))
    if names_more or offers_another(rest):
        return _labels(" ".join(lines)) if is_marked and not offers_another(rest) else ""
    words = "".join(character if character.isalpha() else " " for character in found["letters"]).split()
    return "".join(word for word in words if word.isupper() or len(word) == 1)


def _labels(text: str) -> str:
    """The letters of "(A) 16, (D) 24", where options are given with their text and none is doubted."""
    labels = _ANOTHER_LABEL.findall(text)
    is_plain = not (_RULED_OUT.search(text) or re.search(rf"(?i:{OR}|{MIGHT_BE})|\bnot\b|n't", text))
    has_no_other = len(re.findall(_LETTER, text)) == len(labels)
    return "".join(filter(str.isupper, "".join(labels))) if is_plain and has_no_other else ""


def chosen_letter(completion: str) -> str | None:
    """The one letter that `completion` chooses. Empty for a hedge, and None if it names no choice."""
    text = after_thinking(completion)
    mark = find_mark(text, words=True)
    source = (mark.text if mark else text).strip()
    lines = [line for line in map(_plain, source[:MAX_ANSWER_LENGTH].splitlines()) if line]
    opening = _leading_choice(without_preamble(lines[0]), lines[1:]) if lines else None
    if not mark and lines and _is_part_label(lines[0]):
        opening = None
    if mark and opening is None and lines and (labelled := _VALUE_THEN_LETTER.fullmatch(lines[0])):
        opening = _leading_choice(labelled[1], lines[1:])
    if mark and (opening is not None or mark.is_whole):
        return opening
    ending = [line for line in map(_plain, source[-MAX_ANSWER_LENGTH:].splitlines()) if line]
    if (named := _named_choice(ending)) is not None:
        return named
    # Unmarked, a lone letter may stand first or last. Among other labelled lines it only lists an option.
    if sum(bool(_CHOICE.match(line)) for line in ending) > 1:
        return "" if len(set(ending)) > 1 else opening
    if opening is not None or not ending or _is_part_label(ending[-1]):
        return opening
    return _leading_choice(ending[-1], [])


def _is_part_label(line: str) -> bool:
    """Whether `line` works on one part of a problem, as "(a) The cart weighs 6 kg" does. Options are short."""
    label, _, rest = line.partition(")")
    is_small_letter = len(label.lstrip("(")) == 1 and label.islower()
    is_part = is_small_letter or (label.lstrip("(") == "A" and bool(re.search(r"\. \(?B\) [A-Z]", rest)))
    return is_part and len(rest.split()) > _MAX_OPTION_WORDS and not rest.startswith((" is ", " because "))


def _plain(line: str) -> str:
    return without_fonts(undress(without_markup(line))).strip("*_' ")


def _leading_choice(line: str, below: list[str]) -> str | None:
    """The letter that `line` starts with, unless it goes on to offer another."""
    found = _CHOICE.match(line)
    if not found:
        return "" if re.match(rf"(?i:either )?{_LETTER}[)\]]?{_JOINED.pattern}", line) else None
    letter, rest = found[found.lastindex or 0], line[found.end() :]
    if _DENIED.match(rest):
        return None
    own_text = _DISMISSAL.split(rest.lstrip(".:) "), maxsplit=1)[0]
    if _RULED_OUT.search(own_text) and not re.match(OR, own_text):
        own_text = ""
    # "C. A and B" is the text of option C, but "C, A" is two choices.
    is_text = bool(re.match(r"[.:] |\s+[A-Z]\w* \w", rest)) and not re.fullmatch(r"\W*[A-Z]\W*", rest)
    is_hedge = (
        (_JOINED.match(rest) and not is_text)
        or re.search(rf"(?i:{MIGHT_BE}|{_UNDECIDED}|(?:^\W*|[.,] )or\b|maybe|perhaps|possibly)[\s,]*{_LETTER}", rest)
        or _OFFERED.search(own_text)
        or _ANOTHER_LABEL.search(own_text.upper() if letter.islower() else own_text)
        or (below and _is_second_choice(below[0], labelled=bool(rest)))
    )
    return "" if is_hedge else letter.upper()


def _is_second_choice(line: str, labelled: bool) -> bool:
    found = _CHOICE.match(line)
    if not found:
        return bool(_OFFERED.match(line))
    rest = line[found.end() :]
    return not rest or (labelled and not re.search(r"\b(?:is|are|wrong|incorrect|not)\b", rest))


def _named_choice(lines: list[str]) -> str | None:
    """The last choice that a sentence names: "The correct option is C", "I pick C", "C is right"."""
    for line in reversed(lines):
        for found in reversed(list(_NAMES_A_CHOICE.finditer(line))):
            letter = _leading_choice(line[found.end() :], [])
            is_variable = re.fullmatch(r"[a-z]\W*", line[found.end() :])
            if letter is not None and not is_variable:
                lead = line[max(0, found.start() - 40) : found.end()]
                return "" if _DOUBT.search(lead) or _RULED_OUT.search(lead) else letter
    return None
