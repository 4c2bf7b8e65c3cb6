"""Words that exclude each other, and that an encoder finds nearly equal.

A contrast is written as its sides, with a slash between them. Commas join the words of one side.
"""

import re

Contrast = list[list[str]]

# These also stand for their comparatives and superlatives.
_GRADED = """long,lengthy/short,brief tall,high/short,low big,large,huge,great/small,little,tiny deep/shallow
    wide,broad/narrow thick,fat/thin,slim heavy/light dark/light,bright fast,quick,rapid/slow hot,warm/cold,cool
    easy,simple/hard,difficult,tough,complex,complicated hard/soft loud,noisy/quiet,soft strong/weak rich,wealthy/poor
    cheap,affordable/expensive,costly old,ancient/new,young,modern early/late near,close/far,distant wet/dry
    full/empty clean/dirty safe/dangerous,risky happy,cheerful,glad/sad,angry funny,humorous/serious,sad polite/rude
    kind,nice/cruel smooth/rough tight/loose sweet/sour/bitter/salty,savory,savoury/spicy healthy/sick,ill
    pretty,beautiful/ugly smart,clever/stupid,dumb common,frequent/rare"""
_OTHERS = """good,better,best/bad,worse,worst more,most,many/less,least,few,fewer,fewest all,every/some,several/most/few
    always/often,usually/sometimes,occasionally/rarely,seldom formal,professional/informal,casual
    beginner,novice,basic/intermediate/advanced,expert detailed/brief,concise public/private
    true,correct,right/false,wrong internal,inside,indoor,interior/external,outside,outdoor,exterior
    advantage,benefit,pros,upside,strength/disadvantage,drawback,cons,downside,weakness,weaknesses,risk
    similar,similarity,similarities,same/different,difference cause/effect,consequence optimistic/pessimistic
    mandatory,compulsory,required/optional permanent/temporary top/bottom front/back,rear
    forward/backward horizontal/vertical singular/plural active/passive past/present/future
    previous/next input/output import/export upload/download include/exclude encrypt/decrypt push/pull plus/minus
    increase,rise,rose,risen,raise,grow,grew,gain/decrease,fall,fell,fallen,drop,dropped,reduce,decline,shrink,lower
    start,begin,began,beginning/stop,stopped,end,finish arrive,arrival/depart,departure,leave enter/exit
    accept,approve/reject,refuse,deny,denied allow,permit,permitted/forbid,forbidden,prohibit,ban,banned
    support/oppose agree/disagree praise/criticise,criticize love,like,enjoy/hate,dislike remember/forget,forgot
    succeed,success,pass/fail,failure win,won,winning,winner,victory/lose,lost,loss,loser profit/loss
    buy,bought,buyer,purchase/sell,sold,seller lend,lent/borrow send,sent/receive teach,taught/learn deposit/withdraw
    create/delete,destroy hire/fire attack/defend born,birth/died,death alive,survive/dead,died guilty/innocent
    male,man,men,boy/female,woman,women,girl father/mother son/daughter brother/sister husband/wife king/queen
    child,children,kid/adult friend/enemy day,daytime/night morning/afternoon/evening,night yesterday/today/tomorrow
    breakfast/lunch/dinner,supper spring/summer/autumn,fall/winter northern/southern eastern/western
    minute/hour,hourly/day,daily/week/month/year,annual monday/tuesday/wednesday/thursday/friday/saturday/sunday
    red/orange/yellow/green/blue/purple/pink/brown/black/white/grey,gray"""
_MODALS = "may,might,can,could/must,shall,need,required,obliged/should,ought/will,would,ll"


def _contrasts(text: str) -> list[Contrast]:
    return [[side.split(",") for side in contrast.split("/")] for contrast in text.split()]


def _with_ending(words: list[str], ending: str) -> list[str]:
    """With and without a doubled consonant: the spelling that is no word does no harm."""
    stems = [re.sub("y$", "i", word.removesuffix("e")) for word in words]
    return [stem + doubled + ending for stem in stems for doubled in ("", stem[-1])]


_SCALES = _contrasts(_GRADED)
_SUPERLATIVES = [_with_ending(side, "est") for sides in _SCALES for side in sides]
CONTRASTS: list[Contrast] = [
    *([side + _with_ending(side, "er") + _with_ending(side, "est") for side in sides] for sides in _SCALES),
    _SUPERLATIVES,  # the largest lake is not the deepest
    *_contrasts(_OTHERS),
    *_contrasts(_MODALS),
]
