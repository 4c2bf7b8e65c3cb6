"""The English and Chinese words whose presence, absence or place decides what a text says."""

# Long lists of words are easier to read as text.
# ruff: noqa: SIM905

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety hundred"

# Each with the number that it stands for.
NUMBER_WORDS: dict[str, float] = {
    **{word: value for value, word in enumerate([*_UNITS.split(), "seventeen", "eighteen", "nineteen"])},
    **{word: value for value, word in enumerate(_ORDINALS.split(), start=1)},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), start=2)},
    **{"thousand": 1e3, "million": 1e6, "billion": 1e9, "dozen": 12, "half": 0.5, "quarter": 0.25},
    **{"twice": 2, "double": 2, "thrice": 3, "triple": 3},
    **{char: value for value, char in enumerate("零一二三四五六七八九十")},
    **{"两": 2, "百": 100, "千": 1e3, "万": 1e4, "亿": 1e8, "半": 0.5},
}
CHOICE_LETTERS = ("b", "c", "d")  # of a multiple choice; "a" and "e" are common words
# "t" is what is left of "n't".
NEGATIONS = {*"not no never none nor neither nobody nothing nowhere without cannot t".split(), *"不没沒无無未非勿否"}
# For the multilingual encoder.
OTHER_NEGATIONS = {"pas", "jamais", "nicht", "kein", "keine", "nie", "nunca", "não", "non", "niet", "не", "нет"}
# With the words that a negation replaces one for one.
POLARITY_WORDS = NEGATIONS | {"always", "can"}

COORDINATORS = {"and", "or", "&", ",", "/", *"和与或及、"}
FUNCTION_WORDS = {
    *"""a an the this that these those it its he him his she her they them their we us our you your i me my who
    whom whose which what there here is are was were be been being am has have had having do does did s will
    would shall should may might can could of in on at by for with as to from into onto about also then so such
    very just but if when where while than one ll ve re d m st nd rd th don doesn didn isn aren
    wasn weren won""".split(),
    *"的了是在一个也于被为其它他她这那该着过之",
}
# Those of one group are taken for one another.
PREPOSITIONS = [group.split("/") for group in "in/on/at to/into/onto of by for with as from about than".split()]
# A phrase that opens with one keeps its role wherever it stands.
SUBORDINATORS = "after before during until since between against under through following despite because".split()
INTERROGATIVES = [group.split("/") for group in "what/which/how who when where why".split()]
# The signs of a task: it addresses someone, or a clause opens with a command.
PERSONAL_WORDS = {*"i me my you your please".split(), *"你您我请吗呢哪谁"}
COMMANDS = """add analyse analyze answer arrange assume build calculate categorise categorize check choose classify
    compare complete compose compute consider construct continue convert correct count create debug decide define
    derive describe design determine develop discuss draft draw edit estimate evaluate explain express extract fill
    find fix generate give given identify imagine implement label let list make name outline paraphrase pick plan
    predict prepare print produce propose prove provide rank rate read recommend remove rephrase replace return
    rewrite say select show simplify solve sort suggest summarise summarize suppose take tell think translate use
    write brainstorm proofread respond retrieve turn""".split()
QUESTION_OPENERS = "what which who where why how is are was were do does did can question task instruction".split()
DETERMINERS = "the a an this these some all each".split()
CHINESE_COMMANDS = "什么 如何 怎 多少 写一 写出 列出 给出 找出 解释 翻译 计算 总结 描述 介绍".split()
NEGATING_PREFIXES = ("un", "in", "im", "il", "ir", "dis", "non")
# An encoder finds each nearly equal to its partner.
OPPOSITES = [
    tuple(pair.split("/"))
    for pair in """before/after more/less more/fewer most/least min/max minimum/maximum increase/decrease
    high/low higher/lower highest/lowest large/small larger/smaller largest/smallest longest/shortest
    above/below first/last best/worst better/worse good/bad true/false positive/negative odd/even left/right
    north/south east/west buy/sell win/lose won/lost open/close add/remove add/subtract enable/disable
    ascending/descending pros/cons love/hate advantages/disadvantages earlier/later older/younger
    oldest/youngest uppercase/lowercase upper/lower greater/less greater/smaller cheap/expensive and/or
    encode/decode multiply/divide up/down 前/后 多/少 大/小 高/低 增/减 买/卖 好/坏 南/北 东/西 左/右""".split()
]
