"""The program behind `verifier`: a reference and an answer on each line in, and math-verify's verdict out."""

import importlib
import json
import logging
import re
import resource
import signal
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn

# Of processor time, so that a busy machine gives the same rewards. Its signal ends the process even inside a product.
_SECONDS = 3
_BYTES = 2**30
_TINY = 1e-4
_NUMBER = re.compile(r"[-+]?(\d+)|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


def _forbid_evaluation() -> None:
    """SymPy reads every string with Python's `eval`, even a number. Here it reads only numbers and names."""
    import sympy
    import sympy.physics.units  # `simplify` imports it, and it has strings of its own to read

    def refuse(*_: object, **__: object) -> NoReturn:
        raise ValueError("text is never evaluated")

    def read_atom(text: str, *_: object, **__: object) -> object:
        if text.isidentifier():
            return sympy.Symbol(text)
        if not (found := _NUMBER.fullmatch(text.strip())):
            refuse()
        return sympy.Integer(int(text)) if found[1] else sympy.Float(text)

    vars(importlib.import_module("sympy.parsing.sympy_parser")).update(parse_expr=read_atom, eval=refuse)
    vars(importlib.import_module("sympy.utilities.lambdify")).update(exec=refuse, eval=refuse)


def _is_lost_in_rounding(gold: Any, answer: Any) -> bool:
    """math-verify rounds to some places, so to it all tiny numbers are 0."""
    with suppress(Exception):  # one of them is no number
        return bool(0 < abs(gold.evalf()) < _TINY and abs(answer.evalf() / gold.evalf() - 1) > _TINY)
    return False


def main() -> None:
    """It ends with its input. A signal to stop is for the run, which still scores until its next checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    logging.disable()
    warnings.simplefilter("ignore")
    replies = sys.stdout
    sys.stdout = sys.stderr
    _forbid_evaluation()
    from math_verify import LatexExtractionConfig, parse, verify

    def read(latex: str) -> list[object]:
        config = [LatexExtractionConfig(boxed_match_priority=0)]
        boxed = "\\boxed{" + " ".join(latex.split()) + "}"
        return parse(boxed, config, extraction_mode="first_match", parsing_timeout=0)

    with suppress(ValueError, OSError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_AS, (_BYTES, _BYTES))
    verify(read(r"\frac{x}{2}"), read(r"\sqrt{2} x"), timeout_seconds=0)  # its late imports are no answer's time
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        gold, answer = map(read, json.loads(line))
        verdict = verify(gold, answer, timeout_seconds=0) and not _is_lost_in_rounding(gold[0], answer[0])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(verdict)), file=replies, flush=True)


if __name__ == "__main__":
    main()
