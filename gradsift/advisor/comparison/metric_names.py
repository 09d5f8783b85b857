"""What a metric's name says: whether it is held out, and whether lower or higher is better."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gradsift.records import Mode

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_HELD_OUT = re.compile(r"\b(val|valid|validation|eval|evaluation|test|(held|hold) ?out)\b|^dev\b")
_TRAINING = re.compile(r"\btrain(ing)?\b")
_LOWER = re.compile(
    r"loss(es)?\b|\b(err|errors?|perplexity|ppl|nll|ce|bce|cross entropy|bpc|bpb|mse|rmse|mae|mape"
    r"|wer|cer|fid|lpips)\b"
)
_HIGHER = re.compile(
    r"\b(acc|accuracy|f 1|r 2|top \d+|auc|auroc|auprc|ap|map|precision|recall|iou|miou|(m )?io u"
    r"|dice|bleu|sacrebleu|rouge|meteor|exact match|psnr|ssim|ndcg|mrr|mcc|correlation|pearsonr?"
    r"|spearmanr?|rewards?|returns?)\b"
)
# Trainers log these beside the results, as in `eval_runtime`.
_BOOKKEEPING = re.compile(
    r"\b(runtime|time|seconds?|ms|samples|tokens|steps|size|count|num|flos)\b"
)


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def is_held_out(name: str) -> bool:
    """Whether the name marks a result on validation, evaluation or test data."""
    words = _words(name)
    if not _HELD_OUT.search(words) or _TRAINING.search(words):
        return False
    return not is_bookkeeping(name)


def is_bookkeeping(name: str) -> bool:
    """Whether the name marks a count or a timing, which says nothing of quality."""
    return mode_of(name) is None and bool(_BOOKKEEPING.search(_words(name)))


def looks_like_training(name: str) -> bool:
    return _words(name) == "loss" or bool(_TRAINING.search(_words(name)))


def mode_of(name: str) -> Mode | None:
    """None for an uncommon name. `dice_loss` is a loss, and `top1_error` an error."""
    words = _words(name)
    if _LOWER.search(words):
        return "min"
    return "max" if _HIGHER.search(words) else None


def best_held_out(names: Iterable[str]) -> str | None:
    """The one to judge by: of a known direction, validation before test, and a loss first."""

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        words = _words(name).split()
        return mode_of(name) is None, "test" in words, "loss" not in words, len(words)

    return min(filter(is_held_out, names), key=rank, default=None)


def in_words(mode: Mode) -> str:
    return "lower" if mode == "min" else "higher"
