"""The numbers that name a row's kind and a record's fields. Indexes hold them, and reading rows needs no numba."""

# Only TEXT is ever cut. COLUMNS are several that the user named, with no prompt among them.
TEXT, COLUMNS, DIALOGUE, PAIR, BAD = range(5)

TITLE, AUTHORS, YEAR, VENUE, VOLUME, ISSUE, PAGES, DOI, REMARK, FIRST_OTHER = range(1, 11)
FIELD_CODES = 2**11
