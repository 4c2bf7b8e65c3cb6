"""What a column's name says: whether it is about the row's task, or only about where the row comes from.

A name that says nothing counts as part of the task, since a wrong removal costs more than a missed duplicate.
"""

import re
from enum import Enum
from functools import lru_cache


class Use(Enum):
    TASK = "all of it must be equal"
    MIXED = "an object whose keys are judged as columns are"
    METADATA = "an object of which only the keys count that are known to hold a task"
    LOCATION = "counts only where it leads to an image, a sound or a video"
    BOOKKEEPING = "never counts"


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# As the last word of a name, these make it bookkeeping whatever stands before them: "ticket_id", "crawlDate".
_IDS = word_set("id uid uuid guid qid pid idx index hash sha md digest checksum fingerprint")
_LOCATIONS = word_set("url uri link href permalink path filepath file filename")
_DESCRIPTIONS = word_set(
    """date datetime timestamp at created updated modified added published crawled scraped retrieved collected
    split subset dataset corpus licence license language lang locale topic subtopic category subcategory
    annotator labeler labeller rater reviewer worker contributor score rating count perplexity ppl confidence"""
)
# These need every other word of the name to be known as well: "model_name", but not "car_model".
_WEAK = word_set(
    """source src origin provenance domain subdomain site website host hostname dump snapshot segment shard batch bucket
    fold partition group tag subject genre difficulty author creator publisher user username model generator judge
    time ts year month day version revision num number no n len length size nlines tokens weight rank reward quality
    prob probability logprob toxicity detoxify votes upvotes downvotes likes views stars helpfulness correctness
    coherence complexity verbosity note repo repository subreddit ext extension crawl warc cc minhash pile pajama
    synthetic deleted emojis unnamed row line pk key seed temperature latency cost usage stats signals"""
)
_CONTENTS = word_set(
    """text content doc document data page prompt question query instruction input output response completion chosen
    rejected message conversation turn task problem example sample item record entry word char character byte token
    annotation generation"""
)
_MEASURES = word_set("num number n len length count score rating reward")  # of a content: "num_words"
_NEUTRAL = _CONTENTS | word_set(
    """name type set of by on is a b original orig raw total avg mean min max top int web cluster script download
    creation last first red review result level generated utc"""
)
# A pointer to one of these is the task itself: "db_id", "image_url", "answer_index".
_THINGS = word_set(
    """image img picture photo figure screenshot audio speech sound wav video clip frame media pdf attachment
    db database schema table tool function api env environment answer label class choice option solution
    reference ref context passage entity relation intent start end span input"""
)
_ASKED_FOR = word_set("target tgt to gold golden correct expected true truth desired required")
_LANGUAGES = word_set("language lang locale")
_REQUESTED = word_set("programming code output response answer dest destination")  # of a language
_CONTAINERS = word_set("info information extra detail")
_METADATA = word_set("meta metadata attribute header")
_PROVENANCE = (
    _IDS
    | _LOCATIONS
    | _METADATA
    | word_set(
        """source src origin provenance dataset split batch created updated modified added crawl crawled scraped
        retrieved collected timestamp annotator score rating review unnamed row pk note"""
    )
)
_WHOLE_NAMES = {
    "rewardmodel": Use.MIXED,
    "rewardspec": Use.MIXED,
    **dict.fromkeys(
        ("languagecode", "langcode", "countrycode", "treestate", "reviewresult", "generatedby"), Use.BOOKKEEPING
    ),
    **dict.fromkeys(("key", "tokens", "number", "subject", "line", "user"), Use.TASK),  # alone, often content
}
_KNOWN = _IDS | _LOCATIONS | _DESCRIPTIONS | _WEAK | _NEUTRAL | _THINGS | _ASKED_FOR | _CONTAINERS | _METADATA

# Both are for Arrow as well as for Python.
TASK_KEY = (
    r"ground.?truths?|(gold|correct|expected|reference|final).?(answer|output|label|solution)s?|answers?|solutions?"
    r"|labels?|targets?|choices|options|tests|test.?(list|cases)|unit.?tests|tools|schema|db.?id"
    r"|(image|audio|video)(s|.?(url|path|id)s?)?"
)
MEDIA_SUFFIX = r"\.(jpe?g|png|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|opus|m4a|mp4|webm|avi|mov|mkv)"


def words_in(name: str) -> list[str]:
    """In lower case, whichever style joined them."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).lower())


@lru_cache(maxsize=4096)
def use_of(name: str) -> Use:
    """What of a column that is not compared as text must be equal."""
    spelt = [word for word in words_in(name) if not word.isdecimal()]
    if (whole := "".join(spelt)) in _WHOLE_NAMES:
        return _WHOLE_NAMES[whole]
    words = [known for word in spelt for known in _known_words(word)]
    if not words or not _ASKED_FOR.isdisjoint(words):
        return Use.TASK
    last = words[-1]
    if last in _CONTAINERS:
        return Use.METADATA if _is_bookkeeping(words[:-1]) else Use.MIXED
    if last in _METADATA:
        return Use.METADATA if _THINGS.isdisjoint(words) else Use.MIXED
    if last in _IDS or last in _LOCATIONS:
        if not _THINGS.isdisjoint(words):
            return Use.TASK
        return Use.LOCATION if last in _LOCATIONS else Use.BOOKKEEPING
    if last in _LANGUAGES and not _REQUESTED.isdisjoint(words):
        return Use.TASK
    return Use.BOOKKEEPING if last in _DESCRIPTIONS or _is_bookkeeping(words) else Use.TASK


def use_beside_text(name: str) -> Use:
    """A document's title only says which it is. Beside a prompt, a title may be what is asked about."""
    return Use.BOOKKEEPING if words_in(name) in (["title"], ["headline"]) else use_of(name)


def is_provenance(name: str) -> bool:
    """Whether it is bookkeeping even in a record, whose dates, sizes and models tell what it stands for."""
    words = {known for word in words_in(name) for known in _known_words(word)}
    return use_of(name) != Use.TASK and not words.isdisjoint(_PROVENANCE)


def _is_bookkeeping(words: list[str]) -> bool:
    """Whether all are known, and they do not name a content, as "source_text" and "user_query" do."""
    telling = [word for word in words if word not in _NEUTRAL]
    if not telling or not all(word in _WEAK or word in _DESCRIPTIONS or word in _IDS for word in telling):
        return False
    return words[-1] not in _CONTENTS or words[0] in _MEASURES


def _known_words(word: str) -> list[str]:
    """Without a plural's ending, and in two where two are run together, as in "docid"."""
    if word in _KNOWN:
        return [word]
    for singular in (word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y"):
        if singular in _KNOWN:
            return [singular]
    for at in range(2, min(len(word) - 1, 20)):
        if word[:at] in _KNOWN and word[at:] in _KNOWN:
            return [word[:at], word[at:]]
    return [word]
