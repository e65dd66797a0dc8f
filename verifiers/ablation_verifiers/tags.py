"""Reads think blocks and `<answer>` tags. An opening tag may be missing, since a prompt can end with it."""

import re

from ablation_verifiers.hedges import joins_tags, with_rival

_THINK = r"(?:think|thinking|thought|reasoning)\s{0,9}>"
# "Put it in <answer> tags" talks of a tag, and opens none.
_NOT_A_MENTION = r"(?![`'\"]?(?: ?</\w{1,9}>`?)? tags?\b(?! ?</))"
_LAST_THINK_CLOSING = re.compile(rf"(?s:.*)<\s{{0,9}}/\s{{0,9}}{_THINK}", re.IGNORECASE)
_THINK_OPENING = re.compile(rf"<\s{{0,9}}{_THINK}{_NOT_A_MENTION}", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"<\s{0,9}(/?)\s{0,9}(?:final[ _-]?)?answer\s{0,9}>", re.IGNORECASE)
_IS_MEANT = re.compile(_NOT_A_MENTION)
_MAX_JOINED = 8


def after_thinking(completion: str) -> str:
    """What follows the last think block. A block that is never closed gives up only a closed `<answer>` tag."""
    if "<" not in completion:
        return completion
    closing = _LAST_THINK_CLOSING.match(completion)
    text = completion[closing.end() :] if closing else completion
    if not (opening := _THINK_OPENING.search(text)):
        return text
    tags = list(_ANSWER_TAG.finditer(text, opening.end()))
    if len(tags) > 1 and not tags[0][1] and tags[-1][1]:
        return text[tags[0].start() :]
    return text[: opening.start()]


def tagged_answers(text: str) -> list[str] | None:
    """What the last `<answer>` tag holds, after any that are offered with it. An unclosed tag runs to the end."""
    if "<" not in text:
        return None
    pairs: list[tuple[int, int, str]] = []
    opening, in_mention = None, False
    for tag in _ANSWER_TAG.finditer(text):
        if not tag[1]:
            in_mention = not _IS_MEANT.match(text, tag.end())
            opening = None if in_mention else tag
        elif opening:
            pairs.append((opening.start(), tag.end(), text[opening.end() : tag.start()]))
            opening = None
        elif not pairs and not in_mention:
            pairs.append((0, tag.end(), text[: tag.start()]))
    if opening:  # the completion ended there by itself, or an engine cut off the tag that it stopped on
        pairs.append((opening.start(), len(text), text[opening.end() :].partition("</")[0]))
    if not pairs:
        return None
    start, end, content = pairs.pop()
    answers = with_rival(content, text, end)
    for earlier_start, earlier_end, earlier in reversed(pairs[-_MAX_JOINED:]):
        if not content.strip() or not earlier.strip(" \n.") or not joins_tags(text[earlier_end:start]):
            break
        answers, start = [earlier, *answers], earlier_start
    return answers
