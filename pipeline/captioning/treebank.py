"""Splitting captions into words as COCO's scorer does with its Java tokenizer, without Java."""

import re
import unicodedata

_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_PUNCTUATION = set("'`\".?!,:;-\u201c\u201d\u2018\u2013\u2014\u2026")
_CLITIC = re.compile(r"(?<=\w)(n't|'s|'m|'d|'re|'ve|'ll)\b")
_FUSED = re.compile(r"\b(can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b))")
_WORD = re.compile(
    r"""
      (?:n't|'s|'m|'d|'re|'ve|'ll)\b
    | (?:(?:[a-z]\.){2,} | (?:mrs?|ms|dr|st|ave|blvd|rd|mt|ft|jr|inc|co|etc|vs)\.)(?!\w)
    | [^\s!-/:-@\[-^`{-~\u2010-\u2027]+   # up to a space or a mark, so combining signs stay inside
      (?: (?: [-/&@] | (?<=\d)[.,:](?=\d) | (?<=[a-z])\.(?=[a-z]) | (?<=\b[odl])' )
          [^\s!-/:-@\[-^`{-~\u2010-\u2027]+ )*
    | [?!]{2,}
    | \S
    """,
    re.VERBOSE,
)


def treebank_words(caption: str) -> list[str]:
    """Lower-cased, without punctuation. "doesn't" is two words and "t-shirt" is one."""
    text = unicodedata.normalize("NFC", caption).lower().replace("\u2019", "'")
    text = _FUSED.sub(r"\1 ", _CLITIC.sub(r" \1", text))
    return [_BRACKETS.get(word, word) for word in _WORD.findall(text) if word not in _PUNCTUATION]
